"""Torch's fused operations that have no public name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F


def is_capturing(device: torch.device | None = None) -> bool:
    """Whether a CUDA graph is being captured, which forbids a wait for `device`, or any GPU."""
    is_gpu = torch.cuda.is_initialized() if device is None else device.type == "cuda"
    return is_gpu and torch.cuda.is_current_stream_capturing()


def allows_tf32() -> bool:
    """Whether float32 products on a GPU may round their operands.

    `get_float32_matmul_precision` raises once the newer `fp32_precision` has been set, whereas
    `fp32_precision` shows both settings.
    """
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def scaled_mm() -> Callable[..., torch.Tensor] | None:
    """`torch._scaled_mm`, the FP8 matrix product, if this torch has it."""
    return getattr(torch, "_scaled_mm", None)


class BlockScaled(NamedTuple):
    """An operand of `F.scaled_mm`: a matrix with a scale for each block, summed along its rows."""

    data: torch.Tensor
    scales: torch.Tensor
    scaling: F.ScalingType
    swizzle: F.SwizzleType


def block_scaled_mm(a: BlockScaled, b: BlockScaled, dtype: torch.dtype) -> torch.Tensor:
    """The product `a @ b.T` of two block-scaled matrices."""
    # Torch 2.11 cannot compile `F.scaled_mm`, so a graph gets the operator behind it.
    if torch.compiler.is_compiling():
        a_scales = [a.scales], [a.scaling.value], [a.swizzle.value]
        b_scales = [b.scales], [b.scaling.value], [b.swizzle.value]
        return torch.ops.aten._scaled_mm_v2(a.data, b.data.t(), *a_scales, *b_scales, None, dtype)
    return F.scaled_mm(
        a.data,
        b.data.t(),
        scale_a=a.scales,
        scale_recipe_a=a.scaling,
        swizzle_a=a.swizzle,
        scale_b=b.scales,
        scale_recipe_b=b.scaling,
        swizzle_b=b.swizzle,
        output_dtype=dtype,
    )


def has_fused_rms_norm(x: torch.Tensor) -> bool:
    """Whether to use `fused_rms_norm` on `x`. A compiler does better with the plain formula."""
    return x.device.type in ("cuda", "meta") and not torch.compiler.is_compiling() and x.numel() > 0


def fused_rms_norm(
    x: torch.Tensor, gamma: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`F.rms_norm` of a matrix, and each row's reciprocal RMS, which the backward pass needs."""
    return torch.ops.aten._fused_rms_norm(x, gamma.shape, gamma, eps)


def fused_rms_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, gamma: torch.Tensor, rstd: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of `x` and `gamma`, from that of `fused_rms_norm`'s output."""
    return torch.ops.aten._fused_rms_norm_backward(grad, x, gamma.shape, rstd, gamma, [True, True])


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail if `condition` is false, without waiting for the device."""
    torch._assert_async(condition, message)


def norms(tensors: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Each tensor's 2-norm, computed in `dtype`. A GPU does many in one kernel."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each tensor by the scalar `factor`. A GPU does many in one kernel."""
    torch._foreach_mul_(tensors, factor)


def reshape_result(temporary: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Reshape a tensor that nothing else holds, without marking the result as a view.

    An in-place operation on a view would drop the hook by which FSDP2 gathers weights for the
    backward pass.
    """
    return torch.ops.aten._unsafe_view.default(temporary, shape)
