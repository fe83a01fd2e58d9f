"""Writing a matrix tile by tile: as it is, or in FP8 with its scales, its transpose and its amax.

A cast, a norm and an activation differ only in how they compute a tile. Each is a `tile_kernel`,
which asks `own_tile` where it is and hands the values to `write_tile`. On the host, `produce`
launches it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from fp8._casts import ALIGNMENT, CastConfig, Quantized, capability
from parallel_state._waits import waiting

from .conversions import INFINITY_BITS, TYPES, magnitude_bits, narrow, rounded, to_fp8
from .launching import IS_INTERPRETED, blocks, launch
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


def produce(
    kernel: triton.JITFunction,
    inputs: tuple[object, ...],
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
    cast: CastConfig | None,
    sections: int = 1,
) -> Any:
    """The matrix that `kernel` computes from `inputs`, in `dtype` or cast.

    Args:
        sections: The columns are this many equal sections, each with tiles of its own.
    """
    plan = _plan(dtype, device, cast)
    rows, columns = shape
    out = Output(rows, columns, sections * blocks(columns // sections, plan.tile_columns))

    def run(
        out: Output, scale: torch.Tensor | None = None, amax: torch.Tensor | None = None
    ) -> None:
        programs = blocks(rows, plan.tile_rows) * out.tiles_across
        # At most 32 values a thread, which stay in registers.
        warps = 16 if plan.tile_rows == 128 else 8
        launch(kernel, programs, device, *inputs, scale, amax, out, plan, warps=warps)

    if cast is None:
        values = torch.empty(shape, dtype=dtype, device=device)
        run(out._replace(uncast=values))
        return values

    result = _empty_result(shape, device, cast)
    if cast.block is not None:
        run(_into(result, out))
    elif cast.scale is not None:
        run(_into(result, out), cast.scale, cast.amax)
    else:  # the scale depends on every value, so the kernel runs once for the amax alone
        amax = torch.zeros((), dtype=torch.float32, device=device)
        run(out, amax=amax)
        if cast.group is not None:
            with waiting("all_reduce", cast.group):
                dist.all_reduce(amax, dist.ReduceOp.MAX, cast.group)
        run(_into(result, out)._replace(known_amax=amax))
    return result


def empty_column_major(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """An empty column-major matrix. Columns are 16-byte aligned, to be written 16 at a time."""
    rows, columns = shape
    padded_rows = blocks(rows, ALIGNMENT) * ALIGNMENT
    return torch.empty(columns, padded_rows, dtype=dtype, device=device).t()[:rows]


def _plan(dtype: torch.dtype, device: torch.device, cast: CastConfig | None) -> TilePlan:
    if cast is None:
        return TilePlan(32, TILE_COLUMNS, TYPES[dtype])
    block_rows, block_columns = cast.block or (0, 0)
    return TilePlan(
        tile_rows=max(64, block_rows, block_columns if cast.columnwise else 0),
        tile_columns=TILE_COLUMNS,
        dtype=TYPES[dtype],
        e5m2=cast.dtype == torch.float8_e5m2,
        native=not IS_INTERPRETED and capability(device) >= (9, 0),
        block_rows=block_rows,
        block_columns=block_columns,
        power_of_two=cast.power_of_two,
        microscaling=cast.microscaling,
    )


def _empty_result(shape: tuple[int, int], device: torch.device, cast: CastConfig) -> Quantized:
    def empty_scales(block: tuple[int, int] | None) -> torch.Tensor:
        dtype = torch.uint8 if cast.microscaling else torch.float32
        size = () if block is None else (blocks(shape[0], block[0]), blocks(shape[1], block[1]))
        return torch.empty(size, dtype=dtype, device=device)

    # The host writes the inverse of a delayed scale, because any program may overwrite it with NaN.
    scale_inv = empty_scales(cast.block) if cast.scale is None else cast.scale.reciprocal()
    result = Quantized(torch.empty(shape, dtype=cast.dtype, device=device), scale_inv, cast.block)
    if cast.columnwise:
        block = None if cast.block is None else (cast.block[1], cast.block[0])
        scale_inv = scale_inv if block == cast.block else empty_scales(block)
        result.columnwise = Quantized(
            empty_column_major(shape, cast.dtype, device), scale_inv, block
        )
    return result


def _into(result: Quantized, out: Output) -> Output:
    """`out`, set to write `result` as bytes: Triton refuses FP8 pointers on a GPU without FP8."""
    out = out._replace(data=result.data.view(torch.uint8), scale_inv=result.scale_inv)
    if (other := result.columnwise) is None:
        return out
    return out._replace(
        transposed=other.data.view(torch.uint8),
        transposed_stride=other.data.stride(1),
        transposed_scale_inv=None if other.block == result.block else other.scale_inv,
    )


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
    - its second: `out.known_amax` and `out.data`
    - block scaling, which `PLAN` selects: `out.data`
    """
    row, column, inside = cells(top, left, out.rows, right, PLAN)
    if out.uncast is not None:
        tl.store(out.uncast + row * out.columns + column, narrow(values, PLAN.dtype), inside)
    else:
        values = tl.where(inside, rounded(values, PLAN.dtype), 0.0)
        if PLAN.block_rows == 0:
            factor = _tensor_scale(values, scale, amax, out, PLAN)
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
    tl.store(out.transposed + column * out.transposed_stride + row, tl.trans(data), inside)


@triton.jit
def _tensor_scale(values, scale, amax, out, PLAN: tl.constexpr):
    """The per-tensor scale. It also records this tile's amax, and the inverse scale."""
    if out.known_amax is not None:
        factor, inverse = float_scale(
            tl.load(out.known_amax).to(tl.int32, bitcast=True), PLAN.e5m2, PLAN.power_of_two
        )
        tl.store(out.scale_inv, inverse, tl.program_id(0) == 0)
        return factor
    else:
        # A NaN counts as infinite.
        largest = tl.minimum(tl.max(magnitude_bits(values)), INFINITY_BITS)
        if amax is not None:
            tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")
        if scale is not None:
            tl.store(out.scale_inv, nan(), largest == INFINITY_BITS)
            return tl.load(scale)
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
    blocks_across = (out.columns - 1) // WIDTH + 1
    tl.store(scale_inv + block_row * blocks_across + block_column, inverse, inside)

    scaled = tl.reshape(by_block * factor[:, None, :, None], (PLAN.tile_rows, PLAN.tile_columns))
    return to_fp8(scaled, PLAN.e5m2, PLAN.native)
