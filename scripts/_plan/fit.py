"""The layout that the flags ask for, or the nearest ones that exist."""

import argparse
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from parallel_state import Layout, LayoutError

_Sizes = dict[str, int]
_MOST_SUGGESTIONS = 3


def layout_of(flags: argparse.Namespace, world: int | None) -> Layout:
    """With no `world`, the smallest one that fits."""
    sizes = {
        axis: size
        for axis in ("tp", "cp", "dp", "pp", "ep", "etp")
        if (size := getattr(flags, axis))
    }
    worlds = _worlds_near(sizes, world or 1)
    world = world or worlds[0]
    if not _divides(sizes, world):
        lines = [_as_flags(other, sizes) for other in worlds if _divides(sizes, other)]
        lines += [_as_flags(world, other) for other in _sizes_near(sizes, world, flags)]
        raise LayoutError(
            "\n  ".join([f"{_why_not(sizes, world)} The nearest layouts that fit:", *lines])
        )
    return _layout(sizes, world, flags)


def _layout(sizes: _Sizes, world: int, flags: argparse.Namespace) -> Layout:
    given = {axis: size for axis, size in sizes.items() if axis != "dp"}
    return Layout(world, **given, vpp=flags.vpp if flags.vpp > 1 else None, order=flags.order)


def _factors(sizes: _Sizes) -> tuple[_Sizes, _Sizes]:
    """The sizes whose product must divide the world: for dense layers, and for experts."""
    dense: _Sizes = {axis: sizes[axis] for axis in ("tp", "cp", "dp", "pp") if axis in sizes}
    return dense, {"etp": sizes.get("etp", sizes["tp"]), "ep": sizes["ep"], "pp": sizes["pp"]}


def _products(sizes: _Sizes) -> tuple[int, int]:
    dense, expert = _factors(sizes)
    return math.prod(dense.values()), math.prod(expert.values())


def _divides(sizes: _Sizes, world: int) -> bool:
    dense, expert = _products(sizes)
    dense_fits = world == dense if "dp" in sizes else world % dense == 0
    return dense_fits and world % expert == 0


def _why_not(sizes: _Sizes, world: int) -> str:
    dense, expert = _factors(sizes)
    product = math.prod(dense.values())
    must_equal = "dp" in sizes and world != product
    factors = dense if must_equal or world % product else expert
    terms = (
        " x ".join(f"{axis.upper()} {size}" for axis, size in factors.items() if size > 1) or "DP 1"
    )
    total = f" = {math.prod(factors.values())}" if " x " in terms else ""
    relation = "" if must_equal else "a multiple of "
    return f"{world} ranks are not {relation}{terms}{total}."


def _worlds_near(sizes: _Sizes, world: int) -> list[int]:
    dense, expert = _products(sizes)
    if "dp" in sizes:
        return [dense]
    unit = math.lcm(dense, expert)
    return [multiple * unit for multiple in (world // unit, world // unit + 1) if multiple]


def _sizes_near(sizes: _Sizes, world: int, flags: argparse.Namespace) -> list[_Sizes]:
    """Sizes that fit `world`: those that change the fewest flags, and by the smallest ratio."""
    divisors = [size for size in range(1, math.isqrt(world) + 1) if world % size == 0]
    divisors = sorted({*divisors, *(world // size for size in divisors)})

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
                dp = _layout(other, world, flags).dp
                yield {axis: other.get(axis, dp) for axis in sizes}

    def distance(other: _Sizes) -> tuple[int, float]:
        ratios = [abs(math.log(other[axis] / sizes[axis])) for axis in sizes]
        return sum(ratio > 0 for ratio in ratios), sum(ratios)

    ranked = sorted(candidates(), key=distance)
    return [other for other in ranked if distance(other)[0] == distance(ranked[0])[0]][
        :_MOST_SUGGESTIONS
    ]


def _as_flags(world: int, sizes: _Sizes) -> str:
    given = {axis: size for axis, size in sizes.items() if size > 1 or axis == "etp"}
    return " ".join(f"--{flag} {size}" for flag, size in {"world": world, **given}.items())
