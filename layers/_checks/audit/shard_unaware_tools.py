"""Checks of the torch tools that would take a shard for a whole tensor.

No comparison of ranks can see these faults: all copies stay equal, and all are wrong.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from parallel_state import ParallelContext, _torch_private
from parallel_state._peers import Finding
from parallel_state._sharding import is_dtensor
from parallel_state._validation import name_ranks

from ..._index import Entry, ModelIndex, OptimizerOfMasters
from .elementwise import check_optimizer


def check_tools(
    context: ParallelContext,
    index: ModelIndex,
    optimizer: Optimizer,
    wrappers: list[DistributedDataParallel],
) -> Iterator[Finding]:
    """Check `optimizer`, the scaler that steps it, and the model's DDP and FSDP2 wrappers."""
    yield from _check_wrappers(context, index, wrappers)
    if not isinstance(optimizer, OptimizerOfMasters):
        yield from check_optimizer(index, optimizer)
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


def _check_wrappers(
    context: ParallelContext, index: ModelIndex, wrappers: list[DistributedDataParallel]
) -> Iterator[Finding]:
    places = {rank: place for place, rank in enumerate(context.members())}
    for tool, members, entries in _reductions(index, wrappers):
        for axis, entry in {axis: e for e in reversed(entries) for axis in _split_axes(e)}.items():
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
    """For each wrapper: its name, its global ranks, and the parameters that it reduces."""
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


def _split_axes(entry: Entry) -> tuple[str, ...]:
    """The axes along which other ranks hold other values in the place of `entry`."""
    return ("pp", *entry.spec.split_axes)
