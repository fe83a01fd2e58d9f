"""A model's state across layouts: checkpoints, full state dicts and resharding."""

from .catalog import summarize
from .files import (
    MANIFEST_NAME,
    Checkpoints,
    as_path,
    check_destination,
    load_checkpoint,
    locked,
    read_manifest,
    require_access,
    safetensors_header,
    save_checkpoint,
    sync_to_disk,
)
from .full_state import WholeTensors, full_state_dict, load_full_state_dict, shards_by_name
from .resharding import reshard
from .serialization import bytes_of
