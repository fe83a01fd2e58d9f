"""Checking and calling the module that a `TransformerLayer` is given as `mlp=`."""

import torch
from torch import nn

from parallel_state import ArgumentError, _torch_private

from .attention import AttentionMask, Boundaries, length_mask
from .experts import MoE


def checked_mlp(mlp: object, sequence_parallel: bool) -> nn.Module:
    if not isinstance(mlp, nn.Module):
        raise ArgumentError(f"mlp={mlp!r} is not a module. Pass one, such as layers.MoE(...).")
    if isinstance(mlp, MoE) and mlp.sequence_parallel != sequence_parallel:
        raise ArgumentError(
            f"The layer has sequence_parallel={sequence_parallel}, but its MoE has "
            f"{mlp.sequence_parallel}. Give both the same."
        )
    return mlp


def call_mlp(
    mlp: nn.Module, x: torch.Tensor, mask: AttentionMask, boundaries: Boundaries, is_packed: bool
) -> torch.Tensor:
    """Apply `mlp` to `x`. A `MoE` is also told of the padding and the documents in `x`."""
    moe = _torch_private.unwrapped(mlp)
    if not isinstance(moe, MoE):
        return mlp(x)
    padding = _key_padding(mask)
    if is_packed or boundaries.cu_seqlens_q is None:
        return mlp(
            x,
            padding_mask=padding,
            cu_seqlens=boundaries.cu_seqlens,
            cu_seqlens_q=boundaries.cu_seqlens_q,
            cu_seqlens_q_padded=boundaries.cu_seqlens_q_padded,
        )
    # Here `cu_seqlens_q` gives the samples' lengths. In a batch of one, the MoE would take it for
    # documents, so pass a mask instead.
    sizes = moe._config.coordinates.sizes
    length = len(x) * sizes["cp"] * (sizes["tp"] if moe.sequence_parallel else 1)
    past_end = length_mask("cu_seqlens_q", boundaries.cu_seqlens_q, x.shape[1], length, x.device)
    past_end = past_end[:, None, None]
    return mlp(x, padding_mask=past_end if padding is None else past_end | padding)


def _key_padding(mask: AttentionMask) -> torch.Tensor | None:
    """`mask` as [batch, 1, 1, keys] if it hides the same keys from all queries, or else None."""
    first = mask[0] if isinstance(mask, tuple | list) else mask
    if first is None:
        return None
    full = first[:, None, None] if first.dim() == 2 else first
    return full if full.shape[1:3] == (1, 1) else None
