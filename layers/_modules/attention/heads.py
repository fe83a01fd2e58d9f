"""Which attention heads a tensor-parallel rank holds, and their rows in the weights."""

from dataclasses import dataclass

from parallel_state import ArgumentError, LayoutError
from parallel_state._sharding import Span
from parallel_state._validation import whole_number


@dataclass(frozen=True)
class Heads:
    """A layer's attention heads, and the share that `rank` of `ranks` TP ranks holds.

    With fewer KV heads than ranks, neighbouring ranks hold copies of one KV head.
    """

    queries: int
    groups: int  # KV heads
    size: int
    ranks: int = 1
    rank: int = 0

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

    def query_rows(self, start: int = 0) -> Span:
        """This rank's rows of a matrix of queries that begins at row `start`."""
        rows = self.local_queries * self.size
        return Span(start + self.rank * rows, rows, holders=range(self.rank, self.rank + 1))

    def kv_rows(self, start: int = 0) -> Span:
        """This rank's rows of a matrix of keys or values that begins at row `start`."""
        rows = self.local_groups * self.size
        share = self.rank // self.copies
        holders = range(share * self.copies, (share + 1) * self.copies)
        return Span(start + share * rows, rows, holders)

    def interleaved_rows(self) -> list[Span]:
        """This rank's rows of a matrix that holds each group's queries, key and value in turn."""
        query_rows = self.queries // self.groups * self.size
        group_rows = query_rows + 2 * self.size
        share, copy = divmod(self.rank, self.copies)
        start = share * self.local_groups * group_rows
        queries = self.query_rows()
        if self.copies == 1:
            return [Span(start, self.local_groups * group_rows, queries.holders)]
        return [
            Span(start + copy * queries.length, queries.length, queries.holders),
            Span(start + query_rows, 2 * self.size, self.kv_rows().holders),
        ]


def head_size(hidden_size: int, queries: int, kv_channels: int | None) -> int:
    """The size of a head: `kv_channels`, or by default an equal share of `hidden_size`."""
    whole_number("num_attention_heads", queries)
    if kv_channels is not None:
        return whole_number("kv_channels", kv_channels)
    if whole_number("hidden_size", hidden_size) % queries:
        raise ArgumentError(
            f"hidden_size={hidden_size} is not divisible by num_attention_heads={queries}. "
            "Change one of them, or give the size of a head as kv_channels."
        )
    return hidden_size // queries
