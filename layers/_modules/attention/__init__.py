"""Attention, with its projections and without."""

from .context_parallel import AttendingLayer
from .dot_product import DotProductAttention
from .formats import (
    FORMATS,
    from_sequence_first,
    is_packed_input,
    sequence_first_ids,
    to_sequence_first,
)
from .heads import Heads
from .masks import (
    MASK_TYPES,
    AttentionMask,
    Boundaries,
    MaxSeqlen,
    Scores,
    check_window,
    with_four_dimensions,
)
from .multihead import Angles, MultiheadAttention

__all__ = [
    "FORMATS",
    "MASK_TYPES",
    "Angles",
    "AttendingLayer",
    "AttentionMask",
    "Boundaries",
    "DotProductAttention",
    "Heads",
    "MaxSeqlen",
    "MultiheadAttention",
    "Scores",
    "check_window",
    "from_sequence_first",
    "is_packed_input",
    "sequence_first_ids",
    "to_sequence_first",
    "with_four_dimensions",
]
