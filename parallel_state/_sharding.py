"""The one description of a shard.

Initialisation, gradient sums, clipping and checkpoints all read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ._errors import ArgumentError
from ._text import whole_number


@dataclass(frozen=True)
class Piece:
    """A box of the whole tensor, and where it lies in the local one."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    local_offsets: tuple[int, ...]
    # The tensor-parallel ranks that hold this same box; None for all of them.
    holders: range | None = None

    @property
    def in_whole(self) -> tuple[slice, ...]:
        return _slices(self.offsets, self.sizes)

    @property
    def in_local(self) -> tuple[slice, ...]:
        return _slices(self.local_offsets, self.sizes)


@dataclass(frozen=True)
class ShardSpec:
    """Which elements of a whole tensor a local tensor holds.

    Local elements in no piece are padding.
    """

    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    partial_grad: bool = False  # each holder of a piece computes only a term of its gradient

    @classmethod
    def box(
        cls, global_shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
    ) -> ShardSpec:
        """The shard `whole[offsets[0] : offsets[0] + sizes[0], ...]`."""
        shape, start, extent = (
            tuple(whole_number(f"{name}[{dim}]", value, 0) for dim, value in enumerate(values))
            for name, values in (
                ("global_shape", global_shape),
                ("offsets", offsets),
                ("sizes", sizes),
            )
        )
        if not len(shape) == len(start) == len(extent) or any(
            offset + size > limit for offset, size, limit in zip(start, extent, shape, strict=True)
        ):
            raise ArgumentError(
                f"A box at offsets {start} with sizes {extent} does not fit in global_shape "
                f"{shape}. Give one offset and one size per dimension, with offset + size at most "
                "the global size."
            )
        return cls(shape, extent, (Piece(start, extent, (0,) * len(shape)),))


def whole(shape: Sequence[int], *, partial_grad: bool = False) -> ShardSpec:
    """A tensor that every rank holds in full."""
    return replace(ShardSpec.box(shape, [0] * len(shape), shape), partial_grad=partial_grad)


def cut(shape: Sequence[int], dim: int, spans: Iterable[tuple[int, int, range]]) -> ShardSpec:
    """The (start, length, holders) spans of `dim`, laid end to end.

    What overhangs the end is padding.
    """

    def along(value: int, others: Sequence[int]) -> tuple[int, ...]:
        return (*others[:dim], value, *others[dim + 1 :])

    origin, pieces, filled = (0,) * len(shape), [], 0
    for start, length, holders in spans:
        if (real := min(length, shape[dim] - start)) > 0:
            pieces.append(
                Piece(along(start, origin), along(real, shape), along(filled, origin), holders)
            )
        filled += length
    return ShardSpec(tuple(shape), along(filled, shape), tuple(pieces))


def narrow(spec: ShardSpec, offsets: Sequence[int], sizes: Sequence[int]) -> ShardSpec:
    """The spec of a box of the local tensor, such as the part that FSDP2 leaves on this rank."""
    pieces = []
    for piece in spec.pieces:
        if common := overlap(piece.local_offsets, piece.sizes, offsets, sizes):
            in_piece, in_box, extent = common
            start = tuple(a + b for a, b in zip(piece.offsets, in_piece, strict=True))
            pieces.append(Piece(start, extent, in_box, piece.holders))
    return replace(spec, local_shape=tuple(sizes), pieces=tuple(pieces))


def overlap(
    offsets_a: Sequence[int],
    sizes_a: Sequence[int],
    offsets_b: Sequence[int],
    sizes_b: Sequence[int],
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]] | None:
    """Where two boxes meet: the offsets within the first, within the second, and the sizes."""
    in_a, in_b, sizes = [], [], []
    for a, size_a, b, size_b in zip(offsets_a, sizes_a, offsets_b, sizes_b, strict=True):
        start, stop = max(a, b), min(a + size_a, b + size_b)
        if stop <= start:
            return None
        in_a.append(start - a)
        in_b.append(start - b)
        sizes.append(stop - start)
    return tuple(in_a), tuple(in_b), tuple(sizes)


def _slices(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
