"""The kernels in plain torch. A vendor's back end overrides those that it has."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fp8._cast import Quantized, Quantizer, quantize
from fp8._matmul import matmul

Operand = torch.Tensor | Quantized
_aten = torch.ops.aten

# Each function with its derivative. GELU is the tanh form, as in Transformer Engine.
_GELU = partial(F.gelu, approximate="tanh"), lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh")
_RELU = F.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)
_SILU = F.silu, lambda grad, x: _aten.silu_backward(grad, x)
ACTIVATIONS: dict[str, tuple[Any, Any]] = {"gelu": _GELU, "relu": _RELU, "silu": _SILU, "geglu": _GELU, "swiglu": _SILU}
GATED = ("geglu", "swiglu")  # function(first half) * second half


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, or an RMSNorm if it is given no beta."""

    eps: float
    zero_centered: bool  # the stored weight is gamma - 1


class Backend:
    """Kernels on matrices whose rows are tokens. They keep nothing between calls and record no gradients.

    Where a kernel takes `cast`, a per-tensor quantizer, it returns its result in FP8 unless that is None.
    """

    name = "torch"

    def quantize(self, x: torch.Tensor, cast: Quantizer) -> Quantized:
        return quantize(x, cast)

    def norm(
        self,
        x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        cast: Quantizer | None,
    ) -> tuple[Operand, torch.Tensor | None, torch.Tensor]:
        """The result in `dtype`, with each row's mean (LayerNorm only) and reciprocal deviation."""
        x, gamma, beta = _in_working_precision(x, gamma, beta, norm)
        if beta is None:
            mean, rstd = None, x.square().mean(1, keepdim=True).add_(norm.eps).rsqrt_()
            y = (x * rstd).mul_(gamma)
        else:
            y, mean, rstd = torch.native_layer_norm(x, gamma.shape, gamma, beta, norm.eps)
        return self._cast(y.to(dtype), cast), mean, rstd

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
        """The gradients of x, gamma and beta."""
        x, gamma, beta = _in_working_precision(x, gamma, beta, norm)
        grad = grad.to(x.dtype)
        if beta is not None:
            return _aten.native_layer_norm_backward(grad, x, gamma.shape, mean, rstd, gamma, beta, [True] * 3)
        normed, weighted = x * rstd, grad * gamma
        grad_x = (weighted - normed * (weighted * normed).mean(1, keepdim=True)).mul_(rstd)
        return grad_x, (grad * normed).sum(0), None

    def activation(self, x: torch.Tensor, kind: str, cast: Quantizer | None) -> Operand:
        function = ACTIVATIONS[kind][0]
        if kind not in GATED:
            return self._cast(function(x), cast)
        gate, up = x.chunk(2, 1)
        return self._cast(function(gate) * up, cast)

    def activation_backward(self, grad: torch.Tensor, x: torch.Tensor, kind: str) -> torch.Tensor:
        function, derivative = ACTIVATIONS[kind]
        if kind not in GATED:
            return derivative(grad, x)
        gate, up = x.chunk(2, 1)
        return torch.cat([derivative(grad * up, gate), grad * function(gate)], 1)

    def output(self, x: Operand, weight: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """`x @ weight.T + bias`."""
        return _product(x, weight.t(), dtype, bias)

    def input_gradient(self, grad: Operand, weight: Operand, dtype: torch.dtype) -> torch.Tensor:
        """`grad @ weight`."""
        return _product(grad, weight, dtype)

    def weight_gradient(self, grad: Operand, x: Operand, dtype: torch.dtype) -> torch.Tensor:
        """`grad.T @ x`."""
        return _product(grad.t(), x, dtype)

    def accumulate_weight_gradient(self, grad: Operand, x: Operand, total: torch.Tensor) -> None:
        """`total += grad.T @ x`, without rounding the product to the operands' precision."""
        if isinstance(grad, Quantized) or isinstance(x, Quantized):
            total.add_(_product(grad.t(), x, total.dtype))
        elif total.is_cuda and total.dtype == torch.float32 and x.dtype.itemsize == 2:
            total.add_(torch.mm(grad.t(), x, out_dtype=torch.float32))
        else:
            total.addmm_(grad.t().to(total.dtype), x.to(total.dtype))

    def attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        allowed: torch.Tensor | None,
        causal: bool,
        dropout: float,
    ) -> torch.Tensor:
        """Differentiable attention on [sequence, batch, heads, head size]. There may be fewer K and V heads.

        `allowed` broadcasts to [batch, heads, queries, keys], and is None if `causal` is set.
        Under `causal`, the queries are the last of the keys' positions.
        """
        if causal and q.shape[0] != k.shape[0]:  # torch would take them for the first
            everything = torch.ones(q.shape[0], k.shape[0], dtype=torch.bool, device=q.device)
            allowed, causal = everything.tril(k.shape[0] - q.shape[0]), False
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, allowed, dropout, causal, enable_gqa=grouped).permute(2, 0, 1, 3)

    def _cast(self, x: torch.Tensor, cast: Quantizer | None) -> Operand:
        return x if cast is None else self.quantize(x, cast)


def _product(a: Any, b: Any, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
    if isinstance(a, Quantized):
        return matmul(a, b, dtype, bias)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def _in_working_precision(
    x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor | None, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Torch's LayerNorm kernel widens for itself. Our own arithmetic must be widened for it."""
    if beta is None or norm.zero_centered or x.dtype != gamma.dtype:
        wide = torch.promote_types(x.dtype, torch.float32)
        x, gamma, beta = x.to(wide), gamma.to(wide), None if beta is None else beta.to(wide)
    return x, gamma + 1 if norm.zero_centered else gamma, beta
