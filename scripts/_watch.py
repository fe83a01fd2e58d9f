"""Ending a launched job as one: when a rank dies, fails or is signalled, all stop and one says why.

Launchers differ. mpiexec does not name a dead rank, srun lets the others run on, and NCCL waits for
its whole timeout. So each rank keeps a line open to rank 0, from a thread of its own, which works
while the main thread is stuck in a collective. A line that closes is a dead process, and a silent
one is a dead or frozen host.
"""

from __future__ import annotations

import json
import math
import os
import queue
import resource
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from parallel_state import ArgumentError, LaunchError, LaunchInfo
from parallel_state._checks import name_ranks
from parallel_state._launch import listen, mpiexec_descriptor

from ._failure import SETTLE_SECONDS, explain, show_cursor

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MOST_HOSTS = 6
_FAREWELL_SECONDS = 1.0
_ADDRESS_KEY = "parallel_state/watch"


class _Line:
    """JSON messages over a socket."""

    def __init__(self, connection: socket.socket, rank: int | None = None) -> None:
        connection.settimeout(_FAREWELL_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.rank = rank
        self._unread = b""

    def send(self, *message: Any) -> None:
        with suppress(OSError):  # the reading side notices a broken line
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """The whole messages that have come, or None if the line is dead."""
        try:
            data = self.connection.recv(65536)
            *lines, self._unread = (self._unread + data).split(b"\n")
            return [json.loads(line) for line in lines] if data else None
        except (OSError, ValueError):
            return None


class Watch:
    """One rank's part. Enter it first, for Ctrl-C, and `connect` it once the world group is up."""

    def __init__(self, launch: LaunchInfo, timeout_seconds: float) -> None:
        self._rank = launch.rank
        self._size = launch.world_size
        self._timeout = timeout_seconds
        # Each torchrun has a log of its own. Under the other launchers all ranks write to one.
        heads_a_host = launch.launcher == "torchrun" and launch.local_rank == 0
        self._heads_a_log = launch.rank == 0 or heads_a_host
        # Shorter than a collective's, which cannot name the rank.
        self._silence = max(0.75 * timeout_seconds, 5.0)
        self._hosts = {launch.rank: socket.gethostname()}
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = socket.socketpair()
        self._tasks: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._lines: dict[int, _Line] = {}
        self._heard: dict[int, float] = {}  # when each rank that we listen to last spoke
        self._statuses: dict[int, int] = {}
        self._pending: tuple[float, int, str] | None = None  # a failure, and when to announce it
        self._finish_by = math.inf
        self._password = secrets.token_hex(8)
        self._outcome: int | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Watch:
        for closing in (self._selector, self._bell, self._ringer):
            self._cleanup.enter_context(closing)
        # It holds a socket or two for every rank, and the usual soft limit is 1,024.
        if self._rank == 0:
            with suppress(ValueError, OSError):
                _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        # Python runs handlers only in the main thread, but it writes each signal's number here at
        # once.
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._ringer.fileno()))
        for number in _SIGNALS:
            self._cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        self._outlast_mpiexec()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._post("quit")
        self._thread.join()
        self._cleanup.close()

    def connect(self, launch: LaunchInfo, store: dist.Store) -> None:
        """Open the lines. Rank 0 runs at the master's address, so the others can reach it there."""
        if self._size == 1:
            return
        if self._rank == 0:
            listener = self._cleanup.enter_context(listen(launch.master_addr or "", 0))
            self._post("serve", listener)
            store.set(
                _ADDRESS_KEY,
                json.dumps([listener.getsockname()[1], self._password, self._hosts[0]]),
            )
            return
        port, password, self._hosts[0] = json.loads(store.get(_ADDRESS_KEY))
        try:
            line = _Line(socket.create_connection((launch.master_addr, port), self._timeout), 0)
        except OSError as error:
            raise LaunchError(
                f"{self._who(self._rank)} cannot reach rank 0 at {launch.master_addr}:{port} "
                f"({error}). MASTER_ADDR must be the host of rank 0, and its firewall must admit "
                "the other hosts."
            ) from error
        line.send("hello", self._rank, self._hosts[self._rank], password)
        self._post("listen", line)

    def finish(self, status: int) -> int:
        """Wait until every rank has finished, and return the highest status."""
        sys.stdout.flush()
        self._post("tell", "done", status)
        self._thread.join()
        return status if self._outcome is None else self._outcome

    def fail(self, error: Exception) -> NoReturn:
        """Stop the job. This rank stays until then, so that no other fails of its leaving."""
        explained = explain(self._who(self._rank), error)
        self._post(
            "tell",
            "failed",
            2 if isinstance(explained, ArgumentError) else 1,
            f"error: {explained}",
        )
        self._thread.join()
        raise explained

    def _outlast_mpiexec(self) -> None:
        """MPICH kills the whole job the instant that a rank's descriptors close.

        A helper holds them a moment more.
        """
        if (descriptor := mpiexec_descriptor()) is not None:
            with suppress(OSError):
                command = ["sh", "-c", f"read line || sleep {_FAREWELL_SECONDS:.0f}"]
                helper = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[descriptor])
                self._cleanup.callback(helper.communicate, b"\n")

    def _post(self, *task: Any) -> None:
        self._tasks.put(task)
        self._ringer.send(b"\0")

    # Everything below runs in the thread.

    def _run(self) -> None:
        pause = min(self._silence / 5, 30.0)
        last_beat = 0.0
        while self._outcome is None:
            if time.monotonic() - last_beat >= pause:
                last_beat = time.monotonic()
                for line in self._lines.values():
                    line.send("beat")
            started = time.monotonic()
            for key, _ in self._selector.select(SETTLE_SECONDS / 4 if self._pending else pause):
                if key.fileobj is self._bell:
                    self._answer_bell()
                elif key.data is None:
                    self._add(_Line(key.fileobj.accept()[0]))  # type: ignore[union-attr]
                elif self._outcome is None:
                    self._read(key.data)
            if time.monotonic() - started > 2 * pause:  # we were suspended ourselves, as by Ctrl-Z
                self._heard = dict.fromkeys(self._heard, time.monotonic())
            elif self._outcome is None and (self._pending or time.monotonic() - last_beat >= pause):
                self._check_clocks()

    def _answer_bell(self) -> None:
        for number in self._bell.recv(256):
            if number == signal.SIGINT:
                self._tell("stop", 130, "interrupted; every rank has been stopped.")
            elif number == signal.SIGTERM:
                cause = "was sent SIGTERM, by a user, the launcher or the scheduler"
                self._tell(
                    "stop", 143, f"error: {self._who(self._rank)} {cause}; the others were stopped."
                )
        while not self._tasks.empty():
            kind, *arguments = self._tasks.get()
            if kind == "tell":
                self._tell(*arguments)
            elif kind == "serve":
                self._selector.register(arguments[0], selectors.EVENT_READ)
                self._heard = dict.fromkeys(range(1, self._size), time.monotonic())
            elif kind == "listen":
                self._lines[0] = self._add(arguments[0])
                self._heard[0] = time.monotonic()
            elif self._outcome is None:
                self._outcome = 0

    def _add(self, line: _Line) -> _Line:
        self._cleanup.callback(line.connection.close)
        self._selector.register(line.connection, selectors.EVENT_READ, line)
        return line

    def _tell(self, *message: Any) -> None:
        """Pass news to rank 0. Before the lines are open, each rank acts alone."""
        if self._rank != 0 and self._lines:
            self._lines[0].send(*message)
        else:
            self._hear(self._rank, *message)

    def _read(self, line: _Line) -> None:
        messages = line.receive()
        if line.rank is None and messages:
            match messages[0]:
                case ["hello", int(rank), str(host), self._password]:
                    line.rank = rank
                    self._lines[rank] = line
                    self._hosts[rank] = host
                case _:
                    messages = None  # a stranger
        if messages is None:
            self._selector.unregister(line.connection)
            if line.rank is not None:
                self._lose([line.rank], "died without a word (killed, out of memory, or crashed)")
        elif line.rank is not None:
            self._heard[line.rank] = time.monotonic()
            for message in messages:
                self._hear(line.rank, *message)

    def _hear(self, rank: int, kind: str, *details: Any) -> None:
        if kind == "done":
            self._statuses[rank] = details[0]
            self._finish_by = min(self._finish_by, time.monotonic() + self._timeout)
            if len(self._statuses) == self._size:
                self._end(max(self._statuses.values()), None)
        elif kind == "failed":
            if self._pending is None:
                status, message = details
                self._pending = time.monotonic() + SETTLE_SECONDS, status, message
        elif kind in ("stop", "end"):
            self._end(*details)

    def _check_clocks(self) -> None:
        now = time.monotonic()
        if silent := [rank for rank, heard in self._heard.items() if now - heard > self._silence]:
            self._lose(
                silent,
                f"gave no sign of life for {self._silence:.0f} s (frozen, cut off, or its host is "
                "down)",
            )
        if self._pending and now >= self._pending[0]:
            self._end(*self._pending[1:])
        if now >= self._finish_by:
            late = [rank for rank in range(self._size) if rank not in self._statuses]
            self._lose(late, f"had not finished {self._timeout:g} s after the first rank")

    def _lose(self, ranks: list[int], how: str) -> NoReturn:
        message = f"error: {self._who(*ranks)} {how}; the others were stopped."
        if self._rank == 0:
            self._end(1, message)
        if not (self._heads_a_log or self._rank == 1):  # rank 1 speaks for a lost rank 0
            time.sleep(_FAREWELL_SECONDS)  # or the launcher might kill it first
            _exit(1, None)
        _exit(1, message)

    def _end(self, status: int, message: str | None) -> None:
        """With a message, end this process. Without one, let the main thread go on."""
        if message is not None and self._heads_a_log:
            _say(message)  # first, since the launcher kills the job as soon as any rank exits
        if self._rank == 0:
            for line in self._lines.values():
                line.send("end", status, message)
            self._await_hang_ups()
        if message is not None:
            _exit(status, None)
        self._outcome = status
        if self._rank != 0:
            with suppress(OSError):
                self._lines[0].connection.shutdown(socket.SHUT_WR)

    def _await_hang_ups(self) -> None:
        """Closing a line with unread data resets it, and could lose our last message."""
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for line in self._lines.values():
            while time.monotonic() < deadline and line.receive() is not None:
                pass

    def _who(self, *ranks: int) -> str:
        hosts = list(dict.fromkeys(self._hosts[rank] for rank in ranks if rank in self._hosts))
        if not hosts:
            return name_ranks(ranks)
        more = f" and {len(hosts) - _MOST_HOSTS} more hosts" if len(hosts) > _MOST_HOSTS else ""
        return f"{name_ranks(ranks)} on {', '.join(hosts[:_MOST_HOSTS])}{more}"


def _say(message: str) -> None:
    show_cursor()
    os.write(2, f"parallel-state: {message}\n".encode(errors="replace"))


def _exit(status: int, message: str | None) -> NoReturn:
    """The main thread may be inside a collective, which nothing can interrupt."""
    if message is not None:
        _say(message)
    os._exit(status)
