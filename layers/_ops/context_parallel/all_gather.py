"""Context parallelism in which every rank gathers the whole sequence's keys and values."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from ..mappings import gather_from_sequence_parallel_region
from .sequence import in_order, spans

# Takes Q, K, V, and the (start, stop) of the queries' positions.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int, int], torch.Tensor]


def attend_to_gathered(
    attend: Attend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup
) -> torch.Tensor:
    """Attention for each of this rank's two runs of queries."""
    gathered = gather_from_sequence_parallel_region(torch.stack([k, v], 1), group=group)
    k, v = in_order(gathered, group.size()).unbind(1)
    runs = zip(q.chunk(2), spans(k.shape[0], group.size(), group.rank()), strict=True)
    return torch.cat([attend(queries, k, v, start, stop) for queries, (start, stop) in runs])
