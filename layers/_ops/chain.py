"""A layer's products, one after the other, as nodes of the autograd graph.

Gradients between two nodes must be ordinary tensors. So where an activation's backward pass can
hand FP8 straight to the product before it, the two products share a node.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8._casts import Quantized
from parallel_state._torch_private import function_result, wanted_gradients, works_in_place

from .autocast import without_autocast
from .checks import refuse_second_derivative
from .projection import Needs, Parameters, Projection, Saved


class _Form(NamedTuple):
    """How an operand is made of tensors, which are all that autograd can save."""

    kind: str  # "tensor", "stack" or "quantized"
    size: int
    block: tuple[int, int] | None = None


_ONE_TENSOR = _Form("tensor", 1)
_PLAIN_SAVED = len(Saved._fields) - 2  # all but the two operands


class _Link(NamedTuple):
    """One product of a node."""

    projection: Projection
    needs: Needs
    heights: list[int]  # of the weight's parts
    start: int  # its parameters among the node's
    stop: int


def project(x: torch.Tensor, products: Sequence[tuple[Projection, Parameters]]) -> torch.Tensor:
    """Apply each projection in turn to the matrix `x`."""
    node: list[tuple[Projection, Parameters, Needs]] = []
    is_recorded = _needs_grad(x)
    for index, (projection, parameters) in enumerate(products):
        needs = Needs(
            input=is_recorded or _needs_grad(parameters.gamma, parameters.beta),
            weight=_needs_grad(*parameters.weight),
            bias=_needs_grad(parameters.bias),
        )
        is_recorded = needs.input or needs.weight or needs.bias
        node.append((projection, parameters, needs))
        if index == len(products) - 1 or not projection.takes_fp8_gradient(needs):
            x = _apply(node, x)
            node = []
    return x


def _apply(node: list[tuple[Projection, Parameters, Needs]], x: torch.Tensor) -> torch.Tensor:
    links: list[_Link] = []
    tensors: list[torch.Tensor | None] = []
    # The order in which their gradients are to arrive.
    for projection, parameters, needs in reversed(node):
        heights = [part.shape[0] for part in parameters.weight]
        start = len(tensors)
        tensors += _flat(*parameters)
        links.insert(0, _Link(projection, needs, heights, start, len(tensors)))
    return _Chain.apply(links, x, *tensors)


class _Chain(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: Any, links: list[_Link], x: torch.Tensor, *tensors: torch.Tensor | None
    ) -> torch.Tensor:
        y, saved = without_autocast(x, _forward, links, x, tensors)
        ctx.links = links
        ctx.is_given = [tensor is not None for tensor in tensors]
        ctx.forms, kept = _pack(saved)
        ctx.save_for_backward(*kept)
        return function_result(y)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        saved = _unpack(ctx.forms, ctx.saved_tensors)
        links = ctx.links
        may_prune = len(links) > 1 or links[0].projection.main_grad is not None
        if may_prune and not torch.compiler.is_compiling():
            links = _pruned(links, wanted_gradients(ctx), ctx.is_given)
        return None, *without_autocast(grad, _backward, links, grad.contiguous(), saved)


def _pruned(links: list[_Link], wanted: list[bool], is_given: list[bool]) -> list[_Link]:
    """Autograd cannot prune inside a node, and an unwanted product would still add to `main_grad`.

    Args:
        wanted: For the input, and then for each parameter that `is_given`.
    """
    wants_x, *of_given = wanted
    wants = [given and of_given.pop(0) for given in is_given]  # the last link's come first
    pruned = []
    for link in links:
        needs = link.needs
        if link.projection.main_grad is not None:
            wants_weight = any(wants[link.start : link.start + len(link.heights)])
            needs = needs._replace(weight=needs.weight and wants_weight)
        if link is not links[0] and not (wants_x or any(wants[link.stop :])):
            needs = needs._replace(input=False)
        pruned.append(link._replace(needs=needs))
    return pruned


def _forward(
    links: list[_Link], x: torch.Tensor, tensors: tuple[Any, ...]
) -> tuple[torch.Tensor, list[Saved]]:
    saved = []
    for link in links:
        *weight, bias, gamma, beta = tensors[link.start : link.stop]
        parameters = Parameters(tuple(weight), bias, gamma, beta)
        x, values = link.projection.forward(x, parameters, link.needs)
        saved.append(values)
    return x, saved


def _backward(links: list[_Link], grad: Any, saved: list[Saved]) -> list[torch.Tensor | None]:
    """The gradients of the input and of each product's parameters."""
    grads: list[torch.Tensor | None] = []
    for index in reversed(range(len(links))):
        link = links[index]
        values = saved[index]
        backend = link.projection.backend
        norm = link.projection.norm
        activation = link.projection.activation
        weight = bias = gamma = beta = None
        if grad is not None:  # otherwise nothing further back is wanted
            grad, weight, bias = link.projection.backward(grad, values, link.needs)
        if grad is not None and norm is not None:
            grad, gamma, beta = backend.norm_backward(
                grad, values.x, values.gamma, values.beta, norm, values.mean, values.rstd
            )
        elif grad is not None and activation is not None and index == 0:
            grad = backend.activation_backward(grad, values.x, activation, None)
        elif grad is not None and activation is not None:
            earlier = links[index - 1]
            grad = earlier.projection.fp8_gradient(grad, values.x, activation, earlier.needs)
        grads += _flat(_split(weight, link.heights), bias, gamma, beta)
    return [grad, *grads]


def _needs_grad(*tensors: torch.Tensor | None) -> bool:
    """Unlike `ctx.needs_input_grad`, it is false under `no_grad`, which needs no transposes."""
    if not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _split(whole: torch.Tensor | None, heights: list[int]) -> tuple[torch.Tensor | None, ...]:
    if whole is None or len(heights) == 1:
        return (whole,) * len(heights)
    return whole.split(heights)


def _flat(weight: tuple[Any, ...], *others: torch.Tensor | None) -> list[torch.Tensor | None]:
    """A product's `Parameters`, or their gradients, as autograd takes them."""
    return [*weight, *others]


def _pack(saved: list[Saved]) -> tuple[list[tuple[_Form, _Form]], list[Any]]:
    """The forms of each product's two operands, and all the tensors."""
    forms = []
    tensors: list[Any] = []
    for tokens, weight, *plain in saved:
        tokens_form, of_tokens = _take_apart(tokens)
        weight_form, of_weight = _take_apart(weight)
        forms.append((tokens_form, weight_form))
        tensors += [*of_tokens, *of_weight, *plain]
    return forms, tensors


def _unpack(forms: list[tuple[_Form, _Form]], tensors: tuple[Any, ...]) -> list[Saved]:
    saved = []
    for tokens_form, weight_form in forms:
        tokens, tensors = _put_together(tokens_form, tensors)
        weight, tensors = _put_together(weight_form, tensors)
        saved.append(Saved(tokens, weight, *tensors[:_PLAIN_SAVED]))
        tensors = tensors[_PLAIN_SAVED:]
    return saved


def _take_apart(operand: Any) -> tuple[_Form, tuple[Any, ...]]:
    if isinstance(operand, Quantized):
        return _Form("quantized", 2, operand.block), (operand.data, operand.scale_inv)
    if isinstance(operand, tuple):
        return _Form("stack", len(operand)), operand
    return _ONE_TENSOR, (operand,)


def _put_together(form: _Form, tensors: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The operand that `tensors` begin with, and the rest of them."""
    own = tuple(tensors[: form.size])
    rest = tensors[form.size :]
    if form.kind == "quantized":
        return Quantized(own[0], own[1], form.block), rest
    return (own if form.kind == "stack" else own[0]), rest
