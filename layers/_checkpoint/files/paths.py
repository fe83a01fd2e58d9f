"""Checking the path of a checkpoint's folder, and telling our files there from the user's."""

import errno
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from parallel_state import ArgumentError
from parallel_state._simulation import NO_SAVES

from . import manifest

ATTEMPTS = 100  # to make a folder that another job's pruning may delete while it is still empty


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
            require_access(path)
        else:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        return not os.path.lexists(file) or is_our_manifest(file)

    for _ in range(ATTEMPTS - 1):
        with suppress(FileNotFoundError, FileExistsError):
            return attempt()
    return attempt()


def require_access(path: Path) -> None:
    """Raise what making the folder and a file in it would, and make neither."""
    nearest = next(one for one in (path, *path.absolute().parents) if os.path.lexists(one))
    if not nearest.is_dir():
        raise FileExistsError
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def is_our_manifest(file: Path) -> bool:
    """Whether a save wrote `file`.

    A manifest that is too damaged to name its format counts too, if our tensors lie beside it.
    Otherwise a run could never save that step again.
    """
    text = file.read_bytes()
    if manifest.FORMAT.encode() in text:
        return True
    subfolders = tensor_folders(file.parent)
    is_wiped = not text.strip(b"\0")  # as a crash or a full disk leaves a file
    is_cut_short = manifest.START.startswith(text)
    return any(is_wiped or is_cut_short or name.encode() in text for name in subfolders)


def tensor_folders(path: Path) -> set[str]:
    """The names of the subfolders that saves have made in `path`."""
    return {entry.name for entry in path.iterdir() if manifest.FOLDER_NAME.fullmatch(entry.name)}
