"""Native products with a scale for each block: 128 values on Hopper, MXFP8 on Blackwell."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from parallel_state._torch_private import BlockScaled, block_scaled_mm
from parallel_state._validation import major_and_minor

from .cast import CastConfig, Quantized, emulated_matmul, padded, quantize
from .trial import difference, is_capturing, run_trial

_TILE = 128  # cuBLAS lays scales out by this many rows
_SCALES_PER_WORD = 4  # and reads them along a row in fours
_TRIAL_SIZES = (300, 700, 200)  # none is a multiple of a block, and no two have as many blocks
_TRIAL_TOLERANCE = 0.01

_Block = tuple[int, int]
_verdicts: dict[tuple[Any, ...], bool] = {}


def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and zeros for any other device.

    AMD's FP8 types are other ones.
    """
    if device.type != "cuda" or torch.version.hip is not None:
        return 0, 0
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.minor


def has_block_cores(device: torch.device, microscaling: bool) -> bool:
    """Whether torch multiplies such blocks natively on `device`."""
    major = capability(device)[0]
    if microscaling:
        return major >= 10
    return major == 9 and major_and_minor(str(torch.version.cuda)) >= (12, 9)


def serves(a: Quantized, b: Quantized, dtype: torch.dtype) -> bool:
    """Whether `block_matmul` can multiply these.

    The first product of each kind on a device is tried first.
    """
    if dtype.itemsize > 4:
        return False
    return _serves(a.data.device, a.data.dtype, a.block, b.data.dtype, b.t().block, dtype)


def block_matmul(a: Quantized, b: Quantized, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b`."""
    product = block_scaled_mm(_operand(a), _operand(b.t()), dtype)
    return product[: a.shape[0], : b.shape[1]].contiguous()


def check_products(device: torch.device) -> dict[str, str | None]:
    """The kinds of block product that `device` has, each with its trial's fault or None."""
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


def _operand(x: Quantized) -> BlockScaled:
    data = padded(x.data, _TILE, _TILE)
    scales = x.scale_inv
    if x.block == (128, 128):
        by_column = padded(scales, 1, _SCALES_PER_WORD).t()
        return BlockScaled(
            data, by_column, F.ScalingType.BlockWise128x128, F.SwizzleType.NO_SWIZZLE
        )
    if x.block == (1, 128):
        column_major = padded(scales.t(), 1, _TILE).t()
        return BlockScaled(
            data, column_major, F.ScalingType.BlockWise1x128, F.SwizzleType.NO_SWIZZLE
        )
    # The hardware has no such tiles, but each of a tile's rows can take its scale.
    if x.block == (32, 32):
        scales = scales.repeat_interleave(32, 0)
    return BlockScaled(
        data, _swizzled(scales), F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    )


def _swizzled(exponents: torch.Tensor) -> torch.Tensor:
    """MXFP8 scales in cuBLAS's order.

    That is tile by tile of 128 x 4, and in a tile rows 0, 32, 64, 96, 1, 33 and so on.
    """
    whole_tiles = padded(exponents, _TILE, _SCALES_PER_WORD)
    rows, columns = whole_tiles.shape
    # [row of tiles, quarter of a tile, row in that quarter, column of tiles, column in a tile]
    tiles = whole_tiles.view(rows // _TILE, 4, 32, columns // _SCALES_PER_WORD, _SCALES_PER_WORD)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves(
    device: torch.device,
    a_dtype: torch.dtype,
    a_block: _Block,
    b_dtype: torch.dtype,
    b_block: _Block,
    dtype: torch.dtype,
) -> bool:
    kind = device, a_dtype, a_block, b_dtype, b_block, dtype
    if kind not in _verdicts:
        microscaling = a_block[1] == 32
        if not has_block_cores(device, microscaling) or is_capturing(device):
            return False
        left = CastConfig(a_dtype, block=a_block, microscaling=microscaling)
        right = CastConfig(b_dtype, block=b_block, microscaling=microscaling)
        fault = run_trial(partial(_trial, device, left, right, dtype))
        _verdicts[kind] = fault is None
        if fault is not None:
            warnings.warn(
                f"The native product of {a_block} by {b_block} blocks failed its check on "
                f"{device}: {fault}. It is emulated instead, which is right but slow. A per-tensor "
                "recipe does not need it.",
                stacklevel=2,
            )
    return _verdicts[kind]


def _trial(
    device: torch.device, left: CastConfig, right: CastConfig, dtype: torch.dtype
) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, columns: int) -> torch.Tensor:
        """Each 32 x 32 tile has a size of its own, so that a scale in the wrong place shows."""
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
