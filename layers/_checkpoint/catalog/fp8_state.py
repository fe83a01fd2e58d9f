"""The amax histories and scales of delayed FP8: one rank's, and all ranks' merged."""

import math

import torch
import torch.distributed as dist

from ..._index import ModelIndex


def local_fp8_state(index: ModelIndex) -> dict[str, torch.Tensor]:
    """This rank's live FP8 state, under its names in the whole model."""
    return {
        prefix + key: tensor
        for prefix, layer in index.fp8_layers()
        for key, tensor in layer.fp8_meta.tensors().items()
    }


def gather_fp8_state(index: ModelIndex) -> dict[str, torch.Tensor]:
    """All layers' FP8 state, merged over the ranks, on the CPU. Every rank calls this.

    Of ranks' values, the largest amax and smallest scale suit them all. A scale of 1 is that of a
    rank where the layer has not run, and counts only if no rank has another.
    """
    peers = index.whole_model_peers()
    mine = local_fp8_state(index)
    shapes = peers.run(
        lambda: {key: tensor.shape for key, tensor in mine.items()},
        lambda by_rank: {key: shape for theirs in by_rank for key, shape in theirs.items()},
    )
    if not shapes:
        return {}

    # Scales are negated, so that one MAX reduction serves both.
    signs = {key: -1 if key.endswith(".scale") else 1 for key in shapes}
    parts = []
    for key, shape in shapes.items():
        if key in mine:
            part = mine[key].cpu().flatten() * signs[key]
            parts.append(part.masked_fill(part == -1, -torch.inf))
        else:
            size = (math.prod(shape),)
            parts.append(torch.full(size, -torch.inf, dtype=torch.float32, device="cpu"))
    largest = peers.all_reduce(torch.cat(parts), dist.ReduceOp.MAX)
    merged = largest.masked_fill(largest == -torch.inf, -1).split(list(map(len, parts)))
    return {
        key: part.view(shapes[key]) * signs[key] for key, part in zip(shapes, merged, strict=True)
    }
