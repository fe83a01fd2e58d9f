"""A layer's products, one after the other, as one node of the autograd graph.

Gradients between two nodes must be ordinary tensors. Inside one, an activation's backward pass can hand FP8
straight to the product before it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fp8._cast import Quantized
from parallel_state._torch_private import function_result

from .checks import refuse_second_derivative
from .projection import Needs, Parameters, Projection, Saved

_T = TypeVar("_T")


class _Link(NamedTuple):
    projection: Projection
    needs: Needs
    heights: list[int]  # of the weight's parts


def project(x: torch.Tensor, products: Sequence[tuple[Projection, Parameters]]) -> torch.Tensor:
    """Apply each projection in turn to the matrix `x`."""
    links = []
    tensors: list[torch.Tensor | None] = []  # the last product's first, so that gradients arrive in that order
    is_recorded = _needs_grad(x)
    for projection, parameters in products:
        needs = Needs(
            input=is_recorded or _needs_grad(parameters.gamma, parameters.beta),
            weight=_needs_grad(*parameters.weight),
            bias=_needs_grad(parameters.bias),
        )
        is_recorded = needs.input or needs.weight or needs.bias
        links.append(_Link(projection, needs, [part.shape[0] for part in parameters.weight]))
        tensors = _flatten(parameters) + tensors
    return _Chain.apply(links, x, *tensors)


def is_autocast_on(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, links: list[_Link], x: torch.Tensor, *tensors: torch.Tensor | None) -> torch.Tensor:
        y, saved = _without_autocast(x, _forward, links, x, tensors)
        kept: list[torch.Tensor | None] = []
        ctx.links = links
        ctx.layout = [[_keep(value, kept) for value in values] for values in saved]
        ctx.save_for_backward(*kept)
        return function_result(y)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        kept = ctx.saved_tensors
        saved = [Saved(*[_restore(place, kept) for place in places]) for places in ctx.layout]
        return None, *_without_autocast(grad, _backward, ctx.links, grad.contiguous(), saved)


def _forward(links: list[_Link], x: torch.Tensor, tensors: tuple[Any, ...]) -> tuple[torch.Tensor, list[Saved]]:
    saved = []
    for link in links:
        count = len(link.heights) + 3
        *weight, bias, gamma, beta = tensors[-count:]
        tensors = tensors[:-count]
        parameters = Parameters(tuple(weight), bias, gamma, beta)
        x, values = link.projection.forward(x, parameters, link.needs)
        saved.append(values)
    return x, saved


def _backward(links: list[_Link], grad: Any, saved: list[Saved]) -> list[torch.Tensor | None]:
    """The gradients of the input and of each product's parameters."""
    grads: list[torch.Tensor | None] = []
    for index in reversed(range(len(links))):
        (projection, needs, heights), values = links[index], saved[index]
        weight = bias = gamma = beta = None
        if grad is not None:  # otherwise all that is left is frozen
            grad, weight, bias = projection.backward(grad, values, needs)
        if grad is not None and projection.norm is not None:
            grad, gamma, beta = projection.backend.norm_backward(
                grad, values.x, values.gamma, values.beta, projection.norm, values.mean, values.rstd
            )
        elif grad is not None and projection.activation is not None:
            earlier = links[index - 1]
            grad = earlier.projection.output_gradient(grad, values.x, projection.activation, earlier.needs)
        grads += _flatten(Parameters(_split(weight, heights), bias, gamma, beta))
    return [grad, *grads]


def _needs_grad(*tensors: torch.Tensor | None) -> bool:
    """Unlike `ctx.needs_input_grad`, it is false under `no_grad`, where no transposed copy should be written."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _flatten(parameters: Parameters) -> list[torch.Tensor | None]:
    return [*parameters.weight, parameters.bias, parameters.gamma, parameters.beta]


def _split(whole: torch.Tensor | None, heights: list[int]) -> tuple[torch.Tensor | None, ...]:
    if whole is None or len(heights) == 1:
        return (whole,) * len(heights)
    return whole.split(heights)


class _Place(NamedTuple):
    """Where a saved value lies among the saved tensors."""

    kind: str
    start: int
    stop: int
    block: tuple[int, int] | None = None


def _keep(value: Any, kept: list[torch.Tensor | None]) -> _Place:
    """Add the tensors of `value` to `kept`. Checkpoints and offloading see only what `save_for_backward` gets."""
    start = len(kept)
    if isinstance(value, Quantized):
        kept.extend([value.data, value.scale_inv])
        return _Place("quantized", start, len(kept), value.block)
    if isinstance(value, tuple):
        kept.extend(value)
        return _Place("stack", start, len(kept))
    kept.append(value)
    return _Place("tensor", start, len(kept))


def _restore(place: _Place, kept: Sequence[Any]) -> Any:
    tensors = tuple(kept[place.start : place.stop])
    if place.kind == "quantized":
        return Quantized(tensors[0], tensors[1], place.block)
    return tensors if place.kind == "stack" else tensors[0]


def _without_autocast(x: torch.Tensor, function: Callable[..., _T], *args: Any) -> _T:
    """The projections have settled the dtypes, and autocast would round emulated FP8's float32 sums."""
    if not is_autocast_on(x):
        return function(*args)
    with torch.autocast(x.device.type, enabled=False):
        return function(*args)
