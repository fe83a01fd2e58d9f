"""The checkpoint's folder: how a new checkpoint takes an old one's place in one step.

A save writes into a subfolder of its own, and then renames its manifest over the old one. Until
that moment it has changed nothing that the old manifest names.
"""

import fcntl
import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from parallel_state import ArgumentError
from parallel_state._errors import StorageError

from ..catalog import SECTIONS
from . import manifest
from .manifest import FILE_NAME, FOLDER_NAME, Manifest

# It goes only with the folder: a job that waits for it would lock a file that no other can see.
LOCK_NAME = ".parallel-state.lock"
_POLL_SECONDS = 0.05
# The second is what earlier releases left.
_UNFINISHED = re.compile(rf"{manifest.NAME}\.new|writing-\d+/[^/]+\.safetensors")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
        raise ArgumentError(
            f"path={path!r} is not valid. Pass the path of a folder on a mounted file system."
        )
    return Path(path)


def check_destination(path: Path) -> None:
    """Make the folder. Refuse it if a save there would fail, or replace someone else's file."""
    file = path / manifest.NAME
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        is_free = not os.path.lexists(file) or _is_our_manifest(file)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ArgumentError(
            f"A checkpoint cannot be saved in {path}: {reason}. Choose another folder."
        ) from error
    if not is_free:
        raise ArgumentError(
            f"{file} is not a checkpoint's manifest, and a save would replace it. Move it, or "
            "choose another folder."
        )


def _is_our_manifest(file: Path) -> bool:
    """Also if it is damaged past its format's name, or a run could never save that step again."""
    text = file.read_bytes()
    if manifest.FORMAT.encode() in text:
        return True
    subfolders = _subfolders(file.parent)
    is_wiped = not text.strip(b"\0")  # as a crash or a full disk leaves a file
    is_cut_short = manifest.START.startswith(text)
    return any(is_wiped or is_cut_short or name.encode() in text for name in subfolders)


@contextmanager
def locked(path: Path, *, to_write: bool, timeout: timedelta = timedelta(0)) -> Iterator[None]:
    """Wait for other jobs' saves, and before a write for their loads too.

    A load creates nothing, so it works in a read-only folder. A file system that cannot lock gets
    no lock.

    Args:
        timeout: That of the ranks that wait for this one. It gives up at half, so they hear why.
    """
    seconds = timeout.total_seconds() / 2
    deadline = time.monotonic() + seconds
    operation = fcntl.LOCK_EX if to_write else fcntl.LOCK_SH
    # NFS gives an exclusive lock only on a file that is open for writing.
    access = os.O_RDWR | os.O_CREAT if to_write else os.O_RDONLY
    # The folder's own lock binds one NFS client alone. It is all that earlier releases take, and
    # all that their checkpoints offer.
    with ExitStack() as stack:
        for file, flags in ((path, os.O_RDONLY | os.O_DIRECTORY), (path / LOCK_NAME, access)):
            if not _lock(file, flags, operation, deadline, stack):
                raise StorageError(
                    f"Another process has held the lock on {path} for {seconds:g} s, half the "
                    "timeout. Nothing has changed. End the job that is stuck in a save or a load "
                    "there, or use another folder."
                )
        yield


def _lock(path: Path, access: int, operation: int, deadline: float, stack: ExitStack) -> bool:
    """Hold it until `stack` closes. False if another process still does at the `deadline`."""
    with suppress(OSError):
        descriptor = os.open(path, access, 0o666)
        stack.callback(os.close, descriptor)
        while not _try_flock(descriptor, operation):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may share it
    return True


def _try_flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # the second on some network file systems
        return False
    return True


@contextmanager
def replacing(path: Path, timeout: timedelta) -> Iterator[str]:
    """Give the name of a new subfolder. Afterwards only the one that the manifest names is left."""
    check_destination(path)
    with locked(path, to_write=True, timeout=timeout):
        if len(_subfolders(path)) > 1:
            _sweep(path)  # what killed saves left may be the space that this one needs
        name = f"tensors-{secrets.token_hex(8)}"
        try:
            with writing(path):
                for section in SECTIONS:
                    (path / name / section).mkdir(parents=True)
            yield name
        finally:
            _sweep(path, fresh=name)


def commit(path: Path, new: Manifest) -> None:
    """Make `new` the checkpoint in `path`, once everything that it names is on the disk."""
    folder = path / new.folder
    with writing(path):
        for file in new.files:
            if (folder / file.name).stat().st_size != file.size:
                raise OSError(
                    f"{folder / file.name} does not have the {file.size} bytes that were written"
                )
        draft = folder / f"{manifest.NAME}.new"
        draft.write_bytes(new.encode())
        for written in (draft, *(folder / section for section in SECTIONS), folder, path):
            sync(written)
        draft.replace(path / manifest.NAME)
    sync(path)


def delete(path: Path) -> None:
    """Remove a checkpoint, or what is left of one, unless another job is using it.

    The manifest goes first, so that a kill leaves nothing that passes for a checkpoint.
    """
    if path.is_symlink():
        return
    with suppress(OSError, ArgumentError), locked(path, to_write=True):
        check_destination(path)  # the manifest may be someone else's file
        (path / manifest.NAME).unlink(missing_ok=True)
        for name in _subfolders(path):
            _remove(path / name)
        (path / LOCK_NAME).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()  # after the lock's descriptor is closed, or NFS would leave a file in it


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Free some space, or choose another folder."
        if isinstance(error, FileNotFoundError):
            fix = "Every rank must pass the same folder, on a file system that all of them share."
        raise StorageError(
            f"The checkpoint could not be saved in {path}: {error}. Any earlier checkpoint there "
            f"is whole. {fix}"
        ) from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _sweep(path: Path, fresh: str | None = None) -> None:
    """Remove the subfolders of saves that were replaced or never finished."""
    try:
        stale = _subfolders(path) - {manifest.read_manifest(path).folder}
    # With no manifest to say what is in use, older tensors may be all there is.
    except (ArgumentError, OSError):
        stale = set()
        if fresh and not _may_name(path / manifest.NAME, fresh):
            stale = {fresh}
    for name in stale:
        _remove(path / name)


def _subfolders(path: Path) -> set[str]:
    return {entry.name for entry in path.iterdir() if FOLDER_NAME.fullmatch(entry.name)}


def _may_name(file: Path, folder: str) -> bool:
    try:
        return folder.encode() in file.read_bytes()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _remove(folder: Path) -> None:
    """Delete only what a save writes. A user's file stays, with the folders around it."""
    if folder.is_symlink():
        return
    for parent, _, names in os.walk(folder, topdown=False):
        inner = Path(parent).relative_to(folder)
        for name in names:
            relative = str(inner / name)
            if FILE_NAME.fullmatch(relative) or _UNFINISHED.fullmatch(relative):
                with suppress(OSError):
                    (folder / relative).unlink()
        with suppress(OSError):
            os.rmdir(parent)
