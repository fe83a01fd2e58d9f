"""Native FP8 products with a scale for each block: 128 values on Hopper, MXFP8 on Blackwell."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F

from parallel_state._log import log_once
from parallel_state._torch_private import BlockScaled, block_scaled_mm, is_capturing
from parallel_state._validation import major_and_minor

from .cast import CastConfig, Quantized, emulated_matmul, padded, quantize
from .trial import difference, run_trial

_TILE = 128  # cuBLAS lays scales out by this many rows
_SCALES_PER_WORD = 4  # and reads them along a row in fours
_TRIAL_SIZES = (300, 700, 200)  # none is a multiple of a block, and no two have as many blocks
_TRIAL_TOLERANCE = 0.01

_Block = tuple[int, int]
_has_passed_trial: dict[tuple[object, ...], bool] = {}  # by the arguments of `_can_multiply`


def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and zeros for any other device.

    An AMD GPU gets zeros too, because its FP8 types are not the ones used here.
    """
    if device.type != "cuda" or torch.version.hip is not None:
        return 0, 0
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.minor


def has_block_cores(device: torch.device, microscaling: bool) -> bool:
    """Whether `device` has native products for blocks of 32 (`microscaling`), or else of 128."""
    major = capability(device)[0]
    if microscaling:
        return major >= 10
    return major == 9 and major_and_minor(str(torch.version.cuda)) >= (12, 9)


def can_multiply(a: Quantized, b: Quantized, dtype: torch.dtype) -> bool:
    """Whether `block_matmul` can multiply `a` by `b`. Each kind gets one trial on a device."""
    return _can_multiply(a.data.device, a.data.dtype, a.block, b.data.dtype, b.t().block, dtype)


def block_matmul(a: Quantized, b: Quantized, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b` on tensor cores, for operands that `can_multiply` has accepted."""
    product = block_scaled_mm(_operand(a), _operand(b.t()), dtype)
    return product[: a.shape[0], : b.shape[1]].contiguous()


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


def _operand(x: Quantized) -> BlockScaled:
    scales = x.scale_inv
    swizzle = F.SwizzleType.NO_SWIZZLE
    if x.block == (128, 128):
        scales = padded(scales, 1, _SCALES_PER_WORD).t()
        kind = F.ScalingType.BlockWise128x128
    elif x.block == (1, 128):
        scales = padded(scales.t(), 1, _TILE).t()  # column-major
        kind = F.ScalingType.BlockWise1x128
    else:
        # The hardware has no such tiles, but each of a tile's rows can take its scale.
        if x.block == (32, 32):
            scales = scales.repeat_interleave(32, 0)
        scales = _swizzled(scales)
        kind = F.ScalingType.BlockWise1x32
        swizzle = F.SwizzleType.SWIZZLE_32_4_4
    return BlockScaled(padded(x.data, _TILE, _TILE), scales, kind, swizzle)


def _swizzled(exponents: torch.Tensor) -> torch.Tensor:
    """Reorder MXFP8 scales as cuBLAS reads them.

    That is tile by tile of 128 x 4, and in a tile rows 0, 32, 64, 96, 1, 33 and so on.
    """
    whole_tiles = padded(exponents, _TILE, _SCALES_PER_WORD)
    rows, columns = whole_tiles.shape
    # [row of tiles, quarter of a tile, row in that quarter, column of tiles, column in a tile]
    tiles = whole_tiles.view(rows // _TILE, 4, 32, columns // _SCALES_PER_WORD, _SCALES_PER_WORD)
    return tiles.permute(0, 3, 2, 1, 4).flatten().view(torch.float8_e8m0fnu)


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
    if kind not in _has_passed_trial:
        microscaling = a_block[1] == 32
        emulated = f"FP8 products of {a_block} by {b_block} blocks are emulated on {device}"
        if dtype.itemsize > 4 or not has_block_cores(device, microscaling):
            log_once(f"{emulated}, which has no such product with a result in {dtype}.")
            return False
        if is_capturing(device):
            log_once(f"{emulated} in a CUDA graph that was captured before they could be checked.")
            return False
        left = CastConfig(a_dtype, block=a_block, microscaling=microscaling)
        right = CastConfig(b_dtype, block=b_block, microscaling=microscaling)
        fault = run_trial(partial(_trial, device, left, right, dtype))
        _has_passed_trial[kind] = fault is None
        if fault is not None:
            log_once(f"{emulated}, because the native product failed its check: {fault}.")
            warnings.warn(
                f"The native product of {a_block} by {b_block} blocks failed its check on "
                f"{device}: {fault}. It is emulated instead, which is right but slow. A per-tensor "
                "recipe does not need it.",
                stacklevel=2,
            )
    return _has_passed_trial[kind]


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
