"""The one record of the calls that ranks must make together.

A rank counts its calls in its own memory, and has one key in the store through which it tells the
other ranks. They read that key only when something is wrong. The roll call, the count of a step's
calls, error propagation and the watchdog all work from this record, and from nothing of each other.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, cast

import torch.distributed as dist

from .store import is_first, poll, wait_for_key, with_prefix

_MOST_COUNTS = 8  # only the latest are published, which keeps a record's size constant
_MOST_KEYS = 4096  # in one request


@dataclass(eq=False)
class SharedCall:
    """One call that a set of ranks must all make. Times are those of `time.monotonic`.

    Attributes:
        name: What messages call it, such as "save_checkpoint()".
        ranks: The global ranks that must make it.
        scope: A name that this set of ranks, and no other, has in the store.
        channel: The ranks' calls on one channel pair up by `number`. Roll calls share the scope's
            own channel, and each kind of step call has another.
        number: Counts from 1.
        waiting_since: When this rank began to wait in the store for the others, if it does.
        blocking_since: When the program began to wait for this call to end, if it does.
        thread: The thread that makes the call, if it runs in the background.
    """

    name: str
    ranks: Collection[int]
    scope: str
    channel: str
    number: int
    waiting_since: float | None = None
    blocking_since: float | None = None
    thread: int | None = None

    def key(self, name: str) -> str:
        """A key of the store that belongs to this call alone."""
        return f"{self.channel}/{self.number}/{name}"


class RankRecord(NamedTuple):
    """What a rank has last published of its calls."""

    host: str
    call: str  # the name of the latest that it has begun
    counts: dict[str, int]  # of the calls that it has begun, by channel
    is_waiting: bool  # if so, it publishes again and again, each time with a new `serial`
    serial: int


class Conclusion(NamedTuple):
    """What all ranks are told of a call at which they differed, failed or came late."""

    name: str
    differences: list[str]  # lines on settings that differ
    other_faults: list[str]
    numbers: dict[str, int]  # the largest of each that the ranks have brought
    arrived: int  # how many ranks are there to read this

    @property
    def lines(self) -> list[str]:
        """Every fault. With none, the call goes on."""
        return self.differences + self.other_faults


class CallLog:
    """One rank's record, in one world.

    Attributes:
        store: The world's store, under a prefix that no earlier attempt of the job has used.
        counts: How many calls this rank has begun on each channel, the latest channel last.
        store_calls: The calls under way that wait in the store, where torch does not see them.
        has_reporter: Whether something has taken on the reporting of every hang, so that a call
            must neither warn of one nor end it.
    """

    def __init__(self, store: dist.Store, rank: int, attempt: str = "0") -> None:
        self.store = with_prefix(f"parallel_state/{attempt}", store)
        self.rank = rank
        self.counts: dict[str, int] = {}
        self.store_calls: list[SharedCall] = []
        self.has_reporter = False
        self._latest = "init_distributed"
        self._serials = itertools.count()

    def begin(self, name: str, ranks: Collection[int], scope: str, kind: str = "") -> SharedCall:
        """Count a call. Those of one `kind` have a channel of their own."""
        channel = _channel(scope, kind)
        self._latest = name
        number = self.counts.pop(channel, 0) + 1
        self.counts[channel] = number
        return SharedCall(name, ranks, scope, channel, number)

    def count(self, scope: str, kind: str = "") -> int:
        """How many such calls this rank has begun."""
        return self.counts.get(_channel(scope, kind), 0)

    @contextmanager
    def in_store(self, call: SharedCall) -> Iterator[None]:
        """List `call` among the `store_calls` for the length of the block."""
        self.store_calls.append(call)
        try:
            yield
        finally:
            self.store_calls.remove(call)

    def entry(self, *, is_waiting: bool = False) -> tuple[str, str]:
        """This rank's key in the store, and its `RankRecord` to write there."""
        counts = dict(list(self.counts.items())[-_MOST_COUNTS:])
        host = socket.gethostname()
        record = RankRecord(host, self._latest, counts, is_waiting, next(self._serials))
        return _key_of(self.rank), json.dumps(record)

    def publish(self, *, is_waiting: bool = False) -> None:
        self.store.set(*self.entry(is_waiting=is_waiting))

    def read(self, ranks: Iterable[int]) -> dict[int, RankRecord]:
        """The records of those of `ranks` that have published one."""
        wanted = list(ranks)
        records: dict[int, RankRecord] = {}
        for start in range(0, len(wanted), _MOST_KEYS):
            records |= self._read(wanted[start : start + _MOST_KEYS])
        return records

    def is_any_rank_elsewhere(self, call: SharedCall) -> bool:
        """Whether a rank has begun a call of another kind, which this one has not made."""
        return any(
            channel.startswith(f"{call.scope}:") and count > self.counts.get(channel, 0)
            for record in self.read(call.ranks).values()
            for channel, count in record.counts.items()
        )

    def shared_report(
        self, call: SharedCall, kind: str, write: Callable[[], list[str]], seconds: float
    ) -> list[str] | None:
        """A report on `call`, or None if it takes longer than `seconds`.

        Writing one reads every rank's record. So the first rank to ask does, and the others wait.
        """
        key = call.key(kind)
        if is_first(self.store, f"{key}/writers"):
            self.store.set(key, json.dumps(write()))
        if poll(lambda: self.store.check([key]), seconds, pollers=len(call.ranks)):
            return json.loads(self.store.get(key))
        return None

    def conclude(self, call: SharedCall, conclusion: Conclusion) -> Conclusion:
        """Publish `conclusion`, unless another rank has published one. Returns whichever holds."""
        text = self.store.compare_set(call.key("conclusion"), "", json.dumps(conclusion))
        return Conclusion(*json.loads(text))

    def conclusion_of(self, call: SharedCall, patience: timedelta) -> Conclusion | None:
        """What another rank has concluded of `call`, if one does so in time."""
        text = wait_for_key(self.store, call.key("conclusion"), patience)
        return None if text is None else Conclusion(*json.loads(text))

    def missed_call(self, scope: str) -> Conclusion | None:
        """The conclusion of the scope's next call, if its other ranks have given up on this one."""
        upcoming = SharedCall("", (), scope, scope, self.count(scope) + 1)
        key = upcoming.key("conclusion")
        return Conclusion(*json.loads(self.store.get(key))) if self.store.check([key]) else None

    def _read(self, ranks: Sequence[int]) -> dict[int, RankRecord]:
        keys = [_key_of(rank) for rank in ranks]
        if self.store.check(keys):
            texts = zip(ranks, self.store.multi_get(keys), strict=True)
            return {rank: RankRecord(*json.loads(text)) for rank, text in texts}
        if len(ranks) == 1:
            return {}
        # Reading a key that is not there would wait for it, and `check` answers only for all.
        half = len(ranks) // 2
        return self._read(ranks[:half]) | self._read(ranks[half:])


_by_world: weakref.WeakKeyDictionary[dist.ProcessGroup, CallLog] = weakref.WeakKeyDictionary()


def world_log() -> CallLog:
    """This rank's record in the world that is up."""
    world = cast(dist.ProcessGroup, dist.group.WORLD)
    if world not in _by_world:
        # Under torchrun the store outlives a restart, with all its keys.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        _by_world[world] = CallLog(world.get_group_store(), world.rank(), attempt)
    return _by_world[world]


def start_world_log() -> None:
    """Begin the record of a world whose store no earlier attempt has used, and publish the host.

    The count of restarts is left out of the keys, since the nodes of one job can differ in it.
    """
    world = cast(dist.ProcessGroup, dist.group.WORLD)
    _by_world[world] = CallLog(world.get_group_store(), world.rank())
    _by_world[world].publish()


def _channel(scope: str, kind: str) -> str:
    return f"{scope}:{kind}" if kind else scope


def _key_of(rank: int) -> str:
    return f"ranks/{rank}"
