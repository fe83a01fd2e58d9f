"""Groups of consecutive rows, one for each expert, and moving rows into and out of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch

from fp8._casts import TILE_ROWS, GroupTiles
from parallel_state._torch_private import AutogradContext, works_in_place
from parallel_state._validation import ceil_div


@dataclass
class RowGroups:
    """How many rows each group has: as a list on the host, and as a tensor on the device."""

    sizes: list[int]
    counts: torch.Tensor

    @classmethod
    def of(cls, sizes: list[int], device: torch.device) -> RowGroups:
        return cls(sizes, torch.tensor(sizes, device="cpu").to(device, non_blocking=True))

    @cached_property
    def ends(self) -> torch.Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    @cached_property
    def tiles(self) -> GroupTiles:
        """The groups for a cast. Their sizes must be multiples of `TILE_ROWS`."""
        tiles = sum(self.sizes) // TILE_ROWS
        groups = torch.repeat_interleave(self.counts // TILE_ROWS, output_size=tiles)
        return GroupTiles(groups, len(self.sizes))

    def with_rows(self) -> list[tuple[int, slice]]:
        """Each group that is not empty, with its rows."""
        spans = enumerate(pairwise(accumulate(self.sizes, initial=0)))
        return [(group, slice(start, stop)) for group, (start, stop) in spans if start < stop]

    def of_each_row(self, values: torch.Tensor) -> torch.Tensor:
        """Repeat each group's row of `values` for each of its rows. It is differentiable."""
        return _RepeatRows.apply(values, self)


class PaddedRows:
    """Rows whose groups are each filled up with zeros to a multiple of `alignment`.

    An empty group gets rows too, so that no kernel meets one, and its gradient comes out as zeros.
    """

    def __init__(self, groups: RowGroups, alignment: int) -> None:
        sizes = [max(1, ceil_div(size, alignment)) * alignment for size in groups.sizes]
        self.groups = RowGroups.of(sizes, groups.counts.device)
        added = self.groups.counts - groups.counts
        rows = sum(groups.sizes)
        shifts = (added.cumsum(0) - added).repeat_interleave(groups.counts, output_size=rows)
        self._places = shifts + torch.arange(rows, device=shifts.device)

    def pad(self, x: torch.Tensor) -> torch.Tensor:
        return scatter_rows(x, self._places, sum(self.groups.sizes))

    def unpad(self, x: torch.Tensor) -> torch.Tensor:
        return gather_rows(x, self._places)


def gather_rows(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`x[places]`, where no place occurs twice. Torch's own would add up its gradient."""
    return _MoveRows.apply(x, places, None)


def scatter_rows(x: torch.Tensor, places: torch.Tensor, rows: int) -> torch.Tensor:
    """So many `rows`, with those of `x` at `places` and zeros elsewhere."""
    return _MoveRows.apply(x, places, rows)


class _MoveRows(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext, x: torch.Tensor, places: torch.Tensor, rows: int | None
    ) -> torch.Tensor:
        ctx.places = places
        ctx.rows_of_gradient = len(x) if rows is None else None
        if rows is None:
            return x.index_select(0, places)
        make = x.new_empty if rows == len(x) else x.new_zeros
        result = make(rows, *x.shape[1:])
        target, source = result, x
        if x.is_cuda and _is_in_words(x):  # the kernel copies one element in each thread
            target, source = result.view(torch.int64), x.view(torch.int64)
        target.index_copy_(0, places, source)
        return result

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _MoveRows.apply(grad, ctx.places, ctx.rows_of_gradient), None, None


def _is_in_words(x: torch.Tensor) -> bool:
    """Whether `x` is a matrix that can be viewed as one of 64-bit words."""
    if x.dim() != 2 or not (x.numel() and x.stride() == (x.shape[1], 1)):
        return False
    return x.storage_offset() == 0 and x.shape[1] * x.itemsize % 8 == 0


class _RepeatRows(torch.autograd.Function):
    """`repeat_interleave`, with a gradient that is summed in a fixed order.

    Torch's own uses atomics on CUDA. Expert-TP ranks each compute the gradient of their copy of a
    bias, and the copies would drift apart.
    """

    @staticmethod
    def forward(ctx: AutogradContext, values: torch.Tensor, groups: RowGroups) -> torch.Tensor:
        ctx.sizes = groups.sizes
        return values.repeat_interleave(groups.counts, 0, output_size=sum(groups.sizes))

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.stack([rows.sum(0) for rows in grad.split(ctx.sizes)]), None
