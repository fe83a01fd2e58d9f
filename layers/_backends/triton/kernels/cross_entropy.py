"""The two passes of the cross entropy over its logits, which never store them in float32."""

import torch
import triton
import triton.language as tl

from parallel_state._validation import ceil_div

from ...interface import CrossEntropyRows, SoftmaxSums, TensorFunction
from .conversions import load, per_row, store
from .launching import block_shape, launch

_BLOCK = 4096
_MINUS_INFINITY = tl.constexpr(float("-inf"))


def softmax_sums(logits: torch.Tensor, sums_logits: bool, largest: TensorFunction) -> SoftmaxSums:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, columns = logits.shape
    own_top = logits.new_empty(rows, dtype=torch.float32)
    exponentials = torch.empty_like(own_top)
    total = torch.empty_like(own_top) if sums_logits else None
    height, width = block_shape(columns, _BLOCK)
    arguments = logits, own_top, exponentials, total, rows, columns, logits.stride(0), height, width
    launch(_sums, ceil_div(rows, height), logits.device, *arguments, warps=8)
    top = largest(own_top.clone())
    return SoftmaxSums(
        top, exponentials * (own_top - top).exp(), None if total is None else total - columns * top
    )


def cross_entropy_gradient(
    logits: torch.Tensor, columns: int, rows: CrossEntropyRows, smoothing: float, vocab_size: int
) -> torch.Tensor:
    logits = logits.contiguous()
    result = torch.empty_like(logits)
    height, width = block_shape(logits.shape[1], _BLOCK)
    across = ceil_div(logits.shape[1], width)
    by_row = CrossEntropyRows(*(vector.contiguous() for vector in rows))
    shares = smoothing / vocab_size, 1.0 - smoothing
    arguments = logits, result, by_row, *shares, *logits.shape, columns, across, height, width
    programs = ceil_div(logits.shape[0], height) * across
    launch(_gradient, programs, logits.device, *arguments, warps=8)
    return result


@triton.jit
def _sums(
    logits,
    tops,
    exponentials,
    totals,
    rows,
    columns,
    stride,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each row's maximum and sums, in one pass that rescales the sum whenever the maximum rises."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    top = tl.full((HEIGHT, 1), _MINUS_INFINITY, tl.float32)
    exponential = tl.zeros((HEIGHT, 1), tl.float32)
    total = tl.zeros((HEIGHT, 1), tl.float32)
    chunk = tl.zeros((), tl.int64)
    while chunk * WIDTH < columns:
        column = chunk * WIDTH + tl.arange(0, WIDTH)[None, :]
        inside = (row < rows) & (column < columns)
        values = load(logits + row * stride + column, inside)
        if totals is not None:
            total += tl.sum(values, 1, keep_dims=True)
        values = tl.where(inside, values, _MINUS_INFINITY)
        new_top = tl.maximum(top, tl.max(values, 1, keep_dims=True))
        # If every logit so far is minus infinity, subtracting the maximum would give NaN.
        shift = tl.where(new_top == _MINUS_INFINITY, 0.0, new_top)
        so_far = exponential * tl.exp(top - shift)
        exponential = so_far + tl.sum(tl.exp(values - shift), 1, keep_dims=True)
        top = new_top
        chunk += 1
    tl.store(tops + row, top, row < rows)
    tl.store(exponentials + row, exponential, row < rows)
    if totals is not None:
        tl.store(totals + row, total, row < rows)


@triton.jit
def _gradient(
    logits,
    result,
    by_row,
    each_share,
    target_share,
    rows,
    columns,
    words,
    across,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    shifted = load(logits + row * columns + column, inside) - per_row(by_row.top, row, rows)
    excess = tl.exp(shifted - per_row(by_row.log_total, row, rows)) - each_share
    excess -= tl.where(column == per_row(by_row.target, row, rows), target_share, 0.0)
    excess = tl.where(column < words, excess, 0.0)
    store(result + row * columns + column, excess * per_row(by_row.grad, row, rows), inside)
