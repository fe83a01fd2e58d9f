"""Checkpoints that any layout can save and any other can load."""

from .folder import as_path, check_destination
from .load import load_checkpoint
from .manifest import read_manifest
from .save import save_checkpoint
from .series import Checkpoints

__all__ = [
    "Checkpoints",
    "as_path",
    "check_destination",
    "load_checkpoint",
    "read_manifest",
    "save_checkpoint",
]
