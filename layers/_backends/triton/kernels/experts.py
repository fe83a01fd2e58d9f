"""Summing the rows that a token's experts return, straight from where they lie, in slot order."""

import torch
import triton
import triton.language as tl

from parallel_state._validation import ceil_div

from ...interface import Slots
from .conversions import load, store
from .launching import block_shape, launch

_BLOCK = 1024


def sum_slots(rows: torch.Tensor, slots: Slots, weights: torch.Tensor | None) -> torch.Tensor:
    count, columns = rows.shape
    tokens, top_k = slots.row_of_slot.shape
    result = rows.new_empty(tokens, columns)
    _, width = block_shape(columns, _BLOCK)
    across = ceil_div(columns, width)
    weights = None if weights is None else weights.contiguous()
    operands = rows.contiguous(), slots.row_of_slot, weights
    sizes = count, columns, across, top_k, width
    launch(_sum_slots, tokens * across, rows.device, *operands, result, *sizes)
    return result


def sum_slots_backward(
    grad: torch.Tensor, rows: torch.Tensor, slots: Slots, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    count, columns = rows.shape
    grads = rows.new_empty(rows.shape), weights.new_empty(weights.shape)
    operands = grad.contiguous(), rows.contiguous(), slots.row_of_slot, weights.contiguous()
    sizes = count, columns, weights.shape[1], block_shape(columns, _BLOCK)[1]
    launch(_slot_gradients, weights.numel(), rows.device, *operands, *grads, *sizes)
    return grads


@triton.jit(do_not_specialize=["count"])
def _sum_slots(
    rows,
    row_of_slot,
    weights,
    result,
    count,
    columns,
    across,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
):
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(row_of_slot + token * TOP_K + choice)
        term = load(rows + row * columns + column, _inside(row, count, column, columns))
        if weights is not None:
            term *= load(weights + token * TOP_K + choice, row < count)
        total += term
    store(result + token * columns + column, total, column < columns)


@triton.jit(do_not_specialize=["count"])
def _slot_gradients(
    grad,
    rows,
    row_of_slot,
    weights,
    grad_rows,
    grad_weights,
    count,
    columns,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One slot's row's gradient, and its weight's."""
    slot = tl.program_id(0).to(tl.int64)
    row = tl.load(row_of_slot + slot)
    weight = load(weights + slot, row < count)
    products = tl.zeros((WIDTH,), tl.float32)
    chunk = tl.zeros((), tl.int64)
    while chunk * WIDTH < columns:
        column = chunk * WIDTH + tl.arange(0, WIDTH)
        inside = _inside(row, count, column, columns)
        of_token = load(grad + slot // TOP_K * columns + column, inside)
        products += of_token * load(rows + row * columns + column, inside)
        store(grad_rows + row * columns + column, of_token * weight, inside)
        chunk += 1
    store(grad_weights + slot, tl.sum(products), None)


@triton.jit
def _inside(row, count, column, columns):
    # Triton's interpreter would broadcast a scalar's comparison as integers, which 3.9 refuses.
    return (row[None] < count) & (column < columns)
