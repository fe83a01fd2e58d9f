"""Describing the local part of a DTensor as a `ShardSpec`."""

from __future__ import annotations

import itertools
import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .._checks import ceil_div
from .._errors import ArgumentError
from .spec import ShardSpec, narrow, whole
from .transfer import Box

if TYPE_CHECKING:
    import torch


class _Run(NamedTuple):
    """Consecutive indices of one dimension, and where the first lies in the local tensor."""

    indices: range
    local_start: int


def is_dtensor(tensor: object) -> bool:
    # Importing it is slow, and until someone does there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The elements of `tensor` that are in this process, sharing its memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def shard_count(tensor: Any) -> int:
    """Into how many parts a DTensor is cut; 1 for any other tensor."""
    if not is_dtensor(tensor):
        return 1
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in dimensions if not placement.is_replicate())


def localize(tensor: Any, spec: ShardSpec | None) -> tuple[torch.Tensor, ShardSpec]:
    """`local(tensor)` and its spec.

    `spec` places all of `tensor` in a larger whole. None means that there is none.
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

    pieces = []
    if tensor.device_mesh.get_coordinate() is not None:  # otherwise this rank holds nothing
        for runs in itertools.product(*map(_laid_end_to_end, _held_indices(tensor))):
            offsets = tuple(run.indices.start for run in runs)
            sizes = tuple(len(run.indices) for run in runs)
            for piece in narrow(spec, Box(offsets, sizes)).pieces:
                placed = piece.local_box.shifted([run.local_start for run in runs])
                pieces.append(replace(piece, local_offsets=placed.offsets))
    return held, replace(spec, local_shape=tuple(held.shape), pieces=tuple(pieces))


def _held_indices(tensor: Any) -> list[list[range]]:
    """For each dimension, the indices that this rank holds."""
    indices = [[range(size)] for size in tensor.shape]
    mesh = tensor.device_mesh
    dimensions = zip(mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True)
    for ranks, rank, placement in dimensions:
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ArgumentError(
                f"The placement {placement} has no slice of the whole tensor. "
                "Redistribute the DTensor to Shard or Replicate first."
            )
        # FSDP2 over DTensor's own tensor parallelism cuts each of `split_factor` parts.
        parts = int(getattr(placement, "split_factor", 1))
        held = []
        for part in range(parts):
            of_part = _chunk(indices[placement.dim], parts, part)
            held += _chunk(of_part, ranks, rank)
        indices[placement.dim] = held
    return indices


def _chunk(indices: list[range], count: int, which: int) -> list[range]:
    """One of `count` chunks, cut as by `torch.chunk`: the last are short, or empty."""
    size = ceil_div(sum(map(len, indices)), count)
    chunk = []
    for run in _laid_end_to_end(indices):
        start = which * size - run.local_start
        stop = start + size
        # A bound before this run must not count from its end.
        chunk.append(run.indices[max(start, 0) : max(stop, 0)])
    return chunk


def _laid_end_to_end(indices: list[range]) -> list[_Run]:
    starts = itertools.accumulate(map(len, indices), initial=0)
    return [_Run(run, start) for run, start in zip(indices, starts, strict=False) if run]
