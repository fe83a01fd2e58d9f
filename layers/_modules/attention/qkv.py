"""The projections to queries, keys and values, split by attention head."""

from dataclasses import replace
from typing import Any

import torch

from parallel_state import ShardSpec
from parallel_state._sharding import Span, cut, whole

from ..config import LayerConfig
from ..projecting import Product, ProjectingLayer
from .settings import AttentionSettings

QKV = ("query", "key", "value")


class QKVProjection(ProjectingLayer):
    """A `LayerNormLinear` or a `Linear` with Transformer Engine's three ways to store Q, K and V.

    Args:
        parts: All three, or for cross-attention the queries alone or the other two.
    """

    _parts: tuple[str, ...] = QKV  # for pickles of earlier releases

    def __init__(
        self, settings: AttentionSettings, config: LayerConfig, parts: tuple[str, ...]
    ) -> None:
        has_norm = settings.input_layernorm and "query" in parts
        is_one_matrix = settings.fuse_qkv_params or (parts == ("query",) and not has_norm)
        matrices = _matrices(settings, parts, is_one_matrix)
        mode = "column" if settings.is_parallel else None
        super().__init__(
            [Product(tuple(matrices), mode, settings.norm if has_norm else None)],
            {"_config": config},
            sequence_parallel=settings.sequence_parallel,
            return_bias=False,
            fuse_wgrad_accumulation=settings.fuse_wgrad_accumulation,
        )
        self.return_layernorm_output = has_norm and settings.return_layernorm_output
        self._parts = parts
        self._heads = settings.heads
        self._interleaved = settings.fuse_qkv_params and settings.qkv_weight_interleaved
        if has_norm:
            self._declare_norm(
                "layer_norm_",
                settings.hidden_size,
                settings.normalization,
                settings.norm,
                partial_grad=settings.sequence_parallel,
            )
        for prefix, (rows, spans) in matrices.items():
            shape = (rows, settings.hidden_size)
            spec = _shard(shape, spans) if settings.is_parallel else whole(shape)
            self._declare_product(prefix, spec, mode, settings.bias, settings.init_method)

    def split(self, joined: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """This layer's output as its parts, of [sequence, batch, heads, head size]."""
        heads = self._heads
        groups = heads.local_groups
        counts = [heads.local_queries if part == "query" else groups for part in self._parts]
        if not self._interleaved:
            return joined.unflatten(-1, (sum(counts), heads.size)).split(counts, -2)
        by_group = joined.unflatten(-1, (groups, sum(counts) // groups, heads.size))
        parts = by_group.split([count // groups for count in counts], -2)
        return tuple(part.flatten(-3, -2) for part in parts)

    def _conventions(self) -> dict[str, Any]:
        heads = self._heads
        # With one KV head, or one part, both orders are the same.
        has_order = heads.groups > 1 and len(self._parts) > 1
        return super()._conventions() | {
            "num_attention_heads": heads.queries,
            "num_gqa_groups": heads.groups,
            "qkv_weight_interleaved": bool(self._interleaved) and has_order,
        }


def _matrices(
    settings: AttentionSettings, parts: tuple[str, ...], is_one_matrix: bool
) -> dict[str, tuple[int, list[Span]]]:
    """Each weight by its prefix: how many rows the whole has, and this rank's."""
    heads = settings.heads
    matrices = {}
    end_to_end = []
    total = 0
    for part in parts:
        rows = (heads.queries if part == "query" else heads.groups) * heads.size
        own_rows = heads.query_rows if part == "query" else heads.kv_rows
        matrices[f"{part}_"] = rows, [own_rows()]
        end_to_end.append(own_rows(total))
        total += rows
    if not is_one_matrix:
        return matrices
    if len(parts) == 1 or not settings.qkv_weight_interleaved:
        return {"": (total, end_to_end)}
    if "query" in parts:
        return {"": (total, heads.interleaved_rows())}
    # Each key is followed by its value, as if heads were twice the size.
    return {"": (total, [replace(heads, size=2 * heads.size).kv_rows()])}


def _shard(shape: tuple[int, int], spans: list[Span]) -> ShardSpec:
    # Each copy of a KV head serves other query heads, so it gets only a term of the gradient.
    has_copies = any(len(span.holders or ()) > 1 for span in spans)
    return replace(cut(shape, 0, spans), partial_grad=has_copies)
