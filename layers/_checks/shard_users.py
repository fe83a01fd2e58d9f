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
from parallel_state._checks import name_ranks
from parallel_state._runtime import Finding
from parallel_state._sharding import is_dtensor, is_whole

from .._state import Entry, ModelIndex, OptimizerOfMasters
from .elementwise import is_elementwise, is_known_to_need_whole_tensors, split_dims


def findings_of_tools(
    context: ParallelContext, index: ModelIndex, optimizer: Optimizer, modules: list[nn.Module]
) -> Iterator[Finding]:
    """Of `optimizer`, of the scaler that steps it, and of the wrappers among `modules`."""
    yield from _of_wrappers(context, index, modules)
    if not isinstance(optimizer, OptimizerOfMasters):
        yield from _of_optimizer(index, optimizer)
    has_shards = max(map(context.layout.size, ("tp", "pp", "ep", "etp"))) > 1
    if has_shards and _torch_private.is_stepped_by_torchs_scaler(optimizer):
        yield Finding(
            "scaler",
            "torch.amp.GradScaler sees only this rank's gradients, so after an overflow some ranks "
            "would skip the step and lower their scale, and others would not. Use "
            "layers.GradScaler(model).",
        )


def _of_wrappers(
    context: ParallelContext, index: ModelIndex, modules: list[nn.Module]
) -> Iterator[Finding]:
    places = {rank: place for place, rank in enumerate(context._table.members)}
    for tool, members, entries in _reductions(index, modules):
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
    index: ModelIndex, modules: list[nn.Module]
) -> Iterator[tuple[str, list[int], list[Entry]]]:
    """Each wrapper that reduces some of the model's gradients, its global ranks, and those."""
    entries: dict[Any, Entry] = {entry.tensor: entry for entry in index.parameters}
    for wrapper in modules:
        if isinstance(wrapper, DistributedDataParallel) and "reducer" in vars(wrapper):
            reduced = _torch_private.reduced_parameters(wrapper)
            if own := [entries[parameter] for parameter in reduced if parameter in entries]:
                members = dist.get_process_group_ranks(wrapper.process_group)
                yield "DistributedDataParallel", members, own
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
