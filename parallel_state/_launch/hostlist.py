"""Slurm's host lists, such as `login,gpu[01-04,09]`."""

import re

from .._errors import ArgumentError

_ENTRY = re.compile(r"(?:[\w.-]|\[[^\[\]]*\])+", re.ASCII)
_BETWEEN_ENTRIES = re.compile(r"[,\s]+(?![^\[]*\])")
_BRACKETS = re.compile(r"\[(.*?)\]")
_RUN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_LONGEST_RUN = 65536  # Slurm's own limit


def expand_hostlist(text: str) -> list[str]:
    """The hosts that `text` lists, in the order of `scontrol show hostnames`."""
    entries = [entry for entry in _BETWEEN_ENTRIES.split(text) if entry]
    if not entries:
        raise _malformed(text, "it names no host")
    return [host for entry in entries for host in _hosts(entry, text)]


def _hosts(entry: str, text: str) -> list[str]:
    if not _ENTRY.fullmatch(entry):
        raise _malformed(
            text, f"{entry!r} has an unpaired bracket or a character that no host name has"
        )
    start, *pieces = _BRACKETS.split(entry)
    brackets = []
    for inside, after in zip(pieces[::2], pieces[1::2], strict=True):
        numbers = [number for run in inside.split(",") for number in _numbers(run, text)]
        brackets.append([number + after for number in numbers])
    if not brackets:
        return [start]
    # Slurm varies the last bracket fastest, and among the others the leftmost.
    prefixes = [start]
    for endings in brackets[:-1]:
        prefixes = [prefix + ending for ending in endings for prefix in prefixes]
    return [prefix + ending for prefix in prefixes for ending in brackets[-1]]


def _numbers(run: str, text: str) -> list[str]:
    """The numbers of a run such as `01-04`, padded to the width of its first."""
    found = _RUN.fullmatch(run)
    if not found:
        raise _malformed(text, f"{run!r} is neither a number nor a range")
    numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
    if not 0 < len(numbers) <= _LONGEST_RUN:
        raise _malformed(text, f"the range {run!r} must ascend, over at most {_LONGEST_RUN} hosts")
    return [str(number).zfill(len(found[1])) for number in numbers]


def _malformed(text: str, why: str) -> ArgumentError:
    return ArgumentError(
        f"{text!r} is not a host list: {why}. Write it like 'login,gpu[01-04,09]'."
    )
