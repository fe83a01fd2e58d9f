"""Dropout with the residual's addition. The backward pass draws the mask again, so none is kept."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from parallel_state._torch_private import AutogradContext, works_in_place
from parallel_state._validation import ceil_div
from parallel_state.rng._internal import GAMMA, ROUNDS, signed

from ...interface import RowDropout
from .conversions import TYPES, load, per_row, rounded, store
from .launching import block_shape, launch

_BLOCK = 1024

# The constants of SplitMix64, the generator in `rng._counter`.
_GAMMA = tl.constexpr(GAMMA % 2**64)
_SHIFT_1, _SHIFT_2 = (tl.constexpr(shift) for shift, _ in ROUNDS)
_MULTIPLIER_1, _MULTIPLIER_2 = (tl.constexpr(multiplier % 2**64) for _, multiplier in ROUNDS)


def dropout_add(
    x: torch.Tensor, residual: torch.Tensor | None, dropout: RowDropout
) -> torch.Tensor:
    """`residual + dropout(x)`. The mask must be drawn outside a graph, and have `p < 1`."""
    return _DropoutAdd.apply(x, residual, dropout)


class _DropoutAdd(torch.autograd.Function):
    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext, x: torch.Tensor, residual: torch.Tensor | None, dropout: RowDropout
    ) -> torch.Tensor:
        ctx.mask, positions, ctx.length = dropout
        ctx.dtype = x.dtype
        ctx.save_for_backward(positions)
        return _drop(x, x.dtype, residual, dropout)

    @staticmethod
    @once_differentiable
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (positions,) = ctx.saved_tensors
        grad_x = _drop(grad, ctx.dtype, None, RowDropout(ctx.mask, positions, ctx.length))
        return grad_x, grad if ctx.needs_input_grad[1] else None, None


def _drop(
    x: torch.Tensor, dtype: torch.dtype, residual: torch.Tensor | None, dropout: RowDropout
) -> torch.Tensor:
    """`residual + dropout(x.to(dtype))`."""
    mask, positions, length = dropout
    held, batch, columns = x.shape
    y = x.new_empty(
        x.shape, dtype=dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    )
    height, width = block_shape(columns, _BLOCK)
    across = ceil_div(columns, width)
    # The generator's state at the microbatch's first element, so that the kernel needs neither the
    # key nor the first sample.
    origin = signed(int(mask.key) + int(mask.first_sample) * length * columns * GAMMA)
    tensors = (
        x.contiguous(),
        None if residual is None else residual.contiguous(),
        y,
        positions.contiguous(),
    )
    sizes = held * batch, batch, length, columns, across
    arguments = (
        origin,
        *tensors,
        mask.threshold,
        1 / (1 - mask.p),
        *sizes,
        TYPES[dtype],
        height,
        width,
    )
    launch(_dropout_add, ceil_div(held * batch, height) * across, x.device, *arguments, varying=1)
    return y


@triton.jit(do_not_specialize=["origin", "threshold", "rows", "batch", "length"])
def _dropout_add(
    origin: tl.int64,
    x,
    residual,
    y,
    positions,
    threshold: tl.int64,
    scale,
    rows,
    batch,
    length,
    columns,
    across,
    DTYPE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)

    position = per_row(positions, row // batch, rows // batch)
    index = (row % batch * length + position) * columns + column
    state = index.to(tl.uint64) * _GAMMA + origin.to(tl.int64).to(tl.uint64)
    state = (state ^ (state >> _SHIFT_1)) * _MULTIPLIER_1
    state = (state ^ (state >> _SHIFT_2)) * _MULTIPLIER_2
    keep = (state.to(tl.int64) >= threshold).to(tl.float32)

    at = row * columns + column
    # The mask is multiplied in, so that a dropped NaN stays visible.
    values = rounded(rounded(load(x + at, inside), DTYPE) * keep * scale, DTYPE)
    if residual is not None:
        values += load(residual + at, inside)
    store(y + at, values, inside)
