"""Deleting old checkpoints, and finding and deleting what unfinished saves have left."""

import os
from contextlib import suppress
from pathlib import Path

from parallel_state import ArgumentError
from parallel_state._simulation import NO_SAVES

from . import manifest
from .lock import LOCK_NAME, locked
from .paths import is_our_manifest, tensor_folders


def delete(path: Path) -> None:
    """Remove a checkpoint, or what is left of one, unless another job is using it.

    The manifest goes first, so that a kill leaves nothing that passes for a checkpoint.
    """
    if NO_SAVES or path.is_symlink():
        return
    file = path / manifest.NAME
    with suppress(OSError), locked(path, to_write=True) as is_there:
        if not is_there or (os.path.lexists(file) and not is_our_manifest(file)):
            return
        file.unlink(missing_ok=True)
        for name in tensor_folders(path):
            _remove(path / name)
        (path / LOCK_NAME).unlink(missing_ok=True)
    with suppress(OSError):
        path.rmdir()  # after the lock's descriptor is closed, or NFS would leave a file in it


def is_abandoned(path: Path) -> bool:
    """Whether a save has begun in `path` and not finished, and no job is still at it."""
    with suppress(OSError), locked(path, to_write=False) as is_there:
        return is_there and any(path.iterdir()) and not (path / manifest.NAME).exists()
    return False


def remove_unused_folders(path: Path, fresh: str | None = None) -> None:
    """Remove the subfolders of replaced or unfinished saves. `fresh` is this save's."""
    try:
        stale = tensor_folders(path) - {manifest.read_manifest(path).folder}
    # With no manifest to say what is in use, older tensors may be all there is.
    except (ArgumentError, OSError):
        stale = set()
        if fresh and not _may_name(path / manifest.NAME, fresh):
            stale = {fresh}
    for name in stale:
        _remove(path / name)


def _may_name(file: Path, folder: str) -> bool:
    """Whether a manifest that could not be parsed may refer to the subfolder `folder`."""
    try:
        return folder.encode() in file.read_bytes()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _remove(folder: Path) -> None:
    """Delete what a save has written in `folder`. A user's file stays, with its folders."""
    if folder.is_symlink():
        return
    for parent, _, names in os.walk(folder, topdown=False):
        inner = Path(parent).relative_to(folder)
        for name in names:
            relative = str(inner / name)
            if manifest.FILE_NAME.fullmatch(relative) or relative == manifest.DRAFT_NAME:
                with suppress(OSError):
                    (folder / relative).unlink()
        with suppress(OSError):
            os.rmdir(parent)
