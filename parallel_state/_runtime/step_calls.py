"""The calls of every training step, which cannot afford a roll call.

A rank only counts them, in its own memory. A thread tells the store where the rank is once a call
is overdue, and that is enough to name the ranks that have not made it: in a warning before NCCL's
timeout kills the process, and in place of the error that Gloo raises at its own.
"""

from __future__ import annotations

import atexit
import json
import threading
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from .. import _torch_private
from .._checks import name_ranks
from .._errors import AgreementError, ParallelStateError
from . import agreement
from .attendance import Attendance, Record, attendance, behind, hosts_of, last_calls_of
from .deadline import within

_TICK_SECONDS = 0.5
_LEAST_OVERDUE_SECONDS = 2.0
_RANKS_PER_SECOND = 2000  # that may write to the store while they wait
_SLICE = timedelta(seconds=1)

_IN_ANOTHER_PASS = (
    "They made the call before this one, so they may be waiting in a forward or backward pass that "
    "other replicas left out. For different numbers of microbatches use Pipeline, skip no backward "
    "pass, and under FSDP2 keep branches inside a unit."
)


@dataclass
class _Call:
    name: str
    meetings: str  # the channel of the same ranks' roll calls
    ranks: Collection[int]
    timeout: timedelta
    attendance: Attendance
    is_among_meetings: bool  # its ranks make other calls, with a roll call
    number: int = 0
    has_warned: bool = False

    @property
    def channel(self) -> str:
        return f"{self.meetings}:{self.name}"

    @property
    def beat_seconds(self) -> float:
        return _TICK_SECONDS + len(self.ranks) / _RANKS_PER_SECOND

    @property
    def warn_seconds(self) -> float:
        return min(agreement.WARN_AFTER, self.timeout / 2).total_seconds()


class _Monitor:
    """Follows this process's calls. Its thread runs only for as long as they go on."""

    def __init__(self) -> None:
        self.open: list[_Call] = []  # the innermost last
        self._latest: _Call | None = None
        self._changed_at = 0.0
        self._usual_gap = 0.0  # the longest of the recent times between two changes
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, call: _Call) -> None:
        call.number = call.attendance.begin(call.name, call.channel)
        self.open.append(call)
        self._note(call)
        if self._thread is None or not self._thread.is_alive():
            self._stop = threading.Event()
            self._thread = threading.Thread(
                target=self._run, args=[self._stop], name="parallel-state calls", daemon=True
            )
            self._thread.start()

    def end(self, call: _Call) -> None:
        self.open.remove(call)
        self._note(call)

    def rest(self) -> None:
        """End the thread, until the next call."""
        thread = self._thread
        self._thread = None
        self._latest = None
        self._stop.set()
        if thread is not None:
            thread.join(_TICK_SECONDS)  # a frozen store may hold it for ever

    def seconds_until_overdue(self, call: _Call) -> float:
        """A slow step is not overdue, or every rank would write to the store in each."""
        allowed = min(max(2 * self._usual_gap, _LEAST_OVERDUE_SECONDS), call.warn_seconds / 2)
        return self._changed_at + allowed - time.monotonic()

    def _note(self, call: _Call) -> None:
        now = time.monotonic()
        if self._latest is not None:
            self._usual_gap = max(now - self._changed_at, 0.9 * self._usual_gap)
        self._changed_at = now
        self._latest = call

    def _run(self, stop: threading.Event) -> None:
        published_at = 0.0
        with suppress(dist.DistError):  # a call that fails will say that the store is lost
            while not stop.wait(_TICK_SECONDS) and dist.is_initialized():
                call = next(reversed(self.open), self._latest)
                if call is None or self.seconds_until_overdue(call) > 0:
                    continue
                now = time.monotonic()
                is_beat_due = self.open and now - published_at >= call.beat_seconds
                if is_beat_due or published_at < self._changed_at:
                    published_at = now
                    call.attendance.publish(is_waiting=bool(self.open))
                if now - self._changed_at >= call.warn_seconds and not call.has_warned:
                    call.has_warned = True
                    # On a GPU a call returns at once, and the rank waits somewhere after it.
                    is_waiting = self.open or _torch_private.unfinished_operations()
                    if is_waiting and not call.attendance.is_watched:
                        _warn(call)


_monitor = _Monitor()
atexit.register(_monitor.rest)  # a thread that is in the store as Python ends aborts the process


def rest() -> None:
    """Stop following calls, until the next one. A context that frees its groups calls this."""
    _monitor.rest()


@contextmanager
def step_call(
    name: str, meetings: str, ranks: Collection[int], timeout: timedelta, *, is_among_meetings: bool
) -> Iterator[None]:
    """Surrounds a call that all of `ranks` make. If it fails for want of some, they are named."""
    call = _Call(name, meetings, ranks, timeout, attendance(), is_among_meetings)
    _monitor.begin(call)
    try:
        yield
    except RuntimeError as error:
        is_unexplained = is_communication_error(error) and not call.attendance.is_watched
        if is_unexplained and (lines := _why_it_failed(call)):
            raise AgreementError("\n".join([f"{name} failed.", *lines])) from error
        raise
    finally:
        _monitor.end(call)


def may_be_abandoned() -> bool:
    """Whether the ranks of a call that is under way could be at a roll call instead."""
    return any(call.is_among_meetings for call in _monitor.open)


def wait_for(work: Any) -> None:
    """Wait for a collective on a CPU, but not for ranks that have given up on this one."""
    while True:
        try:
            work.wait(_SLICE)
            return
        except RuntimeError:
            if work.is_completed():
                work.wait()  # which raises, unless it ended well just now
                return
        for call in _monitor.open:
            _require_nobody_elsewhere(call)


def is_communication_error(error: BaseException | None) -> bool:
    """Whether torch raised it, or its cause, because another rank did not answer."""
    if error is None or isinstance(error, ParallelStateError):
        return False
    # Gloo and the file store raise plain RuntimeErrors.
    has_sign = any(sign in str(error).lower() for sign in ("gloo", "wait timeout"))
    is_one = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and has_sign)
    return is_one or is_communication_error(error.__cause__)


def _require_nobody_elsewhere(call: _Call) -> None:
    if not call.is_among_meetings or _monitor.seconds_until_overdue(call) > 0:
        return
    look = partial(agreement.abandoned_meeting, call.attendance, call.meetings)
    try:
        verdict = within(_SLICE.total_seconds(), look)
    except (dist.DistError, TimeoutError):
        call.is_among_meetings = False  # the store is lost or busy, so the timeout must end this
        return
    if verdict is not None:
        heading = f"{call.name} failed, because other ranks called {verdict.purpose} instead."
        raise AgreementError("\n".join([heading, *verdict.lines]))


def _warn(call: _Call) -> None:
    if call.attendance.store.add(f"{call.channel}/{call.number}/warnings", 1) > 1:
        return
    records = call.attendance.read(call.ranks)
    if absent := behind(call.ranks, records, call.channel, call.number):
        lines = [
            f"{call.name} is still waiting for {name_ranks(absent)} after "
            f"{call.warn_seconds:.3g} s. Every rank must make this call.",
            *hosts_of(absent, records),
            *last_calls_of(absent, records),
            *_likely_causes(call, absent, records),
        ]
        warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=1)


def _why_it_failed(call: _Call) -> list[str]:
    """One rank finds out, and the others read what it found."""
    store = call.attendance.store
    key = f"{call.channel}/{call.number}"
    # By then, every rank that is in the call has said so.
    settling = max(_monitor.seconds_until_overdue(call), 0)

    def find_out() -> list[str]:
        if store.add(f"{key}/failures", 1) == 1:
            time.sleep(settling)
            store.set(f"{key}/why", json.dumps(_absences(call)))
        while not store.check([f"{key}/why"]):
            time.sleep(call.beat_seconds / 10)
        lines = json.loads(store.get(f"{key}/why"))
        if call.attendance.rank == 0:  # it may host the store
            time.sleep(call.beat_seconds)
        return lines

    try:
        return within(settling + 20 * call.beat_seconds, find_out)
    except (dist.DistError, TimeoutError):
        return [
            "The store does not answer either, so the process that hosts it (rank 0, or the "
            "launcher) has probably died or is frozen: read its log."
        ]


def _absences(call: _Call) -> list[str]:
    before = call.attendance.read(call.ranks)
    time.sleep(4 * call.beat_seconds)
    records = call.attendance.read(call.ranks)
    absent = behind(call.ranks, records, call.channel, call.number)
    unchanged = {rank for rank, record in records.items() if record == before.get(rank)}
    silent = [rank for rank in unchanged.difference(absent) if records[rank].is_waiting]

    lines = []
    if absent:
        lines.append(
            f"No word came from {name_ranks(absent)} of {len(call.ranks)}. Every rank must make "
            "this call: look for a crash or another code path there."
        )
    if silent:
        lines.append(f"Inside the call, {name_ranks(silent)} raised, died or froze.")
    lines += hosts_of(absent + silent, records) + last_calls_of(absent, records)
    return lines + _likely_causes(call, absent, records)


def _likely_causes(call: _Call, absent: list[int], records: dict[int, Record]) -> list[str]:
    """For ranks that are just one call behind."""
    counts = [records[rank].counts.get(call.channel) for rank in absent if rank in records]
    return [_IN_ANOTHER_PASS] if call.number - 1 in counts else []
