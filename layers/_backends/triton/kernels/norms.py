"""LayerNorm, which can write FP8, and its gradients. With no beta and no mean it is RMSNorm.

Each direction is two kernels. One sums along whole rows. The other works in tiles, as a transpose
and a sum down the columns need.
"""

import torch
import triton
import triton.language as tl

from fp8._casts import CastConfig
from parallel_state._validation import ceil_div

from ...interface import Normed, NormInputs
from .conversions import TYPES, load, per_row, store
from .launching import block_shape, launch
from .producing import produce
from .tiles import TILE_COLUMNS, Output, TilePlan, cells, own_tile, tile_kernel, write_tile

_CHUNK = 2048  # values that a program holds while it walks along its rows
_BACKWARD_TILE_ROWS = 32  # more would spill registers at odd widths


def norm(inputs: NormInputs, dtype: torch.dtype, cast: CastConfig | None) -> Normed:
    x, gamma, beta, norm = inputs
    x = x.contiguous()
    rows, columns = x.shape
    rstd = x.new_empty((rows,), dtype=torch.float32)
    mean = None if beta is None else torch.empty_like(rstd)
    _along_rows(_statistics, x, mean, rstd, float(norm.eps))
    operands = (
        x,
        mean,
        rstd,
        gamma.contiguous(),
        None if beta is None else beta.contiguous(),
        norm.zero_centered,
    )
    # With as many threads as columns, Triton would load a tile of blocks as it does gamma, singly.
    warps = 4 if cast is None or cast.block is None else 8
    return produce(_forward, operands, (rows, columns), dtype, x.device, cast, warps), mean, rstd


def norm_backward(
    grad: torch.Tensor, inputs: NormInputs, mean: torch.Tensor | None, rstd: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    x, gamma, beta, norm = inputs
    x = x.contiguous()
    rows, columns = x.shape
    # A CPU's LayerNorm keeps the statistics in the dtype of x.
    statistics = None if mean is None else mean.float(), rstd.float()
    operands = grad.contiguous(), *statistics, gamma.contiguous(), norm.zero_centered
    slope = x.new_empty(rows, dtype=torch.float32)
    shift = None if beta is None else torch.empty_like(slope)
    _along_rows(_backward_means, x, *operands, slope, shift)

    # Each row of tiles writes its own terms of the gradients of gamma and beta. Atomic additions
    # would save that memory, but their order varies.
    tiles_down = ceil_div(rows, _BACKWARD_TILE_ROWS)
    gamma_terms = slope.new_empty(tiles_down, columns)
    beta_terms = None if beta is None else torch.empty_like(gamma_terms)
    out = Output(rows, columns, ceil_div(columns, TILE_COLUMNS), uncast=torch.empty_like(x))
    plan = TilePlan(_BACKWARD_TILE_ROWS, TILE_COLUMNS, TYPES[x.dtype])
    arguments = x, *operands, slope, shift, gamma_terms, beta_terms, out, plan
    launch(_backward, tiles_down * out.tiles_across, x.device, *arguments, warps=8)
    return out.uncast, gamma_terms.sum(0), None if beta_terms is None else beta_terms.sum(0)


def _along_rows(kernel: triton.JITFunction, x: torch.Tensor, *args: object) -> None:
    rows, columns = x.shape
    height, width = block_shape(columns, _CHUNK)
    launch(kernel, ceil_div(rows, height), x.device, x, *args, rows, columns, height, width)


@triton.jit
def _statistics(x, mean, rstd, eps, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    centre = tl.zeros((HEIGHT, 1), tl.float32)
    if mean is not None:
        centre = _moment(x, row, centre, rows, columns, False, HEIGHT, WIDTH)
        tl.store(mean + row, centre, row < rows)
    variance = _moment(x, row, centre, rows, columns, True, HEIGHT, WIDTH)
    tl.store(rstd + row, tl.div_rn(1.0, tl.sqrt_rn(variance + eps)), row < rows)


@triton.jit
def _moment(
    x, row, centre, rows, columns, SQUARED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    """Each row's mean of `x - centre`, or of its square."""
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    chunk = tl.zeros((), tl.int64)
    while chunk * WIDTH < columns:
        column = chunk * WIDTH + tl.arange(0, WIDTH)[None, :]
        inside = (row < rows) & (column < columns)
        term = tl.where(inside, load(x + row * columns + column, inside) - centre, 0.0)
        total += term * term if SQUARED else term
        chunk += 1
    return tl.sum(total, 1, keep_dims=True) / columns


@tile_kernel
def _forward(
    x, mean, rstd, gamma, beta, ZERO_CENTERED: tl.constexpr, scale, amax, out, PLAN: tl.constexpr
):
    top, left = own_tile(out, PLAN)
    row, column, _ = cells(top, left, out.rows, out.columns, PLAN)
    normed = _normed(x, mean, rstd, row, column, out.rows, out.columns)
    y = normed * _gamma(gamma, column, out.columns, ZERO_CENTERED)
    if beta is not None:
        y += load(beta + column, column < out.columns)
    write_tile(y, top, left, out.columns, scale, amax, out, PLAN)


@triton.jit
def _backward_means(
    x,
    grad,
    mean,
    rstd,
    gamma,
    ZERO_CENTERED: tl.constexpr,
    slope,
    shift,
    rows,
    columns,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each row's mean of `grad * gamma * normed` as `slope`, and of `grad * gamma` as `shift`."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    slopes = tl.zeros((HEIGHT, WIDTH), tl.float32)
    shifts = tl.zeros((HEIGHT, WIDTH), tl.float32)
    chunk = tl.zeros((), tl.int64)
    while chunk * WIDTH < columns:
        column = chunk * WIDTH + tl.arange(0, WIDTH)[None, :]
        inside = (row < rows) & (column < columns)
        grad_y = load(grad + row * columns + column, inside)
        weighted = grad_y * _gamma(gamma, column, columns, ZERO_CENTERED)
        slopes += weighted * _normed(x, mean, rstd, row, column, rows, columns)
        shifts += weighted
        chunk += 1
    tl.store(slope + row, tl.sum(slopes, 1, keep_dims=True) / columns, row < rows)
    if shift is not None:
        tl.store(shift + row, tl.sum(shifts, 1, keep_dims=True) / columns, row < rows)


@triton.jit
def _backward(
    x,
    grad,
    mean,
    rstd,
    gamma,
    ZERO_CENTERED: tl.constexpr,
    slope,
    shift,
    gamma_terms,
    beta_terms,
    out,
    PLAN: tl.constexpr,
):
    top, left = own_tile(out, PLAN)
    row, column, inside = cells(top, left, out.rows, out.columns, PLAN)
    normed = _normed(x, mean, rstd, row, column, out.rows, out.columns)
    grad_y = load(grad + row * out.columns + column, inside)

    weighted = grad_y * _gamma(gamma, column, out.columns, ZERO_CENTERED)
    grad_x = weighted - normed * per_row(slope, row, out.rows)
    if shift is not None:
        grad_x -= per_row(shift, row, out.rows)
    store(out.uncast + row * out.columns + column, grad_x * per_row(rstd, row, out.rows), inside)

    term = top // PLAN.tile_rows * out.columns + column
    tl.store(gamma_terms + term, tl.sum(grad_y * normed, 0, keep_dims=True), column < out.columns)
    if beta_terms is not None:
        tl.store(beta_terms + term, tl.sum(grad_y, 0, keep_dims=True), column < out.columns)


@triton.jit
def _normed(x, mean, rstd, row, column, rows, columns):
    values = load(x + row * columns + column, (row < rows) & (column < columns))
    if mean is not None:
        values -= per_row(mean, row, rows)
    return values * per_row(rstd, row, rows)


@triton.jit
def _gamma(gamma, column, columns, ZERO_CENTERED: tl.constexpr):
    stored = load(gamma + column, column < columns)
    return stored + 1 if ZERO_CENTERED else stored
