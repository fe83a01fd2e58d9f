"""Launching a tile kernel: the buffers and launches that a shape and a kind of cast need."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from fp8._casts import ALIGNMENT, MX_TILE, TILE_ROWS, CastConfig, CastKind, Quantized, capability
from parallel_state._torch_private import allocator, current_gpu
from parallel_state._validation import ceil_div
from parallel_state._waits import all_reduce_max_

from .conversions import TYPES
from .launching import IS_INTERPRETED, KernelLauncher, keep_plan, plans, signature_of
from .tiles import TILE_COLUMNS, Output, TilePlan

_Shape = tuple[int, int]
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # with sizes and strides

_LEAST_TILE_ROWS = 32


def produce(
    kernel: triton.JITFunction,
    inputs: tuple[object, ...],
    shape: _Shape,
    dtype: torch.dtype,
    device: torch.device,
    cast: CastConfig | None,
    warps: int = 4,
    sections: int = 1,
) -> Any:
    """The matrix that `kernel` computes from `inputs`, in `dtype` or cast.

    Args:
        warps: Of a program, unless blocks need a tile of 128 x 128, which has a number of its own.
        sections: The columns are this many equal sections, and a program writes a tile of each.
    """
    if device.index is not None and device.index != current_gpu():
        with torch.cuda.device(device):
            return produce(kernel, inputs, shape, dtype, device, cast, warps, sections)
    kind = None if cast is None else cast.kind()
    key = kernel.fn, shape, dtype, device, kind, sections, *signature_of(inputs)
    if (producer := plans.get(key)) is None:
        kind = None if kind is None else CastKind(*kind)
        producer = keep_plan(key, _Producer(kernel, shape, dtype, device, kind, warps, sections))
    return producer.uncast(inputs) if cast is None else producer.cast(inputs, cast)


def column_major_allocator(
    shape: _Shape, dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Makes column-major matrices. Columns are 16-byte aligned, to be written 16 at a time."""
    rows, columns = shape
    height = ceil_div(rows, ALIGNMENT) * ALIGNMENT
    allocate = allocator((height, columns), (1, height), dtype, device)
    return allocate if rows == height else lambda: allocate()[:rows]


class _Producer:
    """All that `produce` works out once for a kernel, a shape and a kind of cast."""

    def __init__(
        self,
        kernel: triton.JITFunction,
        shape: _Shape,
        dtype: torch.dtype,
        device: torch.device,
        cast: CastKind | None,
        warps: int,
        sections: int,
    ) -> None:
        self._device = device
        self._tile = tile = _tile_plan(dtype, device, cast)
        rows, columns = shape
        across = ceil_div(columns // sections, tile.tile_columns)
        self._sizes = rows, columns, across
        if tile.microscaling:  # the padding of swizzled scales is written too
            rows = ceil_div(rows, MX_TILE) * MX_TILE
        if tile.tile_rows == tile.tile_columns == 128:
            warps = 8 * sections  # a thread then holds 64 values
        launch = kernel, ceil_div(rows, tile.tile_rows) * across, device, warps
        self._write, self._measure = KernelLauncher(*launch), KernelLauncher(*launch)

        # Each of these makes an empty buffer.
        dtype = dtype if cast is None else cast.dtype
        self._by_rows = allocator(shape, (columns, 1), dtype, device)
        self._by_columns = column_major_allocator(shape, dtype, device)
        if cast is not None and cast.block is not None:
            self._scales = {
                block: allocator(*_scales_layout(shape, block, cast), device)
                for block in (cast.block, cast.block[::-1])
            }

    def uncast(self, inputs: tuple[object, ...]) -> torch.Tensor:
        values = self._by_rows()
        self._write(*inputs, None, None, Output(*self._sizes, values), self._tile)
        return values

    def cast(self, inputs: tuple[object, ...], cast: CastConfig) -> Quantized:
        block = cast.block
        groups = known_amax = None
        if cast.tiles is not None:
            groups = cast.tiles.group_of_tile
        if block is not None:
            scale_inv = self._scales[block]()
        elif cast.scale is not None:
            scale_inv = cast.scale.reciprocal()  # not in the kernel, where any tile may make it NaN
        else:  # the scale depends on every value, so the kernel runs once for the amax alone
            size = () if cast.tiles is None else (cast.tiles.groups,)
            known_amax = torch.zeros(size, dtype=torch.float32, device=self._device)
            out = Output(*self._sizes, groups=groups)
            self._measure(*inputs, None, known_amax, out, self._tile)
            scale_inv = torch.empty_like(all_reduce_max_(known_amax, cast.group))

        result = Quantized(self._by_rows(), scale_inv, block)
        transposed = stride = own_scales = None
        if cast.columnwise:
            transposed = self._by_columns()
            stride = transposed.stride()[1]
            if block is not None and block[0] != block[1]:
                block = block[::-1]
                own_scales = self._scales[block]()
            scales = scale_inv if own_scales is None else own_scales
            result.columnwise = Quantized(transposed, scales, block)
        transposes = transposed, stride, own_scales
        out = Output(*self._sizes, None, result.data, scale_inv, *transposes, known_amax, groups)
        self._write(*inputs, cast.scale, cast.amax, out, self._tile)
        return result


def _tile_plan(dtype: torch.dtype, device: torch.device, cast: CastKind | None) -> TilePlan:
    """Of the tiles that a cast allows, these are the quickest on an H100."""
    if cast is None:
        return TilePlan(_LEAST_TILE_ROWS, TILE_COLUMNS, TYPES[dtype])
    block_rows, block_columns = cast.block or (0, 0)
    if cast.block is None:
        rows, columns = TILE_ROWS, TILE_COLUMNS // 2  # groups have a number for each `TILE_ROWS`
    else:
        rows = max(_LEAST_TILE_ROWS, block_rows, block_columns if cast.columnwise else 0)
        columns = TILE_COLUMNS
    return TilePlan(
        tile_rows=rows,
        tile_columns=columns,
        dtype=TYPES[dtype],
        e5m2=cast.dtype == torch.float8_e5m2,
        native=not IS_INTERPRETED and capability(device) >= (9, 0),
        block_rows=block_rows,
        block_columns=block_columns,
        power_of_two=cast.power_of_two,
        microscaling=cast.microscaling,
    )


def _scales_layout(shape: _Shape, block: _Shape, cast: CastKind) -> _Layout:
    """How `write_tile` lays out the scales of such blocks."""
    if cast.microscaling and 1 in block:
        tiles = ceil_div(shape[0], MX_TILE) * ceil_div(shape[1], MX_TILE)
        return (tiles * MX_TILE**2 // max(block),), (1,), torch.float8_e8m0fnu
    sizes = ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])
    strides = (1, sizes[0]) if block[0] == 1 else (sizes[1], 1)
    return sizes, strides, torch.uint8 if cast.microscaling else torch.float32
