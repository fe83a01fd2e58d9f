"""`watchdog`, and the thread on each rank that talks to the coordinator."""

import functools
import json
import math
import os
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from numbers import Real
from typing import NoReturn

import torch.distributed as dist

from .. import _torch_private
from .._errors import ArgumentError, NotInitializedError, StateError
from .._groups import is_lone_process
from .._launch import listen, outlasting_mpiexec
from .._launch.join import master_address
from .._log import log_once
from .._peers import Peers, is_first, missing_ranks, within, world_group, world_log
from .._simulation import IS_SIMULATED
from .._torch_private import is_communication_error
from .connection import GRACE_SECONDS, Connection, Intervals, connect
from .coordinator import Coordinator, ReportPolicy
from .diagnosis import describe_one_rank, died, fell_silent
from .messages import FailureKind, HangReport, Hello, LeftBlock, RankFailure
from .observer import Observer


def watchdog(seconds: float, *, abort: bool = True) -> AbstractContextManager[None]:
    """Turn a hang inside the block into one report on stderr, and end the job.

    The report names the group, the operation, the ranks and hosts that have not entered it, and
    where those are. Every rank of the world enters the block. At its end each waits for the others,
    which is not reported while they are alive. Call `initialize_model_parallel` inside it, so that
    a rank that dies during set-up is named too.

    A rank that dies is reported at once. One that freezes, or holds the GIL, is reported after
    `seconds`, and at least 3 s. One that raises waits in the block, and is reported after 2 s,
    unless all ranks have left the block by then. If rank 0 is lost, another rank reports.

    The watchdog reads torch's flight recorder, so it does not see collectives that are replayed
    from a CUDA graph, or made outside `torch.distributed`. The recorder omits Gloo's sends and
    receives, so `ProcessGroup.send`, `recv` and `Work.wait` are wrapped inside the block. Such a
    transfer counts only while the training thread waits for it.

    Each rank runs a thread that connects to a free port on rank 0, at `MASTER_ADDR` or else rank
    0's host name. A rank whose message stops halfway for 1 to 5 s looks dead.

    Example:
        with watchdog(300):
            for batch in batches:
                train_step(batch)

    Args:
        seconds: How long a communication may wait. A group whose own timeout is too near gets
            three quarters of that instead, so that the report comes before NCCL kills the process.
        abort: End every rank with status 1. One that has raised ends by its exception, unless
            that is only a failed communication. If false, the job goes on, and each hang is
            reported once.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds={seconds!r} is not valid: pass a finite number above 0.")
    return _watching(float(seconds), abort)


@contextmanager
def _watching(seconds: float, abort: bool) -> Iterator[None]:
    if not dist.is_initialized() and not is_lone_process():
        raise NotInitializedError(
            "watchdog() needs torch.distributed, which is not initialized. Call "
            "init_distributed() first."
        )
    if not dist.is_initialized() or IS_SIMULATED or dist.get_backend() == "fake":
        log_once("The watchdog is off: there may be no other rank to watch.")
        yield
        return
    monitor = RankMonitor(seconds, abort=abort)
    with monitor.connected():
        try:
            yield
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and not error.code
            monitor.leave(error=None if is_success else error)
            raise
        monitor.leave()


class RankMonitor:
    """The thread that watches this rank. The commands override how it reports and ends."""

    KINDS_WITH_DETAILS: Collection[FailureKind] = ("died", "silent", "raised", "stalled")
    # If all ranks leave the block this soon after one has raised, there is no hang to report.
    SHARED_ERROR_SECONDS: float | None = 2.0

    def __init__(self, seconds: float, *, abort: bool = True, rank: int = 0) -> None:
        self.rank = rank
        self._intervals = Intervals(seconds)
        self._abort = abort
        self._hosts = {rank: socket.gethostname()}
        self._is_connected = False
        self._coordinator_due_at = math.inf  # if it has sent nothing by then, it is lost
        self._error: BaseException | None = None
        self._exit_status = 0
        self._released = threading.Event()  # the main thread may leave the block

    @contextmanager
    def connected(self, address: str | None = None) -> Iterator[None]:
        """Watch this rank in the block. All ranks enter it, and call `leave` as their last act.

        Args:
            address: That of rank 0. By default the job's master address, or the name of its host.
        """
        log = self._log = world_log()
        if log.has_reporter:
            raise StateError("watchdog() is running already. Leave that block before the next.")
        self.rank = dist.get_rank()
        self._hosts = {self.rank: socket.gethostname()}
        self._observer = Observer(self._intervals.limit, log)
        with ExitStack() as stack:
            self._connect(stack, address or master_address())
            stack.enter_context(outlasting_mpiexec(GRACE_SECONDS))
            stack.enter_context(_torch_private.observing_sends(self._observer))
            log.has_reporter = True
            stack.callback(setattr, log, "has_reporter", False)
            self._is_connected = True
            thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, self, "_is_connected", False)
            yield

    def leave(self, exit_status: int = 0, *, error: BaseException | None = None) -> int:
        """Wait for the other ranks or for a report, and return the highest exit status of all.

        A rank that has raised stays too, so that no other fails of its going.
        """
        self._error = error
        self._exit_status = exit_status
        failure = None if error is None else self.describe(error)
        self._connection.send(LeftBlock(exit_status, failure))
        self._released.wait()
        return self._exit_status

    def stop(self, report: HangReport) -> None:
        """Have the job end with `report`. Any thread may call this, also before `connected`."""
        if self._is_connected:
            self._connection.send(report)
            return
        if self.rank == 0:
            self.print_report(report)
        else:
            self.receive_report(report)
        self.end(report)

    def describe(self, error: BaseException) -> RankFailure:
        """What the report says of an exception that has left this rank's block."""
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = f"{self.name} raised {summary}"
        return RankFailure(text, is_secondary=is_communication_error(error))

    @property
    def name(self) -> str:
        return missing_ranks.on_hosts([self.rank], self._hosts)

    def print_report(self, report: HangReport) -> None:
        """Print `report`. With an empty headline, its details belong to the report before."""
        headline = report.headline and f"parallel-state: watchdog: {report.headline}"
        text = "\n".join(filter(None, [headline, report.details]))
        if text:
            show = functools.partial(print, f"{text}\n", end="", file=sys.stderr, flush=True)
            with suppress(TimeoutError, OSError, ValueError):  # the main thread may hold stderr
                within(GRACE_SECONDS, show)

    def receive_report(self, report: HangReport) -> None:
        """A hook that runs on the other ranks, for a report that rank 0 has printed."""

    def should_report_alone(self) -> bool:
        """Whether this rank reports a lost rank 0. Only one does, if the store can choose it."""
        key = f"watchdog/{self._log.count('watchdog')}/reporters"
        try:
            return within(GRACE_SECONDS, lambda: is_first(self._log.store, key))
        except (TimeoutError, RuntimeError):
            return True

    def end(self, report: HangReport) -> None:
        """Act on `report`: exit, or let a rank that has raised go on to its traceback."""
        # An error that only says that another rank has gone would bury the report in tracebacks.
        has_own_error = self._error is not None and not is_communication_error(self._error)
        if self._abort and not has_own_error:
            exit_now(report.exit_status)
        if self._error is not None:
            self._released.set()

    def _connect(self, stack: ExitStack, address: str | None) -> None:
        """Connect to the coordinator, which rank 0 starts first. If one rank cannot, all raise."""
        everyone = replace(Peers.of(world_group()), scope="watchdog")
        if self.rank == 0:
            coordinator = self._start_coordinator(stack, everyone.size, address)
        everyone.agree("watchdog()", {"seconds": self._intervals.limit, "abort": bool(self._abort)})
        self._hosts[0], hosts, port, password = json.loads(self._log.store.get("watchdog/address"))
        if self._hosts[0] == self._hosts[self.rank]:
            hosts.insert(-1, "localhost")  # in case the host's own name does not resolve
        hello = Hello(self.rank, self._hosts[self.rank], password)
        with everyone.agreeing("watchdog()"):
            sock = coordinator.own_socket if self.rank == 0 else connect(hosts, port, self.name)
            self._connection = stack.enter_context(closing(Connection(sock, self._intervals)))
            if self.rank != 0:
                self._connection.send(hello)
        if self.rank == 0:  # which starts the coordinator's clocks
            self._connection.send(hello)

    def _start_coordinator(self, stack: ExitStack, size: int, address: str | None) -> Coordinator:
        if variable := _torch_private.recorder_switched_off_by():
            warnings.warn(
                f"{variable}=0 turns torch's flight recorder off, so the watchdog cannot see a "
                "collective that hangs. Unset it.",
                RuntimeWarning,
                stacklevel=2,
            )
        listener = listen("localhost" if size == 1 else address or "", 0)
        policy = ReportPolicy(
            self._abort, self.print_report, self.KINDS_WITH_DETAILS, self.SHARED_ERROR_SECONDS
        )
        coordinator = Coordinator(size, self._intervals, policy, listener)
        stack.callback(coordinator.close)
        hosts = list(filter(None, [address, self._hosts[0]]))  # to try in turn
        where = [self._hosts[0], hosts, listener.getsockname()[1], coordinator.password]
        self._log.store.set("watchdog/address", json.dumps(where))
        return coordinator

    # Everything below runs in the thread.

    def _run(self) -> None:
        self._heartbeat_at = 0.0
        self._note_coordinator_alive()
        try:
            while self._is_connected:
                self._poll()
        finally:
            self._released.set()  # also after a fault of ours, which must not hold the program

    def _poll(self) -> None:
        """Send a heartbeat if one is due, take a message if one comes, and check the clocks."""
        started = time.monotonic()
        if started - self._heartbeat_at >= self._intervals.heartbeat:
            self._heartbeat_at = started
            self._connection.send("heartbeat")
        if self._connection.poll(self._observer.pause):
            self._receive()
        if not self._is_connected:
            return
        if self._intervals.was_suspended(started):
            self._observer.start_clocks()
            self._note_coordinator_alive()
        if time.monotonic() > self._coordinator_due_at:
            self._report_alone(fell_silent([0], self._hosts, time.monotonic() - self._heard_at))
        elif self._observer.has_new_stall():
            self._connection.send("stalled")
            answer_due_at = time.monotonic() + self._intervals.answer
            self._coordinator_due_at = min(self._coordinator_due_at, answer_due_at)

    def _note_coordinator_alive(self) -> None:
        self._heard_at = time.monotonic()
        self._coordinator_due_at = self._heard_at + self._intervals.silence

    def _receive(self) -> None:
        message = self._connection.receive()
        self._note_coordinator_alive()
        match message:
            case None:
                self._report_alone(died([0], self._hosts))
            case "send_status":
                self._connection.send(self._observer.status(self._error))
            case HangReport():
                if self.rank != 0:
                    self.receive_report(message)
                self.end(message)
            case LeftBlock():
                self._exit_status = message.exit_status
            case "bye":
                self._disconnect()

    def _disconnect(self) -> None:
        self._is_connected = False
        self._connection.close()

    def _report_alone(self, report: HangReport) -> None:
        """Report that rank 0 is lost, and the coordinator with it."""
        self._disconnect()
        if self.should_report_alone():
            if report.kind in self.KINDS_WITH_DETAILS:
                status = self._observer.status(self._error)
                report = report._replace(details=describe_one_rank(self.rank, self._hosts, status))
            self.print_report(report)
        time.sleep(GRACE_SECONDS / 2)  # or the launcher might kill another before it has reported
        self.end(report)


def exit_now(status: int) -> NoReturn:
    """End the process from any thread. Nothing can interrupt the main one in a collective."""
    with suppress(TimeoutError, OSError, ValueError):
        within(GRACE_SECONDS, sys.stdout.flush)
    os._exit(status)
