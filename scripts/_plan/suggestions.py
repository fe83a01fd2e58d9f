"""Suggesting the nearest layouts that fit, when the one that the flags ask for does not."""

import argparse
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from parallel_state import Layout, LayoutError

from .._flags import fewest_ranks, layout_of
from .._terminal import axis_product

_Sizes = dict[str, int]  # by axis
_MOST_SUGGESTIONS = 3


def layout_or_suggestions(flags: argparse.Namespace, world: int | None) -> Layout:
    """The layout that the flags ask for. If it does not fit, the error lists some that do."""
    ones = {axis: 1 for axis in ("tp", "cp", "pp", "ep") if getattr(flags, axis) is None}
    flags = argparse.Namespace(**vars(flags) | ones)
    axes = "tp", "cp", "dp", "pp", "ep", "etp"
    sizes = {axis: size for axis in axes if (size := getattr(flags, axis))}
    unit = fewest_ranks(flags)
    world = world or unit
    if (reason := _why_not(sizes, world)) is None:
        return layout_of(flags, world)
    below = world // unit * unit
    worlds = [unit] if flags.dp else [below, below + unit]
    lines = [_as_flags(other, sizes) for other in worlds if other and not _why_not(sizes, other)]
    lines += [_as_flags(world, other) for other in _sizes_near(sizes, world, flags)]
    raise LayoutError("\n  ".join([f"{reason} The nearest layouts that fit:", *lines]))


def divisors_of(number: int) -> list[int]:
    lower = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*lower, *(number // size for size in lower)})


def _why_not(sizes: _Sizes, world: int) -> str | None:
    """Why the sizes of the dense layers or of the experts do not fit `world`, or None."""
    dense: _Sizes = {axis: sizes[axis] for axis in ("tp", "cp", "dp", "pp") if axis in sizes}
    expert = {"etp": sizes.get("etp", sizes["tp"]), "ep": sizes["ep"], "pp": sizes["pp"]}
    if "dp" in sizes and world != math.prod(dense.values()):
        return f"{world} ranks are not {_as_product(dense)}."
    for factors in (dense, expert):
        if world % math.prod(factors.values()):
            return f"{world} ranks are not a multiple of {_as_product(factors)}."
    return None


def _as_product(factors: _Sizes) -> str:
    terms = axis_product(factors) or "DP 1"
    return f"{terms} = {math.prod(factors.values())}" if " x " in terms else terms


def _sizes_near(sizes: _Sizes, world: int, flags: argparse.Namespace) -> list[_Sizes]:
    """Sizes that fit `world`: those that change the fewest flags, and by the smallest ratio."""
    divisors = divisors_of(world)

    def choices(axis: str) -> set[int]:
        if sizes[axis] == 1 and axis != "dp":
            return {1}
        below = [d for d in divisors if d <= sizes[axis]]
        above = [d for d in divisors if d > sizes[axis]]
        return {1, *below[-2:], *above[:2]}

    def candidates() -> Iterator[_Sizes]:
        free = [axis for axis in sizes if axis != "dp"]
        for values in itertools.product(*(sorted(choices(axis)) for axis in free)):
            with suppress(LayoutError):
                other = dict(zip(free, values, strict=True))
                dp = layout_of(argparse.Namespace(**vars(flags) | other | {"dp": None}), world).dp
                yield {axis: other.get(axis, dp) for axis in sizes}

    def distance(other: _Sizes) -> tuple[int, float]:
        ratios = [abs(math.log(other[axis] / sizes[axis])) for axis in sizes]
        return sum(ratio > 0 for ratio in ratios), sum(ratios)

    ranked = sorted(candidates(), key=distance)
    nearest = [other for other in ranked if distance(other)[0] == distance(ranked[0])[0]]
    return nearest[:_MOST_SUGGESTIONS]


def _as_flags(world: int, sizes: _Sizes) -> str:
    given = {axis: size for axis, size in sizes.items() if size > 1 or axis == "etp"}
    return " ".join(f"--{flag} {size}" for flag, size in {"world": world, **given}.items())
