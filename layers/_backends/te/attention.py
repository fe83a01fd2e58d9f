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
        and size == v.shape[3]
        and size % 8 == 0
        and size <= 256
        and q.numel() > 0
    )


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float, dropout: float
) -> torch.Tensor:
    """Attention on [sequence, batch, heads, head size]."""
    heads, size = q.shape[2:]
    mask_type = "causal" if causal else "no_mask"
    deterministic = torch.are_deterministic_algorithms_enabled()
    module = _module(heads, k.shape[2], size, mask_type, scale, dropout, deterministic)
    return module(_on_its_own(q), _on_its_own(k), _on_its_own(v)).unflatten(2, (heads, size))


@functools.lru_cache(maxsize=64)
def _module(
    heads: int,
    groups: int,
    size: int,
    mask_type: str,
    scale: float,
    dropout: float,
    deterministic: bool,
) -> Any:
    """It holds settings only. TE reads `deterministic` from torch as the module is built."""
    return _HighPrecisionAttention(
        heads,
        size,
        num_gqa_groups=groups,
        attention_dropout=dropout,
        qkv_format="sbhd",
        attn_mask_type=mask_type,
        softmax_scale=scale,
    )


def _on_its_own(x: torch.Tensor) -> torch.Tensor:
    """TE infers the layout from strides and storage offsets, and refuses unknown ones."""
    flat = x.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() else flat).view(x.shape)
