"""Child processes on this machine, which report to the command and never outlive it."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from parallel_state import ArgumentError, ParallelStateError

_LEAST_BYTES_OF_A_RANK = 32 << 20  # beside what it shares with the process that forked it
_LEAST_LOAD = 0.02  # of a core: a thread that takes less only polls
_LOAD_SECONDS = 2.0  # the shortest time over which that is measured

# A child's function. It takes its rank and its pipe to the parent, and returns its last message.
Work = Callable[[int, Connection], object]


class RankFailed(ParallelStateError):
    """A rank died or raised."""


class ChildDied(ParallelStateError):
    """A child ended before its last message. The text is like "was killed by SIGKILL"."""


class Child(NamedTuple):
    """A child process, with the parent's end of its pipe."""

    rank: int
    process: BaseProcess
    connection: Connection

    def receive(self) -> Any:
        """The child's next message. If its work raised a `ParallelStateError`, that is the last."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            raise ChildDied(_cause_of_death(self.process)) from None


class IdleTimer:
    """Says for how long no other process of this one's session has computed."""

    def __init__(self) -> None:
        self._cpu_seconds: dict[Path, float] = {}
        self._measured_at = self._busy_at = time.monotonic()

    def seconds(self) -> float:
        now = time.monotonic()
        if (passed := now - self._measured_at) >= _LOAD_SECONDS:
            before, self._cpu_seconds = self._cpu_seconds, dict(_cpu_seconds_by_thread())
            used = (total - before.get(thread, 0.0) for thread, total in self._cpu_seconds.items())
            self._measured_at = now
            if max(used, default=0.0) > _LEAST_LOAD * passed:
                self._busy_at = now
        return self._measured_at - self._busy_at


def _cpu_seconds_by_thread() -> Iterator[tuple[Path, float]]:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            if os.getsid(pid := int(process.name)) == os.getsid(0) and pid != os.getpid():
                for thread in process.glob("task/*/stat"):
                    user, system = thread.read_bytes().rpartition(b")")[2].split()[11:13]
                    yield thread, (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def child_processes(
    ranks: Iterable[int], work: Work, prepare: Callable[[], None] | None = None
) -> Iterator[list[Child]]:
    """Run `work` in one process for each of `ranks`, and kill them when the block ends.

    In the block, SIGTERM acts as Ctrl-C does. The children are forks, which spares each the import
    of torch. That is safe while this process has computed nothing.

    Args:
        prepare: Called first in each child, while that has only one thread.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    children = []
    with sigterm_as_interrupt():
        try:
            for rank in ranks:
                ours, theirs = context.Pipe()
                process = context.Process(target=_child_main, args=(rank, theirs, work, prepare))
                process.start()
                children.append(Child(rank, process, ours))
                theirs.close()
            yield children
        finally:
            for child in children:
                child.process.kill()
            for child in children:
                child.process.join()


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Have SIGTERM raise `KeyboardInterrupt` in the block. So does SIGHUP, except under `nohup`."""
    numbers = [signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


@contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """A folder to share with children. The first to end would delete a `TemporaryDirectory`."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_local_ranks(
    count: int,
    bytes_each: int = _LEAST_BYTES_OF_A_RANK,
    fix: str = "Use fewer, or start it on several machines with a launcher.",
) -> None:
    """Refuse more ranks than this machine's memory can hold."""
    most = memory_bytes() // bytes_each
    if count > most:
        raise ArgumentError(
            f"This layout has {count:,} ranks, but this machine's {memory_bytes() / 1e9:.1f} GB "
            f"hold at most {most:,}. {fix}"
        )


def _child_main(
    rank: int, parent: Connection, work: Work, prepare: Callable[[], None] | None
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, and prints the one message
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.register_at_fork(after_in_child=parent.close)  # its closing shows this process's death
    try:
        try:
            if prepare is not None:
                prepare()
        finally:
            threading.Thread(target=_die_with_parent, daemon=True).start()
        parent.send(work(rank, parent))
    except ParallelStateError as error:
        parent.send(error)
    except KeyboardInterrupt:  # the parent has asked it to end its own children
        return
    threading.Event().wait()  # until the parent ends us, so that no peer fails of our leaving


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        if os.getsid(0) == os.getpid():  # a supervisor takes the script's own children with it
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


def _cause_of_death(process: BaseProcess) -> str:
    process.join(5)
    code = process.exitcode or 0
    if code >= 0:
        return f"exited with status {code} before it had finished"
    hint = " (by a user, or for lack of memory)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
