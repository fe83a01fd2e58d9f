"""The state and settings of optimisers, keyed by the parameters' names in the whole model."""

from .load import OptimizerLoader
from .save import describe_optimizers, merge_optimizers
