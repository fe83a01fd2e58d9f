"""Slurm's host lists, such as `login,gpu[01-04,09]`."""

import re
from collections.abc import Iterator

from .._errors import ArgumentError

_ENTRY = re.compile(r"(?:[\w.-]|\[[^\[\]]*\])+", re.ASCII)
_BETWEEN_ENTRIES = re.compile(r"[,\s]+(?![^\[]*\])")
_BRACKETS = re.compile(r"\[(.*?)\]")
_RUN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_LONGEST_RUN = 65536  # Slurm's own limit

_Run = tuple[range, int]  # numbers, and the width that they are padded to


def expand_hostlist(text: str) -> Iterator[str]:
    """The hosts that `text` lists, in the order of `scontrol show hostnames`.

    The whole list is checked before the first is given.
    """
    entries = [_parse(entry, text) for entry in _BETWEEN_ENTRIES.split(text) if entry]
    if not entries:
        raise _malformed(text, "it names no host")
    return (host for literals, brackets in entries for host in _hosts(literals, brackets))


def _parse(entry: str, text: str) -> tuple[list[str], list[list[_Run]]]:
    if not _ENTRY.fullmatch(entry):
        raise _malformed(
            text, f"{entry!r} has an unpaired bracket or a character that no host name has"
        )
    pieces = _BRACKETS.split(entry)
    literals = pieces[::2]
    brackets = [[_run(run, text) for run in inside.split(",")] for inside in pieces[1::2]]
    return literals, brackets


def _run(run: str, text: str) -> _Run:
    found = _RUN.fullmatch(run)
    if not found:
        raise _malformed(text, f"{run!r} is neither a number nor a range")
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
    if not 0 < len(numbers) <= _LONGEST_RUN:
        raise _malformed(text, f"the range {run!r} must ascend, over at most {_LONGEST_RUN} hosts")
    return numbers, len(found[1])


def _numbers(runs: list[_Run]) -> Iterator[str]:
    return (f"{number:0{width}}" for numbers, width in runs for number in numbers)


def _hosts(literals: list[str], brackets: list[list[_Run]]) -> Iterator[str]:
    if not brackets:
        return iter(literals)
    prefixes = _prefixes(literals[:-1], brackets[:-1])
    return (
        prefix + number + literals[-1] for prefix in prefixes for number in _numbers(brackets[-1])
    )


def _prefixes(literals: list[str], brackets: list[list[_Run]]) -> Iterator[str]:
    """The names up to the last bracket. Among these Slurm varies the leftmost bracket fastest."""
    if not brackets:
        return iter(literals)
    return (
        start + number + literals[-1]
        for number in _numbers(brackets[-1])
        for start in _prefixes(literals[:-1], brackets[:-1])
    )


def _malformed(text: str, why: str) -> ArgumentError:
    return ArgumentError(
        f"{text!r} is not a host list: {why}. Write it like 'login,gpu[01-04,09]'."
    )
