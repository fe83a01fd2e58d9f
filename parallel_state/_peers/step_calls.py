"""Counting the calls of every training step, which cannot afford a roll call.

A rank only counts them, in its own memory. Once a call is overdue, a thread publishes the rank's
record. That is enough to name the ranks that have not made the call: in a warning before NCCL's
timeout kills the process, and in place of the error that Gloo raises at its own timeout.
"""

from __future__ import annotations

import atexit
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from .. import _torch_private
from .._errors import AgreementError
from . import missing_ranks
from .call_log import CallLog, SharedCall
from .store import REQUESTS_PER_SECOND, is_first, within

_TICK_SECONDS = 0.5
_LEAST_OVERDUE_SECONDS = 2.0
_SLICE = timedelta(seconds=1)  # of a wait for a collective


@dataclass
class _StepCall:
    log: CallLog
    call: SharedCall
    timeout: timedelta
    may_be_abandoned: bool  # its ranks also make calls that give up on a missing rank
    has_warned: bool = False

    @property
    def heartbeat_seconds(self) -> float:
        """The time between two records of a rank that is waiting."""
        return _TICK_SECONDS + len(self.call.ranks) / REQUESTS_PER_SECOND

    @property
    def warn_seconds(self) -> float:
        return min(missing_ranks.WARN_AFTER, self.timeout / 2).total_seconds()


class _StepMonitor:
    """Follows this process's step calls. Its thread runs only for as long as they go on."""

    def __init__(self) -> None:
        self.open: list[_StepCall] = []  # the innermost last
        self._latest: _StepCall | None = None
        self._changed_at = 0.0  # when a call last began or ended
        self._usual_gap = 0.0  # the longest of the recent times between two such changes
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, step: _StepCall) -> None:
        self.open.append(step)
        self._note_change(step)
        if self._thread is None or not self._thread.is_alive():
            self._stop = threading.Event()
            self._thread = threading.Thread(
                target=self._run, args=[self._stop], name="parallel-state calls", daemon=True
            )
            self._thread.start()

    def end(self, step: _StepCall) -> None:
        self.open.remove(step)
        self._note_change(step)

    def stop(self) -> None:
        """End the thread, until the next call."""
        thread = self._thread
        self._thread = None
        self._latest = None
        self._stop.set()
        if thread is not None:
            thread.join(_TICK_SECONDS)  # a frozen store may hold it for ever

    def seconds_until_overdue(self, step: _StepCall) -> float:
        """The time left of twice the usual gap. With less, ranks would publish in slow steps."""
        allowed = min(max(2 * self._usual_gap, _LEAST_OVERDUE_SECONDS), step.warn_seconds / 2)
        return self._changed_at + allowed - time.monotonic()

    def _note_change(self, step: _StepCall) -> None:
        now = time.monotonic()
        if self._latest is not None:
            self._usual_gap = max(now - self._changed_at, 0.9 * self._usual_gap)
        self._changed_at = now
        self._latest = step

    def _run(self, stop: threading.Event) -> None:
        published_at = 0.0
        with suppress(dist.DistError):  # a call that fails will say that the store is lost
            while not stop.wait(_TICK_SECONDS) and dist.is_initialized():
                step = next(reversed(self.open), self._latest)
                if step is None or self.seconds_until_overdue(step) > 0:
                    continue
                now = time.monotonic()
                is_heartbeat_due = self.open and now - published_at >= step.heartbeat_seconds
                if is_heartbeat_due or published_at < self._changed_at:
                    published_at = now
                    step.log.publish(is_waiting=bool(self.open))
                if now - self._changed_at >= step.warn_seconds and not step.has_warned:
                    step.has_warned = True
                    # On a GPU a call returns at once, and the rank waits somewhere after it.
                    if self.open or _torch_private.unfinished_operations():
                        _warn(step)


_monitor = _StepMonitor()
atexit.register(_monitor.stop)  # a thread that is in the store as Python ends aborts the process


def stop_step_monitor() -> None:
    """Stop following calls, until the next one. A context that frees its groups calls this."""
    _monitor.stop()


@contextmanager
def monitored(
    log: CallLog, call: SharedCall, timeout: timedelta, *, may_be_abandoned: bool
) -> Iterator[None]:
    """Surround a step call. If a collective in it fails for want of some ranks, they are named."""
    step = _StepCall(log, call, timeout, may_be_abandoned)
    _monitor.begin(step)
    try:
        yield
    except RuntimeError as error:
        is_unexplained = _torch_private.is_communication_error(error) and not log.has_reporter
        if is_unexplained and (lines := _why_it_failed(step)):
            raise AgreementError("\n".join([f"{call.name} failed.", *lines])) from error
        raise
    finally:
        _monitor.end(step)


def may_be_abandoned() -> bool:
    """Whether the other ranks of a step call that is under way could give up on this one."""
    return any(step.may_be_abandoned for step in _monitor.open)


def wait_for(work: dist.Work) -> None:
    """Wait for a collective on a CPU, but not for ranks that have given up on this one."""
    while True:
        try:
            work.wait(_SLICE)
            return
        except RuntimeError:
            if work.is_completed():
                work.wait()  # which raises, unless it has ended well just now
                return
        for step in _monitor.open:
            if step.may_be_abandoned and _monitor.seconds_until_overdue(step) <= 0:
                _raise_if_abandoned(step)


def _raise_if_abandoned(step: _StepCall) -> None:
    try:
        missed = within(_SLICE.total_seconds(), partial(step.log.missed_call, step.call.scope))
    except (dist.DistError, TimeoutError):
        step.may_be_abandoned = False  # the store is lost or busy, so the timeout must end this
        return
    if missed is not None:
        raise missing_ranks.called_another(step.call, missed.name, missed.lines)


def _warn(step: _StepCall) -> None:
    """Warn of the missing ranks, on the first rank that has waited so long."""
    log, call = step.log, step.call
    if not log.has_reporter and is_first(log.store, call.key("warnings")):
        records = log.read(call.ranks)
        missing = missing_ranks.missing_from(call, records)
        lines = missing_ranks.still_waiting(call, missing, records, step.warn_seconds, step.timeout)
        if lines:
            warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=1)


def _why_it_failed(step: _StepCall) -> list[str] | None:
    log, call = step.log, step.call
    # By then, every rank that is in the call has published that.
    delay = max(_monitor.seconds_until_overdue(step), 0)
    limit = delay + 20 * step.heartbeat_seconds

    def compare_records() -> list[str]:
        time.sleep(delay)
        earlier = log.read(call.ranks)
        time.sleep(4 * step.heartbeat_seconds)
        return missing_ranks.collective_failed(call, earlier, log.read(call.ranks))

    def find_out() -> list[str] | None:
        lines = log.shared_report(call, "failure", compare_records, limit)
        if log.rank == 0:  # it may host the store, from which the others still read
            time.sleep(step.heartbeat_seconds)
        return lines

    try:
        return within(limit, find_out)
    except (dist.DistError, TimeoutError):
        return [str(missing_ranks.lost_store(call.name, log.rank))]
