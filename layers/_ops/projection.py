"""One matrix product on one rank, forward and backward, with its norm or activation and casts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fp8._calls import Fp8Call
from fp8._casts import CastConfig, Quantized, Stack, converted

from .._backends import Backend, Norm, NormInputs, Operand, Weight, as_quantized, data_of
from .delayed_wgrad import Shard, WgradProduct
from .gradients import MainGrad

_Matrix = TypeVar("_Matrix", bound=Operand | Weight)
Prologue = tuple[Operand, torch.Tensor | None, torch.Tensor | None]  # with a norm's mean and rstd
# Those of the prologue's result, the whole weight and the bias.
Gradients = tuple[torch.Tensor | None, torch.Tensor | WgradProduct | None, torch.Tensor | None]


class Parameters(NamedTuple):
    """The parameters of one product."""

    weight: Stack  # its parts, which are joined along the output features
    bias: torch.Tensor | None = None
    gamma: torch.Tensor | None = None
    beta: torch.Tensor | None = None


class NeedsGrad(NamedTuple):
    """Which gradients a product's backward pass must compute."""

    input: bool  # whether anything before the product needs one, its norm included
    weight: bool
    bias: bool
    is_weight_delayed: bool  # the pass then gives a `WgradProduct` in that gradient's place


@dataclass
class Projection:
    """`linear(prologue(x))` on a matrix of tokens. The prologue is a norm, an activation or none.

    The prologue is part of the operation so that it can write FP8 directly.

    Attributes:
        product: Which of its layer's products this is.
    """

    backend: Backend
    dtype: torch.dtype
    norm: Norm | None = None
    activation: str | None = None
    fp8: Fp8Call | None = None
    product: int = 0
    main_grad: MainGrad | None = None

    def __post_init__(self) -> None:
        self._casts = self.fp8 if self.fp8 is not None and self.fp8.casts else None

    def forward(
        self, x: torch.Tensor, parameters: Parameters, needs: NeedsGrad
    ) -> tuple[torch.Tensor, Prologue, Weight]:
        """The output, and the tokens and the weight as the backward pass will take them."""
        tokens, mean, rstd = self._tokens(x, parameters, needs.weight, None)
        weight, bias = self._weight_and_bias(parameters, tokens, needs.input)
        y = self._output(weight, bias, tokens)
        return y, (by_columns(tokens), mean, rstd), by_columns(weight)

    def backward(
        self, grad: Operand, tokens: Operand | None, weight: Weight | None, needs: NeedsGrad
    ) -> Gradients:
        """The gradients. The weight's needs the `tokens`, and the input's needs the `weight`.

        Args:
            grad: The output's gradient. It may be in FP8 already, unless the bias needs it.
        """
        grad_bias = data_of(grad).sum(0) if needs.bias else None
        if self._casts is not None and not isinstance(grad, Quantized):
            grad = self.cast_gradient(partial(self._quantize, grad), needs.weight)
        grad_x = None if weight is None else self._input_gradient(weight, grad)
        if tokens is None:
            return grad_x, None, grad_bias
        if not needs.is_weight_delayed:
            return grad_x, self._weight_gradient(by_columns(grad), tokens), grad_bias
        shards = Shard(by_columns(grad), None), Shard(tokens, None)
        return grad_x, WgradProduct(self._weight_gradient, *shards), grad_bias

    def cast_gradient(
        self,
        compute: Callable[[CastConfig | None], Operand],
        columnwise: bool,
        group: dist.ProcessGroup | None = None,
    ) -> Operand:
        """The output's gradient from `compute`, which is given the recipe's cast for it, or None.

        Args:
            columnwise: Whether the weight's gradient will need it.
            group: The ranks that will gather the result, and so need one scale.
        """
        if (casts := self._casts) is None:
            return compute(None)

        def uncast() -> torch.Tensor:
            return data_of(compute(None))

        cast = casts.gradient(self.product, uncast, group)
        cast.columnwise = columnwise
        return casts.finish(self.product, "gradient", cast, as_quantized(compute(cast)), uncast)

    # The three products

    def _output(self, weight: Weight, bias: torch.Tensor | None, tokens: Operand) -> torch.Tensor:
        return self.backend.output(tokens, weight, bias, self.dtype)

    def _input_gradient(self, weight: Weight, grad: Operand) -> torch.Tensor:
        return self.backend.input_gradient(grad, weight, self.dtype)

    def _weight_gradient(self, grad: Operand, tokens: Operand) -> torch.Tensor | None:
        if self.main_grad is None:
            return self.backend.weight_gradient(grad, tokens, self.dtype)
        return self.main_grad.add_product(self.backend, grad, tokens)

    # Their operands

    def _tokens(
        self,
        x: torch.Tensor,
        parameters: Parameters,
        columnwise: bool,
        group: dist.ProcessGroup | None,
    ) -> Prologue:
        """The product's input. `columnwise` and `group` are as for `cast_gradient`."""
        if (casts := self._casts) is None:
            return self._prologue(x, parameters, None)
        cast = casts.input(self.product, group)
        cast.columnwise = columnwise
        tokens, mean, rstd = self._prologue(x, parameters, cast)

        def uncast() -> torch.Tensor:
            return data_of(self._prologue(x, parameters, None)[0])

        return casts.finish(self.product, "input", cast, as_quantized(tokens), uncast), mean, rstd

    def _prologue(
        self, x: torch.Tensor, parameters: Parameters, cast: CastConfig | None
    ) -> Prologue:
        if self.norm is not None and parameters.gamma is not None:
            inputs = NormInputs(x, parameters.gamma, parameters.beta, self.norm)
            return self.backend.norm(inputs, self.dtype, cast)
        if self.activation is not None:
            return self.backend.activation(x, self.activation, cast), None, None
        # Under sequence parallelism blocks are cast after a gather in this dtype. Rounding to it
        # here too gives every layout the same bytes.
        if x.dtype != self.dtype and (cast is None or cast.block is not None):
            x = x.to(self.dtype)
        return x if cast is None else self.backend.quantize(x, cast), None, None

    def _weight_and_bias(
        self, parameters: Parameters, tokens: Operand, columnwise: bool
    ) -> tuple[Weight, torch.Tensor | None]:
        """The two as they are multiplied and added. A calibration gets to see the `tokens`."""
        parts, bias, _, _ = parameters
        if bias is not None and bias.dtype != self.dtype:
            bias = bias.to(self.dtype)
        if self._casts is not None:
            quantize = self.backend.quantize
            return self._casts.cast_weight(self.product, parts, columnwise, quantize), bias
        if self.fp8 is not None:
            self.fp8.observe(self.product, data_of(tokens), parts)
        return self._in_dtype(parts), bias

    def _in_dtype(self, parts: Stack) -> Stack:
        for part in parts:
            if part.dtype != self.dtype:
                return (converted(parts, self.dtype),)
        return parts

    def _quantize(self, x: torch.Tensor, cast: CastConfig | None) -> Operand:
        return x if cast is None else self.backend.quantize(x, cast)


def by_columns(x: _Matrix) -> _Matrix | Quantized:
    """The copy of `x` for a product that sums down its columns, or `x` if it has none."""
    return x.columnwise if isinstance(x, Quantized) and x.columnwise is not None else x
