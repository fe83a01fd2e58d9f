"""One rank's part in the watchdog."""

from __future__ import annotations

import functools
import json
import math
import os
import queue
import selectors
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn

import torch.distributed as dist

from .. import _torch_private
from .._errors import ArgumentError, LaunchError, NotInitializedError, StateError
from .._groups import is_lone_process
from .._launch import listen, outlasting_mpiexec
from .._launch.join import master_address
from .._peers import Peers, is_first, missing_ranks, within, world_group, world_log
from .._simulation import IS_SIMULATED
from .._torch_private import is_communication_error
from .connection import FAREWELL_SECONDS, Address, Line, Pace, connect
from .coordinator import Hub, Policy
from .diagnosis import HangReport, RankFailure, Trouble, alone, died, fell_silent
from .observer import Observer


def watchdog(seconds: float, *, abort: bool = True) -> AbstractContextManager[None]:
    """Turn a hang inside the block into one report on stderr, and end the job.

    The report names the group, the operation, the ranks and hosts that have not entered it, and
    where those are. A rank that raises, dies or freezes is named too. Every rank of the world
    enters the block, and all leave it together.

    Example:
        with watchdog(300):
            for batch in batches:
                train_step(batch)

    Args:
        seconds: How long a communication may wait. A group whose own timeout is too near gets
            three quarters of that instead, so that the report comes before NCCL kills the process.
        abort: End every rank with status 1. One that has raised ends by its exception, unless
            that is only a failed communication. If false, the job goes on after the report.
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
        yield  # there may be no other rank to watch
        return
    watch = RankMonitor(seconds, abort=abort)
    with watch.connected():
        try:
            yield
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and not error.code
            watch.leave(error=None if is_success else error)
            raise
        watch.leave()


class RankMonitor:
    """The thread that watches this rank. A command overrides how it speaks and ends."""

    DETAILED: Collection[Trouble] = ("died", "silent", "raised", "stalled")
    # An exception that all ranks raise, within this time, is the program's own business.
    SPARES_SECONDS: float | None = 2.0

    def __init__(self, seconds: float, *, abort: bool = True, rank: int = 0) -> None:
        self.rank = rank
        self._pace = Pace(seconds)
        self._abort = abort
        self._hosts = {rank: socket.gethostname()}
        self._line: Line | None = None
        self._is_connected = False
        self._heard_at = 0.0  # from the hub
        self._hub_due_at = math.inf  # if it has not spoken by then, it is lost
        self._outbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self._has_left = False
        self._exit_status = 0
        self._released = threading.Event()  # the main thread may leave the block

    @contextmanager
    def connected(self, address: str | None = None) -> Iterator[None]:
        """Every rank enters this, and calls `leave` as its last act inside.

        Args:
            address: Of rank 0. By default the job's master address, or the name of its host.
        """
        log = self._log = world_log()
        if log.has_reporter:
            raise StateError("watchdog() is running already. Leave that block before the next.")
        self.rank = dist.get_rank()
        self._hosts = {self.rank: socket.gethostname()}
        self._observer = Observer(self._pace.seconds, log)
        with ExitStack() as stack:
            self._open_line(stack, address or master_address())
            # The thread sleeps on sockets, so `_post` wakes it through a pair of them.
            self._bell, self._ringer = map(stack.enter_context, socket.socketpair())
            stack.enter_context(outlasting_mpiexec(FAREWELL_SECONDS))
            stack.enter_context(_torch_private.observing_sends(self._observer))
            log.has_reporter = True
            stack.callback(setattr, log, "has_reporter", False)
            thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._post, "quit")
            self._is_connected = True
            yield

    def leave(self, exit_status: int = 0, *, error: BaseException | None = None) -> int:
        """Wait for the other ranks or for a report, and return the highest status of all.

        A rank that has raised stays too, so that no other fails of its going.
        """
        self._error = error
        self._exit_status = exit_status
        self._has_left = True
        self._post("left", exit_status, None if error is None else self.describe(error))
        self._released.wait()
        return self._exit_status

    def stop(self, report: HangReport) -> None:
        """Have the job end with `report`. Any thread may call this, also before `connected`."""
        if self._is_connected and self._line is not None:
            self._post("stop", report)
            return
        if self.rank == 0:
            self.say(report)
        else:
            self.hear(report)
        self.end(report)

    def describe(self, error: BaseException) -> RankFailure:
        summary = "".join(traceback.format_exception_only(error)).strip()
        text = f"{self.name} raised {summary}"
        return RankFailure(text, is_secondary=is_communication_error(error))

    @property
    def name(self) -> str:
        return missing_ranks.on_hosts([self.rank], self._hosts)

    def say(self, report: HangReport) -> None:
        """Show it. An empty headline means that the details belong to the one before."""
        headline = report.headline and f"parallel-state: watchdog: {report.headline}"
        text = "\n".join(filter(None, [headline, report.details]))
        if text:
            show = functools.partial(print, f"{text}\n", end="", file=sys.stderr, flush=True)
            with suppress(TimeoutError, OSError, ValueError):  # the main thread may hold stderr
                within(FAREWELL_SECONDS, show)

    def hear(self, report: HangReport) -> None:
        """Runs on the other ranks, for a report that rank 0 has shown."""

    def speaks_alone(self) -> bool:
        """Whether to report without the hub. One rank does, if the store can still choose it."""
        key = f"watchdog/{self._log.count('watchdog')}/speakers"
        try:
            return within(FAREWELL_SECONDS, lambda: is_first(self._log.store, key))
        except (TimeoutError, RuntimeError):
            return True

    def end(self, report: HangReport) -> None:
        # An error that only says that another rank has gone would bury the report in tracebacks.
        has_own_error = self._error is not None and not is_communication_error(self._error)
        if self._abort and not has_own_error:
            exit_now(report.exit_status)
        if self._error is not None:
            self._released.set()

    def _open_line(self, stack: ExitStack, address: str | None) -> None:
        world = world_group()
        store = self._log.store
        everyone = replace(Peers.of(world), scope="watchdog")
        if self.rank == 0:
            hub = self._start_hub(stack, world.size(), address)
        everyone.agree("watchdog()", {"seconds": self._pace.seconds, "abort": bool(self._abort)})
        self._hosts[0], *fields = json.loads(store.get("watchdog/address"))
        where = Address(*fields)
        if self._hosts[0] == self._hosts[self.rank]:
            where.hosts.insert(-1, "localhost")  # in case the host's own name does not resolve
        failure = None
        try:
            self._line = hub.own_line if self.rank == 0 else connect(where, self.name)
            stack.callback(self._line.close)
        except LaunchError as error:
            failure = error
        hello = "hello", self.rank, self._hosts[self.rank], where.password
        if self.rank != 0:
            self._send(*hello)
        everyone.agree("watchdog()", failure=failure)
        if self.rank == 0:  # which starts the hub's clocks
            self._send(*hello)

    def _start_hub(self, stack: ExitStack, size: int, address: str | None) -> Hub:
        if variable := _torch_private.recorder_switched_off_by():
            warnings.warn(
                f"{variable}=0 turns torch's flight recorder off, so the watchdog cannot see a "
                "collective that hangs. Unset it.",
                RuntimeWarning,
                stacklevel=2,
            )
        listener = listen("localhost" if size == 1 else address or "", 0)
        policy = Policy(self._abort, self.say, self.DETAILED, self.SPARES_SECONDS)
        hub = Hub(size, self._pace, policy, listener)
        hub.start()
        stack.callback(hub.close)
        hosts = list(filter(None, [address, self._hosts[0]]))
        where = Address(hosts, listener.getsockname()[1], hub.password)
        self._log.store.set("watchdog/address", json.dumps([self._hosts[0], *where]))
        return hub

    def _post(self, *message: Any) -> None:
        self._outbox.put(message)
        with suppress(OSError):  # the block has been left
            self._ringer.send(b"\0")

    # Everything below runs in the thread.

    def _run(self) -> None:
        with selectors.DefaultSelector() as self._selector:
            self._selector.register(self._bell, selectors.EVENT_READ)
            self._selector.register(self._line, selectors.EVENT_READ)  # type: ignore[arg-type]
            self._note_hub()
            try:
                self._watch()
            finally:
                self._released.set()  # so that no fault of ours holds the program

    def _watch(self) -> None:
        beaten_at = 0.0
        while True:
            started = time.monotonic()
            if started - beaten_at >= self._pace.beat:
                beaten_at = started
                self._send("beat")
            for key, _ in self._selector.select(self._observer.pause):
                if key.fileobj is not self._bell:
                    self._read()
                elif not self._send_outbox():
                    return
            if self._pace.was_suspended(started):
                self._observer.start_clocks()
                self._note_hub()
            self._check_clocks()

    def _note_hub(self) -> None:
        self._heard_at = time.monotonic()
        self._hub_due_at = self._heard_at + self._pace.silence

    def _check_clocks(self) -> None:
        if self._line is None and self._has_left:
            self._released.set()
        elif self._line is not None and time.monotonic() > self._hub_due_at:
            self._lose_hub(fell_silent([0], self._hosts, time.monotonic() - self._heard_at))
        elif self._line is not None and self._observer.has_new_stall():
            self._send("stalled")
            self._hub_due_at = min(self._hub_due_at, time.monotonic() + self._pace.answer)

    def _send(self, *message: Any) -> None:
        if self._line is not None:
            self._line.send(*message)

    def _send_outbox(self) -> bool:
        """Returns whether to go on."""
        self._bell.recv(256)
        while not self._outbox.empty():
            message = self._outbox.get()
            if message == ("quit",):
                return False
            self._send(*message)
        return True

    def _read(self) -> None:
        messages = None if self._line is None else self._line.receive()
        if messages is None:
            self._lose_hub(died([0], self._hosts))
            return
        self._note_hub()
        for message in messages:
            match message:
                case ["ask"]:
                    self._send("status", self._status())
                case ["report", fields]:
                    if self.rank != 0:
                        self.hear(HangReport(*fields))
                    self.end(HangReport(*fields))
                case ["done", exit_status]:
                    self._exit_status = exit_status
                case ["bye"]:
                    self._hang_up()

    def _status(self) -> Any:
        return self._observer.status(self._error, has_failed=is_communication_error(self._error))

    def _hang_up(self) -> None:
        if self._line is not None:
            self._selector.unregister(self._line)
            self._line.close()
            self._line = None

    def _lose_hub(self, report: HangReport) -> None:
        self._hang_up()
        if self.speaks_alone():
            if report.trouble in self.DETAILED:
                report = report._replace(details=alone(self.rank, self._hosts, self._status()))
            self.say(report)
        time.sleep(FAREWELL_SECONDS / 2)  # or the launcher might kill another before it has spoken
        self.end(report)


def exit_now(status: int) -> NoReturn:
    """The main thread may be inside a collective, which nothing can interrupt."""
    with suppress(TimeoutError, OSError, ValueError):
        within(FAREWELL_SECONDS, sys.stdout.flush)
    os._exit(status)
