"""The state of a model and its optimisers on its way between layouts, by files or directly.

Each rank makes an `Offer`. `Holdings` merges those into a `Catalog` of whole tensors, from which
each rank's `Restore` works out the boxes that it needs.
"""

from .global_shards import Holdings
from .local_shards import Offer
from .parts import Part, Read, Reads
from .restore import Restore, left_over
from .schema import SECTIONS, Catalog, Stored, StoredBox

__all__ = [
    "SECTIONS",
    "Catalog",
    "Holdings",
    "Offer",
    "Part",
    "Read",
    "Reads",
    "Restore",
    "Stored",
    "StoredBox",
    "left_over",
]
