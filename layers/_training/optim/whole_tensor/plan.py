"""Which rank of a stage owns each whole tensor, and which boxes travel to it and back.

Every rank works out the same plan from what all have said of their parameters.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_state import AgreementError, ArgumentError
from parallel_state._sharding import Box, localize, plan_transfers, with_item

from ...._index import Entry, Expert
from ...._modules import declarations_of

BUCKET_ELEMENTS = 2**24  # of each owner in a bucket, unless one tensor has more

#: For each name of a process group, the members of each rank's. All are ranks within the stage.
Groups = dict[str, dict[int, tuple[int, ...]]]


class Holding(NamedTuple):
    """What a rank says of one of its parameters, as JSON.

    Attributes:
        group: The number of its parameter group, or None if it is in none.
        pieces: The offsets, the sizes and the local offsets of each.
    """

    name: str
    group: int | None
    is_frozen: bool
    shape: list[int]
    expert_dim: int | None
    pieces: list[Any]

    @classmethod
    def of(cls, entry: Entry, group: int | None) -> "Holding":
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
    """One rank passes a box on to the other members of its process group of that name.

    They run in sorted order, so those in smaller groups come first.

    Attributes:
        root: The sender's rank within that group.
    """

    group_size: int
    group: str
    root: int


class Move(NamedTuple):
    """A box that `rank` holds.

    Attributes:
        is_source: Whether it is the one of the box's holders that sends the gradient.
        is_from_owner: Whether the owner sends it the updated box. If not, a broadcast brings it.
        broadcasts: Those of the updated box in which it takes part, as the root or not.
    """

    rank: int
    in_local: Box
    in_whole: Box
    is_source: bool
    is_from_owner: bool = True
    broadcasts: tuple[Broadcast, ...] = ()


class Unit(NamedTuple):
    """What the inner optimiser takes for one parameter: a tensor, or one expert in a stack.

    Attributes:
        label: The parameter's name in its stage.
        sizes: Its shape. For an expert, that has a 1 where the stack has its experts.
        bucket: Units with the same number travel at the same time.
    """

    label: str
    group: int
    sizes: tuple[int, ...]
    expert: Expert | None
    owner: int
    moves: list[Move]
    bucket: int = 0


class Planner:
    """Chooses owners. It remembers how much each owns, so that later groups keep the balance."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._owned: Counter[int] = Counter()  # elements, by rank

    def plan(self, by_rank: list[dict[str, Any]], groups: Groups) -> list[Unit]:
        """The units, from each rank's holdings by label. Only this rank's moves are kept.

        Args:
            groups: Those that may broadcast to a box's replicas.
        """
        holders: dict[str, dict[int, Holding]] = defaultdict(dict)
        for rank, said in enumerate(by_rank):
            for label, fields in said.items():
                holders[label][rank] = Holding(*fields)
        wanted = []
        for label, holdings in holders.items():
            first = _agreed(holdings)
            if first.group is not None:
                wanted += [(label, first, box, expert) for box, expert in _parts_of(first)]
        # Largest first, so that small ones even the loads out. Frozen ones cost no work.
        wanted.sort(key=lambda unit: (unit[1].is_frozen, -unit[2].numel))

        units = []
        buckets: list[_Bucket] = []
        for label, first, box, expert in wanted:
            owner = self._choose_owner(box, holders[label])
            moves = _moves(box, owner, holders[label], groups)
            bucket = _add_to_bucket(buckets, owner, box.numel, moves)
            own = [move for move in moves if self._takes_part(move, owner)]
            units.append(Unit(label, first.group or 0, box.sizes, expert, owner, own, bucket))
        return units

    def _choose_owner(self, box: Box, holdings: dict[int, Holding]) -> int:
        """A rank that has the parameter and owns least. A holder of `box` comes first."""
        least = min(self._owned[rank] for rank in holdings)
        idle = [rank for rank in holdings if self._owned[rank] == least]
        owner = next((rank for rank in idle if any(_overlaps(holdings[rank], box))), idle[0])
        self._owned[owner] += box.numel
        return owner

    def _takes_part(self, move: Move, owner: int) -> bool:
        return move.rank == self._rank or (owner == self._rank and move.is_from_owner)


def _agreed(holdings: dict[int, Holding]) -> Holding:
    first, *others = holdings.values()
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


def _parts_of(holding: Holding) -> Iterator[tuple[Box, Expert | None]]:
    everything = Box.covering(holding.shape)
    dim = holding.expert_dim
    if dim is None:
        yield everything, None
        return
    sizes = with_item(holding.shape, dim, 1)
    for number in range(holding.shape[dim]):
        yield Box(with_item(everything.offsets, dim, number), sizes), Expert(dim, number)


def _overlaps(holding: Holding, box: Box) -> Iterator[tuple[Box, Box]]:
    """Where the elements of `box` that a rank holds lie in its tensor, and where in `box`."""
    for offsets, sizes, local_offsets in holding.pieces:
        for transfer in plan_transfers([Box(tuple(offsets), tuple(sizes))], [box]):
            yield transfer.in_source.shifted(local_offsets), transfer.in_target


def _moves(box: Box, owner: int, holdings: dict[int, Holding], groups: Groups) -> list[Move]:
    copies: dict[Box, list[tuple[int, Box]]] = defaultdict(list)
    for rank, holding in holdings.items():
        for in_local, in_whole in _overlaps(holding, box):
            copies[in_whole].append((rank, in_local))
    if (held := sum(part.numel for part in copies)) != box.numel:
        raise ArgumentError(
            f"The ranks' shards of {holdings[owner].name} have {held} elements, but it has "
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
            moves.append(Move(rank, in_local, in_whole, is_source, rank in roots, broadcasts[rank]))
    return moves


def _plan_broadcasts(
    holders: set[int], owner: int, groups: Groups
) -> tuple[set[int], dict[int, tuple[Broadcast, ...]]]:
    """The holders of a box to which the owner sends it, and each holder's broadcasts.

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
class _Bucket:
    """The elements that each rank needs buffers for, while some units travel.

    Attributes:
        owned: By owner.
        held: By holder, of other ranks' units.
        most_held: The limit of `held`.
    """

    most_held: int
    owned: Counter[int] = field(default_factory=Counter)
    held: Counter[int] = field(default_factory=Counter)

    def has_room(self, owner: int, elements: int, held: Counter[int]) -> bool:
        if self.owned[owner] and self.owned[owner] + elements > BUCKET_ELEMENTS:
            return False
        return all(self.held[rank] + more <= self.most_held for rank, more in held.items())


def _add_to_bucket(buckets: list[_Bucket], owner: int, elements: int, moves: list[Move]) -> int:
    """The number of the first bucket with room for a unit. Each has room for all the owners."""
    held: Counter[int] = Counter()
    for move in moves:
        if move.is_from_owner and move.rank != owner:
            held[move.rank] += move.in_whole.numel
    with_room = (n for n, bucket in enumerate(buckets) if bucket.has_room(owner, elements, held))
    number = next(with_room, len(buckets))
    if number == len(buckets):
        # An even shard of every owner's tensor adds up to one tensor. Uneven ones need some more.
        buckets.append(_Bucket(most_held=2 * max(elements, BUCKET_ELEMENTS)))
    buckets[number].owned[owner] += elements
    buckets[number].held.update(held)
    return number
