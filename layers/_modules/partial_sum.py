"""Summing the gradient of a parameter to which each tensor-parallel rank adds a term.

Each term is summed before it is accumulated, so it counts once however many backward passes follow.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from parallel_state import ArgumentError, _torch_private
from parallel_state._groups import Coordinates

from .._ops import reduce_from_tensor_model_parallel_region


class PartialSum:
    """The sum of a partial gradient over the tensor-parallel ranks, and where it is made.

    By default each backward pass sums. Our layers do so inside their graph, and for any other
    module this object is a hook on the parameter. Once `is_deferred`, a `GradientSync` sums.
    """

    def __init__(self, coordinates: Coordinates, axis: str, *, is_hook: bool) -> None:
        self._coordinates = coordinates
        self._axis = axis
        self.is_hook = is_hook
        self.is_deferred = False

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        group = self._coordinates.group(self._axis)
        if group is None or grad is None or self.is_deferred:
            return grad
        if not grad.is_sparse:
            return reduce_from_tensor_model_parallel_region(grad, group)
        total = reduce_from_tensor_model_parallel_region(grad.to_dense(), group)
        return total.to_sparse(grad.sparse_dim())  # a hook must keep the layout

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "is_deferred": False}  # no GradientSync knows the copy

    def attach(self, tensor: torch.Tensor) -> None:
        """Hook `tensor`, unless its gradient is summed already: two modules may share it."""
        if has_partial_sum_hook(tensor):
            _torch_private.reconnect_gradient_hooks(tensor)
        elif tensor.requires_grad:
            if not _has_hooked_sources(tensor):
                tensor.register_hook(self)
        elif isinstance(tensor, nn.Parameter) and not tensor.is_inference():
            # A frozen parameter may be trained later, and `register_hook` needs `requires_grad`.
            tensor.requires_grad_(True).register_hook(self)
            tensor.requires_grad_(False)


def has_partial_sum_hook(tensor: torch.Tensor) -> bool:
    return any(isinstance(hook, PartialSum) for hook in _torch_private.gradient_hooks(tensor))


def _has_hooked_sources(tensor: torch.Tensor) -> bool:
    """Whether `tensor` comes from hooked parameters, as a cast given to `functional_call` may."""
    are_hooked = [has_partial_sum_hook(leaf) for leaf in _sources_of(tensor)]
    if any(are_hooked) and not all(are_hooked):
        raise ArgumentError(
            "A tensor that stands in for a parameter with partial_grad=True is computed from some "
            "parameters whose gradients are summed over TP and some whose are not. Declare all of "
            "them with partial_grad=True."
        )
    return any(are_hooked)


def _sources_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The leaves of the autograd graph from which `tensor` was computed."""
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        if hasattr(node, "variable"):
            yield node.variable
