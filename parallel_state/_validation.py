"""The argument checks and the wording that error messages share, and whole-number arithmetic."""

import difflib
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from ._errors import ArgumentError

_T = TypeVar("_T")
_MOST_RUNS = 12


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as runs: `0-3, 8, 16-64 step 16`."""
    values = sorted(numbers)
    shown = list(itertools.islice(runs_of(values), _MOST_RUNS))
    runs = []
    for run in shown:
        if len(run) == 1:
            runs.append(str(run[0]))
        elif run.step == 1:
            runs.append(f"{run[0]}-{run[-1]}")
        else:
            runs.append(f"{run[0]}-{run[-1]} step {run.step}")
    return ", ".join(runs) + _and_more(len(values) - sum(map(len, shown)))


def runs_of(numbers: Iterable[int]) -> Iterator[range]:
    """The numbers, ascending, as few evenly spaced runs."""
    values = sorted(numbers)
    start = 0
    while start < len(values):
        run = _run_from(values, start)
        yield run
        start += len(run)


def listed(items: Sequence[str], most: int) -> str:
    """Write at most `most` items, and count the rest: `a, b and 3 more`."""
    return ", ".join(items[:most]) + _and_more(len(items) - most)


def name_ranks(ranks: Collection[int]) -> str:
    """Name ranks in a message: `rank 3` or `ranks 0-2`."""
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {ranges(ranks)}"


def suggest(value: object, choices: Iterable[object]) -> str:
    """The advice for a value that is not among `choices`: the closest one, and all of them."""
    by_text = {str(choice).lower(): choice for choice in choices}
    listing = f"Use one of: {', '.join(map(repr, by_text.values()))}."
    close = difflib.get_close_matches(str(value).lower(), by_text, n=1)
    if close:
        return f"Did you mean {by_text[close[0]]!r}? {listing}"
    return listing


def one_of(name: str, value: _T, choices: Iterable[object]) -> _T:
    """Return `value`, or refuse it if it is not among `choices`."""
    known = list(choices)
    if value not in known:
        raise ArgumentError(f"{name}={value!r} is not supported. {suggest(value, known)}")
    return value


def whole_number(
    name: str, value: object, least: int = 1, error: type[ArgumentError] = ArgumentError
) -> int:
    """Return `value` as an int, or refuse it. NumPy's integers pass; floats and booleans do not."""
    if not hasattr(value, "__index__") or isinstance(value, bool) or operator.index(value) < least:
        raise error(f"{name}={value!r} is not valid: pass a whole number that is at least {least}.")
    return operator.index(value)


def probability(name: str, value: float) -> float:
    """Return `value`, or refuse it if it is not a number from 0 to 1."""
    try:
        is_valid = 0 <= value <= 1
    except TypeError:
        is_valid = False
    if not is_valid:
        raise ArgumentError(f"{name}={value!r} is not a probability. Pass a number from 0 to 1.")
    return value


def major_and_minor(version: str) -> tuple[int, ...]:
    """The first two numbers of a version: `(2, 13)` for "2.13.0+cpu"."""
    return tuple(int(number) for number in version.split(".")[:2])


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def _run_from(values: list[int], start: int) -> range:
    """The evenly spaced values from `values[start]` on, or that one if they are too few."""
    first = values[start]
    step = values[start + 1] - first if start + 1 < len(values) else 1
    length = 1
    while start + length < len(values) and values[start + length] == first + length * step:
        length += 1
    shortest = 2 if step == 1 else 4
    if step == 0 or length < shortest:
        return range(first, first + 1)
    return range(first, first + length * step, step)


def _and_more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""
