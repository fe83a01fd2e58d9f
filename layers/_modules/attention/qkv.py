"""The projections to queries, keys and values, split by attention head, and their settings."""

from dataclasses import dataclass, replace

import torch

from parallel_state._sharding import Span, cut, whole

from ..._backends import Norm
from ..config import LayerConfig
from ..linear_base import LinearSettings, Product, ProjectingLayer
from .heads import Heads

QKV = ("query", "key", "value")


@dataclass(frozen=True, kw_only=True)
class AttentionSettings(LinearSettings):
    """The settings of an attention's projections. `is_parallel` is `set_parallel_mode`."""

    hidden_size: int
    heads: Heads
    normalization: str
    norm: Norm
    is_parallel: bool
    fuse_qkv_params: bool
    qkv_weight_interleaved: bool
    input_layernorm: bool
    return_layernorm_output: bool


class QKVProjection(ProjectingLayer):
    """The projection to Q, K and V, after an optional norm, in one of TE's three weight layouts.

    Args:
        parts: Which of `QKV` it computes: all, or for cross-attention the first or the other two.
    """

    def __init__(
        self, settings: AttentionSettings, config: LayerConfig, parts: tuple[str, ...]
    ) -> None:
        has_norm = settings.input_layernorm and "query" in parts
        is_one_matrix = settings.fuse_qkv_params or (parts == ("query",) and not has_norm)
        matrices = _matrices(settings, parts, is_one_matrix)
        mode = "column" if settings.is_parallel else None
        product = Product(tuple(matrices), mode, settings.norm if has_norm else None)
        super().__init__([product], replace(settings, return_bias=False), config)
        self.return_layernorm_output = has_norm and settings.return_layernorm_output
        self._parts = parts
        self._heads = settings.heads
        self._interleaved = settings.fuse_qkv_params and settings.qkv_weight_interleaved
        self._declare_input_norm(settings.hidden_size, settings.normalization)
        for prefix, (rows, spans) in matrices.items():
            shape = (rows, settings.hidden_size)
            spec = cut(shape, 0, spans) if settings.is_parallel else whole(shape)
            # Each copy of a KV head serves other query heads, so its gradient is only a term.
            has_copies = any(len(span.holders or ()) > 1 for span in spans)
            self._declare_product(prefix, replace(spec, partial_grad=has_copies), mode, settings)

    def split(self, joined: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split this layer's output into its parts, each [sequence, batch, heads, head size]."""
        heads = self._heads
        groups = heads.local_groups
        counts = [heads.local_queries if part == "query" else groups for part in self._parts]
        if not self._interleaved:
            return joined.unflatten(-1, (sum(counts), heads.size)).split(counts, -2)
        by_group = joined.unflatten(-1, (groups, sum(counts) // groups, heads.size))
        parts = by_group.split([count // groups for count in counts], -2)
        return tuple(part.flatten(-3, -2) for part in parts)

    def _conventions(self) -> dict[str, int]:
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
    """Each weight's total number of rows and this rank's spans of them, by its name's prefix."""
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
