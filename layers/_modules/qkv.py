"""The projection to queries, keys and values, split by attention head."""

from dataclasses import dataclass, replace

import torch

from parallel_state._errors import ArgumentError, LayoutError
from parallel_state._sharding import ShardSpec, cut
from parallel_state._text import whole_number

from .._backends.interface import Norm
from .base import InitMethod
from .projecting import Product, ProjectingLayer
from .site import Site

_Span = tuple[int, int, range]


@dataclass(frozen=True)
class Heads:
    """The attention heads of one of `ranks` ranks.

    With fewer KV heads than ranks, neighbours hold copies of one.
    """

    queries: int
    groups: int  # KV heads
    size: int
    ranks: int
    rank: int

    def __post_init__(self) -> None:
        whole_number("num_gqa_groups", self.groups)
        whole_number("kv_channels", self.size)
        if self.queries % self.groups:
            raise ArgumentError(
                f"num_attention_heads={self.queries} is not divisible by "
                f"num_gqa_groups={self.groups}. Give every KV head the same number of query heads."
            )
        if self.queries % self.ranks:
            raise LayoutError(
                f"num_attention_heads={self.queries} is not divisible by tp={self.ranks}. "
                f"Choose a tp that divides {self.queries}."
            )
        if self.groups % self.ranks and self.ranks % self.groups:
            raise LayoutError(
                f"num_gqa_groups={self.groups} can be neither split nor copied evenly over "
                f"tp={self.ranks}. Choose a tp that divides {self.groups} or is a multiple of it."
            )

    @property
    def local_queries(self) -> int:
        return self.queries // self.ranks

    @property
    def local_groups(self) -> int:
        return max(1, self.groups // self.ranks)

    @property
    def copies(self) -> int:
        return max(1, self.ranks // self.groups)

    def query_rows(self, start: int = 0) -> _Span:
        rows = self.local_queries * self.size
        return start + self.rank * rows, rows, range(self.rank, self.rank + 1)

    def kv_rows(self, start: int = 0) -> _Span:
        rows, index = self.local_groups * self.size, self.rank // self.copies
        return start + index * rows, rows, range(index * self.copies, (index + 1) * self.copies)

    def interleaved_rows(self) -> list[_Span]:
        """This rank's rows of a matrix that holds each group's queries, key and value in turn."""
        query_rows = self.queries // self.groups * self.size
        group_rows = query_rows + 2 * self.size
        (_, own_rows, alone), holders = self.query_rows(), self.kv_rows()[2]
        start = self.rank // self.copies * self.local_groups * group_rows
        if self.copies == 1:
            return [(start, self.local_groups * group_rows, alone)]
        return [
            (start + self.rank % self.copies * own_rows, own_rows, alone),
            (start + query_rows, 2 * self.size, holders),
        ]


@dataclass(frozen=True)
class BlockSettings:
    """The arguments of a `TransformerLayer` that its attention half needs."""

    hidden_size: int
    heads: Heads
    normalization: str
    norm: Norm
    bias: bool
    is_parallel: bool
    sequence_parallel: bool
    fuse_qkv_params: bool
    qkv_weight_interleaved: bool
    fuse_wgrad_accumulation: bool
    init_method: InitMethod | None
    output_layer_init_method: InitMethod | None
    qk_norm_type: str | None
    qk_norm_eps: float
    qk_norm_before_rope: bool
    attention_dropout: float
    invariant_attention_dropout: bool | None


class QKVProjection(ProjectingLayer):
    """A `LayerNormLinear` with Transformer Engine's three ways to store Q, K and V."""

    def __init__(self, settings: BlockSettings, site: Site) -> None:
        heads, mode = settings.heads, "column" if settings.is_parallel else None
        query_rows, kv_rows = heads.queries * heads.size, heads.groups * heads.size
        interleaved = settings.fuse_qkv_params and settings.qkv_weight_interleaved
        if not settings.fuse_qkv_params:
            keys = kv_rows, [heads.kv_rows()]
            matrices = {"query_": (query_rows, [heads.query_rows()]), "key_": keys, "value_": keys}
        else:
            stacked = [
                heads.query_rows(),
                heads.kv_rows(query_rows),
                heads.kv_rows(query_rows + kv_rows),
            ]
            matrices = {
                "": (query_rows + 2 * kv_rows, heads.interleaved_rows() if interleaved else stacked)
            }

        product = Product(tuple(matrices), mode, settings.norm)
        super().__init__(
            [product],
            settings.sequence_parallel,
            False,
            settings.fuse_wgrad_accumulation,
            {"_site": site},
        )
        self._heads, self._interleaved = heads, interleaved
        self._declare_norm(
            "layer_norm_",
            settings.hidden_size,
            settings.normalization,
            settings.norm,
            settings.sequence_parallel,
        )
        for prefix, (rows, spans) in matrices.items():
            spec = (
                self._spec(rows, settings.hidden_size, spans)
                if mode
                else self._weight_spec(None, ("", settings.hidden_size), ("", rows))
            )
            self._declare_product(prefix, spec, mode, settings.bias, settings.init_method)

    def split(self, joined: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """This layer's output as Q, K and V of [sequence, batch, heads, head size]."""
        queries, groups, size = (
            self._heads.local_queries,
            self._heads.local_groups,
            self._heads.size,
        )
        if not self._interleaved:
            return joined.unflatten(-1, (queries + 2 * groups, size)).split(
                [queries, groups, groups], -2
            )
        by_group = joined.unflatten(-1, (groups, queries // groups + 2, size))
        return tuple(part.flatten(-3, -2) for part in by_group.split([queries // groups, 1, 1], -2))

    @staticmethod
    def _spec(rows: int, columns: int, spans: list[_Span]) -> ShardSpec:
        # Each copy of a KV head serves other query heads, so it gets only a term of the gradient.
        return replace(
            cut((rows, columns), 0, spans), partial_grad=any(len(span[2]) > 1 for span in spans)
        )
