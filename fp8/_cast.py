"""Casting matrices to FP8 and back."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F

FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass
class Quantized:
    """An FP8 matrix with the scales that restore it, so that later updates cannot change its meaning."""

    data: torch.Tensor
    scale_inv: torch.Tensor  # a float32 scalar, or one value per block; NaN where the source was not finite
    block: tuple[int, int] | None = None

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def t(self) -> Quantized:
        if self.block is None:
            return Quantized(self.data.t(), self.scale_inv)
        return Quantized(self.data.t(), self.scale_inv.t(), (self.block[1], self.block[0]))


@dataclass
class Quantizer:
    """How to cast one matrix."""

    dtype: torch.dtype
    scale: torch.Tensor | None = None  # delayed scaling's; None takes it from the data
    amax: torch.Tensor | None = None  # a scalar to raise, in place, to the matrix's amax
    group: dist.ProcessGroup | None = None  # the ranks whose shards must get the same scale from the data
    block: tuple[int, int] | None = None
    power_of_two: bool = False
    microscaling: bool = False  # one-byte exponents as scales

    def across_columns(self) -> Quantizer | None:
        """The cast for a product that sums over rows, or None if this one serves that too."""
        if self.block is None or self.block[0] == self.block[1]:
            return None
        block = self.block[1], self.block[0]
        return Quantizer(self.dtype, block=block, power_of_two=self.power_of_two, microscaling=self.microscaling)


def amax_of(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude as a float32 scalar: 0 if `x` is empty, infinite if it holds a NaN.

    Collectives keep or lose a NaN depending on which rank has it, but they keep an infinity.
    """
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(x.detach())
    return torch.maximum(low.abs(), high).float().nan_to_num(math.inf, math.inf)


def quantize(x: torch.Tensor, how: Quantizer) -> Quantized:
    """Cast the matrix `x`. Finite values saturate; a NaN or an infinity spoils the scale, and so stays visible."""
    if how.block is not None:
        return _quantize_blocks(x, how, how.block)
    amax = amax_of(x)
    if how.amax is not None:
        how.amax.clamp_(min=amax)
    if how.group is not None:
        dist.all_reduce(amax, dist.ReduceOp.MAX, how.group)
    scale = scale_for(amax, how) if how.scale is None else how.scale
    return Quantized(_saturate(x.float() * scale, how.dtype), scale.reciprocal() + amax * 0)


def dequantize(x: Quantized) -> torch.Tensor:
    """The float32 values that `x` stands for."""
    if not x.data.is_contiguous() and x.data.t().is_contiguous():
        return dequantize(x.t()).t()
    if x.block is None:
        return _widen(x.data).mul_(x.scale_inv)
    rows, columns = x.shape
    values = _tiles(_widen(x.data), x.block) * x.scale_inv.float()[:, None, :, None]
    return values.flatten(2).flatten(0, 1)[:rows, :columns]


def _quantize_blocks(x: torch.Tensor, how: Quantizer, block: tuple[int, int]) -> Quantized:
    tiles = _tiles(x.float(), block)
    amax = tiles.abs().amax((1, 3))
    if how.microscaling:
        # The smallest power of two that brings the block within range.
        mantissa, exponent = torch.frexp(amax / torch.finfo(how.dtype).max)
        exponent = torch.where(mantissa == 0, -127, exponent - (mantissa == 0.5).int()).clamp(-127, 127)
        scale = torch.exp2(-exponent.float())
        scale_inv = torch.where(amax.isfinite(), exponent + 127, 255).to(torch.uint8).view(torch.float8_e8m0fnu)
    else:
        scale = scale_for(amax, how)
        scale_inv = scale.reciprocal() + amax * 0
    scaled = (tiles * scale[:, None, :, None]).flatten(2).flatten(0, 1)[: x.shape[0], : x.shape[1]]
    return Quantized(_saturate(scaled, how.dtype).contiguous(), scale_inv, block)


def scale_for(amax: torch.Tensor, how: Quantizer) -> torch.Tensor:
    scale = (torch.full_like(amax, torch.finfo(how.dtype).max) / amax).clamp(max=FLOAT32_MAX)
    if how.power_of_two:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where((amax > 0) & (amax < math.inf), scale, 1.0)


def _tiles(x: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """`x`, padded with zeros, as [row of blocks, row, column of blocks, column]."""
    height, width = block
    if x.shape[0] % height or x.shape[1] % width:
        x = F.pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return x.reshape(x.shape[0] // height, height, x.shape[1] // width, width)


def _saturate(scaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    return scaled.clamp_(-limit, limit).to(dtype)


def _widen(data: torch.Tensor) -> torch.Tensor:
    if not data.is_cpu or torch.compiler.is_compiling():
        return data.float()
    # A CPU converts FP8 one value at a time. Moving the bits into a float16 is exact, and vectorised.
    bits = data.view(torch.int8).to(torch.int16)
    if data.dtype == torch.float8_e5m2:
        return bits.bitwise_left_shift_(8).view(torch.float16).float()
    bits.bitwise_left_shift_(7).bitwise_and_(~0x4000)  # E4M3's exponent is a bit shorter, and biased by 8 less
    bits.bitwise_or_((bits + 0x80).bitwise_and_(0x4000))  # only a NaN carries into that bit
    return bits.view(torch.float16).mul_(256).float()
