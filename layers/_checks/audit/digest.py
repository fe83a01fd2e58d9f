"""A rank's digest of a model, and its exchange with the ranks that hold copies.

A rank hears from its two neighbours on each axis, and from the other stages of its pipeline. So its
work does not grow with the world, and yet a chain of comparisons joins any two copies.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parallel_state import ParallelContext
from parallel_state._peers import AuditChannel
from parallel_state._sharding import is_dtensor, localize

from ..._index import Entry, ModelIndex

_AXES_OF_A_STAGE = ("tp", "cp", "dp", "etp", "edp")
_KEPT_STEPS = 2

SEED = "the seed"  # the one setting that all stages share

Pieces = dict[str, Any]  # by box: the numbers of a `Fingerprint`, or a checksum


@dataclass(frozen=True)
class Digest:
    """What one rank says of a model at one step. It travels as JSON.

    Attributes:
        rank: In the layout.
        step: The number of the optimiser's step, or of the call that stands in for it.
        calls: How many calls it has made that all ranks make.
        first_call: That count at the optimiser's first step.
        tensors: Its parameters and buffers, by `label_of`.
        gradients: Likewise.
        new: The labels of the tensors that no earlier digest had.
        changed: Those of the buffers that an earlier one had, with other values.
        settings: Other things that must be equal on the ranks that have them.
        inputs: By group, and by the key of a sample: the numbers of its `Fingerprint`.
        factor: By which all gradients were rescaled since the backward pass, if there is one.
    """

    rank: int
    step: int
    calls: int
    tensors: dict[str, Pieces]
    first_call: int = 0
    gradients: dict[str, Pieces] = field(default_factory=dict)
    new: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    factor: float | None = None


def label_of(entry: Entry) -> str:
    """Equal for all copies of a tensor in a stage, and for a tie in all stages."""
    return entry.tie or entry.name_in_stage


def read_pieces(tensor: torch.Tensor, entry: Entry, read: Callable[[torch.Tensor], Any]) -> Pieces:
    """Apply `read` to each piece of `tensor`, which is the entry's own or its gradient."""
    held, spec = localize(tensor.to_dense() if tensor.is_sparse else tensor, entry.spec)
    return {f"{piece.offsets}{piece.sizes}": read(held[piece.in_local]) for piece in spec.pieces}


def exchange_in_stage(
    channel: AuditChannel, context: ParallelContext, index: ModelIndex, scope: str, mine: Digest
) -> list[Digest]:
    """Post `mine`. Returns the digests of that step which this rank's neighbours have posted."""
    groups = [*(context.members(axis) for axis in _AXES_OF_A_STAGE), *_dtensor_replicas(index)]
    peers = {peer for members in groups for peer in _neighbours(members, context.global_rank)}
    return _exchange(channel, f"stage/{scope}", mine, peers)


def exchange_across_stages(
    channel: AuditChannel, context: ParallelContext, index: ModelIndex, scope: str, mine: Digest
) -> list[Digest]:
    """The same with the other pipeline ranks, for the little that stages have in common."""
    if context.layout.pp == 1:
        return []
    ties = {entry.tie for entry in index.entries}
    common = replace(
        mine,
        tensors={label: pieces for label, pieces in mine.tensors.items() if label in ties},
        gradients={label: pieces for label, pieces in mine.gradients.items() if label in ties},
        new=[],
        changed=[label for label in mine.changed if label in ties],
        settings={name: value for name, value in mine.settings.items() if name == SEED},
    )
    peers = set(context.members("pp")) - {context.global_rank}
    return _exchange(channel, f"pipeline/{scope}", common, peers)


def _exchange(
    channel: AuditChannel, scope: str, mine: Digest, peers: Iterable[int]
) -> list[Digest]:
    # The first steps' are kept, for a replica that waits for no other and has fallen behind.
    posted = channel.exchange(
        f"{scope}/{min(mine.step, _KEPT_STEPS + 1)}", vars(mine), sorted(peers)
    )
    return [Digest(**fields) for fields in posted if fields["step"] == mine.step]


def _neighbours(members: Sequence[int], rank: int) -> list[int]:
    place = members.index(rank)
    return [members[other] for other in (place - 1, place + 1) if 0 <= other < len(members)]


def _dtensor_replicas(index: ModelIndex) -> list[list[int]]:
    """The groups of global ranks over which DTensors are replicated, as under HSDP."""
    tensors: list[Any] = [entry.tensor for entry in index.parameters if is_dtensor(entry.tensor)]
    return [
        mesh.mesh[(*place[:dim], slice(None), *place[dim + 1 :])].tolist()
        for mesh, placements in {(tensor.device_mesh, tensor.placements) for tensor in tensors}
        for dim, placement in enumerate(placements)
        if placement.is_replicate() and mesh.size(dim) > 1 and (place := mesh.get_coordinate())
    ]
