"""What a `TransformerLayer` does for the module that it is given as its `mlp`."""

from typing import Any

import torch
from torch import nn

from parallel_state import ArgumentError, _torch_private

from .attention import AttentionMask, Boundaries, Scores
from .experts import MoE


def checked_mlp(mlp: Any, is_split: bool) -> nn.Module:
    if not isinstance(mlp, nn.Module):
        raise ArgumentError(f"mlp={mlp!r} is not a module. Pass one, such as layers.MoE(...).")
    if isinstance(mlp, MoE) and mlp.sequence_parallel != is_split:
        raise ArgumentError(
            f"The layer has sequence_parallel={is_split}, but its MoE has "
            f"{mlp.sequence_parallel}. Give both the same."
        )
    return mlp


def mlp_keywords(
    mlp: nn.Module, x: torch.Tensor, mask: AttentionMask, boundaries: Boundaries, is_packed: bool
) -> dict[str, Any]:
    """What a `MoE` is told of the padding and the documents in `x`. Other modules get nothing."""
    moe = _torch_private.unwrapped(mlp)
    if not isinstance(moe, MoE):
        return {}
    padding = _padding_in(mask)
    if is_packed or boundaries.cu_seqlens_q is None:
        return {
            "padding_mask": padding,
            "cu_seqlens": boundaries.cu_seqlens,
            "cu_seqlens_q": boundaries.cu_seqlens_q,
            "cu_seqlens_q_padded": boundaries.cu_seqlens_q_padded,
        }
    # These are the samples' lengths. In a batch of one, the MoE would take them for documents.
    sizes = moe._config.coordinates.sizes
    length = len(x) * sizes["cp"] * (sizes["tp"] if moe.sequence_parallel else 1)
    lengths: Any = boundaries.padding(Scores(x.shape[1], 1, length, length, x.device), is_self=True)
    past_the_end = lengths[0][:, None, None]
    return {"padding_mask": past_the_end if padding is None else past_the_end | padding}


def _padding_in(mask: AttentionMask) -> torch.Tensor | None:
    """A mask that hides the same keys from all queries, as [batch, 1, 1, keys]."""
    first = mask[0] if isinstance(mask, tuple | list) else mask
    if first is None:
        return None
    full = first[:, None, None] if first.dim() == 2 else first
    return full if full.shape[1:3] == (1, 1) else None
