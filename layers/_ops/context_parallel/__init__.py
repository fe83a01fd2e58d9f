"""How a sequence is split among the context-parallel ranks, and how attention sees all of it."""

from .cuts import Cut
from .exchange import AllGather, HeadExchange, KeyValueExchange, Ring
from .sequence import (
    TokenRun,
    checked_boundaries,
    positions,
    require_even_chunks,
    runs_of,
    split_sequence,
)
