"""The connections between the ranks and the hub.

The store would not do. A line that closes is a dead process, which is known at once, and a line
cannot be blocked by the main thread or by a host that is frozen.
"""

import json
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .._errors import LaunchError

FAREWELL_SECONDS = 1.0  # for a last message to get through
_CONNECT_SECONDS = 30.0
_MOST_BYTES = 2**24  # in one message


class Pace(NamedTuple):
    """The intervals that follow from the watchdog's limit."""

    seconds: float

    @property
    def tick(self) -> float:
        """Between two looks at the clocks."""
        return min(max(self.seconds / 10, 0.01), 1.0)

    @property
    def beat(self) -> float:
        """Between two signs of life."""
        return min(self.silence / 5, 30.0)

    @property
    def silence(self) -> float:
        """After which a rank counts as lost. A busy host needs a moment, whatever the limit is."""
        return max(self.seconds, 3.0)

    @property
    def answer(self) -> float:
        """For a live rank to answer a question."""
        return min(max(self.seconds / 10, 2.0), 10.0)

    def was_suspended(self, since: float) -> bool:
        """Whether a tick that began then took as long as if Ctrl-Z had stopped this process."""
        return time.monotonic() - since > self.tick + self.silence / 2


class Address(NamedTuple):
    """How to reach the hub."""

    hosts: list[str]  # to try in turn
    port: int
    password: str


class Line:
    """Lists of JSON values, over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(FAREWELL_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._unread = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, *message: Any) -> None:
        with suppress(OSError):  # the reading side notices a broken line
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """The whole messages that have come, or None if the line is dead."""
        try:
            data = self.connection.recv(65536)
            *lines, self._unread = (self._unread + data).split(b"\n")
            is_sound = data and len(self._unread) <= _MOST_BYTES
            return [json.loads(line) for line in lines] if is_sound else None
        except (OSError, ValueError, RecursionError):
            return None

    def close(self) -> None:
        with suppress(OSError):
            # Closing alone would go unnoticed while a forked worker holds a copy.
            self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()


def connect(address: Address, who: str) -> Line:
    problems = []
    for host in address.hosts:
        try:
            return Line(socket.create_connection((host, address.port), _CONNECT_SECONDS))
        except OSError as error:
            problems.append(f"{host}:{address.port} ({error})")
    raise LaunchError(
        f"The watchdog of {who} cannot reach rank 0 at {' or '.join(problems)}. Set MASTER_ADDR to "
        "the host of rank 0, and let its firewall admit the other hosts."
    )


def await_hang_ups(lines: Iterable[Line]) -> None:
    """Closing a line with unread data resets it, which could lose our last message."""
    deadline = time.monotonic() + FAREWELL_SECONDS
    for line in lines:
        while time.monotonic() < deadline and line.receive() is not None:
            pass
