"""Bringing a rank what the holders of its tensors' copies say of them.

A rank hears from its tensor-parallel and pipeline peers, and from one replica. So its work does not
grow with the number of replicas, and yet a chain of comparisons joins any two copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel_state._runtime import all_gather_json, broadcast_json
from parallel_state._sharding import is_dtensor, localize

from .._state import Entry, ModelIndex

_REPLICA_GROUPS = ("dp_cp", "edp")
_SHARD_GROUPS = ("tp", "etp")

Readings = dict[str, Any]  # what was measured of each piece of a tensor, by its box


class Report(NamedTuple):
    """What one rank says.

    Attributes:
        rank: In the layout.
        tensors: By `label_of`.
        settings: Other things that should be equal on ranks that have them.
    """

    rank: int
    tensors: dict[str, Readings]
    settings: dict[str, str]


def label_of(entry: Entry) -> str:
    """Equal for all copies of a tensor in a stage, and for a tie in all stages."""
    return entry.tie or entry.name_in_stage


def read_pieces(
    tensor: torch.Tensor, entry: Entry, measure: Callable[[torch.Tensor], Any]
) -> Readings:
    """Measure each piece of `tensor`, which is the entry's parameter or its gradient."""
    held, spec = localize(tensor, entry.spec)
    return {f"{piece.offsets}{piece.sizes}": measure(held[piece.in_local]) for piece in spec.pieces}


def reports_of_peers(
    index: ModelIndex,
    mine: Report,
    settings_of_all_stages: tuple[str, ...] = (),
    *,
    across_stages: bool = True,
) -> list[Report]:
    """Every rank of the model's context calls this, or without `across_stages`, of its stage."""
    context = index.context
    if context is None:
        return []
    heard: list[Any] = []
    asked: set[tuple[int, ...]] = {(context._global_rank,)}
    for name in (*_SHARD_GROUPS, *_REPLICA_GROUPS):
        members = context._members.get(name)
        if members is None or members in asked:
            continue
        asked.add(members)
        if name in _SHARD_GROUPS:
            heard += all_gather_json(mine, context.group(name))
        else:
            heard.append(broadcast_json(mine, context.group(name)))
    for members, group in _replicas_of_dtensors(index).items():
        if members not in asked:
            heard.append(broadcast_json(mine, group))
    if across_stages and context.layout.pp > 1:
        ties = {entry.tie for entry in index.parameters}
        tensors = {label: found for label, found in mine.tensors.items() if label in ties}
        settings = {name: mine.settings[name] for name in settings_of_all_stages}
        heard += all_gather_json(Report(mine.rank, tensors, settings), context.group("pp"))
    return [report for fields in heard if (report := Report(*fields)).rank != mine.rank]


def _replicas_of_dtensors(index: ModelIndex) -> dict[tuple[int, ...], dist.ProcessGroup]:
    """The groups over which DTensors are replicated, as under HSDP on a mesh of the user's."""
    tensors: list[Any] = [entry.tensor for entry in index.parameters if is_dtensor(entry.tensor)]
    placings = dict.fromkeys((tensor.device_mesh, tensor.placements) for tensor in tensors)
    groups = [
        mesh.get_group(dim)
        for mesh, placements in placings
        for dim, placement in enumerate(placements)
        if placement.is_replicate() and mesh.size(dim) > 1
    ]
    return {tuple(dist.get_process_group_ranks(group)): group for group in groups}
