"""The layouts in memory that tensor cores need of FP8 matrices and of their scales."""

import torch
import torch.nn.functional as F

from parallel_state._validation import ceil_div

MX_BLOCK = 32  # the values that share one of MXFP8's scales
MX_TILE = 128  # its scales are swizzled in tiles for this many rows and columns of values
_ACROSS = MX_TILE // MX_BLOCK


def padded(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    """`matrix` in row-major order, padded with zero bits to those multiples."""
    rows, columns = matrix.shape
    extra_rows, extra_columns = -rows % row_multiple, -columns % column_multiple
    if not (extra_rows or extra_columns) and matrix.is_contiguous():
        return matrix
    # Torch cannot pad FP8 types.
    raw = matrix.view(torch.uint8) if matrix.dtype.itemsize == 1 else matrix
    if extra_rows or extra_columns:
        raw = F.pad(raw, (0, extra_columns, 0, extra_rows))
    return raw.contiguous().view(matrix.dtype)


def padded_column_major(
    matrix: torch.Tensor, row_multiple: int, column_multiple: int
) -> torch.Tensor:
    """Like `padded`, but in column-major order."""
    rows, columns = matrix.shape
    if rows % row_multiple or columns % column_multiple or matrix.stride() != (1, rows):
        return padded(matrix.t(), column_multiple, row_multiple).t()
    return matrix


def padded_operands(
    left: torch.Tensor, right: torch.Tensor, multiple: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A product's operands, `padded`: the left one row-major, and the right one column-major."""
    (rows, inner), columns = left.shape, right.shape[1]
    is_ragged = rows % multiple or inner % multiple or columns % multiple
    if is_ragged or left.stride() != (inner, 1) or right.stride() != (1, inner):
        return padded(left, multiple, multiple), padded_column_major(right, multiple, multiple)
    return left, right


def swizzled(exponents: torch.Tensor) -> torch.Tensor:
    """MXFP8's scales for blocks along rows, padded and flat, in the order that cuBLAS reads.

    That is tile by tile of 128 x 4, and in a tile rows 0, 32, 64, 96, 1, 33 and so on.
    """
    whole_tiles = padded(exponents, MX_TILE, _ACROSS)
    rows, columns = whole_tiles.shape
    # [row of tiles, quarter of a tile, row in that quarter, column of tiles, column in a tile]
    tiles = whole_tiles.view(rows // MX_TILE, 4, 32, columns // _ACROSS, _ACROSS)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def unswizzled(flat: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The matrix of that size from which `swizzled` makes `flat`."""
    down, across = ceil_div(rows, MX_TILE), ceil_div(columns, _ACROSS)
    tiles = flat.view(down, across, 32, 4, _ACROSS).permute(0, 3, 2, 1, 4)
    return tiles.reshape(down * MX_TILE, across * _ACROSS)[:rows, :columns]
