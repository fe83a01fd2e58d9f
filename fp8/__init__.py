"""FP8 recipes, autocast regions and delayed scaling, whose state belongs to the model."""

from ._autocast import autocast, fp8_autocast
from ._delayed import Fp8Manager
from ._monitor import monitor
from ._recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
)
from ._weight_cache import cache_weights

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "Fp8Manager",
    "MXFP8BlockScaling",
    "autocast",
    "cache_weights",
    "fp8_autocast",
    "monitor",
]
