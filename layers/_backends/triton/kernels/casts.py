"""Casting a matrix to FP8, and transposing one that has been cast."""

import torch
import triton
import triton.language as tl

from fp8._casts import CastConfig, Quantized, Stack, as_stack
from parallel_state._validation import ceil_div

from .conversions import load
from .launching import launch
from .producing import column_major_allocator, produce
from .tiles import (
    TILE_COLUMNS,
    Output,
    TilePlan,
    cells,
    own_tile,
    tile_kernel,
    write_tile,
    write_transposed,
)


def quantize(x: torch.Tensor | Stack, cast: CastConfig) -> Quantized:
    """Cast the matrix `x` to FP8. The parts of a stack must have one dtype."""
    parts: Stack = ()
    bounds: tuple[int, ...] = (0,)
    for part in as_stack(x):
        rows, columns = part.shape
        parts += (part.contiguous(),)
        bounds += (bounds[-1] + rows,)
    return produce(_cast, (parts, bounds), (bounds[-1], columns), part.dtype, part.device, cast)


def column_major(x: Quantized) -> Quantized:
    """A copy of the FP8 matrix `x` in column-major order."""
    source = x.data.view(torch.uint8).contiguous()
    rows, columns = source.shape
    with torch.cuda.device_of(source):
        target = column_major_allocator((rows, columns), torch.uint8, source.device)()
    plan = TilePlan(128, TILE_COLUMNS, None)
    out = Output(
        rows,
        columns,
        ceil_div(columns, TILE_COLUMNS),
        transposed=target,
        transposed_stride=target.stride(1),
    )
    programs = ceil_div(rows, plan.tile_rows) * out.tiles_across
    launch(_transpose, programs, source.device, source, out, plan, warps=8)
    return Quantized(target.view(x.data.dtype), x.scale_inv, x.block)


@tile_kernel
def _cast(parts, bounds, scale, amax, out, PLAN: tl.constexpr):
    top, left = own_tile(out, PLAN)
    row, column, inside = cells(top, left, out.rows, out.columns, PLAN)
    values = load(parts[0] + row * out.columns + column, inside & (row < bounds[1]))
    for i in tl.static_range(1, len(parts)):
        is_here = inside & (row >= bounds[i]) & (row < bounds[i + 1])
        values = tl.where(
            is_here, load(parts[i] + (row - bounds[i]) * out.columns + column, is_here), values
        )
    write_tile(values, top, left, out.columns, scale, amax, out, PLAN)


@triton.jit
def _transpose(source, out, PLAN: tl.constexpr):
    top, left = own_tile(out, PLAN)
    row, column, inside = cells(top, left, out.rows, out.columns, PLAN)
    write_transposed(
        tl.load(source + row * out.columns + column, inside, other=0),
        top,
        left,
        out.columns,
        out,
        PLAN,
    )
