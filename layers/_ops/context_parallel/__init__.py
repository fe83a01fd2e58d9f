"""How a sequence is split among the context-parallel ranks, and how attention sees all of it."""

from .all_gather import AllGather
from .all_to_all import HeadExchange
from .cuts import Cut
from .exchange import KeyValueExchange
from .ring import Ring
from .sequence import (
    TokenRun,
    checked_boundaries,
    positions,
    require_even_chunks,
    runs_of,
    split_sequence,
)
