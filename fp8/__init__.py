"""FP8 recipes and scaling, with state that belongs to the model."""

from ._autocast import autocast, fp8_autocast
from ._manager import Fp8Manager
from ._recipes import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, MXFP8BlockScaling

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "Fp8Manager",
    "MXFP8BlockScaling",
    "autocast",
    "fp8_autocast",
]
