"""Casting matrices to FP8 and back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state._validation import ceil_div
from parallel_state._waits import all_reduce_max_

from .layouts import MX_BLOCK, MX_TILE, unswizzled

FLOAT32_MAX = torch.finfo(torch.float32).max
_FLOAT32_EXPONENT_BITS = 0x7F800000
_FLOAT16_TOP_EXPONENT_BIT = 0x4000
_E8M0_BIAS = 127
_E8M0_NAN = 255
TILE_ROWS = 64  # the groups of `GroupTiles` consist of runs of this many rows

# One matrix that is stored as several blocks of rows, as the weights of Q, K and V are.
Stack = tuple[torch.Tensor, ...]


@dataclass(slots=True)
class Quantized:
    """An FP8 matrix with its own scales, so that later updates cannot change its meaning.

    Attributes:
        scale_inv: A float32 scalar, or one value per block, or per group of `GroupTiles`. It is NaN
            where the source was not finite. MXFP8's are exponents, kept as uint8 because Inductor
            cannot compute with `float8_e8m0fnu`. Our kernels write them as a product takes them:
            swizzled, flat and in that type.
        columnwise: The same matrix for a product that sums down its columns, if that takes other
            blocks or is faster from column-major memory.
    """

    data: torch.Tensor
    scale_inv: torch.Tensor
    block: tuple[int, int] | None = None
    columnwise: Quantized | None = None

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def is_swizzled(self) -> bool:
        return self.block is not None and self.scale_inv.dim() == 1

    def plain_scale_inv(self) -> torch.Tensor:
        """`scale_inv`, never swizzled."""
        if not self.is_swizzled:
            return self.scale_inv
        if self.block != (1, MX_BLOCK):
            return self.t().plain_scale_inv().t()
        rows, columns = self.shape
        return unswizzled(self.scale_inv.view(torch.uint8), rows, ceil_div(columns, MX_BLOCK))

    def float_scale_inv(self) -> torch.Tensor:
        scales = self.plain_scale_inv()
        if scales.dtype != torch.uint8:
            return scales
        powers = torch.exp2(scales.float() - _E8M0_BIAS)
        return torch.where(scales == _E8M0_NAN, math.nan, powers)

    def t(self) -> Quantized:
        if self.block is None:
            return Quantized(self.data.t(), self.scale_inv)
        scales = self.scale_inv if self.scale_inv.dim() == 1 else self.scale_inv.t()
        return Quantized(self.data.t(), scales, self.block[::-1])

    def __getitem__(self, rows: slice) -> Quantized:
        """A view of some rows, which must not cut through a block."""
        if self.block is None:
            return Quantized(self.data[rows], self.scale_inv)
        if self.is_swizzled and rows.start % MX_TILE == rows.stop % MX_TILE == 0:
            scales, height = self.scale_inv.view(ceil_div(self.shape[0], MX_TILE), -1), MX_TILE
            scales = scales[rows.start // height : rows.stop // height].flatten()
        else:
            scales = self.plain_scale_inv()[
                rows.start // self.block[0] : rows.stop // self.block[0]
            ]
        return Quantized(self.data[rows], scales, self.block)


class GroupTiles(NamedTuple):
    """Groups of consecutive rows, such as experts' tokens, that are cast as separate matrices."""

    group_of_tile: torch.Tensor  # for each run of `TILE_ROWS` rows
    groups: int

    def amaxes(self, x: torch.Tensor) -> torch.Tensor:
        """`amax_of` each group's rows."""
        of_tiles = x.reshape(len(self.group_of_tile), -1).abs().amax(1).float()
        return of_tiles.new_zeros(self.groups).scatter_reduce_(
            0, self.group_of_tile, of_tiles.nan_to_num(math.inf, math.inf), "amax"
        )

    def of_each_row(self, values: torch.Tensor) -> torch.Tensor:
        """Each row's group's value, as a column."""
        return values[self.group_of_tile, None].expand(-1, TILE_ROWS).reshape(-1, 1)


class CastKind(NamedTuple):
    """The parts of a `CastConfig` that a kernel is compiled for: all but its tensors and group."""

    dtype: torch.dtype
    is_delayed: bool = False
    records: bool = False
    block: tuple[int, int] | None = None
    power_of_two: bool = False
    microscaling: bool = False
    columnwise: bool = False
    is_grouped: bool = False


@dataclass(slots=True)
class CastConfig:
    """How to cast one matrix: the FP8 type, where its scales come from, and their blocks."""

    dtype: torch.dtype
    scale: torch.Tensor | None = None  # given under delayed scaling; None takes it from the data
    amax: torch.Tensor | None = None  # a scalar to raise, in place, to the matrix's amax
    # The ranks whose shards must get the same scale from the data.
    group: dist.ProcessGroup | None = None
    block: tuple[int, int] | None = None
    power_of_two: bool = False
    microscaling: bool = False  # one-byte exponents as scales
    columnwise: bool = False  # whether a product will also sum down the matrix's columns
    tiles: GroupTiles | None = None  # with it, `scale` and `amax` have a value for each group

    def kind(self) -> tuple[Any, ...]:
        """The fields of its `CastKind`, as a plain tuple, which is quicker to make."""
        return (
            self.dtype,
            self.scale is not None,
            self.amax is not None,
            self.block,
            self.power_of_two,
            self.microscaling,
            self.columnwise,
            self.tiles is not None,
        )


def amax_of(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude as a float32 scalar: 0 if `x` is empty, infinite if it holds a NaN.

    Collectives keep or lose a NaN depending on which rank has it, but they keep an infinity.
    """
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(x.detach())
    return torch.maximum(low.abs(), high).float().nan_to_num(math.inf, math.inf)


def amax_of_stack(parts: Stack) -> torch.Tensor:
    if len(parts) == 1:
        return amax_of(parts[0])
    return torch.stack([amax_of(part) for part in parts]).amax()


def as_stack(x: torch.Tensor | Stack) -> Stack:
    return x if isinstance(x, tuple) else (x,)


def converted(parts: Stack, dtype: torch.dtype) -> torch.Tensor:
    """Join the `parts` of a matrix in `dtype`, with the one copy that also converts them."""
    if len(parts) == 1:
        return parts[0].to(dtype)
    heights = [part.shape[0] for part in parts]
    whole = parts[0].new_empty(sum(heights), *parts[0].shape[1:], dtype=dtype)
    for rows, part in zip(whole.split(heights), parts, strict=True):
        rows.copy_(part)
    return whole


def quantize(x: torch.Tensor | Stack, how: CastConfig) -> Quantized:
    """Cast the matrix `x` to FP8.

    Finite values saturate. A NaN or an infinity makes the scale NaN, and so stays visible.
    """
    parts = as_stack(x)
    values = converted(parts, torch.float32)
    if how.block is None:
        scaled, scale_inv = _scale_tensor(values, parts, how)
    else:
        scaled, scale_inv = _scale_blocks(values, how, how.block)
    columnwise = None
    if how.columnwise and how.block is not None and how.block[0] != how.block[1]:
        by_columns, own_scales = _scale_blocks(values, how, how.block[::-1])
        columnwise = Quantized(_saturate(by_columns, how.dtype), own_scales, how.block[::-1])
    elif how.columnwise and values.is_cuda and torch.compiler.is_compiling():
        # Inductor would fuse the product's transpose with the conversion below.
        columnwise = Quantized(_saturate_apart(scaled, how.dtype), scale_inv, how.block)
    return Quantized(_saturate(scaled, how.dtype), scale_inv, how.block, columnwise)


def _scale_tensor(
    values: torch.Tensor, parts: Stack, how: CastConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled `values`, and the inverse scale. It records the amax, if `how` asks."""
    amax = amax_of_stack(parts) if how.tiles is None else how.tiles.amaxes(values)
    if how.amax is not None:
        how.amax.clamp_(min=amax)
    all_reduce_max_(amax, how.group)
    scale = scale_for(amax, how) if how.scale is None else how.scale
    scaled = values * (scale if how.tiles is None else how.tiles.of_each_row(scale))
    return scaled, nan_unless_finite(scale.reciprocal(), amax)


def nan_unless_finite(scale_inv: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """`scale_inv`, with NaN wherever `amax` shows that a value was not finite.

    Adding `amax * 0` would not do: Inductor folds it to zero.
    """
    return torch.where(amax < math.inf, scale_inv, math.nan)


def dequantize(x: Quantized) -> torch.Tensor:
    """Convert an FP8 matrix to float32, and undo its scaling."""
    if not x.data.is_contiguous() and x.data.t().is_contiguous():
        return dequantize(x.t()).t()
    if x.block is None:
        return _widen(x.data).mul_(x.scale_inv)
    rows, columns = x.shape
    values = _tiles(_widen(x.data), x.block) * x.float_scale_inv()[:, None, :, None]
    return values.flatten(2).flatten(0, 1)[:rows, :columns]


def emulated_matmul(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`a @ b + bias` in float32: FP8's numbers without its speed."""
    left = dequantize(a)
    right = dequantize(b)
    if bias is None:
        return (left @ right).to(dtype)
    return torch.addmm(bias.float(), left, right).to(dtype)


def _scale_blocks(
    x: torch.Tensor, how: CastConfig, block: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled `x`, and each block's inverse scale."""
    tiles = _tiles(x, block)
    amax = tiles.abs().amax((1, 3))
    if how.microscaling:
        exponent = _fitting_exponent(amax, how.dtype)
        scale = torch.exp2(-exponent.float())
        scale_inv = torch.where(amax < math.inf, exponent + _E8M0_BIAS, _E8M0_NAN).to(torch.uint8)
    else:
        scale = scale_for(amax, how)
        scale_inv = nan_unless_finite(scale.reciprocal(), amax)
    rows, columns = x.shape
    scaled = (tiles * scale[:, None, :, None]).flatten(2).flatten(0, 1)
    return scaled[:rows, :columns].contiguous(), scale_inv


def _fitting_exponent(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The exponent of the smallest power of two that divides `amax` into the range of `dtype`.

    It is found from mantissas and exponents, since a division could round across a power.
    """
    top_mantissa, top_exponent = math.frexp(torch.finfo(dtype).max)
    mantissa, exponent = torch.frexp(amax)
    exponent = exponent - top_exponent + (mantissa > top_mantissa).int()
    return torch.where(amax == 0, -_E8M0_BIAS, exponent).clamp(-_E8M0_BIAS, _E8M0_BIAS)


def scale_for(amax: torch.Tensor, how: CastConfig) -> torch.Tensor:
    """The scale that takes `amax` to the format's largest value; 1 if it is zero or not finite."""
    scale = (torch.full_like(amax, torch.finfo(how.dtype).max) / amax).clamp(max=FLOAT32_MAX)
    if how.power_of_two:
        scale = _round_down_to_power_of_two(scale)
    return torch.where((amax > 0) & (amax < math.inf), scale, 1.0)


def _round_down_to_power_of_two(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.int32) & _FLOAT32_EXPONENT_BITS).view(torch.float32)


def _tiles(x: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """`x`, padded with zeros, as [row of blocks, row, column of blocks, column]."""
    height, width = block
    if x.shape[0] % height or x.shape[1] % width:
        x = F.pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return x.reshape(x.shape[0] // height, height, x.shape[1] // width, width)


def _saturate(scaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    limit = torch.finfo(dtype).max
    return scaled.clamp_(-limit, limit).to(dtype)


def _saturate_apart(scaled: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`_saturate`'s result in column-major order, by a conversion of its own.

    If a kernel stores one conversion's results in two layouts, ptxas 12.8 and 12.9 may give the
    transposed copy wrong bytes (triton-lang/triton#11111).
    """
    # It rounds to the same maximum, but keeps a compiler from merging the two conversions.
    limit = 1.01 * torch.finfo(dtype).max
    return scaled.clamp(-limit, limit).to(dtype).t().contiguous().t()


def _widen(data: torch.Tensor) -> torch.Tensor:
    """Convert FP8 to float32. On a CPU bit shifts do it, as torch converts one value at a time."""
    if not data.is_cpu or torch.compiler.is_compiling():
        return data.float()
    bits = data.view(torch.int8).to(torch.int16)
    if data.dtype == torch.float8_e5m2:  # it is the upper byte of a float16
        return bits.bitwise_left_shift_(8).view(torch.float16).float()
    # E4M3's exponent has one bit fewer than float16's. The shift leaves a copy of the sign there.
    bits.bitwise_left_shift_(7).bitwise_and_(~_FLOAT16_TOP_EXPONENT_BIT)
    # A NaN is all ones, so only it carries into that bit when its last place is raised.
    nan_bit = (bits + (1 << 7)).bitwise_and_(_FLOAT16_TOP_EXPONENT_BIT)
    bits.bitwise_or_(nan_bit)
    return bits.view(torch.float16).mul_(2**8).float()  # the exponents' biases differ by 8
