"""What a rank tells the hub of itself."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

Runs = list[tuple[int, int, int]]  # ranges of ranks, which keep a large group's message short


class Wait(NamedTuple):
    """A communication that a rank has begun, and that has not ended well."""

    channel: str  # the same on all ranks that take part
    place: str  # such as "on the 'tp' group"
    operation: str
    number: int | None  # on its channel, from 1; sends and receives have none
    runs: Runs  # the ranks that must enter it, or a transfer's peers; none if they are not known
    age: float = 0.0
    inputs: str = ""
    is_overdue: bool = False

    @property
    def ranks(self) -> list[int]:
        return list(itertools.chain.from_iterable(range(*run) for run in self.runs))


class Status(NamedTuple):
    """One rank's answer to the hub's question."""

    waits: list[Wait]  # the oldest on each channel, in the order of their beginning
    entered: dict[str, int]  # by channel, the number of its latest collective
    transfers: dict[str, int]  # how many sends and receives it has begun, under `transfer_key`
    stack: str

    @classmethod
    def from_json(cls, fields: list[Any]) -> Status:
        waits, *others = fields
        return cls([Wait(*wait) for wait in waits], *others)


def transfer_key(channel: str, operation: str, peer: int | None) -> str:
    """A peer of None is any rank."""
    return f"{channel} {operation} {peer}"
