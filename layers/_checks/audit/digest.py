"""A rank's digest of a model, and its exchange with the ranks that hold copies.

A rank hears from its two neighbours on each axis, and from the other stages of its pipeline. So its
work does not grow with the world, and yet a chain of comparisons joins any two copies.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from parallel_state import ParallelContext
from parallel_state._peers import AuditChannel
from parallel_state._sharding import is_dtensor, localize

from ..._index import Entry, ModelIndex
from ..._ops import Fingerprint

_AXES_OF_A_STAGE = ("tp", "cp", "dp", "etp", "edp")
_KEPT_STEPS = 2

SEED = "the seed"  # the one setting that all stages share

Fingerprints = dict[str, Fingerprint]  # of a tensor's pieces by box, or of input samples by key

_T = TypeVar("_T")


class Scopes(NamedTuple):
    """Names for what a digest describes. Only digests that are posted under one name meet."""

    in_stage: str
    across_stages: str


@dataclass
class Digest:
    """What one rank says of a model at one step. It travels as JSON.

    Attributes:
        rank: The sender's rank in the layout.
        step: The number of the optimiser's step, or of the call that is audited in its place.
        calls: How many calls the sender has made that all ranks make.
        first_call: That count at the optimiser's first step.
        tensors, gradients: Of the parameters and buffers, by `label_of`.
        new: The labels of the tensors that no earlier digest had.
        changed: The labels of the buffers that an earlier digest had, with other values.
        settings: Other things that must be equal on the ranks that have them.
        inputs: The samples of inputs, by the group whose ranks must share them.
        factor: The one by which all gradients were rescaled since the backward pass, if any.
        checksums: For `check_replicas`, in place of the fingerprints in `tensors`.
    """

    rank: int
    step: int
    calls: int
    first_call: int = 0
    tensors: dict[str, Fingerprints] = field(default_factory=dict)
    gradients: dict[str, Fingerprints] = field(default_factory=dict)
    new: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)
    inputs: dict[str, Fingerprints] = field(default_factory=dict)
    factor: float | None = None
    checksums: dict[str, dict[str, str]] = field(default_factory=dict)


def label_of(entry: Entry) -> str:
    """A name that is equal for all copies of a tensor in a stage, and for a tie in all stages."""
    return entry.tie or entry.name_in_stage


def read_pieces(
    tensor: torch.Tensor, entry: Entry, read: Callable[[torch.Tensor], _T]
) -> dict[str, _T]:
    """Apply `read` to each piece of `tensor`, which is the entry's own or its gradient."""
    held, spec = localize(tensor.to_dense() if tensor.is_sparse else tensor, entry.spec)
    return {f"{piece.offsets}{piece.sizes}": read(held[piece.in_local]) for piece in spec.pieces}


def exchange_digests(
    channel: AuditChannel,
    context: ParallelContext,
    index: ModelIndex,
    mine: Digest,
    scopes: Scopes,
    *,
    stages_share_factor: bool = False,
) -> list[Digest]:
    """Post `mine`. Returns those of that step which neighbours and other stages have posted."""
    groups = [*(context.members(axis) for axis in _AXES_OF_A_STAGE), *_dtensor_replicas(index)]
    neighbours = {peer for members in groups for peer in _neighbours(members, context.global_rank)}
    digests = _exchange(channel, f"stage/{scopes.in_stage}", mine, neighbours)
    if context.layout.pp == 1:
        return digests
    # Other stages are sent only the little that they share with this one.
    ties = {entry.tie for entry in index.entries}
    common = replace(
        mine,
        tensors={label: pieces for label, pieces in mine.tensors.items() if label in ties},
        gradients={label: pieces for label, pieces in mine.gradients.items() if label in ties},
        checksums={label: pieces for label, pieces in mine.checksums.items() if label in ties},
        new=[],
        changed=[label for label in mine.changed if label in ties],
        settings={name: value for name, value in mine.settings.items() if name == SEED},
        factor=mine.factor if stages_share_factor else None,
    )
    stages = set(context.members("pp")) - {context.global_rank}
    return digests + _exchange(channel, f"pipeline/{scopes.across_stages}", common, stages)


def _exchange(
    channel: AuditChannel, scope: str, mine: Digest, peers: Iterable[int]
) -> list[Digest]:
    # The first steps' digests are kept for a replica that waits for none, and has fallen behind.
    posted = channel.exchange(
        f"{scope}/{min(mine.step, _KEPT_STEPS + 1)}", vars(mine), sorted(peers)
    )
    digests = [Digest(**fields) for fields in posted if fields["step"] == mine.step]
    for one in digests:  # JSON has made lists of the fingerprints
        for table in (*one.tensors.values(), *one.gradients.values(), *one.inputs.values()):
            table.update({key: Fingerprint(*numbers) for key, numbers in table.items()})
    return digests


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
