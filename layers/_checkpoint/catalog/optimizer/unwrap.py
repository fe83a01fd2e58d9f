"""Finding where an optimiser, or one that it wraps, keeps each parameter's state on this rank."""

import sys
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from parallel_state import ArgumentError, ShardSpec
from parallel_state._sharding import is_dtensor, is_whole, whole, with_item

from ...._index import Entry, Expert, ModelIndex, OptimizerOfMasters, Optimizers, optimizers_in


class StateKey(NamedTuple):
    """A key of `optimizer.state`: a parameter, or a master of it or of one `expert` in it."""

    entry: Entry
    tensor: torch.Tensor
    expert: Expert | None = None

    @property
    def is_master(self) -> bool:
        return self.tensor is not self.entry.tensor

    @property
    def is_sharded(self) -> bool:
        return not self.is_master and (is_dtensor(self.tensor) or not is_whole(self.entry.spec))

    def placed(self, tensor: torch.Tensor) -> tuple[torch.Tensor, ShardSpec]:
        """A view of `tensor`, which is shaped like this key, and its place in the parameter."""
        if not self.is_master:
            return tensor, self.entry.spec
        shape = self.entry.spec.global_shape
        if self.expert is None:
            return tensor, whole(shape)
        dim, number = self.expert
        view = tensor.unsqueeze(dim)
        return view, ShardSpec.box(shape, with_item([0] * len(shape), dim, number), view.shape)


class UnwrappedOptimizer:
    """One of the user's optimisers, and the optimiser inside it that has the state.

    Attributes:
        outer: The user's optimiser. Its groups have the model's parameters.
        inner: The optimiser that has the state, in as many groups. Mostly it is `outer` itself.
        groups: Each of the outer groups, with the entries of its parameters.
        entries: Those of all groups.
    """

    def __init__(self, optimizer: Optimizer, entries: dict[torch.Tensor, Entry]) -> None:
        self.outer = optimizer
        self.inner = _inner_of(optimizer)
        self.groups = [
            (group, _entries_of(group["params"], entries)) for group in optimizer.param_groups
        ]
        self.entries = [entry for _, in_group in self.groups for entry in in_group]
        self._owned = {tensor for group in self.inner.param_groups for tensor in group["params"]}

    def state_keys_of(self, entry: Entry) -> list[StateKey]:
        """The keys of a parameter's state in `inner`. Empty if another rank keeps that state."""
        if isinstance(self.outer, OptimizerOfMasters):
            return [
                StateKey(entry, *master) for master in self.outer._masters.get(entry.tensor, [])
            ]
        return [StateKey(entry, entry.tensor)] if entry.tensor in self._owned else []


def unwrap_optimizers(index: ModelIndex, optimizers: Optimizers) -> list[UnwrappedOptimizer]:
    """Unwrap each optimiser, and refuse a parameter that two of them train."""
    entries = {entry.tensor: entry for entry in index.parameters}
    unwrapped = [UnwrappedOptimizer(optimizer, entries) for optimizer in optimizers_in(optimizers)]
    firsts: dict[torch.Tensor, UnwrappedOptimizer] = {}
    for optimizer in unwrapped:
        for entry in optimizer.entries:
            if firsts.setdefault(entry.tensor, optimizer) is not optimizer:
                raise ArgumentError(
                    f"Two of the optimizers train {entry.name}, but a checkpoint holds one state "
                    "for each parameter. Give it to one, or save each in a folder of its own."
                )
    return unwrapped


def algorithm_of(optimizer: Optimizer) -> str:
    """The algorithm's name, which a subclass of one of torch's optimisers keeps."""
    classes = type(optimizer).__mro__
    known = [
        cls for cls in classes if cls.__module__.startswith("torch.optim.") and cls is not Optimizer
    ]
    return (known or classes)[0].__name__


def not_elementwise(entry: Entry, key: str, shape: tuple[int, ...]) -> ArgumentError:
    return ArgumentError(
        f"The optimizer's {key!r} for {entry.name} has shape {shape}. It is neither a scalar nor "
        "shaped like the parameter, so it cannot be sharded with it. Use WholeTensorOptimizer, or "
        "pass optimizer=None."
    )


def _inner_of(optimizer: Optimizer) -> Optimizer:
    if isinstance(optimizer, OptimizerOfMasters):
        return optimizer._inner
    package = sys.modules.get("torch.distributed.optim")  # slow to import
    if package is None or not isinstance(optimizer, package.ZeroRedundancyOptimizer):
        return optimizer
    inner = getattr(optimizer, "optim", None)
    if not isinstance(inner, Optimizer):
        raise ArgumentError(
            "With overlap_with_ddp=True, ZeroRedundancyOptimizer does not show its state. Turn "
            "that off, or pass optimizer=None."
        )
    return inner


def _entries_of(parameters: list[torch.Tensor], entries: dict[torch.Tensor, Entry]) -> list[Entry]:
    for parameter in parameters:
        if parameter not in entries:
            raise ArgumentError(
                f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is not in "
                "the model, so its state has no name. Pass every chunk of the model, and make the "
                "optimizer after data_parallel()."
            )
    return [entries[parameter] for parameter in parameters]
