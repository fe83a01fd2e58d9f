"""Torch's fused operations that have no public name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

_RMS_NORM_BACKWARD = torch.ops.aten._fused_rms_norm_backward.default


def is_capturing(device: torch.device | None = None) -> bool:
    """Whether a CUDA graph is being captured, which forbids a wait for `device`, or any GPU."""
    is_gpu = torch.cuda.is_initialized() if device is None else device.type == "cuda"
    return is_gpu and torch.cuda.is_current_stream_capturing()


# As in `torch.cuda`, but quicker, and with the stream as a number. CUDA must have started.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", int)
current_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)


def allocator(
    sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that makes such an empty tensor. A GPU must be the current one when it is called.

    There it is the one that compiled graphs use, which takes a third of `torch.empty`'s time.
    """
    if device.type == "cuda":
        guards: Any = torch._C._dynamo.guards
        return partial(guards._empty_strided_cuda, sizes, strides, dtype)
    return partial(torch.empty_strided, sizes, strides, dtype=dtype, device=device)


def allows_tf32() -> bool:
    """Whether float32 products on a GPU may round their operands.

    `get_float32_matmul_precision` raises once the newer `fp32_precision` has been set, whereas
    `fp32_precision` shows both settings.
    """
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def scaled_mm() -> Callable[..., torch.Tensor] | None:
    """`torch._scaled_mm`, the FP8 matrix product, if this torch has it."""
    return getattr(torch, "_scaled_mm", None)


# The kinds of block scales, for the operator behind `F.scaled_mm`: a recipe and a swizzle.
BY_TILE = F.ScalingType.BlockWise128x128.value, F.SwizzleType.NO_SWIZZLE.value
BY_128 = F.ScalingType.BlockWise1x128.value, F.SwizzleType.NO_SWIZZLE.value
BY_32 = F.ScalingType.BlockWise1x32.value, F.SwizzleType.SWIZZLE_32_4_4.value
BlockScales = tuple[torch.Tensor, tuple[int, int]]  # with one of those kinds


def block_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: torch.Tensor,
    scales_b: torch.Tensor,
    kinds: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The product `a @ b` of two block-scaled matrices. `kinds` joins those of their scales.

    `F.scaled_mm` takes longer over its arguments than the launch.
    """
    recipe_a, swizzle_a, recipe_b, swizzle_b = kinds
    return torch._scaled_mm_v2(
        a, b, [scales_a], [recipe_a], [swizzle_a], [scales_b], [recipe_b], [swizzle_b], None, dtype
    )


# For a compiler. Torch 2.14's Inductor would call `_scaled_mm`, whose scales have other shapes.
opaque_block_scaled_mm = torch.library.custom_op(
    "parallel_state::block_product", block_scaled_mm, mutates_args=()
)
opaque_block_scaled_mm.register_fake(block_scaled_mm)


def scaled_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: tuple[torch.Tensor, torch.Tensor],
    ends: torch.Tensor,
    fast_accum: bool,
) -> torch.Tensor:
    """`F.grouped_mm` of two E4M3 operands, in bfloat16. The scales' dtype tells their kind."""
    return torch._scaled_grouped_mm(
        a, b, *scales, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def has_fused_rms_norm(x: torch.Tensor) -> bool:
    """Whether to use `fused_rms_norm` on `x`. A compiler does better with the plain formula."""
    return (x.is_cuda or x.is_meta) and not torch.compiler.is_compiling() and x.numel() > 0


def fused_rms_norm(
    x: torch.Tensor, gamma: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`F.rms_norm` of a matrix, and each row's reciprocal RMS, which the backward pass needs."""
    return torch._fused_rms_norm(x, gamma.shape, gamma, eps)


def fused_rms_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, gamma: torch.Tensor, rstd: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of `x` and `gamma`, from that of `fused_rms_norm`'s output."""
    return _RMS_NORM_BACKWARD(grad, x, gamma.shape, rstd, gamma, (True, True))


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail if `condition` is false, without waiting for the device."""
    torch._assert_async(condition, message)


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each tensor's 2-norm, computed in `dtype`. A GPU does many in one kernel."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each tensor by the scalar `factor`. A GPU does many in one kernel."""
    torch._foreach_mul_(tensors, factor)


def copy_each_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its target. A GPU does many contiguous ones in one kernel."""
    torch._foreach_copy_(targets, sources)


def raise_each_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Raise each target to at least its source. A GPU does many in one kernel."""
    torch._foreach_maximum_(targets, sources)


def reshape_result(temporary: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Reshape a tensor that nothing else holds, without marking the result as a view.

    An in-place operation on a view would drop the hook by which FSDP2 gathers weights for the
    backward pass.
    """
    return torch.ops.aten._unsafe_view.default(temporary, shape)
