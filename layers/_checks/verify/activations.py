"""Finding a rank's activations within those of one process.

They carry no `ShardSpec`, so the layers' convention stands in: [sequence, batch, ..., features],
with consecutive samples for each data-parallel rank and each of its microbatches.
"""

from typing import NamedTuple

import torch
from torch import nn

from parallel_state._groups import Coordinates

from ..._modules import ProjectingLayer
from ..._ops import positions


class Pair(NamedTuple):
    """The same elements on a rank and in one process."""

    found: torch.Tensor
    expected: torch.Tensor
    is_certain: bool  # the shapes follow the convention on every axis


def joined(microbatches: list[torch.Tensor]) -> torch.Tensor | None:
    """A rank's whole batch, or None if its microbatches cannot be laid side by side."""
    first = microbatches[0]
    dim = 1 if _has_sequence(first) else 0
    if len({(x.dim(), x.shape[:dim], x.shape[dim + 1 :]) for x in microbatches}) > 1:
        return None
    return first if len(microbatches) == 1 else torch.cat(microbatches, dim)


def align(
    found: torch.Tensor, whole: torch.Tensor, coordinates: Coordinates, source: nn.Module | None
) -> Pair | None:
    """`found` beside its part of `whole`, or None if the shapes fit no part.

    `source` gave it as its output.
    """
    if found.dim() != whole.dim():
        return None
    sizes = coordinates.sizes
    ranks = coordinates.ranks
    batch_dim = 1 if _has_sequence(whole) else 0
    is_certain = batch_dim == 1 or sizes["dp"] * sizes["cp"] == 1
    for dim, (held, size) in enumerate(zip(found.shape, whole.shape, strict=True)):
        if held == size:
            # Along these two dimensions, ranks should have held only a part.
            if dim <= batch_dim and sizes["dp" if dim == batch_dim else "cp"] > 1:
                is_certain = False
            continue
        if dim < batch_dim:
            own = _tokens(held, size, coordinates)
        elif dim == batch_dim and held * sizes["dp"] == size:
            own = torch.arange(held, device="cpu") + held * ranks["dp"]
        # Sequence parallelism over [tokens, features].
        elif dim == 0 and held * sizes["tp"] == size:
            own = torch.arange(held, device="cpu") + held * ranks["tp"]
        elif dim == batch_dim:
            own = None
        elif dim == found.dim() - 1 and isinstance(source, ProjectingLayer):
            own = _columns(source)
        else:
            own = _share(held, size, sizes["tp"], ranks["tp"], is_last=dim == found.dim() - 1)
        if own is None:
            return None
        # The rest is padding.
        found = found.narrow(dim, 0, len(own))
        whole = whole.index_select(dim, own)
    return Pair(found, whole, is_certain)


def _has_sequence(x: torch.Tensor) -> bool:
    return x.dim() >= (3 if x.is_floating_point() else 2)  # tokens have no features


def _tokens(held: int, length: int, coordinates: Coordinates) -> torch.Tensor | None:
    cp = coordinates.sizes["cp"]
    tp = coordinates.sizes["tp"]
    if length not in (held * cp, held * cp * tp) or (cp > 1 and length % (2 * cp)):
        return None
    own = positions(length, cp, coordinates.ranks["cp"], torch.device("cpu"))
    return own if len(own) == held else own.chunk(tp)[coordinates.ranks["tp"]]


def _columns(layer: ProjectingLayer) -> torch.Tensor:
    """The output features are the rows of the last weights, which fused QKV holds in pieces."""
    own = []
    start = 0
    for name in layer._products[-1].weights:
        spec = layer.shard_specs[name]
        for piece in spec.pieces:
            rows = piece.in_whole[0]
            own.append(start + torch.arange(rows.start, rows.stop, device="cpu"))
        start += spec.global_shape[0]
    return torch.cat(own)


def _share(held: int, size: int, ranks: int, rank: int, *, is_last: bool) -> torch.Tensor | None:
    if held != -(-size // ranks):
        return None
    start = rank * held
    if size < ranks and not is_last:  # KV heads are copied, not padded
        start = rank * size // ranks
    return torch.arange(min(start, size), min(start + held, size), device="cpu")
