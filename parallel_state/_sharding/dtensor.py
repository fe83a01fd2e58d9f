"""Describing the local part of a DTensor as a `ShardSpec`."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import ArgumentError
from .._validation import ceil_div
from .spec import ShardSpec, narrow, whole
from .transfer import Box

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor import Placement


class _IndexRun(NamedTuple):
    """Consecutive indices of one dimension, and where the first lies in the local tensor."""

    indices: range
    local_start: int


class _MeshSplit(NamedTuple):
    """How one dimension of a device mesh splits a tensor, and this rank's place along it."""

    dim: int
    ranks: int
    rank: int
    parts: int  # FSDP2 over DTensor's own tensor parallelism splits each of several


def is_dtensor(tensor: object) -> bool:
    # Importing DTensor is slow, and until someone does there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The elements of `tensor` that are in this process, sharing its memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def shard_count(tensor: Any) -> int:
    """Into how many parts a DTensor is split; 1 for any other tensor."""
    if not is_dtensor(tensor):
        return 1
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in dimensions if not placement.is_replicate())


def localize(tensor: Any, spec: ShardSpec | None) -> tuple[torch.Tensor, ShardSpec]:
    """The part of a tensor or DTensor that is in this process, and that part's spec.

    `spec` places all of `tensor` in a larger whole. None means that `tensor` is the whole.
    """
    spec = spec or whole(tensor.shape)
    if spec.local_shape != tuple(tensor.shape):
        raise ArgumentError(
            f"The tensor has shape {tuple(tensor.shape)}, but its spec describes a shard of shape "
            f"{spec.local_shape}. Pass its own spec; a declared parameter must keep its shape."
        )
    held = local(tensor)
    if not is_dtensor(tensor):
        return held, spec

    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # this rank holds nothing
        return held, replace(spec, local_shape=tuple(held.shape), pieces=())
    splits = tuple(
        _mesh_split(placement, ranks, rank)
        for ranks, rank, placement in zip(mesh.shape, coordinate, tensor.placements, strict=True)
        if not placement.is_replicate()
    )
    return held, _after_splits(spec, splits, tuple(held.shape))


def _mesh_split(placement: Placement, ranks: int, rank: int) -> _MeshSplit:
    if not hasattr(placement, "dim"):
        raise ArgumentError(
            f"The placement {placement} has no slice of the whole tensor. "
            "Redistribute the DTensor to Shard or Replicate first."
        )
    return _MeshSplit(placement.dim, ranks, rank, int(getattr(placement, "split_factor", 1)))


@functools.lru_cache(maxsize=1024)  # a model repeats a few shapes, in every layer and moment
def _after_splits(
    spec: ShardSpec, splits: tuple[_MeshSplit, ...], local_shape: tuple[int, ...]
) -> ShardSpec:
    pieces = []
    for runs in itertools.product(*map(_laid_end_to_end, _held_indices(spec.local_shape, splits))):
        offsets = tuple(run.indices.start for run in runs)
        sizes = tuple(len(run.indices) for run in runs)
        for piece in narrow(spec, Box(offsets, sizes)).pieces:
            placed = piece.local_box.shifted([run.local_start for run in runs])
            pieces.append(replace(piece, local_offsets=placed.offsets))
    return replace(spec, local_shape=local_shape, pieces=tuple(pieces))


def _held_indices(shape: tuple[int, ...], splits: tuple[_MeshSplit, ...]) -> list[list[range]]:
    """For each dimension, the indices that this rank holds."""
    indices = [[range(size)] for size in shape]
    for split in splits:
        held = []
        for part in range(split.parts):
            of_part = _chunk(indices[split.dim], split.parts, part)
            held += _chunk(of_part, split.ranks, split.rank)
        indices[split.dim] = held
    return indices


def _chunk(indices: list[range], count: int, which: int) -> list[range]:
    """One of `count` chunks, split as by `torch.chunk`: the last are short, or empty."""
    size = ceil_div(sum(map(len, indices)), count)
    chunk = []
    for run in _laid_end_to_end(indices):
        start = which * size - run.local_start
        stop = start + size
        # A bound before this run must not count from its end.
        chunk.append(run.indices[max(start, 0) : max(stop, 0)])
    return chunk


def _laid_end_to_end(indices: list[range]) -> list[_IndexRun]:
    starts = itertools.accumulate(map(len, indices), initial=0)
    return [_IndexRun(run, start) for run, start in zip(indices, starts, strict=False) if run]
