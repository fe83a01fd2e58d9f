"""A layer's chain of matrix products, as nodes of the autograd graph.

Gradients between two nodes must be ordinary tensors. So where an activation's backward pass can
hand FP8 straight to the product before it, the two products share a node.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8._casts import Quantized, Stack
from parallel_state._torch_private import (
    AutogradContext,
    function_result,
    wanted_gradients,
    works_in_place,
)

from .._backends import NormInputs, Operand, Weight, data_of
from .autocast import without_autocast
from .checks import refuse_second_derivative
from .projection import NeedsGrad, Parameters, Projection, SavedValues

_Tensors = list[torch.Tensor | None]


class _Structure(NamedTuple):
    """How to rebuild an operand from its tensors, which are all that autograd can save."""

    kind: str  # "tensor", "stack" or "quantized"
    size: int
    block: tuple[int, int] | None = None


_ONE_TENSOR = _Structure("tensor", 1)
_PLAIN_SAVED = len(SavedValues._fields) - 2  # all but the two operands


class _NodeProduct(NamedTuple):
    """One of the matrix products that share an autograd node."""

    projection: Projection
    needs: NeedsGrad
    heights: list[int]  # of the weight's parts
    start: int  # the range of its parameters among the node's tensors
    stop: int


def project(x: torch.Tensor, products: Sequence[tuple[Projection, Parameters]]) -> torch.Tensor:
    """Apply each projection in turn to the matrix `x`."""
    node: list[tuple[Projection, Parameters, NeedsGrad]] = []
    is_recorded = _needs_grad(x)
    for index, (projection, parameters) in enumerate(products):
        needs = NeedsGrad(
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


def _apply(node: list[tuple[Projection, Parameters, NeedsGrad]], x: torch.Tensor) -> torch.Tensor:
    products: list[_NodeProduct] = []
    tensors: _Tensors = []
    # The last product's parameters come first, so that their gradients arrive first.
    for projection, parameters, needs in reversed(node):
        heights = [part.shape[0] for part in parameters.weight]
        start = len(tensors)
        tensors += [*parameters.weight, parameters.bias, parameters.gamma, parameters.beta]
        products.insert(0, _NodeProduct(projection, needs, heights, start, len(tensors)))
    return _Chain.apply(products, x, *tensors)


class _Chain(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext, products: list[_NodeProduct], x: torch.Tensor, *tensors: Any
    ) -> torch.Tensor:
        saved = []
        with without_autocast(x):
            for product in products:
                *weight, bias, gamma, beta = tensors[product.start : product.stop]
                parameters = Parameters(tuple(weight), bias, gamma, beta)
                x, values = product.projection.forward(x, parameters, product.needs)
                saved.append(values)
        ctx.products = products
        ctx.is_given = [tensor is not None for tensor in tensors]
        ctx.structures, kept = _pack(saved)
        ctx.save_for_backward(*kept)
        return function_result(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        saved = _unpack(ctx.structures, ctx.saved_tensors)
        products = ctx.products
        may_prune = len(products) > 1 or products[0].projection.main_grad is not None
        if may_prune and not torch.compiler.is_compiling():
            products = _pruned(products, wanted_gradients(ctx), ctx.is_given)

        incoming: Operand | None = grad.contiguous()
        grads: _Tensors = []
        with without_autocast(grad):
            for index in reversed(range(len(products))):
                projection, needs, heights, _, _ = products[index]
                values = saved[index]
                weight = bias = gamma = beta = None
                if incoming is not None:  # otherwise nothing further back is wanted
                    incoming, weight, bias = projection.backward(incoming, values, needs)
                if incoming is not None:
                    before = products[index - 1] if index else None
                    incoming, gamma, beta = _prologue_backward(projection, incoming, values, before)
                grads += [*_split(weight, heights), bias, gamma, beta]
        return None, None if incoming is None else data_of(incoming), *grads


def _pruned(
    products: list[_NodeProduct], wanted: list[bool], is_given: list[bool]
) -> list[_NodeProduct]:
    """The products, without the gradients that this backward pass does not ask for.

    Autograd cannot prune inside a node, and an unwanted product would still add to `main_grad`.

    Args:
        wanted: For the input, and then for each parameter that `is_given`.
    """
    wants_x, *of_given = wanted
    wants = [given and of_given.pop(0) for given in is_given]  # the last product's come first
    pruned = []
    for product in products:
        needs = product.needs
        if product.projection.main_grad is not None:
            wants_weight = any(wants[product.start : product.start + len(product.heights)])
            needs = needs._replace(weight=needs.weight and wants_weight)
        if product is not products[0] and not (wants_x or any(wants[product.stop :])):
            needs = needs._replace(input=False)
        pruned.append(product._replace(needs=needs))
    return pruned


def _prologue_backward(
    projection: Projection, grad: torch.Tensor, saved: SavedValues, earlier: _NodeProduct | None
) -> tuple[Operand, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of x, gamma and beta. An `earlier` product in the node gets x's in FP8."""
    backend, norm, activation = projection.backend, projection.norm, projection.activation
    _, _, x, gamma, beta, mean, rstd = saved
    if x is not None and norm is not None and gamma is not None and rstd is not None:
        return backend.norm_backward(grad, NormInputs(x, gamma, beta, norm), mean, rstd)
    if x is None or activation is None:
        return grad, None, None
    if earlier is None:
        return backend.activation_backward(grad, x, activation, None), None, None
    return earlier.projection.fp8_gradient(grad, x, activation, earlier.needs), None, None


def _needs_grad(*tensors: torch.Tensor | None) -> bool:
    """Whether any of `tensors` needs a gradient.

    Unlike `ctx.needs_input_grad`, it is false under `no_grad`, which needs no FP8 transposes.
    """
    if not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _split(whole: torch.Tensor | None, heights: list[int]) -> tuple[torch.Tensor | None, ...]:
    if whole is None or len(heights) == 1:
        return (whole,) * len(heights)
    return whole.split(heights)


def _pack(saved: list[SavedValues]) -> tuple[list[tuple[_Structure, _Structure]], _Tensors]:
    """The structures of each product's two operands, and all the tensors."""
    structures = []
    tensors: _Tensors = []
    for tokens, weight, *plain in saved:
        tokens_structure, of_tokens = _flatten(tokens)
        weight_structure, of_weight = _flatten(weight)
        structures.append((tokens_structure, weight_structure))
        tensors += [*of_tokens, *of_weight, *plain]
    return structures, tensors


def _unpack(structures: list[tuple[_Structure, _Structure]], tensors: Stack) -> list[SavedValues]:
    saved = []
    for tokens_structure, weight_structure in structures:
        tokens, tensors = _unflatten(tokens_structure, tensors)
        weight, tensors = _unflatten(weight_structure, tensors)
        saved.append(SavedValues(tokens, weight, *tensors[:_PLAIN_SAVED]))
        tensors = tensors[_PLAIN_SAVED:]
    return saved


def _flatten(operand: Operand | Weight | None) -> tuple[_Structure, _Tensors]:
    if isinstance(operand, Quantized):
        return _Structure("quantized", 2, operand.block), [operand.data, operand.scale_inv]
    if isinstance(operand, tuple):
        return _Structure("stack", len(operand)), list(operand)
    return _ONE_TENSOR, [operand]


def _unflatten(structure: _Structure, tensors: Stack) -> tuple[Any, Stack]:
    """Rebuild the operand that `tensors` begin with, and return it with the remaining tensors."""
    own = tuple(tensors[: structure.size])
    rest = tensors[structure.size :]
    if structure.kind == "quantized":
        return Quantized(own[0], own[1], structure.block), rest
    return (own if structure.kind == "stack" else own[0]), rest
