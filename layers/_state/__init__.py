"""A whole model's state: its index, its whole tensors and its checkpoints."""

from .checkpoint import (
    MANIFEST_NAME,
    Checkpoints,
    as_path,
    check_destination,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
)
from .entries import Entry
from .exchange import Exchange
from .index import Model, ModelIndex, Tie, different_tensors
from .optimizers import (
    Expert,
    Master,
    OptimizerOfMasters,
    Optimizers,
    optimizers_in,
    parameters_of,
    settings_of,
)
from .resharding import reshard
from .whole_tensors import full_state_dict, load_full_state_dict

__all__ = [
    "MANIFEST_NAME",
    "Checkpoints",
    "Entry",
    "Exchange",
    "Expert",
    "Master",
    "Model",
    "ModelIndex",
    "OptimizerOfMasters",
    "Optimizers",
    "Tie",
    "as_path",
    "check_destination",
    "different_tensors",
    "full_state_dict",
    "load_checkpoint",
    "load_full_state_dict",
    "optimizers_in",
    "parameters_of",
    "read_manifest",
    "reshard",
    "save_checkpoint",
    "settings_of",
]
