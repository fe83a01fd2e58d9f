"""Transformer Engine's attention, which chooses between cuDNN and FlashAttention."""

import functools
from typing import Any

import torch
from transformer_engine.pytorch import DotProductAttention

from ..vendor import HALVES


class _HighPrecisionAttention(DotProductAttention):  # type: ignore[misc]
    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Here a TE module would join a surrounding `te.autocast`, and TE's global state."""


def is_fused_for(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """For other inputs TE would keep every score in memory, which torch's kernel does not."""
    size = q.shape[3]
    return (
        q.dtype in HALVES
        and q.dtype == k.dtype == v.dtype
        and size % 8 == 0
        and size <= 256
        and q.numel() > 0
    )


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, dropout: float
) -> torch.Tensor:
    """Attention on [sequence, batch, heads, head size]."""
    heads, size = q.shape[2:]
    if not causal:
        mask_type = "no_mask"
    elif q.shape[0] == k.shape[0]:
        mask_type = "causal"
    else:
        mask_type = "causal_bottom_right"
    module = _module(
        heads, k.shape[2], size, mask_type, dropout, torch.are_deterministic_algorithms_enabled()
    )
    return module(_on_its_own(q), _on_its_own(k), _on_its_own(v)).unflatten(2, (heads, size))


@functools.lru_cache(maxsize=64)
def _module(
    heads: int, groups: int, size: int, mask_type: str, dropout: float, deterministic: bool
) -> Any:
    """It holds settings only. TE reads `deterministic` from torch as the module is built."""
    return _HighPrecisionAttention(
        heads,
        size,
        num_gqa_groups=groups,
        attention_dropout=dropout,
        qkv_format="sbhd",
        attn_mask_type=mask_type,
    )


def _on_its_own(x: torch.Tensor) -> torch.Tensor:
    """TE infers the layout from strides and storage offsets, and refuses unknown ones."""
    flat = x.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() else flat).view(x.shape)
