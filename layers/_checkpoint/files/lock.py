"""The lock by which jobs that use one checkpoint's folder take turns."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    file = path / LOCK_NAME
    try:
        descriptor = _open(file, to_write=to_write)
    except OSError as error:
        descriptor = None
        is_gone = isinstance(error, FileNotFoundError) and (to_write or not path.exists())
    if descriptor is None:
        yield not is_gone
        return
    try:
        seconds = timeout.total_seconds() / 2
        deadline = time.monotonic() + seconds
        while _is_held_by_another(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH):
            if time.monotonic() >= deadline:
                raise StorageError(
                    f"Another process has held the lock on {path} for {seconds:g} s, half the "
                    "timeout. Nothing has changed. End the job that is stuck in a save or a load "
                    "there, or use another folder."
                )
            time.sleep(_POLL_SECONDS)
        yield _is_at(file, descriptor)
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


def _open(file: Path, *, to_write: bool) -> int:
    # NFS gives an exclusive lock only on a file that is open for writing. Elsewhere reading is
    # enough, so another user's lock file still serves.
    if to_write:
        with suppress(PermissionError):
            return os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    return os.open(file, os.O_RDONLY)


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
