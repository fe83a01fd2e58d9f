"""Transformer Engine's kernels, called as its own modules call them."""

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.pytorch.constants import TE_DType
from transformer_engine.pytorch.cpp_extensions.gemm import get_cublas_workspace

from fp8._casts import CastConfig, Quantized, Stack, as_stack
from parallel_state._log import log_once
from parallel_state._torch_private import allows_tf32, chooses_cudnn

from ..interface import AttentionOptions, Normed, NormInputs, Operand, Weight, as_quantized, data_of
from ..native import Backend
from ..vendor import FLOATS, HALVES, dense, is_dense, is_supported, on_input_device, shared_dtype
from . import attention, casts

_SM_MARGIN = 0
# ReLU is left out: TE's turns a NaN into zero, which would hide an overflow in the product before.
_ACTIVATIONS = ("gelu", "silu", "geglu", "swiglu")


class TeBackend(Backend):
    """Runs Transformer Engine's kernels, and torch's for whatever TE has none."""

    name = "te"

    def __init__(self) -> None:
        # AMD's GPUs use other FP8 types than ours.
        self._has_fp8 = torch.version.hip is None and te.is_fp8_available()

    @on_input_device
    def quantize(self, x: torch.Tensor | Stack, cast: CastConfig) -> Quantized:
        parts = as_stack(x)
        if not (self._can_cast(cast) and is_supported(*parts)):
            return super().quantize(x, cast)
        if cast.scale is None:
            return casts.cast_with_own_scale(parts, cast)
        delayed = casts.DelayedCast(cast, cast.scale)
        return delayed.finish(*(tex.quantize(dense(part), delayed.quantizer) for part in parts))

    @on_input_device
    def norm(self, inputs: NormInputs, dtype: torch.dtype, cast: CastConfig | None) -> Normed:
        x, gamma, beta, norm = inputs
        if not is_supported(x, gamma):
            return super().norm(inputs, dtype, cast)
        working = shared_dtype(x.dtype, gamma.dtype, dtype)
        fused = self._fused_cast(cast)
        operands = [dense(operand, working) for operand in (x, gamma, beta) if operand is not None]
        kernel = tex.rmsnorm_fwd if beta is None else tex.layernorm_fwd
        y, mean, rstd = kernel(
            *operands,
            norm.eps,
            None,
            fused and fused.quantizer,
            TE_DType[dtype],
            _SM_MARGIN,
            norm.zero_centered,
        )
        return fused.finish(y) if fused else self._cast(y, cast), mean, rstd

    @on_input_device
    def norm_backward(
        self, grad: torch.Tensor, inputs: NormInputs, mean: torch.Tensor | None, rstd: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        x, gamma, beta, norm = inputs
        if not is_supported(x, gamma):
            return super().norm_backward(grad, inputs, mean, rstd)
        working = shared_dtype(x.dtype, gamma.dtype, grad.dtype)
        grad, x, gamma = (dense(operand, working) for operand in (grad, x, gamma))
        if beta is None:
            grad_x, grad_gamma = tex.rmsnorm_bwd(
                grad, x, rstd, gamma, _SM_MARGIN, norm.zero_centered
            )
            return grad_x, grad_gamma, None
        return tuple(tex.layernorm_bwd(grad, x, mean, rstd, gamma, _SM_MARGIN, norm.zero_centered))

    def has_fused_norm(self, inputs: NormInputs, dtype: torch.dtype) -> bool:
        return inputs.x.dtype == inputs.gamma.dtype == dtype

    @on_input_device
    def activation(self, x: torch.Tensor, kind: str, cast: CastConfig | None) -> Operand:
        if kind not in _ACTIVATIONS or not is_supported(x):
            return super().activation(x, kind, cast)
        fused = self._fused_cast(cast)
        y = getattr(tex, kind)(dense(x), fused and fused.quantizer)
        return fused.finish(y) if fused else self._cast(y, cast)

    @on_input_device
    def activation_backward(
        self, grad: torch.Tensor, x: torch.Tensor, kind: str, cast: CastConfig | None
    ) -> Operand:
        if kind not in _ACTIVATIONS or not is_supported(x):
            return super().activation_backward(grad, x, kind, cast)
        return self._cast(getattr(tex, f"d{kind}")(dense(grad, x.dtype), dense(x), None), cast)

    def has_fused_activation(self, kind: str) -> bool:
        return kind in _ACTIVATIONS or super().has_fused_activation(kind)

    @on_input_device
    def output(
        self,
        x: Operand,
        weight: Weight,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        matrix = _one_matrix(weight)
        if matrix is None or not self._can_multiply(matrix, x, dtype):
            return super().output(x, weight, bias, dtype, out)
        shape = x.shape[0], matrix.shape[0]
        if bias is None:
            return _gemm(matrix, x, "TN", shape, dtype, out)
        # Beside FP8 operands, cuBLAS takes a bias in 16 bits only.
        if isinstance(x, Quantized) and (dtype not in HALVES or casts.is_padded(shape[1])):
            return _gemm(matrix, x, "TN", shape, dtype, out).add_(bias)
        return _gemm(matrix, x, "TN", shape, dtype, out, bias=dense(bias))

    @on_input_device
    def input_gradient(
        self, grad: Operand, weight: Weight, dtype: torch.dtype, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        matrix = _one_matrix(weight)
        if matrix is None or not self._can_multiply(matrix, grad, dtype):
            return super().input_gradient(grad, weight, dtype, out)
        return _gemm(matrix, grad, "NN", (grad.shape[0], matrix.shape[1]), dtype, out)

    @on_input_device
    def weight_gradient(self, grad: Operand, x: Operand, dtype: torch.dtype) -> torch.Tensor:
        if not self._can_multiply(x, grad, dtype):
            return super().weight_gradient(grad, x, dtype)
        return _gemm(x, grad, "NT", (grad.shape[1], x.shape[1]), dtype)

    @on_input_device
    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        shape = grad.shape[1], x.shape[1]
        if not self._can_multiply(x, grad, total.dtype):
            super().accumulate_weight_gradient(grad, x, total)
        elif _can_write(total, x):
            _gemm(x, grad, "NT", shape, total.dtype, total, accumulate=True)
        else:
            total.add_(_gemm(x, grad, "NT", shape, torch.float32))

    @on_input_device
    def attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        # TE would run the same kernel, after a copy of each input and much work on the host.
        if chooses_cudnn(q, k, v, options.causal, options.dropout):
            return super().attention(q, k, v, options)
        if not attention.is_fused_for(q, k, v):
            log_once(attention.FALLBACK_MESSAGE)
            return super().attention(q, k, v, options)
        # The backward pass needs no guard: autograd makes the device current for it.
        return attention.attend(q, k, v, options)

    def _fused_cast(self, cast: CastConfig | None) -> casts.DelayedCast | None:
        """The cast that a kernel can fuse, or None. Only a delayed scale is known early enough."""
        if cast is not None and cast.scale is not None and self._can_cast(cast):
            return casts.DelayedCast(cast, cast.scale)
        return None

    def _can_cast(self, cast: CastConfig) -> bool:
        return self._has_fp8 and cast.block is None and cast.tiles is None

    def _can_multiply(self, a: Operand, b: Operand, dtype: torch.dtype) -> bool:
        if not (data_of(a).numel() and data_of(b).numel()) or dtype not in FLOATS:
            return False
        if isinstance(a, Quantized):
            return self._has_fp8 and a.block is None and as_quantized(b).block is None
        if a.dtype != data_of(b).dtype or dtype not in (a.dtype, torch.float32):
            return False
        # TE always multiplies float32 as TF32, which is the user's to allow.
        return a.dtype in HALVES or (a.dtype == torch.float32 and allows_tf32())


def _one_matrix(weight: Weight) -> Operand | None:
    """The weight as one matrix, or None if it is in parts: TE cannot write part of a result."""
    if isinstance(weight, Quantized):
        return weight
    return weight[0] if len(weight) == 1 else None


def _can_write(out: torch.Tensor, operand: Operand) -> bool:
    """Whether TE can write a product of such an `operand` into `out`."""
    return is_dense(out) and not (isinstance(operand, Quantized) and casts.is_padded(*out.shape))


def _gemm(
    a: Operand,
    b: Operand,
    layout: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    out: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    accumulate: bool = False,
) -> torch.Tensor:
    """`b @ a`, trimmed to `shape`. Each is transposed if its letter in `layout` (a, b) is T.

    This is what `general_gemm` calls, whose checks for other formats take longer than the launch.
    """
    if out is not None and not _can_write(out, a):
        return out.copy_(_gemm(a, b, layout, shape, dtype, None, bias))
    workspace = get_cublas_workspace(data_of(a).device.index, False, False)
    transposes_a, transposes_b = layout[0] == "T", layout[1] == "T"
    if isinstance(a, Quantized):
        a = casts.operand(a, dtype, by_rows=transposes_a)
        b = casts.operand(as_quantized(b), dtype, by_rows=not transposes_b)
    else:
        a, b = dense(a), dense(data_of(b))
    is_backward = layout != "TN"  # where TE, too, gives up fast accumulation
    y = tex.generic_gemm(
        *(a, transposes_a, b, transposes_b),
        *(out, None, TE_DType[dtype]),  # with no quantizer
        *(bias, TE_DType[torch.bfloat16 if bias is None else bias.dtype]),
        *(False, None),  # no GELU
        *(is_backward, workspace, workspace.shape[0], accumulate, is_backward),
    )[0]
    if y.shape == shape:
        return y
    rows, columns = shape
    return y[:rows, :columns].clone(memory_format=torch.contiguous_format)
