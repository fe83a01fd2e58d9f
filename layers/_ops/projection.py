"""One matrix product, forward and backward, with its prologue, FP8 casts and collectives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fp8._calls import Fp8Call
from fp8._casts import CastConfig, Quantized, Stack, converted

from .._backends import Backend, Norm, Operand, Weight
from .collectives import AsyncResult, all_gather, all_reduce_, own_part, reduce_scatter
from .gradients import MainGrad


class Parameters(NamedTuple):
    """The parameters of one product, or their gradients."""

    weight: tuple[Any, ...]  # its parts, which are joined along the output features
    bias: torch.Tensor | None = None
    gamma: torch.Tensor | None = None
    beta: torch.Tensor | None = None


class Needs(NamedTuple):
    """Which gradients a product's backward pass must give."""

    input: bool  # for anything before the product, its norm included
    weight: bool
    bias: bool


class Saved(NamedTuple):
    """What a product keeps for its backward pass. Anything that is not needed is None."""

    tokens: Any  # an `Operand` of this rank's tokens alone: the backward pass gathers them again
    weight: Any  # a `Weight`
    x: Any  # the prologue's input
    gamma: Any
    beta: torch.Tensor | None
    mean: torch.Tensor | None
    rstd: Any


class _Tokens(NamedTuple):
    """The result of a product's prologue."""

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
        self, x: torch.Tensor, parameters: Parameters, needs: Needs
    ) -> tuple[torch.Tensor, Saved]:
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
        return y, Saved(
            tokens=kept_tokens if needs.weight else None,
            weight=_by_columns(weight) if needs.input else None,
            x=x if has_prologue and needs.input else None,
            gamma=parameters.gamma,
            beta=parameters.beta,
            mean=mean,
            rstd=rstd,
        )

    def backward(
        self, grad: Any, saved: Saved, needs: Needs
    ) -> tuple[Any, torch.Tensor | None, torch.Tensor | None]:
        """The gradients of the prologue's result, the whole weight and the bias.

        Args:
            grad: Of the output. It is in FP8 already if it comes from `fp8_gradient`.
        """
        if self.mode == "row" and self.sequence_parallel and self.group is not None:
            grad = all_gather(grad, self.group).wait()
        tokens = AsyncResult(_data(saved.tokens))
        if needs.weight and self._input_group is not None:
            tokens = all_gather(tokens.result, self._input_group, overlap=True)

        operand = grad
        if self._casts is not None and not isinstance(grad, Quantized):
            operand = self._cast_gradient(lambda cast: self._quantize(grad, cast), needs)

        # The input gradient goes first, so that its collective runs during the weight gradient's
        # product.
        incoming = None
        if needs.input:
            partial = self.backend.input_gradient(operand, saved.weight, self.dtype)
            incoming = AsyncResult(partial)
            if self.mode == "column":
                incoming = self._all_reduce_or_reduce_scatter(partial, overlap=True)
        grad_bias = grad.sum(0) if needs.bias else None
        grad_weight = None
        if needs.weight:
            grad_weight = self._weight_gradient(
                _by_columns(operand), _with_data(saved.tokens, tokens.wait())
            )
        return None if incoming is None else incoming.wait(), grad_weight, grad_bias

    def takes_fp8_gradient(self, needs: Needs) -> bool:
        """Whether the backward pass needs its gradient in FP8 alone.

        A bias sums the values before their cast.
        """
        return self._casts is not None and not needs.bias

    def fp8_gradient(
        self, grad: torch.Tensor, y: torch.Tensor, activation: str, needs: Needs
    ) -> Quantized:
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

    def _tokens(self, x: torch.Tensor, parameters: Parameters, columnwise: bool) -> _Tokens:
        """Gather, and cast before or after that.

        `columnwise` is whether the weight's gradient will be needed.
        """
        casts = self._casts
        group = self._input_group
        if casts is None:
            own, mean, rstd = self._prologue(x, parameters, None)
            return _Tokens(_gathered(own, group), own, mean, rstd)

        cast = casts.input(self.product, group)
        # Blocks may span ranks, so the gather comes first.
        if cast.block is not None and group is not None:
            cast.columnwise = columnwise
            own, mean, rstd = self._prologue(x, parameters, None)
            whole = _gathered(own, group)
            tokens = casts.finish(
                self.product, "input", cast, self.backend.quantize(whole, cast), lambda: whole
            )
            kept = _by_columns(tokens)
            return _Tokens(tokens, _with_data(kept, own_part(kept.data, group)), mean, rstd)

        # Ranks exchange rows, which are transposed later.
        cast.columnwise = columnwise and group is None
        own, mean, rstd = self._prologue(x, parameters, cast)
        own = casts.finish(
            self.product, "input", cast, own, lambda: self._prologue(x, parameters, None)[0]
        )
        return _Tokens(_gathered(own, group), _by_columns(own), mean, rstd)

    def _prologue(
        self, x: torch.Tensor, parameters: Parameters, cast: CastConfig | None
    ) -> tuple[Any, Any, Any]:
        if self.norm is not None and parameters.gamma is not None:
            return self.backend.norm(
                x, parameters.gamma, parameters.beta, self.norm, self.dtype, cast
            )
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
        self, compute: Callable[[CastConfig | None], Any], needs: Needs
    ) -> Quantized:
        casts: Any = self._casts
        cast = casts.gradient(self.product, lambda: compute(None))
        cast.columnwise = needs.weight
        return casts.finish(self.product, "gradient", cast, compute(cast), lambda: compute(None))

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


def _by_columns(x: Any) -> Any:
    """An operand or a weight, for a product that sums down its columns."""
    return x.columnwise if isinstance(x, Quantized) and x.columnwise is not None else x


def _gathered(x: Any, group: dist.ProcessGroup | None) -> Any:
    return x if group is None else _with_data(x, all_gather(_data(x), group).wait())


def _data(x: Operand) -> torch.Tensor:
    return x.data if isinstance(x, Quantized) else x


def _with_data(x: Operand, data: torch.Tensor) -> Operand:
    return Quantized(data, x.scale_inv, x.block) if isinstance(x, Quantized) else data
