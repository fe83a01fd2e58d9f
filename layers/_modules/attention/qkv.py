"""The projection to queries, keys and values, split by attention head."""

from dataclasses import replace

import torch

from parallel_state import ShardSpec
from parallel_state._sharding import Span, cut, whole

from ..config import LayerConfig
from ..projecting import Product, ProjectingLayer
from .settings import AttentionSettings


class QKVProjection(ProjectingLayer):
    """A `LayerNormLinear` with Transformer Engine's three ways to store Q, K and V."""

    def __init__(self, settings: AttentionSettings, config: LayerConfig) -> None:
        matrices = _matrices(settings)
        mode = "column" if settings.is_parallel else None
        super().__init__(
            [Product(tuple(matrices), mode, settings.norm)],
            {"_config": config},
            sequence_parallel=settings.sequence_parallel,
            return_bias=False,
            fuse_wgrad_accumulation=settings.fuse_wgrad_accumulation,
        )
        self._heads = settings.heads
        self._interleaved = settings.fuse_qkv_params and settings.qkv_weight_interleaved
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
        """This layer's output as Q, K and V of [sequence, batch, heads, head size]."""
        queries = self._heads.local_queries
        groups = self._heads.local_groups
        size = self._heads.size
        if not self._interleaved:
            by_head = joined.unflatten(-1, (queries + 2 * groups, size))
            return by_head.split([queries, groups, groups], -2)
        by_group = joined.unflatten(-1, (groups, queries // groups + 2, size))
        return tuple(part.flatten(-3, -2) for part in by_group.split([queries // groups, 1, 1], -2))


def _matrices(settings: AttentionSettings) -> dict[str, tuple[int, list[Span]]]:
    """Each weight by its prefix: how many rows the whole has, and this rank's."""
    heads = settings.heads
    query_rows = heads.queries * heads.size
    kv_rows = heads.groups * heads.size
    if not settings.fuse_qkv_params:
        return {
            "query_": (query_rows, [heads.query_rows()]),
            "key_": (kv_rows, [heads.kv_rows()]),
            "value_": (kv_rows, [heads.kv_rows()]),
        }
    if settings.qkv_weight_interleaved:
        spans = heads.interleaved_rows()
    else:
        spans = [heads.query_rows(), heads.kv_rows(query_rows), heads.kv_rows(query_rows + kv_rows)]
    return {"": (query_rows + 2 * kv_rows, spans)}


def _shard(shape: tuple[int, int], spans: list[Span]) -> ShardSpec:
    # Each copy of a KV head serves other query heads, so it gets only a term of the gradient.
    has_copies = any(len(span.holders or ()) > 1 for span in spans)
    return replace(cut(shape, 0, spans), partial_grad=has_copies)
