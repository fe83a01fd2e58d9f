"""Native FP8 products with a scale for each block: 128 values on Hopper, MXFP8 on Blackwell."""

import functools
from functools import partial

import torch

from parallel_state._log import log_once
from parallel_state._torch_private import (
    BY_32,
    BY_128,
    BY_TILE,
    BlockScales,
    block_scaled_mm,
    opaque_block_scaled_mm,
)
from parallel_state._validation import major_and_minor

from .cast import CastConfig, Quantized, emulated_matmul, quantize
from .layouts import MX_BLOCK, padded_column_major, padded_operands, swizzled
from .trial import difference, passes_trial, run_trial, trial_results

_TILE = 128  # cuBLAS lays scales out by this many rows
_SCALES_PER_WORD = 4  # and reads them along a row in fours
_TRIAL_SIZES = (300, 700, 200)  # none is a multiple of a block, and no two have as many blocks
_TRIAL_TOLERANCE = 0.01

_Block = tuple[int, int]


def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and zeros for any other device.

    An AMD GPU gets zeros too, because its FP8 types are not the ones used here.
    """
    if device.type != "cuda" or torch.version.hip is not None:
        return 0, 0
    return _capability_of(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache  # every product asks
def _capability_of(index: int) -> tuple[int, int]:
    properties = torch.cuda.get_device_properties(index)
    return properties.major, properties.minor


def has_block_cores(device: torch.device, microscaling: bool) -> bool:
    """Whether `device` has native products for blocks of 32 (`microscaling`), or else of 128."""
    major = capability(device)[0]
    if microscaling:
        return major >= 10
    return major == 9 and major_and_minor(str(torch.version.cuda)) >= (12, 9)


def can_multiply(a: Quantized, b: Quantized, dtype: torch.dtype) -> bool:
    """Whether `block_matmul` can multiply `a` by `b`. Each kind gets one trial on a device."""
    return _can_multiply(a.data.device, a.data.dtype, a.block, b.data.dtype, b.block, dtype)


def block_matmul(a: Quantized, b: Quantized, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b` on tensor cores, for operands that `can_multiply` has accepted."""
    left, right = padded_operands(a.data, b.data, _TILE)
    (scales_a, kind_a), (scales_b, kind_b) = _scales_of(a, True), _scales_of(b, False)
    multiply = opaque_block_scaled_mm if torch.compiler.is_compiling() else block_scaled_mm
    product = multiply(left, right, scales_a, scales_b, kind_a + kind_b, dtype)
    is_whole = left is a.data and right is b.data
    return product if is_whole else product[: a.shape[0], : b.shape[1]].contiguous()


def swizzled_scales(x: Quantized, along_rows: bool) -> torch.Tensor:
    """MXFP8's scales for a product that sums along the rows of `x`, or else down its columns."""
    scales = x.scale_inv
    if scales.dim() == 1:  # a kernel of ours has done it
        return scales.view(torch.uint8)
    scales = scales if along_rows else scales.t()
    # The hardware has no square tiles, but each of a tile's rows can take its scale.
    is_square = x.block == (MX_BLOCK, MX_BLOCK)
    return swizzled(scales.repeat_interleave(MX_BLOCK, 0) if is_square else scales)


def check_products(device: torch.device) -> dict[str, str | None]:
    """Try each kind of block product that `device` has. Returns each one's fault, or None."""
    dtype = torch.float8_e4m3fn
    microscaled = CastConfig(dtype, block=(1, 32), microscaling=True)
    kinds = {
        "block_product": (CastConfig(dtype, block=(1, 128)), CastConfig(dtype, block=(128, 128))),
        "mxfp8_product": (microscaled, microscaled),
    }
    return {
        name: run_trial(partial(_trial, device, left, right, torch.bfloat16))
        for name, (left, right) in kinds.items()
        if has_block_cores(device, left.microscaling)
    }


def _scales_of(x: Quantized, is_left: bool) -> BlockScales:
    """The scales of a product's left or right operand, as cuBLAS reads them."""
    scales = x.scale_inv
    if scales.dim() == 1:  # a kernel of ours has swizzled them
        return scales, BY_32
    if scales.dtype == torch.uint8:
        return swizzled_scales(x, is_left).view(torch.float8_e8m0fnu), BY_32
    if x.block == (128, 128):
        return padded_column_major(scales.t() if is_left else scales, _SCALES_PER_WORD, 1), BY_TILE
    return padded_column_major(scales if is_left else scales.t(), _TILE, 1), BY_128


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _can_multiply(
    device: torch.device,
    a_dtype: torch.dtype,
    a_block: _Block,
    b_dtype: torch.dtype,
    b_block: _Block,
    dtype: torch.dtype,
) -> bool:
    kind = device, a_dtype, a_block, b_dtype, b_block, dtype
    if (has_passed := trial_results.get(kind)) is not None:
        return has_passed
    b_block = b_block[::-1]  # as the weight has it
    microscaling = a_block[1] == MX_BLOCK
    blocks = f"{a_block} by {b_block} blocks"
    if dtype.itemsize > 4 or not has_block_cores(device, microscaling):
        log_once(
            f"FP8 products of {blocks} are emulated on {device}, which has no such product with a "
            f"result in {dtype}."
        )
        return False
    left = CastConfig(a_dtype, block=a_block, microscaling=microscaling)
    right = CastConfig(b_dtype, block=b_block, microscaling=microscaling)
    return passes_trial(
        kind,
        partial(_trial, device, left, right, dtype),
        subject=f"The native product of {blocks} on {device}",
        fallback="It is emulated instead, which is right but slow. A per-tensor recipe does not "
        "need it.",
    )


def _trial(
    device: torch.device, left: CastConfig, right: CastConfig, dtype: torch.dtype
) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, columns: int) -> torch.Tensor:
        """A matrix whose 32 x 32 tiles differ in magnitude, so that a misplaced scale shows."""
        sizes = torch.rand(rows, columns, generator=generator).mul(3).exp()[::32, ::32]
        sizes = sizes.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
        ramp = torch.linspace(-2, 0, rows).exp()[:, None] * torch.linspace(-2, 0, columns).exp()
        return (torch.randn(rows, columns, generator=generator) * sizes * ramp).to(device)

    rows, inner, columns = _TRIAL_SIZES
    a = quantize(draw(rows, inner), left)
    b = quantize(draw(columns, inner), right).t()
    return difference(
        block_matmul(a, b, dtype), emulated_matmul(a, b, torch.float32), _TRIAL_TOLERANCE
    )
