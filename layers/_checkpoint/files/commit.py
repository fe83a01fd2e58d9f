"""The checkpoint's folder: how a new checkpoint takes an old one's place in one step.

A save writes into a subfolder of its own, and then renames its manifest over the old one. Until
that moment it has changed nothing that the old manifest names.
"""

import errno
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
from parallel_state._simulation import NO_SAVES

from ..catalog import SECTIONS
from . import manifest
from .manifest import FILE_NAME, FOLDER_NAME, Manifest

# It goes only with the folder: a job that waits for it would lock a file that no other can see.
LOCK_NAME = ".parallel-state.lock"
_POLL_SECONDS = 0.05
_ATTEMPTS = 100  # to make a folder that another job's pruning may delete while it is still empty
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
        is_free = _is_free(path)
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


def _is_free(path: Path) -> bool:
    file = path / manifest.NAME

    def attempt() -> bool:
        if NO_SAVES:
            _require_access(path)
        else:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        return not os.path.lexists(file) or _is_our_manifest(file)

    for _ in range(_ATTEMPTS - 1):
        with suppress(FileNotFoundError, FileExistsError):
            return attempt()
    return attempt()


def _require_access(path: Path) -> None:
    """Raise what making the folder and a file in it would, and make neither."""
    nearest = next(one for one in (path, *path.absolute().parents) if os.path.lexists(one))
    if not nearest.is_dir():
        raise FileExistsError
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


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
def locked(path: Path, *, to_write: bool, timeout: timedelta = timedelta(0)) -> Iterator[bool]:
    """Wait for other jobs' saves, and before a write for their loads too.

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
    # The folder's own lock binds one NFS client alone. It is all that earlier releases take, and
    # all that their checkpoints offer.
    opened = []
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
            stack.callback(os.close, descriptor)
            opened.append((file, descriptor))
            if not _lock(descriptor, operation, deadline, stack):
                raise StorageError(
                    f"Another process has held the lock on {path} for {seconds:g} s, half the "
                    "timeout. Nothing has changed. End the job that is stuck in a save or a load "
                    "there, or use another folder."
                )
        yield is_there and all(_is_at(file, descriptor) for file, descriptor in opened)


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def _lock(descriptor: int, operation: int, deadline: float, stack: ExitStack) -> bool:
    """Hold it until `stack` closes. False if another process still does at the `deadline`."""
    with suppress(OSError):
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
    with ExitStack() as stack:
        for _ in range(_ATTEMPTS):
            stack.close()
            check_destination(path)
            if stack.enter_context(locked(path, to_write=True, timeout=timeout)):
                break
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
    if NO_SAVES or path.is_symlink():
        return
    file = path / manifest.NAME
    with suppress(OSError), locked(path, to_write=True) as is_there:
        if not is_there or (os.path.lexists(file) and not _is_our_manifest(file)):
            return
        file.unlink(missing_ok=True)
        for name in _subfolders(path):
            _remove(path / name)
        (path / LOCK_NAME).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()  # after the lock's descriptor is closed, or NFS would leave a file in it


def is_abandoned(path: Path) -> bool:
    """Whether a save has begun there and not finished, and no job is still at it."""
    with suppress(OSError), locked(path, to_write=False) as is_there:
        return is_there and any(path.iterdir()) and not (path / manifest.NAME).exists()
    return False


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
