"""Random values that depend on the seed, a name and an element's index, never on the layout."""

from ._fill import normal_, uniform_
from ._stream import batch

__all__ = ["batch", "normal_", "uniform_"]
