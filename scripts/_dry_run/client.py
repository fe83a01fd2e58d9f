"""One rank's connection to the matcher."""

import ctypes
import mmap
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from multiprocessing.connection import Client as connect
from multiprocessing.connection import Connection
from pathlib import Path

from . import messages, stub
from .messages import Channel, JobFailed, Launch, LaunchResults, LaunchWait, RankOperation
from .recording import Membership


class Client:
    """Sends one rank's launches to the matcher, and waits for them. Any thread may call it.

    Attributes:
        running: The ranks that run.
        steps: How many steps this rank's optimisers have taken.
        used_groups: The groups on which it has launched anything.
        absent_roots: The first line at which each rank that does not run was to broadcast to it.
    """

    def __init__(self, folder: Path, rank: int, running: Collection[int]) -> None:
        self.rank = rank
        self.running = running
        self.steps = 0
        self.used_groups: set[Membership] = set()
        self.absent_roots: dict[int, str] = {}
        self._address = str(folder / messages.SOCKET)
        # All launches share one connection, so that the matcher hears of them in order.
        self._launches = connect(self._address)
        self._lock = threading.Lock()
        self._count = 0
        self._counts: Counter[tuple[Channel, bool]] = Counter()
        self._thread = threading.local()
        with (folder / messages.FINISHED_FLAGS.format(rank=rank)).open("r+b") as file:
            self._is_finished = mmap.mmap(file.fileno(), 0)
        stub.IS_FINISHED.value = ctypes.addressof(ctypes.c_char.from_buffer(self._is_finished))

    def next_number(self, channel: Channel, *, is_receive: bool) -> int:
        """Count an operation on `channel`. Receives count apart, as a rank may send to itself."""
        with self._lock:
            self._counts[channel, is_receive] += 1
            return self._counts[channel, is_receive]

    def launch(
        self, operations: list[RankOperation], after: Iterable[int] = (), *, on_nccl: bool = False
    ) -> int:
        """Start `operations` once the launches in `after` finish. Returns the launch's number."""
        # Another thread's launches come in an order that changes from run to run.
        keeps_order = on_nccl and _acting_thread() is threading.main_thread()
        with self._lock:
            self._count += 1
            launch = Launch(self.rank, self._count, [*after], operations, self.steps, keeps_order)
            self._launches.send(launch)
            return self._count

    def is_finished(self, launch: int) -> bool:
        return bool(self._is_finished[launch])

    def wait(self, launches: list[int]) -> LaunchResults:
        """Block until `launches` have finished. The matcher gives their results only once."""
        if not hasattr(self._thread, "connection"):
            self._thread.connection = connect(self._address)
        connection: Connection = self._thread.connection
        connection.send(LaunchWait(self.rank, launches, holds_up_rank=_is_only_thread()))
        return connection.recv()

    def report(self, problem: JobFailed) -> None:
        with self._lock:
            self._launches.send(problem)


def _acting_thread() -> threading.Thread:
    """Autograd's thread, which Python has not started, counts as the main one that waits for it."""
    current = threading.current_thread()
    return threading.main_thread() if isinstance(current, threading._DummyThread) else current


def _is_only_thread() -> bool:
    """Whether no other thread could go on to communicate. Daemon threads only serve others."""
    current = _acting_thread()
    return all(thread is current or thread.daemon for thread in threading.enumerate())
