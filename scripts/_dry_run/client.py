"""One rank's connection to the matcher."""

import ctypes
import mmap
import threading
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from multiprocessing.connection import Client as connect
from multiprocessing.connection import Connection
from pathlib import Path

from . import messages, stub
from .messages import Incoming, Launch, Operation, Problem, Wait


class Client:
    """Any thread may call it.

    Attributes:
        running: The ranks that run.
    """

    def __init__(self, folder: Path, rank: int, running: Collection[int]) -> None:
        self.rank = rank
        self.running = running
        self._address = str(folder / messages.SOCKET)
        # All launches share one connection, so that the matcher hears of them in order.
        self._launches = connect(self._address)
        self._lock = threading.Lock()
        self._count = 0
        self._counts: Counter[Hashable] = Counter()
        self._thread = threading.local()
        with (folder / messages.finished_flags_name(rank)).open("r+b") as file:
            self._is_finished = mmap.mmap(file.fileno(), 0)
        stub.IS_FINISHED.value = ctypes.addressof(ctypes.c_char.from_buffer(self._is_finished))

    def next_number(self, channel: Hashable) -> int:
        """Count an operation on `channel`, where operations pair up by their order alone."""
        with self._lock:
            self._counts[channel] += 1
            return self._counts[channel]

    def launch(self, operations: list[Operation], after: Iterable[int] = ()) -> int:
        """Returns the launch's number."""
        with self._lock:
            self._count += 1
            self._launches.send(Launch(self.rank, self._count, list(after), operations))
            return self._count

    def is_finished(self, launch: int) -> bool:
        return bool(self._is_finished[launch])

    def wait(self, launches: list[int]) -> dict[int, dict[int, Incoming]]:
        """What has come in for each of their operations. The matcher gives that only once."""
        if not hasattr(self._thread, "connection"):
            self._thread.connection = connect(self._address)
        connection: Connection = self._thread.connection
        connection.send(Wait(self.rank, launches, holds_up_rank=_is_only_thread()))
        return connection.recv()

    def report(self, problem: str) -> None:
        with self._lock:
            self._launches.send(Problem(f"Rank {self.rank}: {problem}"))


def _is_only_thread() -> bool:
    """Whether no other thread could go on to communicate.

    Daemons serve others. The main thread waits for autograd's, which Python has not started.
    """
    current = threading.current_thread()
    if isinstance(current, threading._DummyThread):
        current = threading.main_thread()
    return all(thread is current or thread.daemon for thread in threading.enumerate())
