"""How a sequence is split among the context-parallel ranks, and joined again."""

from .all_gather import attend_to_gathered
from .sequence import positions, split_sequence

__all__ = ["attend_to_gathered", "positions", "split_sequence"]
