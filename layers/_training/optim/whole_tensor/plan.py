"""The plan: which rank of a stage owns each whole tensor, and which boxes go to it and back.

Every rank works out the same plan from all ranks' descriptions of their shards.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from parallel_state import AgreementError, ArgumentError
from parallel_state._sharding import Box, localize, plan_transfers, with_item
from parallel_state._simulation import IS_SIMULATED

from ...._index import Entry, Expert
from ...._modules import declarations_of

BUCKET_ELEMENTS = 2**24  # of each owner in a bucket, unless one tensor has more

#: For each name of a process group, the members of each rank's. All are ranks within the stage.
ReplicaGroups = dict[str, dict[int, tuple[int, ...]]]


class ParameterShard(NamedTuple):
    """A rank's description of its shard of one parameter, for the other ranks of the stage.

    Attributes:
        group: The number of its parameter group, or None if it is in none.
        pieces: The offsets, the sizes and the local offsets of each box that the rank holds.
    """

    name: str
    group: int | None
    is_frozen: bool
    shape: list[int]
    expert_dim: int | None
    pieces: list[tuple[Sequence[int], Sequence[int], Sequence[int]]]

    @classmethod
    def of(cls, entry: Entry, group: int | None) -> "ParameterShard":
        _, spec = localize(entry.tensor, entry.spec)
        declaration = declarations_of(entry.module).get(entry.key)
        return cls(
            name=entry.name,
            group=group,
            is_frozen=not entry.tensor.requires_grad,
            shape=list(spec.global_shape),
            expert_dim=None if declaration is None else declaration.expert_dim,
            pieces=[(piece.offsets, piece.sizes, piece.local_offsets) for piece in spec.pieces],
        )


class Broadcast(NamedTuple):
    """A broadcast of an updated box to its replicas, in the process group named `group`.

    Broadcasts run in sorted order, so those in smaller groups come first.

    Attributes:
        root: The sender's rank within that group.
    """

    group_size: int
    group: str
    root: int


class BoxMove(NamedTuple):
    """A box of a unit that `rank` holds, and how it gets to the unit's owner and back.

    Attributes:
        is_source: Whether `rank` is the one holder of the box that sends its gradient.
        is_from_owner: Whether `rank` gets the updated box from the owner, and not by broadcast.
        broadcasts: The broadcasts of the updated box that `rank` joins, as the root or not.
    """

    rank: int
    in_local: Box
    in_whole: Box
    is_source: bool
    is_from_owner: bool = True
    broadcasts: tuple[Broadcast, ...] = ()


class UpdateUnit(NamedTuple):
    """What the inner optimiser updates as one parameter: a tensor, or one expert in a stack.

    Attributes:
        label: The parameter's name in its stage.
        sizes: Its shape. For an expert, that has a 1 where the stack has its experts.
        bucket: Units with the same number are sent at the same time.
    """

    label: str
    group: int
    sizes: tuple[int, ...]
    expert: Expert | None
    owner: int
    moves: list[BoxMove]
    bucket: int = 0


class OwnerPlanner:
    """Chooses each unit's owner. It remembers the ranks' loads, so later groups stay balanced."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._owned: Counter[int] = Counter()  # elements, by rank

    def plan(
        self, by_rank: list[dict[str, ParameterShard]], groups: ReplicaGroups
    ) -> list[UpdateUnit]:
        """Plan the units from each rank's shards, by label. Only this rank's moves are kept.

        Args:
            groups: The process groups that may broadcast a box to its replicas.
        """
        holders: dict[str, dict[int, ParameterShard]] = defaultdict(dict)
        for rank, theirs in enumerate(by_rank):
            for label, fields in theirs.items():
                holders[label][rank] = ParameterShard(*fields)  # JSON made it a list
        wanted = []
        for label, shards in holders.items():
            first = _require_alike(shards)
            if first.group is not None:
                wanted += [(label, first, box, expert) for box, expert in _units_of(first)]
        # Largest first, so that small ones even the loads out. Frozen ones cost no work.
        wanted.sort(key=lambda unit: (unit[1].is_frozen, -unit[2].numel))

        units = []
        buckets: list[_BucketLoad] = []
        for label, first, box, expert in wanted:
            owner = self._choose_owner(box, holders[label])
            moves = _moves(box, owner, holders[label], groups)
            bucket = _add_to_bucket(buckets, owner, box.numel, moves)
            own = [move for move in moves if self._takes_part(move, owner)]
            units.append(UpdateUnit(label, first.group or 0, box.sizes, expert, owner, own, bucket))
        return units

    def _choose_owner(self, box: Box, shards: dict[int, ParameterShard]) -> int:
        """Of the ranks with the parameter, pick one that owns least, if possible holding `box`."""
        least = min(self._owned[rank] for rank in shards)
        idle = [rank for rank in shards if self._owned[rank] == least]
        owner = next((rank for rank in idle if any(_overlaps(shards[rank], box))), idle[0])
        self._owned[owner] += box.numel
        return owner

    def _takes_part(self, move: BoxMove, owner: int) -> bool:
        return move.rank == self._rank or (owner == self._rank and move.is_from_owner)


def _require_alike(shards: dict[int, ParameterShard]) -> ParameterShard:
    first, *others = shards.values()
    for other in others:
        if other.group != first.group:
            groups = [
                "in none" if one.group is None else f"in group {one.group}"
                for one in (first, other)
            ]
            raise AgreementError(
                f"{first.name} is {groups[0]} on one rank and {groups[1]} on another. Pass the "
                "same params on all ranks of a stage."
            )
        if other.group is not None and other.shape != first.shape:
            raise AgreementError(
                f"{first.name} has shape {tuple(first.shape)} on one rank and {tuple(other.shape)} "
                "on another. If it is a shard, declare() it."
            )
    return first


def _units_of(shard: ParameterShard) -> Iterator[tuple[Box, Expert | None]]:
    everything = Box.covering(shard.shape)
    dim = shard.expert_dim
    if dim is None:
        yield everything, None
        return
    sizes = with_item(shard.shape, dim, 1)
    for number in range(shard.shape[dim]):
        yield Box(with_item(everything.offsets, dim, number), sizes), Expert(dim, number)


def _overlaps(shard: ParameterShard, box: Box) -> Iterator[tuple[Box, Box]]:
    """Where the elements of `box` that a rank holds lie in its tensor, and where in `box`."""
    for offsets, sizes, local_offsets in shard.pieces:
        for transfer in plan_transfers([Box(tuple(offsets), tuple(sizes))], [box]):
            yield transfer.in_source.shifted(local_offsets), transfer.in_target


def _moves(
    box: Box, owner: int, shards: dict[int, ParameterShard], groups: ReplicaGroups
) -> list[BoxMove]:
    copies: dict[Box, list[tuple[int, Box]]] = defaultdict(list)
    for rank, shard in shards.items():
        for in_local, in_whole in _overlaps(shard, box):
            copies[in_whole].append((rank, in_local))
    # A dry run lacks the shards of the ranks that do not run.
    if (held := sum(part.numel for part in copies)) != box.numel and not IS_SIMULATED:
        raise ArgumentError(
            f"The ranks' shards of {shards[owner].name} have {held} elements, but it has "
            f"{box.numel}. Shard all its copies alike, and only over the ranks of one stage."
        )

    moves = []
    for in_whole, places in copies.items():
        holders = {rank for rank, _ in places}
        # A rank with two copies of a box would expect more from a broadcast than the others.
        roots, broadcasts = _plan_broadcasts(
            holders, owner, groups if len(holders) == len(places) else {}
        )
        nearest = min(sorted(roots), key=lambda rank: abs(rank - owner))
        source = next(place for place in places if place[0] == nearest)
        for rank, in_local in places:
            is_source = (rank, in_local) == source
            moves.append(
                BoxMove(rank, in_local, in_whole, is_source, rank in roots, broadcasts[rank])
            )
    return moves


def _plan_broadcasts(
    holders: set[int], owner: int, groups: ReplicaGroups
) -> tuple[set[int], dict[int, tuple[Broadcast, ...]]]:
    """Choose the holders of a box to which the owner sends it, and each holder's broadcasts.

    If the holders make up whole groups, only one root in each needs the box. Those roots may again
    make up whole groups of a smaller size, whose broadcast comes before.
    """
    roots = holders
    broadcasts: dict[int, tuple[Broadcast, ...]] = dict.fromkeys(holders, ())
    for size, name in sorted(((len(groups[name][owner]), name) for name in groups), reverse=True):
        members = groups[name]
        if len(roots) % size:
            continue
        whole_groups = {members[rank][0]: members[rank] for rank in roots}.values()
        if all(map(roots.issuperset, whole_groups)):
            # With the owner's place in its group, a root is the owner or a near peer of it.
            broadcast = Broadcast(size, name, root=members[owner].index(owner))
            for rank in roots:
                broadcasts[rank] += (broadcast,)
            roots = {group[broadcast.root] for group in whole_groups}
    return roots, broadcasts


@dataclass
class _BucketLoad:
    """How many elements each rank needs buffers for, while one bucket of units is sent.

    Attributes:
        owned: By rank, the elements of the units that it owns.
        held: By rank, the elements that it holds of other ranks' units.
        most_held: The limit of `held`.
    """

    most_held: int
    owned: Counter[int] = field(default_factory=Counter)
    held: Counter[int] = field(default_factory=Counter)

    def fits(self, owner: int, elements: int, held: Counter[int]) -> bool:
        if self.owned[owner] and self.owned[owner] + elements > BUCKET_ELEMENTS:
            return False
        return all(self.held[rank] + more <= self.most_held for rank, more in held.items())


def _add_to_bucket(
    buckets: list[_BucketLoad], owner: int, elements: int, moves: list[BoxMove]
) -> int:
    """Put a unit in the first bucket that it fits, and return its number. Owners share buckets."""
    held: Counter[int] = Counter()
    for move in moves:
        if move.is_from_owner and move.rank != owner:
            held[move.rank] += move.in_whole.numel
    fitting = (n for n, bucket in enumerate(buckets) if bucket.fits(owner, elements, held))
    number = next(fitting, len(buckets))
    if number == len(buckets):
        # An even shard of every owner's tensor adds up to one tensor. Uneven ones need some more.
        buckets.append(_BucketLoad(most_held=2 * max(elements, BUCKET_ELEMENTS)))
    buckets[number].owned[owner] += elements
    buckets[number].held.update(held)
    return number
