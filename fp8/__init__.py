"""FP8 recipes, autocast regions and delayed scaling, whose state belongs to the model."""

import typing as _typing

from parallel_state._unimplemented import stand_ins as _stand_ins

from ._autocast import autocast, fp8_autocast
from ._delayed import Fp8Manager
from ._monitor import monitor
from ._recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    Recipe,
)
from ._weight_cache import cache_weights

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "Fp8Manager",
    "MXFP8BlockScaling",
    "Recipe",
    "autocast",
    "cache_weights",
    "fp8_autocast",
    "monitor",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _stand_ins(
        __name__,
        {"Use MXFP8BlockScaling instead.": "CustomRecipe MMParams NVFP4BlockScaling QParams"},
    )
