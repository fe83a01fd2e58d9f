"""A model's state across layouts: checkpoints, full state dicts and resharding."""

from .files import (
    MANIFEST_NAME,
    Checkpoints,
    as_path,
    check_destination,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
)
from .full_state import full_state_dict, load_full_state_dict
from .resharding import reshard
