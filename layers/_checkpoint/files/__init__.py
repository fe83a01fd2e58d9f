"""Checkpoints that any layout can save and any other can load."""

from .commit import sync_to_disk
from .load import load_checkpoint
from .lock import locked
from .manifest import NAME as MANIFEST_NAME
from .manifest import read_manifest
from .paths import as_path, check_destination, require_access
from .save import save_checkpoint
from .series import Checkpoints
from .tensor_files import safetensors_header
