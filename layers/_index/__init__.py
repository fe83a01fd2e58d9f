"""The index of a model: its tensors under their names in the whole model, with their shards."""

from .entries import Entry, prefix_of
from .model_index import Model, ModelIndex, Tie, as_chunks, different_tensors
from .optimizers import (
    Expert,
    Master,
    OptimizerOfMasters,
    Optimizers,
    is_plain,
    optimizers_in,
    parameters_of,
    settings_of,
)
