"""Apex's kernels for LayerNorm, RMSNorm and weight-gradient accumulation."""

from types import ModuleType

import torch

from fp8._casts import CastConfig, Quantized

from .interface import Normed, NormInputs, Operand
from .native import Backend, in_working_precision
from .vendor import HALVES, dense, is_dense, is_supported, on_input_device


class ApexBackend(Backend):
    """Calls Apex's CUDA extensions, since its modules would bring parameters and autograd."""

    name = "apex"

    def __init__(self, norms: ModuleType, accumulation: ModuleType | None) -> None:
        self._norms = norms
        self._accumulation = accumulation

    @on_input_device
    def norm(self, inputs: NormInputs, dtype: torch.dtype, cast: CastConfig | None) -> Normed:
        if not _can_normalize(inputs):
            return super().norm(inputs, dtype, cast)
        x, gamma, beta = _operands(inputs)
        if beta is None:
            mean = None
            y, rstd = self._norms.rms_forward_affine(x, gamma.shape, gamma, inputs.norm.eps)
        else:
            y, mean, rstd = self._norms.forward_affine(x, gamma.shape, gamma, beta, inputs.norm.eps)
        return self._cast(y.to(dtype), cast), mean, rstd

    @on_input_device
    def norm_backward(
        self, grad: torch.Tensor, inputs: NormInputs, mean: torch.Tensor | None, rstd: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        if not _can_normalize(inputs):
            return super().norm_backward(grad, inputs, mean, rstd)
        x, gamma, beta = _operands(inputs)
        grad = dense(grad, x.dtype)
        from_output = False
        if beta is None:
            grad_x, grad_gamma = self._norms.rms_backward_affine(
                grad, rstd, x, gamma.shape, gamma, inputs.norm.eps, from_output
            )
            return grad_x, grad_gamma, None
        return tuple(
            self._norms.backward_affine(
                grad, mean, rstd, x, gamma.shape, gamma, beta, inputs.norm.eps, from_output
            )
        )

    def has_fused_norm(self, inputs: NormInputs, dtype: torch.dtype) -> bool:
        return inputs.x.dtype == inputs.gamma.dtype == dtype and not inputs.norm.zero_centered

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


def _can_normalize(inputs: NormInputs) -> bool:
    # The kernels index with 32 bits.
    return is_supported(inputs.x, inputs.gamma) and inputs.x.numel() < 2**31


def _operands(inputs: NormInputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """A norm's operands, dense and in one dtype. Apex has no zero-centred gamma."""
    x, gamma, beta = in_working_precision(inputs, for_vendor=True)
    return dense(x), dense(gamma), None if beta is None else dense(beta, x.dtype)
