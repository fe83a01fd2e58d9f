"""The Triton back end: which calls go to our kernels, once those have passed their trials."""

import warnings

import torch

from fp8._casts import CastConfig, Quantized, Stack, as_stack
from parallel_state import StateError
from parallel_state._log import log_once
from parallel_state._torch_private import are_plain_tensors, is_capturing

from ..interface import (
    AttentionOptions,
    CrossEntropyRows,
    Normed,
    NormInputs,
    Operand,
    RowDropout,
    SoftmaxSums,
    TensorFunction,
    Weight,
)
from ..native import Backend
from ..vendor import is_supported
from . import kernels, trials
from .trials import CastVariant, Trial


class TritonBackend(Backend):
    """Runs our kernels where `base` would take several passes, and `base` for everything else.

    Args:
        strict: Raise if a kernel fails its trial. Otherwise it is dropped with a warning, and
            `base` serves.
    """

    def __init__(self, base: Backend, name: str, strict: bool) -> None:
        self.name = name
        self._base = base
        self._strict = strict
        self._passed: set[tuple[Trial, torch.device]] = set()
        self._dropped: set[tuple[str, torch.device]] = set()

    def quantize(self, x: torch.Tensor | Stack, cast: CastConfig) -> Quantized:
        parts = as_stack(x)
        dtypes = _dtypes(*parts)
        trial = Trial("quantize", dtypes, CastVariant.of(cast))
        if len(set(dtypes)) == 1 and self._can_run(trial, *parts):
            return kernels.quantize(parts, cast)
        return self._base.quantize(x, cast)

    def norm(self, inputs: NormInputs, dtype: torch.dtype, cast: CastConfig | None) -> Normed:
        if cast is not None or not self._base.has_fused_norm(inputs, dtype):
            x, gamma, beta, norm = inputs
            dtypes = x.dtype, gamma.dtype, dtype
            has_beta = beta is not None
            trial = Trial("norm", dtypes, CastVariant.of(cast), has_beta, norm.zero_centered)
            if self._can_run(trial, x, gamma):
                return kernels.norm(inputs, dtype, cast)
        return self._base.norm(inputs, dtype, cast)

    def norm_backward(
        self, grad: torch.Tensor, inputs: NormInputs, mean: torch.Tensor | None, rstd: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        if not self._base.has_fused_norm(inputs, grad.dtype):
            x, gamma, beta, norm = inputs
            dtypes = _dtypes(x, gamma, grad)
            trial = Trial("norm_backward", dtypes, None, beta is not None, norm.zero_centered)
            if self._can_run(trial, x, gamma, grad):
                return kernels.norm_backward(grad, inputs, mean, rstd)
        return self._base.norm_backward(grad, inputs, mean, rstd)

    def activation(self, x: torch.Tensor, kind: str, cast: CastConfig | None) -> Operand:
        is_faster = cast is not None or not self._base.has_fused_activation(kind)
        if is_faster and self._can_run(
            Trial("activation", (x.dtype,), CastVariant.of(cast), kind=kind), x
        ):
            return kernels.activation(x, kind, cast)
        return self._base.activation(x, kind, cast)

    def activation_backward(
        self, grad: torch.Tensor, x: torch.Tensor, kind: str, cast: CastConfig | None
    ) -> Operand:
        is_faster = cast is not None or not self._base.has_fused_activation(kind)
        trial = Trial("activation_backward", (x.dtype,), CastVariant.of(cast), kind=kind)
        if is_faster and self._can_run(trial, x, grad):
            return kernels.activation_backward(grad, x, kind, cast)
        return self._base.activation_backward(grad, x, kind, cast)

    def output(
        self, x: Operand, weight: Weight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        return self._base.output(x, weight, bias, dtype)

    def input_gradient(self, grad: Operand, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        return self._base.input_gradient(grad, weight, dtype)

    def weight_gradient(self, grad: Operand, x: Operand, dtype: torch.dtype) -> torch.Tensor:
        return self._base.weight_gradient(grad, self._column_major(x), dtype)

    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        self._base.accumulate_weight_gradient(grad, self._column_major(x), total)

    def attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        return self._base.attention(q, k, v, options)

    def rotate(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_interleaved: bool = False
    ) -> torch.Tensor:
        trial = Trial("rotate", _dtypes(x, cos), size=x.shape[3], span=cos.shape[3])
        if not (is_interleaved or cos.requires_grad) and self._can_run(trial, x, cos):
            return kernels.rotate(x, cos, sin)
        return self._base.rotate(x, cos, sin, is_interleaved)

    def dropout_add(
        self, x: torch.Tensor, residual: torch.Tensor | None, dropout: RowDropout
    ) -> torch.Tensor:
        terms = (x,) if residual is None else (x, residual)
        fits = dropout.mask.p < 1 and terms[-1].shape == x.shape
        if fits and self._can_run(Trial("dropout_add", _dtypes(*terms)), *terms):
            return kernels.dropout_add(x, residual, dropout)
        return self._base.dropout_add(x, residual, dropout)

    def softmax_sums(
        self, logits: torch.Tensor, sums_logits: bool, largest: TensorFunction
    ) -> SoftmaxSums:
        if self.has_fused_cross_entropy(logits):
            return kernels.softmax_sums(logits, sums_logits, largest)
        return self._base.softmax_sums(logits, sums_logits, largest)

    def cross_entropy_gradient(
        self,
        logits: torch.Tensor,
        columns: int,
        rows: CrossEntropyRows,
        smoothing: float,
        vocab_size: int,
    ) -> torch.Tensor:
        if self.has_fused_cross_entropy(logits) and are_plain_tensors(rows.grad):
            return kernels.cross_entropy_gradient(logits, columns, rows, smoothing, vocab_size)
        return self._base.cross_entropy_gradient(logits, columns, rows, smoothing, vocab_size)

    def has_fused_cross_entropy(self, logits: torch.Tensor) -> bool:
        return self._can_run(Trial("cross_entropy", (logits.dtype,)), logits)

    def _column_major(self, x: Operand) -> Operand:
        """`x` in column-major order if it is gathered FP8, which torch would transpose slowly."""
        if not isinstance(x, Quantized) or x.data.stride(0) == 1 or not are_plain_tensors(x.data):
            return x
        return kernels.column_major(x) if self._has_passed(Trial("transpose"), x.data.device) else x

    def _can_run(self, trial: Trial, *tensors: torch.Tensor) -> bool:
        return (
            are_plain_tensors(*tensors)
            and is_supported(*tensors)
            and self._has_passed(trial, tensors[0].device)
        )

    def _has_passed(self, trial: Trial, device: torch.device) -> bool:
        if (trial.kernel, device) in self._dropped:
            return False
        if (trial, device) in self._passed:
            return True
        if is_capturing(device):
            log_once(
                f"The Triton kernel {trial.kernel} cannot be checked while a CUDA graph is "
                f"captured. The {self._base.name} back end takes its place in the graph."
            )
            return False
        if (fault := trials.fault_of(trial, device)) is None:
            self._passed.add((trial, device))
            return True
        problem = f"The Triton kernel {trial.kernel} failed its check on {device}: {fault}."
        if self._strict:
            raise StateError(f"{problem} Pass backend='auto' to run without it.")
        self._dropped.add((trial.kernel, device))
        message = f"{problem} The {self._base.name} back end takes its place, which is slower."
        log_once(message)
        warnings.warn(message, stacklevel=2)
        return False


def _dtypes(*tensors: torch.Tensor) -> tuple[torch.dtype, ...]:
    return tuple(tensor.dtype for tensor in tensors)
