"""Processes on this machine that report to the command, and never outlive it."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from parallel_state import ParallelStateError

# Takes the rank and the connection to the parent, and returns its last message.
Work = Callable[[int, Connection], object]


class Died(ParallelStateError):
    """A process has gone without a word. The text is the rest of a sentence about it."""


class Child(NamedTuple):
    rank: int
    process: BaseProcess
    connection: Connection

    def receive(self) -> Any:
        """Its next message, which may be an error of ours that has ended its work."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            raise Died(_cause_of_death(self.process)) from None


@contextmanager
def started(
    ranks: Iterable[int], work: Work, prepare: Callable[[], None] | None = None
) -> Iterator[list[Child]]:
    """One process for each of `ranks`, until the block ends. In it, SIGTERM acts as Ctrl-C does.

    They are forks, which spares each the import of torch. That is safe while this process has
    computed nothing.

    Args:
        prepare: Each calls it first, while it has only one thread.
    """
    starter: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    children = []
    with sigterm_as_interrupt():
        try:
            for rank in ranks:
                ours, theirs = starter.Pipe()
                process = starter.Process(target=_main, args=(rank, theirs, work, prepare))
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
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _main(rank: int, parent: Connection, work: Work, prepare: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, and speaks for all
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
        os._exit(1)


def _cause_of_death(process: BaseProcess) -> str:
    process.join(5)
    code = process.exitcode or 0
    if code >= 0:
        return f"exited with status {code} before it had finished"
    hint = " (by a user, or for lack of memory)" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
