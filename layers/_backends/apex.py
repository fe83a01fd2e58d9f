"""Apex's kernels for LayerNorm, RMSNorm and weight-gradient accumulation."""

from types import ModuleType

import torch

from fp8._casts import CastConfig, Quantized

from .interface import Norm, Operand
from .native import Backend
from .vendor import HALVES, dense, is_dense, is_supported, on_input_device, shared_dtype


class ApexBackend(Backend):
    """Calls Apex's CUDA extensions, since its modules would bring parameters and autograd."""

    name = "apex"

    def __init__(self, norms: ModuleType, accumulation: ModuleType | None) -> None:
        self._norms = norms
        self._accumulation = accumulation

    @on_input_device
    def norm(
        self,
        x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        cast: CastConfig | None,
    ) -> tuple[Operand, torch.Tensor | None, torch.Tensor]:
        if not _can_normalize(x, gamma):
            return super().norm(x, gamma, beta, norm, dtype, cast)
        x, gamma, beta = _operands(x, gamma, beta, norm)
        if beta is None:
            mean = None
            y, rstd = self._norms.rms_forward_affine(x, gamma.shape, gamma, norm.eps)
        else:
            y, mean, rstd = self._norms.forward_affine(x, gamma.shape, gamma, beta, norm.eps)
        return self._cast(y.to(dtype), cast), mean, rstd

    @on_input_device
    def norm_backward(
        self,
        grad: torch.Tensor,
        x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor | None,
        norm: Norm,
        mean: torch.Tensor | None,
        rstd: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        if not _can_normalize(x, gamma):
            return super().norm_backward(grad, x, gamma, beta, norm, mean, rstd)
        x, gamma, beta = _operands(x, gamma, beta, norm)
        grad = dense(grad, x.dtype)
        from_output = False
        if beta is None:
            grad_x, grad_gamma = self._norms.rms_backward_affine(
                grad, rstd, x, gamma.shape, gamma, norm.eps, from_output
            )
            return grad_x, grad_gamma, None
        return tuple(
            self._norms.backward_affine(
                grad, mean, rstd, x, gamma.shape, gamma, beta, norm.eps, from_output
            )
        )

    def has_fused_norm(
        self, x: torch.Tensor, gamma: torch.Tensor, norm: Norm, dtype: torch.dtype
    ) -> bool:
        return x.dtype == gamma.dtype == dtype and not norm.zero_centered

    @on_input_device
    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        if (
            self._accumulation is None
            or isinstance(grad, Quantized)
            or isinstance(x, Quantized)
            or x.dtype not in HALVES  # Apex lets cuBLAS round float32 operands
            or total.dtype not in (torch.float32, x.dtype)
            or not (is_supported(grad, x) and is_dense(total))
        ):
            super().accumulate_weight_gradient(grad, x, total)
        elif total.dtype == torch.float32:
            self._accumulation.wgrad_gemm_accum_fp32(dense(x), dense(grad), total)
        else:
            self._accumulation.wgrad_gemm_accum_fp16(dense(x), dense(grad), total)


def _can_normalize(x: torch.Tensor, gamma: torch.Tensor) -> bool:
    return is_supported(x, gamma) and x.numel() < 2**31  # the kernels index with 32 bits


def _operands(
    x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor | None, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """A norm's operands in one dtype, with 1 added to a zero-centred gamma, which Apex lacks.

    That takes float32, because adding 1 in 16 bits would round gamma's value away.
    """
    dtype = torch.float32 if norm.zero_centered else shared_dtype(x.dtype, gamma.dtype)
    gamma = dense(gamma, dtype)
    return (
        dense(x, dtype),
        gamma + 1 if norm.zero_centered else gamma,
        None if beta is None else dense(beta, dtype),
    )
