"""The thread on rank 0 that hears from all ranks, and decides when something is wrong."""

import math
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from .._launch import raise_open_files_limit
from .._peers import REQUESTS_PER_SECOND
from .connection import GRACE_SECONDS, Connection, Intervals
from .diagnosis import Diagnosis, died, fell_silent
from .messages import FailureKind, HangReport, Hello, LeftBlock, RankFailure, Status

_SETTLE_SECONDS = 0.3  # for a failure to reach the ranks that wait for the one that failed

_Fault = tuple[HangReport, Collection[int]]  # a report, and the ranks that are at fault


class ReportPolicy(NamedTuple):
    """What the coordinator does about a failure.

    Attributes:
        show: Shows a report's headline, or with an empty headline the details that follow.
        detailed: The kinds of failure for which the ranks are asked for their status.
        shared_error_seconds: If all ranks have left the block this long after one raised, nothing
            is reported. With None every exception is.
    """

    abort: bool
    show: Callable[[HangReport], None]
    detailed: Collection[FailureKind]
    shared_error_seconds: float | None


class Coordinator:
    """Keeps a connection to every rank, and reports those that die, freeze, raise or stall.

    Rank 0's own monitor is a rank like any other here, which connects through `own_socket`.
    """

    def __init__(
        self, size: int, intervals: Intervals, policy: ReportPolicy, listener: socket.socket
    ) -> None:
        self.password = secrets.token_hex(8)
        self._size = size
        self._intervals = intervals
        self._policy = policy
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self.own_socket, other_end = socket.socketpair()
        self._accept(other_end)

        self._connections: dict[int, Connection] = {}
        self._hosts: dict[int, str] = {}
        self._heard: dict[int, float] = {}  # when each connected rank last sent a message
        self._heartbeat_at = 0.0
        self._dead: set[int] = set()
        self._exit_statuses: dict[int, int] = {}  # of the ranks that have left the block
        self._failures: dict[int, RankFailure] = {}  # in the order of their coming
        self._failed_at = math.inf
        self._stop: HangReport | None = None
        self._is_stalled = False
        self._statuses: dict[int, Status] = {}
        self._reported: set[int] = set()  # ranks that a report has named, under `abort=False`
        self._reported_waits: set[object] = set()  # those of the latest report
        self._is_over = False
        self._thread = threading.Thread(target=self._run, name="watchdog coordinator", daemon=True)
        raise_open_files_limit()  # the program may have started torch.distributed itself
        self._thread.start()

    def close(self) -> None:
        """End the thread, which wakes when rank 0's own socket closes, and close all sockets."""
        self._is_over = True
        self.own_socket.close()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()

    def _run(self) -> None:
        while not self._is_over:
            self._listen()
            if self._is_over or 0 not in self._connections:  # rank 0 joins once all have come
                continue
            if fault := self._new_fault():
                self._report_fault(*fault)
            elif self._all_have_left():
                self._end(LeftBlock(max(self._exit_statuses.values())))
            elif self._is_stalled:
                self._report_stall()

    def _all_have_left(self) -> bool:
        if self._failures.keys() - self._reported and self._policy.shared_error_seconds is None:
            return False
        gone = self._exit_statuses.keys() | self._dead | (self._reported & self._silent())
        return len(gone) == self._size

    def _silent(self) -> set[int]:
        since = time.monotonic() - self._intervals.silence
        return {rank for rank, heard in self._heard.items() if heard < since}

    def _new_fault(self, *, is_settled: bool = False) -> _Fault | None:
        """The gravest fault that has not been reported, if there is one."""
        if self._stop is not None:
            return self._stop, ()
        if dead := self._dead - self._reported:
            return died(dead, self._hosts), dead
        if silent := self._silent() - self._reported:
            return fell_silent(silent, self._hosts, self._intervals.silence), silent
        failures = {rank: one for rank, one in self._failures.items() if rank not in self._reported}
        waited = time.monotonic() - self._failed_at
        delay = self._policy.shared_error_seconds or _SETTLE_SECONDS
        if failures and (is_settled or waited >= delay):
            rank = min(failures, key=lambda rank: failures[rank].is_secondary)
            failure = failures[rank]
            report = HangReport("raised", failure.text, exit_status=failure.exit_status)
            return report, () if failure.is_secondary else [rank]
        return None

    def _report_fault(self, report: HangReport, at_fault: Collection[int]) -> None:
        has_reported = self._reported or self._reported_waits
        if has_reported and report.kind == "raised" and not at_fault:  # only a consequence
            self._conclude(report, at_fault)
            return
        # The headline goes first, since a launcher kills the job as soon as any rank is gone.
        self._policy.show(report)
        if report.kind in self._policy.detailed:
            settled_at = time.monotonic() + _SETTLE_SECONDS
            while time.monotonic() < settled_at:
                self._listen()
            details = "\n".join(self._diagnose(at_fault).lines(at_fault))
            report = report._replace(details=details)
            self._policy.show(report._replace(headline=""))
        self._conclude(report, at_fault)

    def _report_stall(self) -> None:
        diagnosis = self._diagnose(())
        if fault := self._new_fault(is_settled=True) or self._unresponsive_ranks():
            report, at_fault = fault
            if report.kind in self._policy.detailed:
                report = report._replace(details="\n".join(diagnosis.lines(at_fault)))
            self._policy.show(report)
            self._conclude(report, at_fault)
        # Otherwise the wait has ended meanwhile, or has been reported.
        elif diagnosis.overdue and diagnosis.overdue.isdisjoint(self._reported_waits):
            headline, *details = diagnosis.lines()
            report = HangReport("stalled", headline, "\n".join(details))
            self._policy.show(report)
            self._conclude(report, ())

    def _unresponsive_ranks(self) -> _Fault | None:
        """The fault of the ranks that have not sent their status, if there are any."""
        ranks = self._heard.keys() - self._statuses.keys() - self._reported
        if not ranks:
            return None
        seconds = time.monotonic() - max(self._heard[rank] for rank in ranks)
        return fell_silent(ranks, self._hosts, seconds), ranks

    def _diagnose(self, at_fault: Collection[int]) -> Diagnosis:
        """Ask every rank for its status, and wait for those that can still answer."""
        self._is_stalled = False
        self._statuses = {}
        for connection in self._connections.values():
            connection.send("send_status")
        lost = self._silent() | set(at_fault).difference(self._failures)
        deadline = time.monotonic() + self._intervals.answer + self._size / REQUESTS_PER_SECOND
        while len(self._statuses) < len(self._connections) - len(lost & self._connections.keys()):
            if time.monotonic() > deadline:
                break
            self._listen()
        return Diagnosis(self._statuses, self._hosts)

    def _conclude(self, report: HangReport, at_fault: Collection[int]) -> None:
        """Send the ranks a report that has been shown. Under `abort` it is the last message."""
        if self._policy.abort or 0 in self._failures:  # rank 0 takes the coordinator with it
            self._end(report)
            return
        self._reported.update(at_fault, self._failures)
        self._reported_waits = Diagnosis(self._statuses, self._hosts).waits
        for connection in self._connections.values():
            connection.send(report)

    def _end(self, message: HangReport | LeftBlock) -> None:
        """Send every rank a last message. Rank 0 gets it last, since it then ends this thread."""
        self._is_over = True
        own = self._connections.pop(0, None)
        for connection in self._connections.values():
            connection.send(message)
            connection.send("bye")
        deadline = time.monotonic() + GRACE_SECONDS
        for rank in self._connections.keys() - self._silent():
            self._connections[rank].drain(deadline)
        if own is not None:
            own.send(message)
            own.send("bye")

    def _listen(self) -> None:
        """Send a heartbeat if one is due, and take what arrives within one polling interval."""
        started = time.monotonic()
        if started - self._heartbeat_at >= self._intervals.heartbeat:
            self._heartbeat_at = started
            for connection in self._connections.values():
                connection.send("heartbeat")
        longest = 0.05 if self._failures or self._dead else math.inf
        for key, _ in self._selector.select(min(self._intervals.poll, longest)):
            if not isinstance(key.fileobj, Connection):
                with suppress(OSError):
                    self._accept(self._listener.accept()[0])
            elif key.data is None:
                self._authenticate(key.fileobj)
            else:
                self._receive_from(key.data)
        if self._intervals.was_suspended(started):
            self._start_clocks()

    def _start_clocks(self) -> None:
        self._heard = dict.fromkeys(self._heard, time.monotonic())

    def _accept(self, sock: socket.socket) -> None:
        connection = Connection(sock, self._intervals)
        # A rank's `Hello` is one packet. Any other program is dropped, and never waited for.
        os.set_blocking(connection.fileno(), False)
        self._selector.register(connection, selectors.EVENT_READ)

    def _authenticate(self, connection: Connection) -> None:
        """Take a new connection for a rank's if its first message has the password, or drop it."""
        hello = connection.receive()
        if not isinstance(hello, Hello) or hello.password != self.password:
            self._drop(connection)
            return
        os.set_blocking(connection.fileno(), True)
        self._selector.modify(connection, selectors.EVENT_READ, hello.rank)
        self._connections[hello.rank] = connection
        self._hosts[hello.rank] = hello.host
        self._heard[hello.rank] = time.monotonic()
        if hello.rank == 0:
            self._start_clocks()

    def _drop(self, connection: Connection) -> None:
        self._selector.unregister(connection)
        connection.close()

    def _receive_from(self, rank: int) -> None:
        message = self._connections[rank].receive()
        if message is None:
            self._drop(self._connections.pop(rank))
            del self._heard[rank]
            if rank not in self._failures:
                self._dead.add(rank)
            return
        self._heard[rank] = time.monotonic()
        if rank not in self._failures:  # it was silent, and is back
            self._reported.discard(rank)
        match message:
            case "stalled":
                self._is_stalled = True
                self._connections[rank].send("heartbeat")  # so that it does not report alone
            case Status():
                self._statuses[rank] = message
            case HangReport():
                self._stop = self._stop or message
            case LeftBlock(exit_status, failure):
                self._exit_statuses[rank] = exit_status
                if failure is not None:
                    self._failures[rank] = failure
                    self._failed_at = min(self._failed_at, time.monotonic())
