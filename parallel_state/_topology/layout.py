"""All rank arithmetic, without torch and without processes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .._checks import suggest, whole_number
from .._errors import LayoutError

DEFAULT_ORDER = "tp-cp-ep-dp-pp"

# The same ranks are cut twice, for dense and for expert layers. Each view maps a word of `order` to
# its axis.
_DENSE = {"tp": "tp", "cp": "cp", "dp": "dp", "pp": "pp"}
_EXPERT = {"tp": "etp", "ep": "ep", "dp": "edp", "pp": "pp"}
_WORDS = DEFAULT_ORDER.split("-")

_Digit = tuple[int, int]  # a rank is a mixed-radix number; an axis is one digit's (stride, size)


@dataclass(frozen=True, init=False)
class Layout:
    """How the ranks are divided among the parallel axes. An immutable value.

    Dense layers see the axes `tp`, `cp`, `dp` and `pp`. Expert layers see the same ranks as `etp`,
    `ep`, `edp` and `pp`. `dp` and `edp` take the ranks that are left over.

    Example:
        layout = Layout(8, tp=2, pp=2)
        layout.dp  # 2
        layout.ranks(5, "dp")  # (5, 7)

    Args:
        world_size: The number of ranks.
        tp: The ranks that split each weight.
        pp: The ranks that split the layers.
        cp: The ranks that split each sequence.
        ep: The ranks that hold different experts.
        etp: The ranks that split each expert's weights. By default `tp`.
        vpp: The model chunks on each pipeline rank, for an interleaved schedule.
        order: The axes, from the one whose ranks are neighbours to the slowest.
    """

    world_size: int
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    vpp: int | None
    order: str
    _views: tuple[dict[str, _Digit], ...] = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        world_size: int,
        *,
        tp: int = 1,
        pp: int = 1,
        cp: int = 1,
        ep: int = 1,
        etp: int | None = None,
        vpp: int | None = None,
        order: str = DEFAULT_ORDER,
    ) -> None:
        given = {"world_size": world_size, "tp": tp, "pp": pp, "cp": cp, "ep": ep}
        given["etp"] = tp if etp is None else etp
        fields = vars(self)  # the instance is frozen
        fields.update(
            {name: whole_number(name, size, error=LayoutError) for name, size in given.items()}
        )
        fields["vpp"] = None if vpp is None else whole_number("vpp", vpp, error=LayoutError)
        self._check_sizes()
        words = self._parse(order)
        fields["order"] = "-".join(words)
        dense = self._view(words, _DENSE)
        expert = self._view(words, _EXPERT)
        fields["_views"] = dense, expert
        if self.pp > 1 and dense["pp"] != expert["pp"]:
            raise LayoutError(
                f"order={order!r} gives dense and expert layers different pipelines: stages are "
                f"{dense['pp'][0]} and {expert['pp'][0]} ranks apart. Put 'pp' last in the order."
            )

    @property
    def dp(self) -> int:
        """The number of data-parallel copies of a dense layer."""
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def edp(self) -> int:
        """The number of data-parallel copies of an expert."""
        return self.world_size // (self.etp * self.ep * self.pp)

    def size(self, *axes: str) -> int:
        """How many ranks a group has.

        Args:
            axes: Those along which its members differ: dense ones, or expert ones.
        """
        inside, _ = self._digits(axes)
        return math.prod(size for _, size in inside)

    def index(self, rank: int, *axes: str) -> int:
        """The position of a rank in its group.

        Args:
            rank: From 0 to `world_size - 1`.
            axes: Those along which the group's members differ.
        """
        self._check_rank(rank)
        inside, _ = self._digits(axes)
        position = 0
        for stride, size in reversed(inside):
            position = position * size + rank // stride % size
        return position

    def ranks(self, rank: int, *axes: str) -> tuple[int, ...]:
        """The members of a rank's group, ascending. It costs that group's size, not the world's.

        Args:
            rank: From 0 to `world_size - 1`.
            axes: Those along which the group's members differ.
        """
        self._check_rank(rank)
        inside, _ = self._digits(axes)
        distance_from_first = sum(rank // stride % size * stride for stride, size in inside)
        return tuple(_span(rank - distance_from_first, inside))

    def groups(self, *axes: str) -> Iterator[tuple[int, ...]]:
        """Every group of one kind, ordered by first member.

        Args:
            axes: Those along which a group's members differ.
        """
        inside, outside = self._digits(axes)
        return (tuple(_span(first, inside)) for first in _span(0, outside))

    def _digits(self, axes: Sequence[str]) -> tuple[list[_Digit], list[_Digit]]:
        """The digits that vary inside a group over `axes`, and the rest; each fastest first."""
        for view in self._views:
            if all(axis in view for axis in axes):
                inside = [digit for axis, digit in view.items() if axis in axes]
                outside = [digit for axis, digit in view.items() if axis not in axes]
                return inside, outside
        raise LayoutError(
            f"There is no group over the axes {tuple(axes)}. Combine the dense axes "
            f"({', '.join(_DENSE.values())}) or the expert axes ({', '.join(_EXPERT.values())})."
        )

    def _view(self, words: Iterable[str], axes: dict[str, str]) -> dict[str, _Digit]:
        view = {}
        stride = 1
        for word in words:
            if word in axes:
                size = getattr(self, axes[word])
                view[axes[word]] = stride, size
                stride *= size
        return view

    def _check_rank(self, rank: int) -> None:
        if whole_number("rank", rank, 0, LayoutError) >= self.world_size:
            raise LayoutError(f"rank={rank} is outside the layout. Use 0 to {self.world_size - 1}.")

    def _check_sizes(self) -> None:
        for axes in (("tp", "cp", "pp"), ("etp", "ep", "pp")):
            sizes = [getattr(self, axis) for axis in axes]
            if self.world_size % (product := math.prod(sizes)):
                raise LayoutError(
                    f"world_size={self.world_size} is not divisible by {' x '.join(axes)} = "
                    f"{' x '.join(map(str, sizes))} = {product}. Run on a multiple of {product} "
                    f"ranks, or choose sizes whose product divides {self.world_size}."
                )
        if self.vpp is not None and self.pp == 1:
            raise LayoutError(
                f"vpp={self.vpp} needs a pipeline, but pp=1. Raise pp, or leave vpp out."
            )

    def _parse(self, order: str) -> list[str]:
        """The words of `order`, completed by the size-1 axes that it leaves out."""
        words = str(order).lower().split("-")
        for word in words:
            if word not in _WORDS:
                raise LayoutError(
                    f"order={order!r} has the unknown axis {word!r}. {suggest(word, _WORDS)}"
                )
            if words.count(word) > 1:
                raise LayoutError(f"order={order!r} names {word!r} twice. Name each axis once.")
        for word, axis in (*_DENSE.items(), *_EXPERT.items()):
            if word not in words and getattr(self, axis) > 1:
                raise LayoutError(
                    f"order={order!r} leaves out {word!r}, but {axis}={getattr(self, axis)}. "
                    "Name every axis that is larger than 1."
                )
        return words + [word for word in _WORDS if word not in words]


def _span(first: int, digits: Iterable[_Digit]) -> Sequence[int]:
    """Every rank reached from `first` by varying `digits`, ascending.

    It stays a `range` for as long as the ranks are evenly spaced.
    """
    ranks: Sequence[int] = range(first, first + 1)
    for stride, size in digits:
        if size == 1:
            continue
        if len(ranks) == 1:
            ranks = range(first, first + stride * size, stride)
        elif isinstance(ranks, range) and len(ranks) * ranks.step == stride:
            ranks = range(first, first + stride * size, ranks.step)
        else:
            ranks = [rank + offset for offset in range(0, stride * size, stride) for rank in ranks]
    return ranks
