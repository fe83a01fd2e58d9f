"""Boxes of a tensor, and the plan of copies that fills one set of boxes from another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Box(NamedTuple):
    """The elements `tensor[offsets[0] : offsets[0] + sizes[0], ...]`."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def covering(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        spans = zip(self.offsets, self.sizes, strict=True)
        return tuple(slice(offset, offset + size) for offset, size in spans)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def shifted(self, steps: Sequence[int]) -> Box:
        """This box, moved by `steps` along each dimension."""
        offsets = tuple(offset + step for offset, step in zip(self.offsets, steps, strict=True))
        return Box(offsets, self.sizes)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The elements of `tensor` that lie in this box, as a view."""
        return tensor if self.sizes == tensor.shape else tensor[self.slices]

    def blocks(self, most: int, dim: int = 0) -> Iterator[Box]:
        """Split this box into boxes of at most `most` elements (or one), in row-major order."""
        if self.numel <= max(1, most):
            yield self
            return
        length = self.sizes[dim]
        rows = max(1, most * length // self.numel)
        for start in range(0, length, rows):
            offsets = with_item(self.offsets, dim, self.offsets[dim] + start)
            sizes = with_item(self.sizes, dim, min(rows, length - start))
            yield from Box(offsets, sizes).blocks(most, dim + 1)


class Transfer(NamedTuple):
    """One copy: `targets[target][in_target.slices] = sources[source][in_source.slices]`."""

    source: int
    target: int
    in_source: Box
    in_target: Box


def plan_transfers(sources: Sequence[Box], targets: Sequence[Box]) -> list[Transfer]:
    """The copies that fill `targets` from `sources`, which are boxes of the same whole tensor.

    Equal sources are replicas, and only the first of them sends.
    """
    senders: dict[Box, int] = {}
    for index, box in enumerate(sources):
        senders.setdefault(box, index)

    transfers = []
    for source_box, source in senders.items():
        for target, target_box in enumerate(targets):
            common = _intersection(source_box, target_box)
            if common is not None:
                in_source = _relative_to(source_box, common)
                in_target = _relative_to(target_box, common)
                transfers.append(Transfer(source, target, in_source, in_target))
    return transfers


def with_item(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    """A shape or offsets, with `value` for dimension `dim`."""
    return (*values[:dim], value, *values[dim + 1 :])


def _intersection(a: Box, b: Box) -> Box | None:
    if a == b:  # most are
        return a if a.numel else None
    offsets = []
    sizes = []
    for a_slice, b_slice in zip(a.slices, b.slices, strict=True):
        start = max(a_slice.start, b_slice.start)
        stop = min(a_slice.stop, b_slice.stop)
        if stop <= start:
            return None
        offsets.append(start)
        sizes.append(stop - start)
    return Box(tuple(offsets), tuple(sizes))


def _relative_to(outer: Box, inner: Box) -> Box:
    return inner.shifted([-offset for offset in outer.offsets])
