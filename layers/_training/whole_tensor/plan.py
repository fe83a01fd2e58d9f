"""Which rank of a stage owns each whole tensor, and which boxes travel to it and back.

Every rank works out the same plan from what all have said of their parameters.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from parallel_state import AgreementError, ArgumentError
from parallel_state._sharding import Box, localize, plan_transfers, with_item

from ..._modules import declarations_of
from ..._state import Entry, Expert

BUCKET_ELEMENTS = 2**24  # that a rank sends or receives at once, unless one tensor has more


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


class Move(NamedTuple):
    """A box that `rank` holds. All get the updated one, and one of each box's holders sends."""

    rank: int
    in_local: Box
    in_whole: Box
    is_source: bool


class Unit(NamedTuple):
    """What the inner optimiser takes for one parameter: a tensor, or one expert in a stack.

    Attributes:
        label: The parameter's name in its stage.
        sizes: Its shape. For an expert, that has a 1 where the stack has its experts.
    """

    label: str
    group: int
    sizes: tuple[int, ...]
    expert: Expert | None
    owner: int
    moves: list[Move]


class Planner:
    """Chooses owners. It remembers how much each owns, so that later groups keep the balance."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._owned: Counter[int] = Counter()  # elements, by rank

    def plan(self, by_rank: list[dict[str, Any]]) -> list[list[Unit]]:
        """Buckets of units, from each rank's holdings by label. Only this rank's moves are kept."""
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
        for label, first, box, expert in wanted:
            owner = self._choose_owner(box, holders[label])
            moves = _moves(box, owner, holders[label])
            units.append(Unit(label, first.group or 0, box.sizes, expert, owner, moves))
        return [list(map(self._with_own_moves, bucket)) for bucket in _buckets(units)]

    def _choose_owner(self, box: Box, holdings: dict[int, Holding]) -> int:
        """A rank that has the parameter and owns least. A holder of `box` comes first."""
        least = min(self._owned[rank] for rank in holdings)
        idle = [rank for rank in holdings if self._owned[rank] == least]
        owner = next((rank for rank in idle if any(_overlaps(holdings[rank], box))), idle[0])
        self._owned[owner] += box.numel
        return owner

    def _with_own_moves(self, unit: Unit) -> Unit:
        own = [move for move in unit.moves if self._rank in (move.rank, unit.owner)]
        return unit._replace(moves=own)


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


def _moves(box: Box, owner: int, holdings: dict[int, Holding]) -> list[Move]:
    moves = []
    sent: set[Box] = set()
    for rank in sorted(holdings, key=lambda rank: abs(rank - owner)):  # the nearest copy sends
        for in_local, in_whole in _overlaps(holdings[rank], box):
            moves.append(Move(rank, in_local, in_whole, is_source=in_whole not in sent))
            sent.add(in_whole)
    if (held := sum(part.numel for part in sent)) != box.numel:
        raise ArgumentError(
            f"The ranks' shards of {holdings[owner].name} have {held} elements, but it has "
            f"{box.numel}. Shard all its copies alike, and only over the ranks of one stage."
        )
    return moves


def _buckets(units: list[Unit]) -> list[list[Unit]]:
    buckets: list[list[Unit]] = []
    traffic: Counter[int] = Counter()  # of the last bucket, by rank
    for unit in units:
        more: Counter[int] = Counter()
        for move in unit.moves:
            if move.rank != unit.owner:
                more[move.rank] += move.in_whole.numel
            if move.is_source:
                more[unit.owner] += move.in_whole.numel
        if not buckets or any(traffic[rank] + more[rank] > BUCKET_ELEMENTS for rank in more):
            buckets.append([])
            traffic.clear()
        buckets[-1].append(unit)
        traffic.update(more)
    return buckets
