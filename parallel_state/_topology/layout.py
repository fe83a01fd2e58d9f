"""`Layout`: all rank arithmetic, without torch and without processes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields

from .._errors import LayoutError
from .._validation import suggest, whole_number

DEFAULT_ORDER = "tp-cp-ep-dp-pp"

_WORDS = DEFAULT_ORDER.split("-")
_GTP_WORDS = {"gtp": "cp", "egtp": "ep"}  # each with the word that it follows by default
_SHARDED_WORDS = ("tp", "gtp", "cp", "dp", "pp")  # the dense order under GTP's sequence shards

# A rank is a mixed-radix number. It is read twice: as a dense layer sees it, and as an expert does.
_Digit = tuple[int, int]  # its stride and its size
_Sizes = dict[str, dict[str, int]]  # for each word of an order, its digits and their sizes

# The digits that make up each axis. GTP has none of its own: it takes some of DP's, and of CP's.
_DENSE_AXES = {
    "tp": {"tp"},
    "cp": {"cp", "gtp_sequence"},
    "dp": {"dp", "gtp_batch"},
    "pp": {"pp"},
    "gtp": {"gtp_sequence", "gtp_batch"},
    "cp_no_gtp": {"cp"},
    "dp_no_gtp": {"dp"},
}
_EXPERT_AXES = {
    "etp": {"etp"},
    "ep": {"ep"},
    "edp": {"edp", "egtp"},
    "pp": {"pp"},
    "egtp": {"egtp"},
    "edp_no_gtp": {"edp"},
}


@dataclass(frozen=True, init=False, repr=False)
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
        gtp: Of the `dp` ranks, those over which Megatron's generalised tensor parallelism shards
            a weight. They still count in `dp`, and our layers treat them as any other
            data-parallel ranks. `dp_no_gtp` is `dp` without this axis, which follows `cp` unless
            `order` names it.
        egtp: The same for experts and `edp`. It follows `ep`.
        gtp_sequence_shards: The factor of `gtp` that is taken from `cp` instead of `dp`. Above 1,
            dense layers have the order tp-gtp-cp-dp-pp, as in Megatron.
    """

    __module__ = "parallel_state"  # so that pickles of it do not name this file

    world_size: int
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    vpp: int | None
    order: str
    gtp: int = 1
    egtp: int = 1
    gtp_sequence_shards: int = 1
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
        gtp: int = 1,
        egtp: int = 1,
        gtp_sequence_shards: int = 1,
    ) -> None:
        sizes = {
            "world_size": world_size,
            "tp": tp,
            "pp": pp,
            "cp": cp,
            "ep": ep,
            "etp": tp if etp is None else etp,
            "gtp": gtp,
            "egtp": egtp,
            "gtp_sequence_shards": gtp_sequence_shards,
        }
        values = vars(self)  # the instance is frozen
        for name, size in sizes.items():
            values[name] = whole_number(name, size, error=LayoutError)
        values["vpp"] = None if vpp is None else whole_number("vpp", vpp, error=LayoutError)
        self._check_sizes()
        self._check_gtp()
        words = self._parse(order)
        values["order"] = "-".join(words)
        dense = _view(self._dense_digits(), words if gtp_sequence_shards == 1 else _SHARDED_WORDS)
        expert = _view(self._expert_digits(), words)
        values["_views"] = dense, expert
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
            axes: The axes along which its members differ: dense ones, or expert ones.
        """
        inside, _ = self._digits(axes)
        return math.prod(size for _, size in inside)

    def index(self, rank: int, *axes: str) -> int:
        """The position of a rank in its group.

        Args:
            rank: From 0 to `world_size - 1`.
            axes: The axes along which the group's members differ.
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
            axes: The axes along which the group's members differ.
        """
        self._check_rank(rank)
        inside, _ = self._digits(axes)
        distance_from_first = sum(rank // stride % size * stride for stride, size in inside)
        return tuple(_span(rank - distance_from_first, inside))

    def groups(self, *axes: str) -> Iterator[tuple[int, ...]]:
        """Every group of one kind, ordered by first member.

        Args:
            axes: The axes along which a group's members differ.
        """
        inside, outside = self._digits(axes)
        return (tuple(_span(first, inside)) for first in _span(0, outside))

    def __repr__(self) -> str:
        """The sizes and the order. GTP's sizes are left out where they have their default."""
        given = [one for one in fields(self) if one.repr]
        shown = [one.name for one in given if getattr(self, one.name) != one.default]
        return f"Layout({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def _digits(self, axes: Sequence[str]) -> tuple[list[_Digit], list[_Digit]]:
        """The digits that vary inside a group over `axes`, and the rest; each fastest first."""
        for view, digits_of in zip(self._views, (_DENSE_AXES, _EXPERT_AXES), strict=True):
            if all(axis in digits_of for axis in axes):
                varying = {name for axis in axes for name in digits_of[axis]}
                inside = [digit for name, digit in view.items() if name in varying]
                outside = [digit for name, digit in view.items() if name not in varying]
                return inside, outside
        raise LayoutError(
            f"There is no group over the axes {tuple(axes)}. Combine the dense axes "
            "(tp, cp, dp, pp) or the expert axes (etp, ep, edp, pp)."
        )

    def _dense_digits(self) -> _Sizes:
        of_cp = self.gtp_sequence_shards
        of_dp = self.gtp // of_cp
        return {
            "tp": {"tp": self.tp},
            "gtp": {"gtp_sequence": of_cp, "gtp_batch": of_dp},
            "cp": {"cp": self.cp // of_cp},
            "dp": {"dp": self.dp // of_dp},
            "pp": {"pp": self.pp},
        }

    def _expert_digits(self) -> _Sizes:
        return {
            "tp": {"etp": self.etp},
            "ep": {"ep": self.ep},
            "egtp": {"egtp": self.egtp},
            "dp": {"edp": self.edp // self.egtp},
            "pp": {"pp": self.pp},
        }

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

    def _check_gtp(self) -> None:
        shards = self.gtp_sequence_shards
        if self.gtp % shards or self.cp % shards:
            raise LayoutError(
                f"GTP has {shards} sequence shards, which must divide both gtp={self.gtp} and "
                f"cp={self.cp}. Choose a divisor of {math.gcd(self.gtp, self.cp)}."
            )
        for name, taken, axis in (("gtp", self.gtp // shards, "dp"), ("egtp", self.egtp, "edp")):
            if getattr(self, axis) % taken:
                raise LayoutError(
                    f"{name}={getattr(self, name)} takes {taken} data-parallel ranks, but the "
                    f"other sizes leave {axis}={getattr(self, axis)}, which is not divisible by "
                    "that. Lower it, or run on more ranks."
                )

    def _parse(self, order: str) -> list[str]:
        """The words of `order`, completed by the axes that it may leave out."""
        # Megatron has one word for both GTP axes.
        words = str(order).lower().replace("gtp_remat", "gtp-egtp").split("-")
        for word in words:
            if word not in _WORDS and word not in _GTP_WORDS:
                raise LayoutError(
                    f"order={order!r} has the unknown axis {word!r}. {suggest(word, _WORDS)}"
                )
            if words.count(word) > 1:
                raise LayoutError(f"order={order!r} names {word!r} twice. Name each axis once.")
        for digits in (self._dense_digits(), self._expert_digits()):
            for word in _WORDS:
                for axis, size in digits.get(word, {}).items():
                    if word not in words and size > 1:
                        raise LayoutError(
                            f"order={order!r} leaves out {word!r}, but {axis}={size}. "
                            "Name every axis that is larger than 1."
                        )
        for word, usual_neighbour in _GTP_WORDS.items():
            words = with_word(words, word, after=usual_neighbour)
            if getattr(self, word) == 1:
                words.remove(word)
        return words + [word for word in _WORDS if word not in words]


def with_word(words: Sequence[str], word: str, after: str) -> list[str]:
    """`words` with `word` in it. If it is new, it follows `after`, or else "tp", or comes first."""
    if word in words:
        return list(words)
    place = next((words.index(one) + 1 for one in (after, "tp") if one in words), 0)
    return [*words[:place], word, *words[place:]]


def _view(digits: _Sizes, words: Iterable[str]) -> dict[str, _Digit]:
    """The stride and size of each digit, when they are laid out in the order of `words`."""
    view = {}
    stride = 1
    for word in words:
        for name, size in digits.get(word, {}).items():
            view[name] = stride, size
            stride *= size
    return view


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
