"""Which of the calls that ranks must make together each rank has made.

A rank counts its calls in its own memory, and has one key in the store through which it tells the
others. They read it only when something is wrong.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from .._checks import listed, name_ranks

_MOST_COUNTS = 8  # the latest, which keeps a record's size constant
_MOST_KEYS = 4096  # in one request
_MOST_PLACES = 12


class Record(NamedTuple):
    """What a rank last said of itself."""

    host: str
    call: str  # the latest that it has begun
    counts: dict[str, int]  # of the calls that it has begun, by channel
    is_waiting: bool  # if so, it goes on saying this, each time with a new `serial`
    serial: int


class Meeting(NamedTuple):
    """A roll call that is under way."""

    purpose: str
    channel: str
    ranks: Collection[int]
    begun_at: float


class Attendance:
    """One rank's part, in one world.

    Attributes:
        store: The world's, under a prefix that no earlier attempt of the job has used.
        counts: How many calls this rank has begun on each channel, the latest channel last.
        call: The latest of them.
        meeting: The roll call that it is at.
        is_watched: Whether a watchdog is running.
    """

    def __init__(self, store: dist.Store, rank: int, attempt: str = "0") -> None:
        self.store: Any = dist.PrefixStore(f"parallel_state/{attempt}", store)
        self.rank = rank
        self.counts: dict[str, int] = {}
        self.call = "init_distributed"
        self.meeting: Meeting | None = None
        self.is_watched = False
        self._serials = itertools.count()

    def begin(self, call: str, channel: str) -> int:
        """Count a call, and return its number on `channel`, from 1."""
        self.call = call
        number = self.counts.pop(channel, 0) + 1
        self.counts[channel] = number
        return number

    def entry(self, *, is_waiting: bool = False) -> tuple[str, str]:
        """This rank's key in the store, and what to write under it."""
        counts = dict(list(self.counts.items())[-_MOST_COUNTS:])
        record = Record(socket.gethostname(), self.call, counts, is_waiting, next(self._serials))
        return _key(self.rank), json.dumps(record)

    def publish(self, *, is_waiting: bool = False) -> None:
        self.store.set(*self.entry(is_waiting=is_waiting))

    def read(self, ranks: Iterable[int]) -> dict[int, Record]:
        """The records of those of `ranks` that have one."""
        wanted = list(ranks)
        records: dict[int, Record] = {}
        for start in range(0, len(wanted), _MOST_KEYS):
            records |= self._read(wanted[start : start + _MOST_KEYS])
        return records

    def _read(self, ranks: Sequence[int]) -> dict[int, Record]:
        keys = [_key(rank) for rank in ranks]
        if self.store.check(keys):
            texts = zip(ranks, self.store.multi_get(keys), strict=True)
            return {rank: Record(*json.loads(text)) for rank, text in texts}
        if len(ranks) == 1:
            return {}
        # Reading a key that is not there would wait for it, and `check` answers only for all.
        half = len(ranks) // 2
        return self._read(ranks[:half]) | self._read(ranks[half:])


_by_world: weakref.WeakKeyDictionary[Any, Attendance] = weakref.WeakKeyDictionary()


def attendance() -> Attendance:
    """This rank's, in the world that is up."""
    world: Any = dist.group.WORLD
    if world not in _by_world:
        # Under torchrun the store outlives a restart, with all its keys.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        _by_world[world] = Attendance(world.get_group_store(), world.rank(), attempt)
    return _by_world[world]


def adopt_fresh_world() -> None:
    """Begin in a world whose store no earlier attempt has used, and say where this rank runs.

    The count of restarts is then left out, since the nodes of one job can differ in it.
    """
    world: Any = dist.group.WORLD
    _by_world[world] = Attendance(world.get_group_store(), world.rank())
    _by_world[world].publish()


def behind(
    ranks: Iterable[int], records: Mapping[int, Record], channel: str, number: int
) -> list[int]:
    """Those of `ranks` that have not said that they began call `number` of `channel`."""
    return [
        rank
        for rank in ranks
        if rank not in records or records[rank].counts.get(channel, 0) < number
    ]


def hosts_of(ranks: Collection[int], records: Mapping[int, Record]) -> list[str]:
    """A line that names the hosts of `ranks`, if any is known."""
    places = [f"{host} ({names})" for host, names in _by("host", ranks, records)]
    return [f"Look at: {listed(places, _MOST_PLACES)}."] if places else []


def last_calls_of(ranks: Collection[int], records: Mapping[int, Record]) -> list[str]:
    """A line that names the calls at which `ranks` were last seen, if any is known."""
    places = [f"{names} at {call}" for call, names in _by("call", ranks, records)]
    return [f"Last seen: {listed(places, _MOST_PLACES)}."] if places else []


def _by(field: str, ranks: Collection[int], records: Mapping[int, Record]) -> list[tuple[str, str]]:
    holders = defaultdict(list)
    for rank in sorted(ranks):
        if rank in records:
            holders[getattr(records[rank], field)].append(rank)
    return [(value, name_ranks(there)) for value, there in holders.items()]


def _key(rank: int) -> str:
    return f"ranks/{rank}"
