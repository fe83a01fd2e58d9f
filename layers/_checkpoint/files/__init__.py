"""Checkpoints that any layout can save and any other can load."""

from .load import load_checkpoint
from .manifest import NAME as MANIFEST_NAME
from .manifest import read_manifest
from .paths import as_path, check_destination
from .save import save_checkpoint
from .series import Checkpoints
