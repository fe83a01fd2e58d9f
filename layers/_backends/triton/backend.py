"""The Triton back end: which calls go to our kernels, once those have passed their trials."""

import warnings
from typing import Any

import torch

from fp8._casts import CastConfig, CastKind, Quantized, Stack, as_stack
from parallel_state import StateError
from parallel_state._log import log_once
from parallel_state._torch_private import are_plain_tensors, is_capturing

from ..interface import (
    CrossEntropyRows,
    Normed,
    NormInputs,
    Operand,
    RowDropout,
    Slots,
    SoftmaxSums,
    TensorFunction,
)
from ..native import Backend
from ..vendor import is_supported
from . import kernels, trials
from .trials import Trial

_TrialFields = tuple[Any, ...]  # a `Trial`'s first ones, as a plain tuple, which is quicker to make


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
        self._passed: set[tuple[_TrialFields, torch.device]] = set()
        self._dropped: set[tuple[str, torch.device]] = set()
        # We have no kernels for these.
        self.output = base.output  # type: ignore[method-assign]
        self.input_gradient = base.input_gradient  # type: ignore[method-assign]
        self.attention = base.attention  # type: ignore[method-assign]

    def quantize(self, x: torch.Tensor | Stack, cast: CastConfig) -> Quantized:
        parts = as_stack(x)
        dtypes = (parts[0].dtype,) * len(parts)
        is_one_dtype = len(parts) == 1 or _dtypes(*parts) == dtypes
        if is_one_dtype and self._can_run(("quantize", dtypes, cast.kind()), *parts):
            return kernels.quantize(parts, cast)
        return self._base.quantize(x, cast)

    def norm(self, inputs: NormInputs, dtype: torch.dtype, cast: CastConfig | None) -> Normed:
        if cast is not None or not self._base.has_fused_norm(inputs, dtype):
            x, gamma, beta, norm = inputs
            dtypes = x.dtype, gamma.dtype, dtype
            trial = "norm", dtypes, cast and cast.kind(), beta is not None, norm.zero_centered
            if self._can_run(trial, x, gamma):
                return kernels.norm(inputs, dtype, cast)
        return self._base.norm(inputs, dtype, cast)

    def norm_backward(
        self, grad: torch.Tensor, inputs: NormInputs, mean: torch.Tensor | None, rstd: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        if not self._base.has_fused_norm(inputs, grad.dtype):
            x, gamma, beta, norm = inputs
            dtypes = _dtypes(x, gamma, grad)
            trial = "norm_backward", dtypes, None, beta is not None, norm.zero_centered
            if self._can_run(trial, x, gamma, grad):
                return kernels.norm_backward(grad, inputs, mean, rstd)
        return self._base.norm_backward(grad, inputs, mean, rstd)

    def activation(self, x: torch.Tensor, kind: str, cast: CastConfig | None) -> Operand:
        if cast is not None or not self._base.has_fused_activation(kind):
            trial = "activation", (x.dtype,), cast and cast.kind(), False, False, kind
            if self._can_run(trial, x):
                return kernels.activation(x, kind, cast)
        return self._base.activation(x, kind, cast)

    def activation_backward(
        self, grad: torch.Tensor, x: torch.Tensor, kind: str, cast: CastConfig | None
    ) -> Operand:
        if cast is not None or not self._base.has_fused_activation(kind):
            trial = "activation_backward", (x.dtype,), cast and cast.kind(), False, False, kind
            if self._can_run(trial, x, grad):
                return kernels.activation_backward(grad, x, kind, cast)
        return self._base.activation_backward(grad, x, kind, cast)

    def weight_gradient(self, grad: Operand, x: Operand, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(grad, Quantized) and isinstance(x, Quantized):
            grad, x = self._column_major(grad), self._column_major(x)
        return self._base.weight_gradient(grad, x, dtype)

    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        if isinstance(grad, Quantized) and isinstance(x, Quantized):
            grad, x = self._column_major(grad), self._column_major(x)
        self._base.accumulate_weight_gradient(grad, x, total)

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

    def sum_slots(
        self, rows: torch.Tensor, slots: Slots, weights: torch.Tensor | None
    ) -> torch.Tensor:
        if self._can_sum_slots(slots, rows, *(() if weights is None else (weights,))):
            return kernels.sum_slots(rows, slots, weights)
        return self._base.sum_slots(rows, slots, weights)

    def sum_slots_backward(
        self, grad: torch.Tensor, rows: torch.Tensor, slots: Slots, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._can_sum_slots(slots, rows, weights) and are_plain_tensors(grad):
            return kernels.sum_slots_backward(grad, rows, slots, weights)
        return self._base.sum_slots_backward(grad, rows, slots, weights)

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

    def _can_sum_slots(self, slots: Slots, *operands: torch.Tensor) -> bool:
        trial = Trial("sum_slots", _dtypes(*operands), size=slots.row_of_slot.shape[1])
        return self._can_run(trial, *operands)

    def _column_major(self, x: Quantized) -> Quantized:
        """`x` in column-major order, which it lacks after a gather. Torch transposes FP8 slowly."""
        if x.data.stride()[0] == 1 or not are_plain_tensors(x.data):
            return x
        return kernels.column_major(x) if self._has_passed(("transpose",), x.data.device) else x

    def _can_run(self, trial: _TrialFields, *tensors: torch.Tensor) -> bool:
        return (
            are_plain_tensors(*tensors)
            and is_supported(*tensors)
            and self._has_passed(trial, tensors[0].device)
        )

    def _has_passed(self, fields: _TrialFields, device: torch.device) -> bool:
        if self._dropped and (fields[0], device) in self._dropped:
            return False
        if (fields, device) in self._passed:
            return True
        trial = Trial(*fields)
        trial = trial._replace(cast=trial.cast and CastKind(*trial.cast))
        if is_capturing(device):
            log_once(
                f"The Triton kernel {trial.kernel} cannot be checked while a CUDA graph is "
                f"captured. The {self._base.name} back end takes its place in the graph."
            )
            return False
        if (fault := trials.fault_of(trial, device)) is None:
            self._passed.add((fields, device))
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
    return tuple([tensor.dtype for tensor in tensors])
