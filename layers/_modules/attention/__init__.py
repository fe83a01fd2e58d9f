"""The attention layers: `DotProductAttention`, and `MultiheadAttention` with its projections."""

from .context_parallel import AttentionBase
from .dot_product import DotProductAttention
from .formats import (
    FORMATS,
    from_sequence_first,
    is_packed_input,
    sequence_first_ids,
    to_sequence_first,
)
from .heads import Heads
from .kv_cache import InferenceParams
from .masks import (
    MASK_TYPES,
    AttentionMask,
    Boundaries,
    MaxSeqlen,
    ScoresShape,
    check_window,
    length_mask,
    with_four_dimensions,
)
from .multihead import Angles, MultiheadAttention
