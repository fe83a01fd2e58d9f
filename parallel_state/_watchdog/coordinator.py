"""The thread on rank 0 that hears from all ranks, and decides when something is wrong."""

import math
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from .._launch import raise_open_files_limit
from .._peers import REQUESTS_PER_SECOND
from .connection import Line, Pace, await_hang_ups
from .diagnosis import Diagnosis, HangReport, RankFailure, Trouble, died, fell_silent
from .status import Status

_SETTLE_SECONDS = 0.3  # for a failure to reach the ranks that wait for the one that failed


class Policy(NamedTuple):
    """What the hub does about trouble.

    Attributes:
        say: Shows a report's headline, or with an empty headline the details that follow.
        detailed: The kinds of trouble for which the ranks are asked for their status.
        spares_seconds: If all ranks have left the block this long after one raised, it is no
            trouble. With None it always is.
    """

    abort: bool
    say: Callable[[HangReport], None]
    detailed: Collection[Trouble]
    spares_seconds: float | None


class Hub:
    """Rank 0's own thread is a rank like any other here, at the far end of `own_line`."""

    def __init__(self, size: int, pace: Pace, policy: Policy, listener: socket.socket) -> None:
        self.password = secrets.token_hex(8)
        self._size = size
        self._pace = pace
        self._policy = policy
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        near, far = socket.socketpair()
        self._selector.register(Line(near), selectors.EVENT_READ)
        self.own_line = Line(far)

        self._lines: dict[int, Line] = {}
        self._hosts: dict[int, str] = {}
        self._heard: dict[int, float] = {}  # when each rank that is still there last spoke
        self._beaten_at = 0.0
        self._dead: set[int] = set()
        self._exit_statuses: dict[int, int] = {}  # of the ranks that have left the block
        self._failures: dict[int, RankFailure] = {}  # in the order of their coming
        self._failed_at = math.inf
        self._stop: HangReport | None = None
        self._has_alarm = False
        self._answers: dict[int, Status] = {}
        self._blamed: set[int] = set()  # ranks that a report has named, under `abort=False`
        self._hang: set[object] = set()  # the waits of the latest one
        self._is_over = False
        self._thread = threading.Thread(target=self._run, name="watchdog hub", daemon=True)

    def start(self) -> None:
        raise_open_files_limit()  # the program may have started torch.distributed itself
        self._thread.start()

    def close(self) -> None:
        self._is_over = True
        self.own_line.close()  # which wakes the thread
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()

    def _run(self) -> None:
        while not self._is_over:
            self._listen()
            if self._is_over or 0 not in self._lines:  # rank 0 joins last, once all have come
                continue
            if trouble := self._trouble():
                self._respond(*trouble)
            elif self._all_have_left():
                self._end("done", max(self._exit_statuses.values()))
            elif self._has_alarm:
                self._look_into_stall()

    def _all_have_left(self) -> bool:
        if self._failures.keys() - self._blamed and self._policy.spares_seconds is None:
            return False
        gone = self._exit_statuses.keys() | self._dead | self._blamed.intersection(self._silent())
        return len(gone) == self._size

    def _silent(self) -> list[int]:
        since = time.monotonic() - self._pace.silence
        return [rank for rank, heard in self._heard.items() if heard < since]

    def _trouble(self, *, is_settled: bool = False) -> tuple[HangReport, Collection[int]] | None:
        """The gravest that is new, and the ranks at fault."""
        if self._stop is not None:
            return self._stop, ()
        if dead := self._dead - self._blamed:
            return died(dead, self._hosts), dead
        if silent := set(self._silent()) - self._blamed:
            return fell_silent(silent, self._hosts, self._pace.silence), silent
        failures = {rank: one for rank, one in self._failures.items() if rank not in self._blamed}
        waited = time.monotonic() - self._failed_at
        if failures and (is_settled or waited >= (self._policy.spares_seconds or _SETTLE_SECONDS)):
            rank = min(failures, key=lambda rank: failures[rank].is_secondary)
            failure = failures[rank]
            report = HangReport("raised", failure.text, exit_status=failure.exit_status)
            return report, () if failure.is_secondary else [rank]
        return None

    def _respond(self, report: HangReport, culprits: Collection[int]) -> None:
        has_reported = self._blamed or self._hang
        if has_reported and report.trouble == "raised" and not culprits:  # only a consequence
            self._conclude(report, culprits)
            return
        # The headline goes first, since a launcher kills the job as soon as any rank is gone.
        self._policy.say(report)
        if report.trouble in self._policy.detailed:
            self._listen_for(_SETTLE_SECONDS)
            details = "\n".join(self._inquire(culprits).lines(culprits))
            report = report._replace(details=details)
            self._policy.say(report._replace(headline=""))
        self._conclude(report, culprits)

    def _look_into_stall(self) -> None:
        diagnosis = self._inquire(())
        if trouble := self._trouble(is_settled=True) or self._mute_ranks():
            report, culprits = trouble
            if report.trouble in self._policy.detailed:
                report = report._replace(details="\n".join(diagnosis.lines(culprits)))
            self._policy.say(report)
            self._conclude(report, culprits)
        # Otherwise the wait has ended meanwhile, or has been reported.
        elif diagnosis.overdue and diagnosis.overdue.isdisjoint(self._hang):
            headline, *details = diagnosis.lines()
            report = HangReport("stalled", headline, "\n".join(details))
            self._policy.say(report)
            self._conclude(report, ())

    def _mute_ranks(self) -> tuple[HangReport, Collection[int]] | None:
        """Those that have not answered the inquiry."""
        mute = self._heard.keys() - self._answers.keys() - self._blamed
        if not mute:
            return None
        seconds = time.monotonic() - max(self._heard[rank] for rank in mute)
        return fell_silent(mute, self._hosts, seconds), mute

    def _inquire(self, culprits: Collection[int]) -> Diagnosis:
        self._has_alarm = False
        self._answers = {}
        for line in self._lines.values():
            line.send("ask")
        hopeless = {*self._silent(), *(rank for rank in culprits if rank not in self._failures)}
        deadline = time.monotonic() + self._pace.answer + self._size / REQUESTS_PER_SECOND
        while len(self._answers) < len(self._lines) - len(hopeless & self._lines.keys()):
            if time.monotonic() > deadline:
                break
            self._listen()
        return Diagnosis(self._answers, self._hosts)

    def _conclude(self, report: HangReport, culprits: Collection[int]) -> None:
        if self._policy.abort or 0 in self._failures:  # rank 0 takes the hub with it
            self._end("report", report)
            return
        self._blamed.update(culprits, self._failures)
        self._hang = Diagnosis(self._answers, self._hosts).waits
        for line in self._lines.values():
            line.send("report", report)

    def _end(self, *message: Any) -> None:
        """Rank 0 hears it last, since it then exits or closes the hub."""
        self._is_over = True
        others = [line for rank, line in self._lines.items() if rank != 0]
        for line in others:
            line.send(*message)
            line.send("bye")
        slow = {0, *self._silent()}
        await_hang_ups(line for rank, line in self._lines.items() if rank not in slow)
        if own := self._lines.get(0):
            own.send(*message)
            own.send("bye")

    def _listen_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        started = time.monotonic()
        if started - self._beaten_at >= self._pace.beat:
            self._beaten_at = started
            for line in self._lines.values():
                line.send("beat")
        is_urgent = self._failures or self._dead
        for key, _ in self._selector.select(min(self._pace.tick, 0.05 if is_urgent else math.inf)):
            if key.fileobj is self._listener:
                with suppress(OSError):
                    self._selector.register(Line(self._listener.accept()[0]), selectors.EVENT_READ)
            else:
                self._read(key.fileobj, key.data)  # type: ignore[arg-type]
        if self._pace.was_suspended(started):
            self._start_clocks()

    def _start_clocks(self) -> None:
        self._heard = dict.fromkeys(self._heard, time.monotonic())

    def _read(self, line: Line, rank: int | None) -> None:
        messages = line.receive()
        if rank is None and messages:
            rank = self._greet(line, messages.pop(0))
            if rank is None:  # a stranger
                messages = None
        if messages is None:
            self._drop(line, rank)
        elif rank is not None:
            self._heard[rank] = time.monotonic()
            if rank not in self._failures:  # it was silent, and is back
                self._blamed.discard(rank)
            for message in messages:
                self._hear(rank, message)

    def _greet(self, line: Line, message: Any) -> int | None:
        match message:
            case ["hello", int(rank), str(host), self.password]:
                self._selector.modify(line, selectors.EVENT_READ, rank)
                self._lines[rank] = line
                self._hosts[rank] = host
                if rank == 0:
                    self._start_clocks()
                return rank
        return None

    def _drop(self, line: Line, rank: int | None) -> None:
        self._selector.unregister(line)
        line.close()
        if rank is not None:
            del self._lines[rank], self._heard[rank]
            if rank not in self._failures:
                self._dead.add(rank)

    def _hear(self, rank: int, message: list[Any]) -> None:
        match message:
            case ["stalled"]:
                self._has_alarm = True
                self._lines[rank].send("beat")  # so that it does not report alone
            case ["status", fields]:
                self._answers[rank] = Status.from_json(fields)
            case ["stop", fields]:
                self._stop = self._stop or HangReport(*fields)
            case ["left", exit_status, failure]:
                self._exit_statuses[rank] = exit_status
                if failure is not None:
                    self._failures[rank] = RankFailure(*failure)
                    self._failed_at = min(self._failed_at, time.monotonic())
