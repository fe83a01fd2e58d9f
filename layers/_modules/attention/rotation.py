"""Giving queries and keys their rotary positions."""

import warnings

import torch

from parallel_state import ArgumentError, LayoutWarning
from parallel_state._runtime import Coordinates
from parallel_state._torch_private import works_in_place

from ..._ops import Packing, positions, require_all


def cos_and_sin(
    angles: torch.Tensor, x: torch.Tensor, coordinates: Coordinates, packing: Packing | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The cosines and sines for `x`, which is this rank's [sequence, batch, heads, head size]."""
    cp = coordinates.sizes["cp"]
    length = len(x) * cp
    _check_angles(angles, length, x.shape[3], is_packed=packing is not None)
    angles = angles.to(x.device)
    if packing is None and cp == 1:
        angles = angles[:length]
    else:
        cuts = None if packing is None else packing.cuts
        rows = positions(length, cp, coordinates.ranks["cp"], x.device, cuts)
        if packing is not None:  # each document starts again at row 0
            rule = f"is past the {len(angles)} rows of rotary_pos_emb. Make it longer."
            sizes = packing.stops - packing.bounds[:-1]  # of all ranks, so that all raise
            require_all(sizes <= len(angles), sizes - 1, "position", rule)
            rows = packing.places(rows)
        angles = angles[rows]
    angles = angles.to(torch.promote_types(angles.dtype, x.dtype))
    if angles.shape[2] == 1:
        return angles.cos(), angles.sin()
    angles, magnitudes = angles.split(1, 2)
    return angles.cos() * magnitudes, angles.sin() * magnitudes


@works_in_place  # a recomputation does not run it again
def require_pairing(angles: torch.Tensor, is_interleaved: bool) -> None:
    """Refuse angles that were laid out for the other pairing. The host waits for a GPU."""
    last = angles[-1, 0, 0]
    fits_halves = torch.equal(*last.chunk(2))
    fits_neighbours = torch.equal(last[::2], last[1::2])
    if fits_halves != fits_neighbours and fits_neighbours != is_interleaved:
        raise ArgumentError(
            f"rotary_pos_emb was made with interleaved={fits_neighbours}, but the layer has "
            f"rotary_pos_interleaved={is_interleaved}. Give both the same value."
        )


def _check_angles(angles: torch.Tensor, length: int, size: int, is_packed: bool) -> None:
    fits = (
        angles.dim() == 4
        and angles.shape[1] == 1
        and angles.shape[2] in (1, 2)
        and angles.shape[3] <= size
        and angles.shape[3] % 2 == 0
    )
    if not fits or (not is_packed and len(angles) < length):
        raise ArgumentError(
            f"rotary_pos_emb has shape {tuple(angles.shape)}, but the whole sequence has "
            f"{length} positions and heads have {size} values. Pass "
            f"RotaryPositionEmbedding({size})({length})."
        )
    if angles.dtype.itemsize == 2 and not torch.compiler.is_compiling():
        warnings.warn(
            f"rotary_pos_emb is {angles.dtype}, which cannot tell far positions apart. Keep it in "
            "float32. fully_shard() casts it, unless its MixedPrecisionPolicy has "
            "cast_forward_inputs=False; data_parallel(param_dtype=) does not.",
            LayoutWarning,
            stacklevel=1,  # so that it is shown once, and not for each layer
        )
