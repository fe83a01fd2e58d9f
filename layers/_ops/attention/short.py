"""Attention with dropout on short sequences, where FlashAttention cannot run.

It calls torch's `scaled_dot_product_attention` with a mask in memory. That draws dropout from
torch's generator by the shapes of its calls, so a change to those would change every seeded run.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state import _torch_private
from parallel_state._log import log_once
from parallel_state.rng._internal import Mask

from ..context_parallel import positions
from ..mappings import gather_from_sequence_parallel_region
from .visibility import CAUSAL, Visibility


def attend_with_a_mask(
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    visibility: Visibility,
    group: dist.ProcessGroup | None,
    *,
    scale: float,
    dropout: Mask,
    first_head: int,
) -> torch.Tensor:
    """Causal or full self-attention of `(q, k, v)`, with the keys gathered over `group`."""
    if not torch.compiler.is_compiling():
        log_once(
            "Attention with dropout falls back to a mask in memory: FlashAttention cannot run."
        )
    q, k, v = tensors
    ranks, rank = (1, 0) if group is None else (group.size(), group.rank())
    length = len(q) * ranks
    starts = [0]
    if group is not None:
        order = torch.cat([positions(length, ranks, one, q.device) for one in range(ranks)])
        both = gather_from_sequence_parallel_region(torch.cat([k, v], 3), group=group)
        k, v = both[order.argsort()].split([k.shape[3], v.shape[3]], 3)
        starts = [chunk * len(q) // 2 for chunk in (rank, 2 * ranks - 1 - rank)]
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    allowed = _allowed(visibility, length, q.device)

    results = []
    for start, queries in zip(starts, q.chunk(len(starts)), strict=True):
        stop = start + len(queries)
        keys = stop if visibility.window == CAUSAL else length
        mask = allowed[..., start:stop, :keys]
        query, key, value = (x.permute(1, 2, 0, 3) for x in (queries, k[:keys], v[:keys]))
        with (
            dropout.seeding_torch(q.device, first_head, start),
            _torch_private.cudnn_for_round_lengths(queries, k[:keys]),
        ):
            y = F.scaled_dot_product_attention(query, key, value, mask, dropout.p, scale=scale)
        # cuDNN hides keys behind a finite number, so a query that sees none would attend to all.
        results.append(y.masked_fill(~mask.any(-1, keepdim=True), 0).permute(2, 0, 1, 3))
    return torch.cat(results)


def _allowed(visibility: Visibility, length: int, device: torch.device) -> torch.Tensor:
    allowed = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    if visibility.window == CAUSAL:
        allowed = allowed.tril()
    if visibility.packing is not None:
        document = visibility.packing[0].document_of(torch.arange(length, device=device))
        allowed = allowed & (document[:, None] == document)
    return allowed if visibility.hidden is None else allowed & ~visibility.hidden
