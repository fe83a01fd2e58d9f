"""The wording and argument checks that error messages share."""

import difflib
import operator
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from ._errors import ArgumentError

_T = TypeVar("_T")
_MOST_RUNS = 12


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as runs: `0-3, 8, 16-64 step 16`."""
    values = sorted(numbers)
    runs: list[str] = []
    start = 0
    while start < len(values) and len(runs) < _MOST_RUNS:
        end = start + 1
        step = values[end] - values[start] if end < len(values) else 1
        while end < len(values) and values[end] - values[end - 1] == step:
            end += 1
        if end - start < (2 if step == 1 else 4):
            end = start + 1
            runs.append(str(values[start]))
        else:
            runs.append(
                f"{values[start]}-{values[end - 1]}" + (f" step {step}" if step > 1 else "")
            )
        start = end
    return ", ".join(runs) + (f" and {len(values) - start} more" if start < len(values) else "")


def name_ranks(ranks: Collection[int]) -> str:
    """`rank 3` or `ranks 0-2`."""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {ranges(ranks)}"


def suggest(value: object, choices: Iterable[object]) -> str:
    """The fix for a value that is not among `choices`."""
    by_text = {str(choice).lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(value).lower(), by_text, n=1)
    listing = f"Use one of: {', '.join(map(repr, by_text.values()))}."
    return f"Did you mean {by_text[close[0]]!r}? {listing}" if close else listing


def one_of(name: str, value: _T, choices: Iterable[object]) -> _T:
    """Return `value`, or refuse it if it is not among `choices`."""
    known = list(choices)
    if value not in known:
        raise ArgumentError(f"{name}={value!r} is not supported. {suggest(value, known)}")
    return value


def whole_number(
    name: str, value: Any, least: int = 1, error: type[ArgumentError] = ArgumentError
) -> int:
    """Return `value` as an int, or refuse it. NumPy's integers pass; floats and booleans do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < least:
        raise error(f"{name}={value!r} is not valid: pass a whole number that is at least {least}.")
    return operator.index(value)
