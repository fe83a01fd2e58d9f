"""Describing the local part of a DTensor as a `ShardSpec`."""

import itertools
import sys
from dataclasses import replace
from typing import Any

import torch

from ._errors import ArgumentError
from ._sharding import Piece, ShardSpec, narrow, whole


def is_dtensor(tensor: object) -> bool:
    # Slow to import, and without it there are none.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The elements of `tensor` that are in this process, sharing its memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def localize(tensor: Any, spec: ShardSpec | None) -> tuple[torch.Tensor, ShardSpec]:
    """`local(tensor)` and its spec.

    `spec` places all of `tensor` in a larger whole; None means there is none.
    """
    spec = spec or whole(tensor.shape)
    if spec.local_shape != tuple(tensor.shape):
        raise ArgumentError(
            f"The tensor has shape {tuple(tensor.shape)}, but its spec describes a shard of shape "
            f"{spec.local_shape}. Pass the spec of this tensor."
        )
    held = local(tensor)
    if not is_dtensor(tensor):
        return held, spec
    pieces: list[Piece] = []
    if tensor.device_mesh.get_coordinate() is not None:
        for runs in itertools.product(*map(_runs, _held_indices(tensor))):
            starts, sizes, places = ([run[field] for run in runs] for field in range(3))
            for piece in narrow(spec, starts, sizes).pieces:
                shifted = tuple(a + b for a, b in zip(piece.local_offsets, places, strict=True))
                pieces.append(replace(piece, local_offsets=shifted))
    return held, replace(spec, local_shape=tuple(held.shape), pieces=tuple(pieces))


def _held_indices(tensor: Any) -> list[torch.Tensor]:
    """For each dimension, the indices that this rank holds."""
    indices = [torch.arange(size, device="cpu") for size in tensor.shape]
    mesh = tensor.device_mesh
    for count, position, placement in zip(
        mesh.shape, mesh.get_coordinate(), tensor.placements, strict=True
    ):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ArgumentError(
                f"The placement {placement} has no slice of the whole tensor. "
                "Redistribute the DTensor to Shard or Replicate first."
            )
        # FSDP2 over DTensor's own tensor parallelism cuts each of `split_factor` parts.
        parts = indices[placement.dim].chunk(int(getattr(placement, "split_factor", 1)))
        widths = [-(-len(part) // count) for part in parts]
        indices[placement.dim] = torch.cat(
            [
                part[position * width : (position + 1) * width]
                for part, width in zip(parts, widths, strict=True)
            ]
        )
    return indices


def _runs(indices: torch.Tensor) -> list[tuple[int, int, int]]:
    """The (start, length, position) of each run of consecutive indices."""
    edges = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    return [(int(indices[a]), b - a, a) for a, b in itertools.pairwise(edges) if b > a]
