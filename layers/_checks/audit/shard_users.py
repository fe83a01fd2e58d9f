"""Checks of the torch tools that would take a shard for a whole tensor.

No comparison of ranks can see these faults: all copies stay equal, and all are wrong.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from parallel_state import LayoutWarning, ParallelContext, _torch_private
from parallel_state._peers import Finding
from parallel_state._sharding import is_dtensor, is_whole
from parallel_state._validation import name_ranks

from ..._index import Entry, ModelIndex, OptimizerOfMasters
from .elementwise import is_elementwise, is_known_to_need_whole_tensors, split_dims


def findings_of_tools(
    context: ParallelContext,
    index: ModelIndex,
    optimizer: Optimizer,
    wrappers: list[DistributedDataParallel],
) -> Iterator[Finding]:
    """Of `optimizer`, of the scaler that steps it, and of the model's wrappers."""
    yield from _of_wrappers(context, index, wrappers)
    if not isinstance(optimizer, OptimizerOfMasters):
        yield from _of_optimizer(index, optimizer)
    if index.is_split and _torch_private.is_stepped_by_torchs_scaler(optimizer):
        yield Finding(
            "scaler",
            "torch.amp.GradScaler sees only this rank's gradients, so after an overflow some ranks "
            "would skip the step and lower their scale, and others would not. Use "
            "layers.GradScaler(model).",
        )


def wrappers_of(index: ModelIndex, modules: list[nn.Module]) -> list[DistributedDataParallel]:
    """Those of `modules` that are DDP wrappers of some of the model, and have other ranks."""
    parameters = {entry.tensor for entry in index.parameters}
    return [
        module
        for module in modules
        if isinstance(module, DistributedDataParallel)
        and "reducer" in vars(module)  # its constructor may have failed
        and module.process_group.size() > 1
        and not parameters.isdisjoint(module.parameters())
    ]


def _of_wrappers(
    context: ParallelContext, index: ModelIndex, wrappers: list[DistributedDataParallel]
) -> Iterator[Finding]:
    places = {rank: place for place, rank in enumerate(context.members())}
    for tool, members, entries in _reductions(index, wrappers):
        for axis, entry in {axis: e for e in reversed(entries) for axis in _axes_apart(e)}.items():
            indices = {context.layout.index(places[one], axis) for one in members if one in places}
            if len(indices) > 1:
                yield Finding(
                    "wrapper",
                    f"{tool} takes {entry.name} for the same tensor on {name_ranks(members)}, but "
                    f"they hold different ones along {axis}. Wrap the model with "
                    "layers.data_parallel() instead.",
                )


def _reductions(
    index: ModelIndex, wrappers: list[DistributedDataParallel]
) -> Iterator[tuple[str, list[int], list[Entry]]]:
    """Each wrapper that reduces some of the model's gradients, its global ranks, and those."""
    entries: dict[Any, Entry] = {entry.tensor: entry for entry in index.parameters}
    for wrapper in wrappers:
        reduced = _torch_private.reduced_parameters(wrapper)
        own = [entries[parameter] for parameter in reduced if parameter in entries]
        yield "DistributedDataParallel", dist.get_process_group_ranks(wrapper.process_group), own
    by_mesh = defaultdict(list)
    for tensor in filter(is_dtensor, entries):
        by_mesh[tensor.device_mesh].append(entries[tensor])
    for mesh, own in by_mesh.items():
        yield "fully_shard()", mesh.mesh.flatten().tolist(), own


def _axes_apart(entry: Entry) -> tuple[str, ...]:
    """The axes along which ranks hold other tensors in its place."""
    return ("pp", *entry.spec.split_axes)


def _of_optimizer(index: ModelIndex, optimizer: Optimizer) -> Iterator[Finding]:
    shards = {entry.tensor: entry for entry in index.parameters if not is_whole(entry.spec)}
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        entries = [shards[parameter] for parameter in group["params"] if parameter in shards]
        for entry in {split_dims(one): one for one in reversed(entries)}.values():  # one of each
            verdict = is_elementwise(optimizer, group, entry)
            message = (
                f"{name} updates an element by others of its tensor, but this rank has only a "
                f"shard of {entry.name}, so the step is not one process's. Use "
                f"layers.WholeTensorOptimizer(model, {name}, ...)."
            )
            if verdict is False:
                yield Finding("optimizer", message)
            elif verdict is None and is_known_to_need_whole_tensors(optimizer):
                unless = "Unless it gathers the shards itself"
                warnings.warn(f"{unless}, {message}", LayoutWarning, stacklevel=1)
                return
