"""Transformer Engine's attention, which chooses between cuDNN and FlashAttention."""

import functools

import torch
from transformer_engine.pytorch import DotProductAttention

from ..interface import AttentionOptions
from ..vendor import HALVES

FALLBACK_MESSAGE = (
    "Attention falls back from Transformer Engine's kernel to torch's: TE's needs float16 or "
    "bfloat16, one head size that is a multiple of 8 and at most 256, and at least one query."
)


class _HighPrecisionAttention(DotProductAttention):  # type: ignore[misc]
    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Do nothing, so that the module joins neither a `te.autocast` nor TE's global state."""


def is_fused_for(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether TE has a fused kernel for these. Its fallback, unlike torch's, keeps every score."""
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
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    """Transformer Engine's attention on [sequence, batch, heads, head size]."""
    heads, size = q.shape[2:]
    module = _module(
        torch.are_deterministic_algorithms_enabled(),
        num_attention_heads=heads,
        kv_channels=size,
        num_gqa_groups=k.shape[2],
        attention_dropout=options.dropout,
        attn_mask_type="causal" if options.causal else "no_mask",
        softmax_scale=options.scale,
    )
    return module(_standalone(q), _standalone(k), _standalone(v)).unflatten(2, (heads, size))


@functools.lru_cache(maxsize=64)
def _module(deterministic: bool, **settings: object) -> DotProductAttention:
    """TE's stateless module. TE reads `deterministic` as it builds one, so the cache needs it."""
    return _HighPrecisionAttention(qkv_format="sbhd", **settings)


def _standalone(x: torch.Tensor) -> torch.Tensor:
    """`x`, contiguous and at storage offset 0. TE refuses layouts that it does not recognise."""
    flat = x.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() else flat).view(x.shape)
