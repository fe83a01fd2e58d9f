"""The commit: how a new checkpoint takes an old one's place in one step.

A save writes into a subfolder of its own, and then renames its manifest over the old one. Until
that moment it has changed nothing that the old manifest names.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

from parallel_state._errors import StorageError

from ..catalog import SECTIONS
from . import manifest
from .cleanup import remove_unused_folders
from .lock import locked
from .manifest import Manifest
from .paths import ATTEMPTS, check_destination, tensor_folders


@contextmanager
def replacing(path: Path, timeout: timedelta) -> Iterator[str]:
    """Lock `path` for a save, and give the name of a new subfolder for its tensors.

    Afterwards only the subfolder that the manifest names is left, with or without a `commit`.
    """
    with ExitStack() as stack:
        for _ in range(ATTEMPTS):
            stack.close()
            check_destination(path)
            if stack.enter_context(locked(path, to_write=True, timeout=timeout)):
                break
        if len(tensor_folders(path)) > 1:
            # What killed saves left may be the space that this one needs.
            remove_unused_folders(path)
        name = f"tensors-{secrets.token_hex(8)}"
        try:
            with writing(path):
                for section in SECTIONS:
                    (path / name / section).mkdir(parents=True)
            yield name
        finally:
            remove_unused_folders(path, fresh=name)


def commit(path: Path, new: Manifest) -> None:
    """Make `new` the checkpoint in `path`, once everything that it names is on the disk."""
    folder = path / new.folder
    with writing(path):
        for file in new.files:
            if (folder / file.name).stat().st_size != file.size:
                raise OSError(
                    f"{folder / file.name} does not have the {file.size} bytes that were written"
                )
        draft = folder / manifest.DRAFT_NAME
        draft.write_bytes(new.encode())
        for written in (draft, *(folder / section for section in SECTIONS), folder, path):
            sync_to_disk(written)
        draft.replace(path / manifest.NAME)
    sync_to_disk(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an error that names the checkpoint and the fix."""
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


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
