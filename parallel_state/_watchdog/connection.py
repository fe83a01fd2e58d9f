"""The connection between a rank and the coordinator, and the intervals at which both use it.

Torch's store would not do. A socket that closes is a dead process, which is known at once, and a
socket cannot be blocked by the main thread or by a host that is frozen.
"""

import multiprocessing.connection
import os
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from .._errors import LaunchError
from .messages import Message, decode, encode

GRACE_SECONDS = 1.0  # for a last message to get through
_CONNECT_SECONDS = 30.0
_MOST_BYTES = 2**24  # in one message


class Intervals(NamedTuple):
    """The intervals, in seconds, that follow from the watchdog's limit."""

    limit: float

    @property
    def poll(self) -> float:
        """The time between two checks for a wait that is overdue."""
        return min(max(self.limit / 10, 0.01), 1.0)

    @property
    def heartbeat(self) -> float:
        """The time between two heartbeats."""
        return min(self.silence / 5, 30.0)

    @property
    def silence(self) -> float:
        """How long a rank may be silent. A busy host needs a moment, whatever the limit is."""
        return max(self.limit, 3.0)

    @property
    def answer(self) -> float:
        """How long a live rank may take to answer a request."""
        return min(max(self.limit / 10, 2.0), 10.0)

    def was_suspended(self, since: float) -> bool:
        """Whether a poll that began then took as long as if Ctrl-Z had stopped this process."""
        return time.monotonic() - since > self.poll + self.silence / 2


class Connection:
    """Messages over a socket, which it takes over. Any thread may send, and one receives."""

    def __init__(self, sock: socket.socket, intervals: Intervals) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A peer may freeze in the middle of a message, and others must still be answered in time.
        # The kernel has to end that wait, since `multiprocessing` reads the bare descriptor.
        timeval = struct.pack("ll", int(intervals.answer / 2), 0)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        sock.setblocking(True)
        self._frames = multiprocessing.connection.Connection(sock.detach())
        self._lock = threading.Lock()
        self.fileno = self._frames.fileno
        self.poll = self._frames.poll

    def send(self, message: Message) -> None:
        with self._lock, suppress(OSError):  # the reading side notices a broken connection
            self._frames.send_bytes(encode(message))

    def receive(self) -> Message | None:
        """The next message, or None if the peer has gone or has sent something else."""
        try:
            return decode(self._frames.recv_bytes(_MOST_BYTES))
        except (EOFError, OSError, ValueError, TypeError, RecursionError):
            return None

    def drain(self, deadline: float) -> None:
        """Read until the peer closes. Closing with unread data could lose our own last message."""
        while (left := deadline - time.monotonic()) > 0 and self.poll(left) and self.receive():
            pass

    def close(self) -> None:
        with self._lock:
            # Closing alone would go unnoticed while a forked worker holds a copy.
            with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as sock:
                sock.shutdown(socket.SHUT_RDWR)
            self._frames.close()


def connect(hosts: list[str], port: int, who: str) -> socket.socket:
    """A socket to the first of the coordinator's hosts that answers. `who` names this rank."""
    problems = []
    for host in hosts:
        try:
            return socket.create_connection((host, port), _CONNECT_SECONDS)
        except OSError as error:
            problems.append(f"{host}:{port} ({error})")
    raise LaunchError(
        f"The watchdog of {who} cannot reach rank 0 at {' or '.join(problems)}. Set MASTER_ADDR to "
        "the host of rank 0, and let its firewall admit the other hosts."
    )
