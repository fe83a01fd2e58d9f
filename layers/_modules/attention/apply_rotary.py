"""Applying rotary position embeddings to queries and keys, and checking the angles."""

import math
from typing import NamedTuple

import torch

from parallel_state import ArgumentError
from parallel_state._allow import how_to_allow, is_allowed
from parallel_state._groups import Coordinates
from parallel_state._torch_private import works_in_place

from ..._backends import Backend
from ..._ops import Packing, is_among, positions, require_all, require_indices
from .value_checks import refuse_if


class Rotation(NamedTuple):
    """RoPE's cosines and sines, each [this rank's sequence, batch or 1, 1, rotated values]."""

    cos: torch.Tensor
    sin: torch.Tensor

    def apply(self, x: torch.Tensor, backend: Backend, is_interleaved: bool) -> torch.Tensor:
        if self.cos.shape[1] == 1:
            return backend.rotate(x, self.cos, self.sin, is_interleaved)
        # A back end gives all samples the same angles, so it gets them as one long sample.
        tokens, cos, sin = (one.flatten(0, 1)[:, None] for one in (x, self.cos, self.sin))
        return backend.rotate(tokens, cos, sin, is_interleaved).reshape(x.shape)


def rotation_of(
    x: torch.Tensor,
    angles: torch.Tensor,
    position_ids: torch.Tensor | None,
    packing: Packing | None,
    coordinates: Coordinates,
    *,
    may_wait: bool,
) -> Rotation:
    """The rotation of `x`, which is this rank's [sequence, batch, heads, head size].

    Args:
        position_ids: Each token's row of `angles`, as [whole sequence] or [whole sequence, batch].
        may_wait: Whether a check may wait for a GPU.
    """
    cp = coordinates.sizes["cp"]
    length = len(x) * cp
    has_own_rows = packing is not None or position_ids is not None
    _check_angles(angles, length, x.shape[3], may_be_shorter=has_own_rows)
    angles = angles.to(x.device)
    if not has_own_rows and cp == 1:
        angles = angles[:length]
    else:
        cuts = None if packing is None else packing.cuts
        rows = positions(length, cp, coordinates.ranks["cp"], x.device, cuts)
        rule = f"is not among the {len(angles)} rows of rotary_pos_emb. Make it longer."
        # Each check is of the whole sequence, so that all ranks raise.
        if position_ids is not None:
            _check_position_ids(position_ids, length, x)
            fits = (position_ids >= 0) & (position_ids < len(angles))
            require_all(fits, position_ids, "position", rule)
            # A copy, since the caller may refill pinned memory before the GPU has read it.
            rows = position_ids.clone().to(x.device, non_blocking=True)[rows]
        elif packing is not None:  # each document starts again at row 0
            sizes = packing.stops - packing.bounds[:-1]
            require_all(sizes <= len(angles), sizes - 1, "position", rule)
            if len(angles) == length > 0:
                _refuse_ambiguous_angles(angles, packing, may_wait)
            rows = packing.places(rows)
        angles = angles[rows] if rows.dim() == 1 else angles[:, 0][rows]
    angles = angles.to(torch.promote_types(angles.dtype, x.dtype))
    if angles.shape[2] == 1:
        return Rotation(angles.cos(), angles.sin())
    angles, magnitudes = angles.split(1, 2)
    return Rotation(angles.cos() * magnitudes, angles.sin() * magnitudes)


@works_in_place  # a recomputation does not run it again
def require_pairing(angles: torch.Tensor, is_interleaved: bool) -> None:
    """Refuse angles whose `interleaved` is not the layer's. In eager mode this waits for a GPU."""
    last = angles[-1, 0, 0]
    halves = torch.eq(*last.chunk(2)).all()
    neighbours = torch.eq(last[::2], last[1::2]).all()
    refuse_if(
        halves & ~neighbours if is_interleaved else neighbours & ~halves,
        f"rotary_pos_emb was made with interleaved={not is_interleaved}, but the layer has "
        f"rotary_pos_interleaved={is_interleaved}. Give both the same value.",
        may_wait=True,
    )


@works_in_place  # a recomputation need not run it as the first run did
def _refuse_ambiguous_angles(angles: torch.Tensor, packing: Packing, may_wait: bool) -> None:
    """Refuse a table as long as the packed tokens, if it matters whether documents restart in it.

    What counts is the angle between each token and the first of its document. In the evenly spaced
    rows of a `RotaryPositionEmbedding`, that is the same either way.
    """
    tokens = torch.arange(len(angles), device=angles.device)
    places = packing.places(tokens)
    sums = angles.detach()[:, 0, 0].sum(1, dtype=torch.promote_types(angles.dtype, torch.float32))
    gaps = (sums - sums[tokens - places]) - (sums[places] - sums[0])
    on_the_circle = ((gaps + math.pi) % math.tau - math.pi).abs()
    # Angles that were taken modulo 2 pi keep the rounding errors of the larger ones.
    eps = max(torch.finfo(angles.dtype).eps, torch.finfo(torch.float32).eps)
    rounding = 8 * eps * (sums.abs().amax() + 16 * len(angles))
    refuse_if(
        (on_the_circle > rounding + 0.01).any(),
        "rotary_pos_emb has as many rows as there are packed tokens, unevenly spaced. If each "
        "token has its own row, pass position_ids=torch.arange(tokens). If each document starts at "
        "row 0, pass each token's place in its document.",
        may_wait=may_wait,
    )


def _check_position_ids(position_ids: torch.Tensor, length: int, x: torch.Tensor) -> None:
    batch = x.shape[1]
    if not is_among(position_ids.shape, (length,), (length, 1), (length, batch)):
        raise ArgumentError(
            f"position_ids has {list(position_ids.shape)} entries, with the sequence first, but "
            f"the batch is {batch} and the whole sequence has {length} tokens. Pass all of their "
            "positions, also under context and sequence parallelism."
        )
    require_indices("position_ids", position_ids, position_ids.device)


def _check_angles(angles: torch.Tensor, length: int, size: int, may_be_shorter: bool) -> None:
    fits = (
        angles.dim() == 4
        and angles.shape[1] == 1
        and angles.shape[2] in (1, 2)
        and angles.shape[3] <= size
        and angles.shape[3] % 2 == 0
    )
    if not fits or (not may_be_shorter and len(angles) < length):
        raise ArgumentError(
            f"rotary_pos_emb has shape {tuple(angles.shape)}, but the whole sequence has "
            f"{length} positions and heads have {size} values. Pass "
            f"RotaryPositionEmbedding({size})({length})."
        )
    if angles.dtype.itemsize == 2 and not is_allowed("positions"):
        raise ArgumentError(
            f"rotary_pos_emb is {angles.dtype}, which rounds the angles of all but the first "
            "positions. Keep it in float32. fully_shard() casts it, unless its "
            "MixedPrecisionPolicy has cast_forward_inputs=False; data_parallel(param_dtype=) does "
            f"not. {how_to_allow('positions')}"
        )
