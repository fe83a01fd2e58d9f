"""`ShardSpec`: the description of a shard, for initial values, gradients and checkpoints."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._errors import ArgumentError
from .._validation import whole_number
from .transfer import Box, plan_transfers, with_item

# The axes of one pipeline stage, as dense and as expert layers see it. The first splits weights.
_DENSE_AXES = ("tp", "cp", "dp")
_EXPERT_AXES = ("etp", "ep", "edp")


@dataclass(frozen=True)
class Piece:
    """A box of the whole tensor, and where it lies in the local one.

    Attributes:
        holders: The tensor-parallel ranks that hold this same box, if the tensor is split among
            them. There are several for a KV head that is copied.
    """

    __module__ = "parallel_state"  # as for `ShardSpec`, in which pickles find this class
    __qualname__ = "ShardSpec._Piece"

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    local_offsets: tuple[int, ...]
    holders: range | None = None

    @property
    def box(self) -> Box:
        return Box(self.offsets, self.sizes)

    @property
    def local_box(self) -> Box:
        return Box(self.local_offsets, self.sizes)

    @property
    def in_whole(self) -> tuple[slice, ...]:
        return self.box.slices

    @property
    def in_local(self) -> tuple[slice, ...]:
        return self.local_box.slices


class Span(NamedTuple):
    """Consecutive indices of one dimension, and the tensor-parallel ranks that hold them."""

    start: int
    length: int
    holders: range | None


@dataclass(frozen=True)
class ShardSpec:
    """Which elements of a whole tensor a local tensor holds, and who holds the others.

    Layers and `layers.declare` keep one for each parameter, in the module's `shard_specs`.
    `ShardSpec.box` makes one by hand.

    Example:
        spec = layers.Linear(8, 8, parallel_mode="column").shard_specs["weight"]
        spec.split_axes  # ("tp",)
        spec.replicated_axes  # ("cp", "dp")

    Attributes:
        global_shape: The shape of the whole tensor.
        local_shape: The shape of the local tensor. Its elements that are in no piece are padding.
        pieces: The boxes that it holds. Each has the slices `in_whole` and `in_local`.
        partial_grad: Each tensor-parallel holder of a piece computes a term of its gradient.
        split_axes: The axes along which ranks hold different elements. An expert's tensor has "ep"
            among them, and lies on the expert axes.
    """

    __module__ = "parallel_state"  # so that pickles of it do not name this file
    _Piece = Piece

    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    partial_grad: bool = False
    split_axes: tuple[str, ...] = ()

    @classmethod
    def box(
        cls, global_shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
    ) -> "ShardSpec":
        """The shard `whole[offsets[0] : offsets[0] + sizes[0], ...]`.

        Args:
            global_shape: The shape of the whole tensor.
            offsets: Where the shard starts, in each dimension.
            sizes: The shard's shape.
        """
        shape = _whole_numbers("global_shape", global_shape)
        box = Box(_whole_numbers("offsets", offsets), _whole_numbers("sizes", sizes))
        if not _fits(box, shape):
            raise ArgumentError(
                f"A box at offsets {box.offsets} with sizes {box.sizes} does not fit in "
                f"global_shape {shape}. Give one offset and one size per dimension, with "
                "offset + size at most the global size."
            )
        piece = Piece(box.offsets, box.sizes, local_offsets=(0,) * len(shape))
        return cls(shape, box.sizes, (piece,))

    @property
    def replicated_axes(self) -> tuple[str, ...]:
        """The axes of a stage along which ranks hold the same elements, FSDP2 aside."""
        return tuple(axis for axis in _stage_axes(self) if axis not in self.split_axes)

    @property
    def partial_axes(self) -> tuple[str, ...]:
        """The axes along which the holders of an element each compute a term of its gradient."""
        weight_axis = tensor_axis(self)
        data_axes = tuple(axis for axis in self.replicated_axes if axis != weight_axis)
        return (weight_axis, *data_axes) if self.partial_grad else data_axes


def is_expert(spec: ShardSpec) -> bool:
    return "ep" in spec.split_axes


def tensor_axis(spec: ShardSpec) -> str:
    """The tensor-parallel axis of the ranks that hold the tensor: "tp" or "etp"."""
    return _stage_axes(spec)[0]


def is_whole(spec: ShardSpec) -> bool:
    """Whether the local tensor has every element."""
    return sum(piece.box.numel for piece in spec.pieces) == math.prod(spec.global_shape)


def has_padding(spec: ShardSpec) -> bool:
    return sum(piece.box.numel for piece in spec.pieces) < math.prod(spec.local_shape)


def count_copies(spec: ShardSpec, piece: Piece, sizes: Mapping[str, int]) -> int:
    """How many ranks of a stage hold `piece`, given the size of each axis."""
    replicas = math.prod(sizes[axis] for axis in spec.replicated_axes)
    return replicas if piece.holders is None else replicas * len(piece.holders)


def whole(shape: Sequence[int], *, partial_grad: bool = False) -> ShardSpec:
    """The spec of a tensor that every rank holds in full."""
    spec = ShardSpec.box(shape, [0] * len(shape), shape)
    return replace(spec, partial_grad=partial_grad)


def equal_shares(length: int, parts: int, ranks: int, rank: int) -> list[Span]:
    """A rank's span of `length` in each of `parts` blocks, which `ranks` share out equally."""
    alone = range(rank, rank + 1)
    return [Span((part * ranks + rank) * length, length, alone) for part in range(parts)]


def cut(shape: Sequence[int], dim: int, spans: Iterable[Span]) -> ShardSpec:
    """The spec of a TP rank's `spans` of `dim`, laid end to end. Any overhang is padding."""
    origin = (0,) * len(shape)
    pieces = []
    filled = 0
    for start, length, holders in spans:
        unpadded = min(length, shape[dim] - start)
        if unpadded > 0:
            piece = Piece(
                offsets=with_item(origin, dim, start),
                sizes=with_item(shape, dim, unpadded),
                local_offsets=with_item(origin, dim, filled),
                holders=holders,
            )
            pieces.append(piece)
        filled += length
    local_shape = with_item(shape, dim, filled)
    return ShardSpec(tuple(shape), local_shape, tuple(pieces), split_axes=("tp",))


def of_one_expert(spec: ShardSpec) -> ShardSpec:
    """`spec` on the expert axes, for a tensor that the other EP ranks do not have."""
    return replace(spec, split_axes=("etp", "ep") if spec.split_axes else ("ep",))


def of_stacked_experts(spec: ShardSpec, dim: int, ranks: int, rank: int) -> ShardSpec:
    """`spec` on the expert axes, for a tensor whose `dim` holds this EP rank's experts."""
    held = spec.global_shape[dim]
    pieces = tuple(
        replace(piece, offsets=with_item(piece.offsets, dim, rank * held)) for piece in spec.pieces
    )
    global_shape = with_item(spec.global_shape, dim, ranks * held)
    return replace(of_one_expert(spec), global_shape=global_shape, pieces=pieces)


def narrow(spec: ShardSpec, box: Box) -> ShardSpec:
    """The spec of a box of the local tensor, such as the part that FSDP2 leaves on this rank."""
    pieces = []
    for transfer in plan_transfers([piece.local_box for piece in spec.pieces], [box]):
        piece = spec.pieces[transfer.source]
        offsets, sizes = transfer.in_source.shifted(piece.offsets)
        pieces.append(Piece(offsets, sizes, transfer.in_target.offsets, piece.holders))
    return replace(spec, local_shape=box.sizes, pieces=tuple(pieces))


def _stage_axes(spec: ShardSpec) -> tuple[str, ...]:
    return _EXPERT_AXES if is_expert(spec) else _DENSE_AXES


def _whole_numbers(name: str, values: Sequence[int]) -> tuple[int, ...]:
    return tuple(whole_number(f"{name}[{dim}]", value, least=0) for dim, value in enumerate(values))


def _fits(box: Box, shape: tuple[int, ...]) -> bool:
    if not len(box.offsets) == len(box.sizes) == len(shape):
        return False
    return all(span.stop <= size for span, size in zip(box.slices, shape, strict=True))
