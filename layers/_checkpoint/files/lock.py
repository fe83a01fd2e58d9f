"""The lock by which jobs that use one checkpoint's folder take turns.

A job locks both the folder and a file in it. On NFS only the file's lock reaches other hosts. But
the file is not there while a first save begins, nor in a copy that has left hidden files out.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from parallel_state._errors import StorageError

# It is deleted only with its folder: a job that waits for it would lock a file that no other sees.
LOCK_NAME = ".parallel-state.lock"
_POLL_SECONDS = 0.05


@contextmanager
def locked(path: Path, *, to_write: bool, timeout: timedelta = timedelta(0)) -> Iterator[bool]:
    """Lock the folder: wait for other jobs' saves, and before a write for their loads too.

    A load creates nothing, so it works in a read-only folder. A file system that cannot lock gets
    no lock. It gives False if the folder is not there, as when another job has just deleted it.

    Args:
        timeout: That of the ranks that wait for this one. It gives up at half, so they hear why.
    """
    seconds = timeout.total_seconds() / 2
    deadline = time.monotonic() + seconds
    operation = fcntl.LOCK_EX if to_write else fcntl.LOCK_SH
    # NFS gives an exclusive lock only on a file that is open for writing.
    access = os.O_RDWR | os.O_CREAT if to_write else os.O_RDONLY
    held = []
    is_there = True
    with ExitStack() as stack:
        for file, flags in ((path, os.O_RDONLY | os.O_DIRECTORY), (path / LOCK_NAME, access)):
            try:
                descriptor = os.open(file, flags, 0o666)
            except OSError as error:
                if isinstance(error, FileNotFoundError) and (to_write or file == path):
                    is_there = False
                    break
                continue
            stack.callback(_unlock_and_close, descriptor)
            while _is_held_by_another(descriptor, operation):
                if time.monotonic() >= deadline:
                    raise StorageError(
                        f"Another process has held the lock on {path} for {seconds:g} s, half the "
                        "timeout. Nothing has changed. End the job that is stuck in a save or a "
                        "load there, or use another folder."
                    )
                time.sleep(_POLL_SECONDS)
            held.append((file, descriptor))
        yield is_there and all(_is_at(file, descriptor) for file, descriptor in held)


def _unlock_and_close(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
    os.close(descriptor)


def _is_held_by_another(descriptor: int, operation: int) -> bool:
    """Try to take the lock, and return whether another process stands in the way."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems give the second. Any other error means that they cannot lock.
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
