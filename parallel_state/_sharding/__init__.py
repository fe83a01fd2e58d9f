"""Which part of a whole tensor a rank holds, and which boxes move where. Needs no torch."""

from .dtensor import is_dtensor, local, localize, shard_count
from .spec import (
    Piece,
    ShardSpec,
    Span,
    count_copies,
    cut,
    equal_shares,
    has_padding,
    is_expert,
    is_whole,
    of_one_expert,
    of_stacked_experts,
    tensor_axis,
    whole,
)
from .transfer import Box, plan_transfers, with_item
