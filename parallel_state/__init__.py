"""Process groups for tensor, context, expert, data and pipeline parallelism.

Names that need torch load on first use, so `Layout` works where torch is not installed.
"""

import importlib as _importlib
import typing as _typing

from ._allow import allow as allow
from ._errors import AgreementError as AgreementError
from ._errors import ArgumentError as ArgumentError
from ._errors import LaunchError as LaunchError
from ._errors import LayoutError as LayoutError
from ._errors import LayoutWarning as LayoutWarning
from ._errors import NotInitializedError as NotInitializedError
from ._errors import ParallelStateError as ParallelStateError
from ._errors import StateError as StateError
from ._launch import LaunchInfo as LaunchInfo
from ._launch import detect_launch as detect_launch
from ._sharding import ShardSpec as ShardSpec
from ._topology import Layout as Layout

__version__ = "0.2.0"


if _typing.TYPE_CHECKING:
    from . import compat as compat
    from . import rng as rng
    from ._api import *
else:

    def __getattr__(name):
        if name in ("compat", "rng"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__all__":
            return [public for public in __dir__() if not public.startswith("_")]
        if not name.startswith("_") and name in __dir__():
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        # Copied into the module, so that later look-ups never come through __getattr__.
        api = vars(_importlib.import_module(f"{__name__}._api"))
        globals().update({name: value for name, value in api.items() if not name.startswith("_")})
        return sorted({*globals(), "compat", "rng"})
