"""A layer's chain of matrix products, as one node of the autograd graph.

Gradients between two nodes must be ordinary tensors, whereas inside one an activation's backward
pass can hand FP8 straight to the product before it. Each node also costs the host about as much as
its kernels' launches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fp8._casts import Quantized, Stack
from parallel_state import StateError
from parallel_state._torch_private import (
    AutogradContext,
    apply_function,
    below_autograd_and_autocast,
    function_result,
    reshape_result,
    take_saved_tensors,
    wanted_gradients,
    wants_all_gradients,
    works_in_place,
)

from .._backends import NormInputs, Operand, Weight
from .autocast import without_autocast
from .checks import refuse_second_derivative
from .delayed_wgrad import WgradProduct, WgradQueue, can_wait, split_rows
from .projection import NeedsGrad, Parameters, Projection

_Tensors = list[torch.Tensor | None]
_NO_OPERAND = None, None


@dataclass(slots=True)
class _NodeProduct:
    """One of the node's matrix products.

    Attributes:
        heights: Those of the weight's parts.
        start: Where its parts, bias, gamma and beta begin among the node's tensors, from the end.
        given: How many of those are not None.
        delayed_weight: The parts, if their gradient waits in `queue`. The node does not get them.
    """

    projection: Projection
    needs: NeedsGrad
    heights: list[int]
    start: int
    given: int
    delayed_weight: Stack
    queue: WgradQueue | None


def project(
    x: torch.Tensor,
    products: Sequence[tuple[Projection, Parameters]],
    leading: Sequence[int] | None = None,
    queue: WgradQueue | None = None,
) -> torch.Tensor:
    """Apply each projection in turn to `x`, which is [..., features].

    Args:
        leading: The result's shape without its last dimension, unless it is to be a matrix.
        queue: With one, the backward pass leaves the weights' gradients to it.
    """
    # Unlike `ctx.needs_input_grad`, these needs are false under `no_grad`, which saves transposes.
    records = torch.is_grad_enabled()
    has_gradient = records and x.requires_grad
    chain = []
    tensors: _Tensors = []
    anchor = None
    for projection, (weight, bias, gamma, beta) in products:
        trains = records and _any_trains(weight)
        delayed: Stack = ()
        if queue is not None and trains and can_wait(weight):
            anchor, delayed = queue.anchor, weight
        needs = NeedsGrad(
            has_gradient or (records and _any_trains((gamma, beta))),
            trains,
            records and bias is not None and bias.requires_grad,
            bool(delayed),
        )
        has_gradient = any(needs)
        heights = [part.shape[0] for part in weight]
        given = len(weight) + (bias is not None) + (gamma is not None) + (beta is not None)
        # The last product's parameters come first, so that their gradients arrive first.
        tensors[:0] = *([None] * len(weight) if delayed else weight), bias, gamma, beta
        chain.append(_NodeProduct(projection, needs, heights, -len(tensors), given, delayed, queue))
    if leading is None or not torch.compiler.is_compiling():
        return apply_function(_Chain, (chain, leading), anchor, x, *tensors)
    y = _Chain.apply((chain, None), anchor, x, *tensors)  # a view, which may not be changed
    return reshape_result(y, (*leading, y.shape[1]))


class _Chain(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext,
        settings: tuple[list[_NodeProduct], Sequence[int] | None],
        anchor: torch.Tensor | None,
        x: torch.Tensor,
        *tensors: Any,
    ) -> torch.Tensor:
        chain, leading = settings
        ctx.chain, ctx.shape = chain, x.shape
        layouts = []
        saved: _Tensors = []
        with below_autograd_and_autocast(x, *tensors) or without_autocast(x):
            x = _as_matrix(x)
            for product in chain:
                projection, needs = product.projection, product.needs
                others = product.start + len(product.heights)
                bias, gamma, beta = tensors[others], tensors[others + 1], tensors[others + 2]
                parts = product.delayed_weight or tensors[product.start : others]
                parameters = Parameters(parts, bias, gamma, beta)
                y, (tokens, mean, rstd), weight = projection.forward(x, parameters, needs)
                has_prologue = projection.norm is not None or projection.activation is not None
                start = len(saved)
                saved += x if has_prologue and needs.input else None, gamma, beta, mean, rstd
                blocks = _save(tokens, needs.weight, saved), _save(weight, needs.input, saved)
                layouts.append((start, *blocks))
                x = y
            ctx.layouts = layouts
            ctx.save_for_backward(*saved)
            # Detached for `reshape_result`'s reason, which takes longer.
            return function_result(x) if leading is None else x.view(*leading, x.shape[1]).detach()

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        chain, saved = ctx.chain, take_saved_tensors(ctx)
        if wants_all_gradients():
            needs = [product.needs for product in chain]
        else:
            needs = _pruned(chain, wanted_gradients(ctx))
        grads: _Tensors = []
        with below_autograd_and_autocast(grad, *saved) or without_autocast(grad):
            incoming: Any = _as_matrix(grad.contiguous())
            for index in reversed(range(len(chain))):
                product = chain[index]
                if incoming is None:  # nothing further back is wanted
                    grads += [None] * (len(product.heights) + 3)
                    continue
                earlier = (chain[index - 1].projection, needs[index - 1]) if index else None
                values = _pop_saved(ctx.layouts[index], saved, needs[index])
                incoming, own = _backward(product, incoming, needs[index], earlier, *values)
                grads += own
            grad_x = None if incoming is None else incoming.view(*ctx.shape)
        return None, None, grad_x, *grads


def _backward(
    product: _NodeProduct,
    grad: Operand,
    needs: NeedsGrad,
    earlier: tuple[Projection, NeedsGrad] | None,
    tokens: Operand | None,
    weight: Weight | None,
    prologue: Sequence[Any],
) -> tuple[Operand | None, _Tensors]:
    """The gradients of one product's input and parameters. An `earlier` product may take FP8."""
    projection = product.projection
    grad_x: Operand | None
    grad_x, grad_weight, grad_bias = projection.backward(grad, tokens, weight, needs)
    if isinstance(grad_weight, WgradProduct):
        if product.queue is not None:
            product.queue.add(grad_weight, product.delayed_weight)
        grad_weight = None

    backend = projection.backend
    x, gamma, beta, mean, rstd = prologue
    grad_gamma = grad_beta = None
    if grad_x is not None and projection.norm is not None:
        inputs = NormInputs(x, gamma, beta, projection.norm)
        grad_x, grad_gamma, grad_beta = backend.norm_backward(grad_x, inputs, mean, rstd)
    elif grad_x is not None and projection.activation is not None:
        compute = partial(backend.activation_backward, grad_x, x, projection.activation)
        if earlier is None or earlier[1].bias:  # a bias sums the gradient uncast
            grad_x = compute(None)
        else:
            grad_x = earlier[0].cast_gradient(compute, earlier[1].weight)
    return grad_x, [*split_rows(grad_weight, product.heights), grad_bias, grad_gamma, grad_beta]


def _pruned(chain: list[_NodeProduct], wanted: list[bool]) -> list[NeedsGrad]:
    """The products' needs, without the gradients that this backward pass does not ask for.

    Autograd cannot prune inside a node, and an unwanted product would still add to `main_grad`.

    Args:
        wanted: For the input, and then for each of the products' parameters that is not None.
    """
    if any(product.delayed_weight for product in chain):
        raise StateError(
            "This backward pass asks for some gradients only, by torch.autograd.grad() or inputs=, "
            "but a layer that delays its weight gradient cannot tell whether that is one of them. "
            "Call backward() without inputs=, or turn delay_wgrad_compute and zero_bubble off."
        )
    wants_earlier, *of_parameters = wanted
    pruned = []
    for index, product in enumerate(chain):
        own, of_parameters = of_parameters[-product.given :], of_parameters[: -product.given]
        needs = product.needs
        if product.projection.main_grad is not None:
            needs = needs._replace(weight=needs.weight and any(own[: len(product.heights)]))
        pruned.append(needs if index == 0 or wants_earlier else needs._replace(input=False))
        wants_earlier = wants_earlier or any(own)
    return pruned


def _any_trains(tensors: Sequence[torch.Tensor | None]) -> bool:
    for tensor in tensors:  # noqa: SIM110, since `any` takes three times as long
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def _as_matrix(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _save(operand: Operand | Weight, is_needed: bool, saved: _Tensors) -> tuple[int, int] | None:
    """Append an operand's scales and data, as autograd saves only tensors. Returns its block."""
    if not is_needed:
        saved += _NO_OPERAND
    elif isinstance(operand, Quantized):
        saved += operand.scale_inv, operand.data
        return operand.block
    else:
        saved += (None, *operand) if isinstance(operand, tuple) else (None, operand)
    return None


def _pop_saved(
    layout: tuple[Any, ...], saved: list[Any], needs: NeedsGrad
) -> tuple[Operand | None, Weight | None, Sequence[Any]]:
    """The last product's tokens and weight, as far as `needs` asks, and its prologue's values.

    They leave `saved`, so that they are freed before the product before it needs memory.
    """
    start, tokens_block, weight_block = layout
    *prologue, tokens_scales, tokens, weight_scales = saved[start : start + 8]
    weight: Any = tuple(saved[start + 8 :])
    del saved[start:]
    if tokens_scales is not None:
        tokens = Quantized(tokens, tokens_scales, tokens_block)
    if weight_scales is not None:
        weight = Quantized(weight[0], weight_scales, weight_block)
    return tokens if needs.weight else None, weight if needs.input else None, prologue
