"""One matrix product, forward and backward, with its norm or activation, casts and collectives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fp8._calls import Fp8Call
from fp8._casts import CastConfig, Quantized, Stack, converted

from .._backends import Backend, Norm, NormInputs, Operand, Weight, as_quantized, data_of
from .collectives import AsyncResult, all_gather, all_reduce_, own_part, reduce_scatter
from .gradients import MainGrad

_Matrix = TypeVar("_Matrix", bound=Operand | Weight)


class Parameters(NamedTuple):
    """The parameters of one product, or their gradients."""

    weight: Stack  # its parts, which are joined along the output features
    bias: torch.Tensor | None = None
    gamma: torch.Tensor | None = None
    beta: torch.Tensor | None = None


class NeedsGrad(NamedTuple):
    """Which gradients a product's backward pass must compute."""

    input: bool  # whether anything before the product needs one, its norm included
    weight: bool
    bias: bool


class SavedValues(NamedTuple):
    """What a product keeps for its backward pass. Anything that is not needed is None."""

    tokens: Operand | None  # this rank's alone: the backward pass gathers them again
    weight: Weight | None
    x: torch.Tensor | None  # the prologue's input
    gamma: torch.Tensor | None
    beta: torch.Tensor | None
    mean: torch.Tensor | None
    rstd: torch.Tensor | None


class _ProductInput(NamedTuple):
    """The input of a product, after its prologue, its cast and its all-gather."""

    whole: Operand  # to multiply now: the tokens of every rank that gathers
    kept: Operand  # for the backward pass: this rank's, laid out for a sum over them
    mean: torch.Tensor | None  # a norm's statistics
    rstd: torch.Tensor | None


@dataclass
class Projection:
    """`linear(prologue(x))` on a matrix of tokens. The prologue is a norm, an activation or none.

    The prologue is part of the operation so that it can write FP8 directly.
    """

    backend: Backend
    dtype: torch.dtype
    mode: str | None = None  # "column" or "row"; None without a group
    group: dist.ProcessGroup | None = None
    sequence_parallel: bool = False
    norm: Norm | None = None
    activation: str | None = None
    fp8: Fp8Call | None = None
    product: int = 0  # which of its layer's products this is
    main_grad: MainGrad | None = None

    def forward(
        self, x: torch.Tensor, parameters: Parameters, needs: NeedsGrad
    ) -> tuple[torch.Tensor, SavedValues]:
        tokens, kept_tokens, mean, rstd = self._tokens(x, parameters, columnwise=needs.weight)
        weight = self._weight(parameters.weight, columnwise=needs.input)
        if self.fp8 is not None and not isinstance(tokens, Quantized):
            self.fp8.observe(self.product, tokens, parameters.weight)

        bias = None if parameters.bias is None else parameters.bias.to(self.dtype)
        if self.mode == "row":
            partial = self.backend.output(tokens, weight, None, self.dtype)
            y = self._all_reduce_or_reduce_scatter(partial, overlap=False).wait()
            y = y if bias is None else y.add_(bias)
        else:
            y = self.backend.output(tokens, weight, bias, self.dtype)

        has_prologue = self.norm is not None or self.activation is not None
        return y, SavedValues(
            tokens=kept_tokens if needs.weight else None,
            weight=_by_columns(weight) if needs.input else None,
            x=x if has_prologue and needs.input else None,
            gamma=parameters.gamma,
            beta=parameters.beta,
            mean=mean,
            rstd=rstd,
        )

    def backward(
        self, grad: Operand, saved: SavedValues, needs: NeedsGrad
    ) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
        """The gradients of the prologue's result, the whole weight and the bias.

        Args:
            grad: The output's gradient. It is in FP8 already if it comes from `fp8_gradient`.
        """
        if self.mode == "row" and self.sequence_parallel:
            grad = _gathered(grad, self.group)
        kept = saved.tokens if needs.weight else None
        tokens = None if kept is None else AsyncResult(data_of(kept))
        if tokens is not None and self._input_group is not None:
            tokens = all_gather(tokens.result, self._input_group, overlap=True)

        operand = grad
        if not isinstance(grad, Quantized):
            operand = self._cast_gradient(lambda cast: self._quantize(grad, cast), needs)

        # The input gradient goes first, so that its collective runs during the weight gradient's
        # product.
        incoming = None
        if needs.input and saved.weight is not None:
            partial = self.backend.input_gradient(operand, saved.weight, self.dtype)
            incoming = AsyncResult(partial)
            if self.mode == "column":
                incoming = self._all_reduce_or_reduce_scatter(partial, overlap=True)
        grad_bias = data_of(grad).sum(0) if needs.bias else None
        grad_weight = None
        if kept is not None and tokens is not None:
            whole = _with_data(kept, tokens.wait())
            grad_weight = self._weight_gradient(_by_columns(operand), whole)
        return None if incoming is None else incoming.wait(), grad_weight, grad_bias

    def takes_fp8_gradient(self, needs: NeedsGrad) -> bool:
        """Whether the backward pass needs its gradient only in FP8. A bias sums it uncast."""
        return self._casts is not None and not needs.bias

    def fp8_gradient(
        self, grad: torch.Tensor, y: torch.Tensor, activation: str, needs: NeedsGrad
    ) -> Operand:
        """The cast gradient of this product's output `y`, from the gradient of `activation(y)`."""
        return self._cast_gradient(
            lambda cast: self.backend.activation_backward(grad, y, activation, cast), needs
        )

    @property
    def _casts(self) -> Fp8Call | None:
        return self.fp8 if self.fp8 is not None and self.fp8.casts else None

    @property
    def _input_group(self) -> dist.ProcessGroup | None:
        """The ranks whose tokens are gathered before the product."""
        return self.group if self.sequence_parallel and self.mode == "column" else None

    def _tokens(self, x: torch.Tensor, parameters: Parameters, columnwise: bool) -> _ProductInput:
        """The product's input. `columnwise` is whether the weight's gradient will need it too."""
        casts = self._casts
        group = self._input_group
        if casts is None:
            own, mean, rstd = self._prologue(x, parameters, None)
            return _ProductInput(_gathered(own, group), own, mean, rstd)

        cast = casts.input(self.product, group)
        # Blocks may span ranks, so the gather comes first.
        if cast.block is not None and group is not None:
            cast.columnwise = columnwise
            own, mean, rstd = self._prologue(x, parameters, None)
            whole = data_of(_gathered(own, group))
            tokens = self.backend.quantize(whole, cast)
            tokens = casts.finish(self.product, "input", cast, tokens, lambda: whole)
            kept = _by_columns(tokens)
            return _ProductInput(tokens, _with_data(kept, own_part(kept.data, group)), mean, rstd)

        # Ranks gather row-major data, so with a group the transpose is left until later.
        cast.columnwise = columnwise and group is None
        own, mean, rstd = self._prologue(x, parameters, cast)

        def uncast() -> torch.Tensor:
            return data_of(self._prologue(x, parameters, None)[0])

        own = casts.finish(self.product, "input", cast, as_quantized(own), uncast)
        return _ProductInput(_gathered(own, group), _by_columns(own), mean, rstd)

    def _prologue(
        self, x: torch.Tensor, parameters: Parameters, cast: CastConfig | None
    ) -> tuple[Operand, torch.Tensor | None, torch.Tensor | None]:
        if self.norm is not None and parameters.gamma is not None:
            inputs = NormInputs(x, parameters.gamma, parameters.beta, self.norm)
            return self.backend.norm(inputs, self.dtype, cast)
        if self.activation is not None:
            return self.backend.activation(x, self.activation, cast), None, None
        # Under sequence parallelism blocks are cast after a gather in this dtype. Rounding to it
        # here too gives every layout the same bytes.
        if cast is None or cast.block is not None:
            x = x.to(self.dtype)
        return self._quantize(x, cast), None, None

    def _weight(self, parts: Stack, columnwise: bool) -> Weight:
        if self._casts is not None:
            return self._casts.cast_weight(self.product, parts, columnwise, self.backend.quantize)
        if all(part.dtype == self.dtype for part in parts):
            return parts
        return (converted(parts, self.dtype),)

    def _quantize(self, x: torch.Tensor, cast: CastConfig | None) -> Operand:
        return x if cast is None else self.backend.quantize(x, cast)

    def _cast_gradient(
        self, compute: Callable[[CastConfig | None], Operand], needs: NeedsGrad
    ) -> Operand:
        """The result of `compute`, which is given the recipe's cast for a gradient, or None."""
        if (casts := self._casts) is None:
            return compute(None)

        def uncast() -> torch.Tensor:
            return data_of(compute(None))

        cast = casts.gradient(self.product, uncast)
        cast.columnwise = needs.weight
        return casts.finish(self.product, "gradient", cast, as_quantized(compute(cast)), uncast)

    def _weight_gradient(self, grad: Operand, tokens: Operand) -> torch.Tensor | None:
        if self.main_grad is None:
            return self.backend.weight_gradient(grad, tokens, self.dtype)
        return self.main_grad.add_product(self.backend, grad, tokens)

    def _all_reduce_or_reduce_scatter(self, partial: torch.Tensor, overlap: bool) -> AsyncResult:
        if self.group is None:
            return AsyncResult(partial)
        if self.sequence_parallel:
            return reduce_scatter(partial, self.group, overlap)
        return all_reduce_(partial, self.group, overlap)


def _by_columns(x: _Matrix) -> _Matrix | Quantized:
    """The copy of `x` for a product that sums down its columns, or `x` if it has none."""
    return x.columnwise if isinstance(x, Quantized) and x.columnwise is not None else x


def _gathered(x: Operand, group: dist.ProcessGroup | None) -> Operand:
    return x if group is None else _with_data(x, all_gather(data_of(x), group).wait())


def _with_data(x: Operand, data: torch.Tensor) -> Operand:
    return Quantized(data, x.scale_inv, x.block) if isinstance(x, Quantized) else data
