"""Writing a matrix tile by tile: as it is, or in FP8 with its scales, its transpose and its amax.

A cast, a norm and an activation differ only in how they compute a tile. Each is a `tile_kernel`,
which asks `own_tile` where it is and hands the values to `write_tile`. On the host,
`producing.py` launches it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .conversions import INFINITY_BITS, magnitude_bits, narrow, rounded, to_fp8
from .scales import exponent_scale, float_scale, nan

TILE_COLUMNS = 128

# A layer's scales and amaxes lie side by side, and each alignment would be compiled anew.
tile_kernel = triton.jit(do_not_specialize_on_alignment=["scale", "amax"])


class Output(NamedTuple):
    """The output's size, and the buffers that a kernel writes. It skips each one that is None."""

    rows: int
    columns: int
    tiles_across: int
    uncast: Any = None  # the values in high precision
    data: torch.Tensor | None = None  # the bytes of FP8, row by row
    scale_inv: torch.Tensor | None = None
    transposed: torch.Tensor | None = None  # the bytes, column by column
    transposed_stride: int | None = None
    transposed_scale_inv: torch.Tensor | None = None  # for blocks that are not square
    known_amax: torch.Tensor | None = None  # current scaling's, from the first pass
    groups: torch.Tensor | None = None  # for each row of tiles, which scale and amax are its own


class TilePlan(NamedTuple):
    """The compile-time settings of a tile kernel: the tile's size, and how to cast it."""

    tile_rows: int
    tile_columns: int
    dtype: tl.dtype | None  # values are rounded to it before a cast, as without the fusion
    e5m2: bool = False
    native: bool = False  # whether the device converts to FP8
    block_rows: int = 0  # both are zero for per-tensor scaling
    block_columns: int = 0
    power_of_two: bool = False
    microscaling: bool = False


@triton.jit
def own_tile(out, PLAN: tl.constexpr):
    """This program's first row and first column."""
    index = tl.program_id(0)
    top = (index // out.tiles_across).to(tl.int64) * PLAN.tile_rows
    left = (index % out.tiles_across).to(tl.int64) * PLAN.tile_columns
    return top, left


@triton.jit
def cells(top, left, bottom, right, PLAN: tl.constexpr):
    """A tile's rows and columns, and which of its cells lie before `bottom` and `right`."""
    row = top + tl.arange(0, PLAN.tile_rows)[:, None]
    column = left + tl.arange(0, PLAN.tile_columns)[None, :]
    return row, column, (row < bottom) & (column < right)


@triton.jit
def write_tile(values, top, left, right, scale, amax, out, PLAN: tl.constexpr):
    """Write the float32 `values`, up to column `right`.

    What is not None selects one of five passes:
    - no cast: `out.uncast`
    - delayed scaling: `scale`, `out.data`, and `amax` if it is recorded
    - current scaling's first pass, which writes no matrix: `amax`
    - its second: `out.known_amax`, `out.data`, and `amax` if it is recorded
    - block scaling, which `PLAN` selects: `out.data`
    """
    row, column, inside = cells(top, left, out.rows, right, PLAN)
    if out.uncast is not None:
        tl.store(out.uncast + row * out.columns + column, narrow(values, PLAN.dtype), inside)
    else:
        values = tl.where(inside, rounded(values, PLAN.dtype), 0.0)
        if PLAN.block_rows == 0:
            factor = _tensor_scale(values, top, left, scale, amax, out, PLAN)
            data = to_fp8(values * factor, PLAN.e5m2, PLAN.native)
        else:
            data = _cast_blocks(
                values, top, left, out.scale_inv, out, PLAN.block_rows, PLAN.block_columns, PLAN
            )
        if out.data is not None:
            tl.store(out.data + row * out.columns + column, data, inside)
        if out.transposed_scale_inv is not None:
            data = _cast_blocks(
                values,
                top,
                left,
                out.transposed_scale_inv,
                out,
                PLAN.block_columns,
                PLAN.block_rows,
                PLAN,
            )
        if out.transposed is not None:
            write_transposed(data, top, left, right, out, PLAN)


@triton.jit
def write_transposed(data, top, left, right, out, PLAN: tl.constexpr):
    """Write a tile's transpose, padding included, or an odd height would go byte by byte."""
    column = left + tl.arange(0, PLAN.tile_columns)[:, None]
    row = top + tl.arange(0, PLAN.tile_rows)[None, :]
    inside = (column < right) & (row < out.transposed_stride)
    places = out.transposed + column * out.transposed_stride + row
    tl.store(places, tl.trans(data), inside)


@triton.jit
def _tensor_scale(values, top, left, scale, amax, out, PLAN: tl.constexpr):
    """The scale of the tile's tensor or group. It also records the amax, and the inverse scale."""
    if out.groups is not None:
        group = tl.load(out.groups + top // PLAN.tile_rows)
        is_first = left == 0
    else:
        group = 0
        is_first = tl.program_id(0) == 0
    if out.known_amax is not None:
        largest = tl.load(out.known_amax + group).to(tl.int32, bitcast=True)
        factor, inverse = float_scale(largest, PLAN.e5m2, PLAN.power_of_two)
        tl.store(out.scale_inv + group, inverse, is_first)
        if amax is not None:
            tl.atomic_max(amax.to(tl.pointer_type(tl.int32)) + group, largest, is_first, "relaxed")
        return factor
    else:
        # A NaN counts as infinite.
        largest = tl.minimum(tl.max(magnitude_bits(values)), INFINITY_BITS)
        if amax is not None:
            tl.atomic_max(amax.to(tl.pointer_type(tl.int32)) + group, largest, sem="relaxed")
        if scale is not None:
            tl.store(out.scale_inv + group, nan(), largest == INFINITY_BITS)
            return tl.load(scale + group)
        else:
            return 1.0


@triton.jit
def _cast_blocks(
    values, top, left, scale_inv, out, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PLAN: tl.constexpr
):
    """Store a scale for each block of the tile, and give the tile's bytes."""
    DOWN: tl.constexpr = PLAN.tile_rows // HEIGHT
    ACROSS: tl.constexpr = PLAN.tile_columns // WIDTH
    by_block = tl.reshape(values, (DOWN, HEIGHT, ACROSS, WIDTH))
    largest = tl.max(tl.max(magnitude_bits(by_block), 3), 1)
    if PLAN.microscaling:
        factor, inverse = exponent_scale(largest, PLAN.e5m2)
    else:
        factor, inverse = float_scale(largest, PLAN.e5m2, PLAN.power_of_two)

    block_row = top // HEIGHT + tl.arange(0, DOWN)[:, None]
    block_column = left // WIDTH + tl.arange(0, ACROSS)[None, :]
    inside = (block_row * HEIGHT < out.rows) & (block_column * WIDTH < out.columns)
    # The scales of runs lie as cuBLAS reads them.
    if PLAN.microscaling and HEIGHT == 1:
        tl.store(scale_inv + _swizzled_place(block_row, block_column, out.columns), inverse)
    elif PLAN.microscaling and WIDTH == 1:
        tl.store(scale_inv + _swizzled_place(block_column, block_row, out.rows), inverse)
    elif HEIGHT == 1:
        tl.store(scale_inv + block_column * out.rows + block_row, inverse, inside)
    else:
        blocks_across = (out.columns - 1) // WIDTH + 1
        tl.store(scale_inv + block_row * blocks_across + block_column, inverse, inside)

    scaled = tl.reshape(by_block * factor[:, None, :, None], (PLAN.tile_rows, PLAN.tile_columns))
    return to_fp8(scaled, PLAN.e5m2, PLAN.native)


@triton.jit
def _swizzled_place(run, block, length):
    """Where `fp8._casts.layouts.swizzled` puts the scale of a `block` in a `run` of that length."""
    tile = run // 128 * ((length - 1) // 128 + 1) + block // 4
    return tile * 512 + run % 32 * 16 + run % 128 // 32 * 4 + block % 4
