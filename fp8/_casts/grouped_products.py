"""FP8 products for all of a rank's experts in one launch, by torch's scaled grouped product.

Each group's rows are padded to `group_alignment`, and the groups' weights are one matrix, with each
one's rows after the last's. Torch has two kernels, for E4M3 operands and a result in bfloat16: one
for Hopper with a scale for each row, which per-tensor scales fill, and one for MXFP8 on Blackwell.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from parallel_state import _torch_private

from .block_products import capability, swizzled_scales
from .cast import TILE_ROWS, CastConfig, GroupTiles, Quantized, emulated_matmul, quantize
from .layouts import MX_BLOCK, MX_TILE
from .trial import difference, passes_trial

_E4M3 = torch.float8_e4m3fn
_E8M0 = torch.float8_e8m0fnu
_TRIAL_TOLERANCE = 0.01


class PaddedGroups(NamedTuple):
    """Groups of rows that each have a multiple of `group_alignment`, and none of which is empty."""

    ends: torch.Tensor
    tiles: GroupTiles


def group_alignment(microscaling: bool) -> int:
    """What each group's rows, and both sizes of its weight, must be a multiple of."""
    return MX_TILE if microscaling else TILE_ROWS


def has_grouped_products(device: torch.device, gradient: CastConfig) -> bool:
    """Whether `device` has them for the recipe that casts gradients so. Each kind gets a trial."""
    if gradient.microscaling:
        has_kernel = capability(device)[0] == 10 and gradient.dtype == _E4M3
    else:
        has_kernel = capability(device)[0] == 9 and gradient.block is None
    return has_kernel and passes_trial(
        ("grouped", device, gradient.dtype, gradient.microscaling),
        partial(_trial, device, gradient.dtype, gradient.microscaling),
        subject=f"The grouped FP8 product on {device}",
        fallback="Experts run one after another instead, which is right but slower.",
    )


def grouped_matmul(
    a: Quantized, weight: Quantized, groups: PaddedGroups, *, is_forward: bool
) -> torch.Tensor:
    """Each group's rows of `a` times its weight: transposed if `is_forward`, and else as it is."""
    count = groups.tiles.groups
    matrices = weight.data.unflatten(0, (count, -1))
    matrices = matrices if is_forward else matrices.mT  # [group, result's column, summed dimension]
    if weight.block is not None:
        of_weight = swizzled_scales(weight, along_rows=is_forward)
        if not is_forward:  # each row of tiles runs through all the groups
            of_weight = of_weight.view(weight.shape[1] // MX_TILE, count, -1).transpose(0, 1)
        of_a = swizzled_scales(a, along_rows=True).view(a.shape[0], -1)
        scales = of_a.view(_E8M0), of_weight.reshape(count, -1).view(_E8M0)
        matrices = _contiguous(matrices)
    elif a.data.dtype == _E4M3:
        of_weight = weight.scale_inv[:, None].expand(matrices.shape[:2]).contiguous()
        scales = groups.tiles.of_each_row(a.scale_inv).flatten(), of_weight
        matrices = _by_rows(matrices)
    else:
        factors = groups.tiles.of_each_row(a.scale_inv * weight.scale_inv)
        return _unscaled_product(a.data, matrices.mT, groups).mul_(factors)
    return _torch_private.scaled_grouped_mm(a.data, matrices.mT, scales, groups.ends, is_forward)


def grouped_weight_gradient(grad: Quantized, x: Quantized, groups: PaddedGroups) -> torch.Tensor:
    """`grad.T @ x` over each group's rows, as [group, output features, input features]."""
    if grad.data.dtype != _E4M3:
        factors = (grad.scale_inv * x.scale_inv)[:, None, None]
        return _unscaled_product(grad.data.t(), x.data, groups).mul_(factors)

    def scales_of(operand: Quantized) -> torch.Tensor:
        """One group's after another's."""
        columns = operand.shape[1]
        if operand.block is None:
            return operand.scale_inv[:, None].expand(-1, columns).flatten()
        tiles = swizzled_scales(operand, along_rows=False).view(-1, MX_TILE**2 // MX_BLOCK)
        group_of_tile = groups.tiles.group_of_tile[:: MX_TILE // TILE_ROWS]
        order = group_of_tile.repeat(columns // MX_TILE).argsort(stable=True)
        return tiles[order].view(columns, -1).view(_E8M0)

    left, right = _by_rows(grad.data.t()), _by_rows(x.data.t()).t()
    scales = scales_of(grad), scales_of(x)
    return _torch_private.scaled_grouped_mm(left, right, scales, groups.ends, False)


def _unscaled_product(a: torch.Tensor, b: torch.Tensor, groups: PaddedGroups) -> torch.Tensor:
    """No grouped FP8 kernel takes an E5M2 gradient, but bfloat16 holds both operands exactly."""
    return F.grouped_mm(a.bfloat16(), b.bfloat16(), offs=groups.ends)


def _by_rows(data: torch.Tensor) -> torch.Tensor:
    return data if data.stride(-1) == 1 else _contiguous(data)


def _contiguous(data: torch.Tensor) -> torch.Tensor:
    return data.view(torch.uint8).contiguous().view(data.dtype)


def _trial(device: torch.device, gradient_dtype: torch.dtype, microscaling: bool) -> str | None:
    """Compare all three products, on groups whose sizes and magnitudes differ, with emulation."""
    generator = torch.Generator().manual_seed(0)
    sizes, inputs, outputs = [256, 128, 384], 256, 384

    def cast(heights: list[int], columns: int, dtype: torch.dtype) -> list[Quantized]:
        """A random matrix in FP8, and then each of its groups."""
        rows = torch.tensor(heights, device="cpu")
        group_of_row = torch.arange(len(heights), device="cpu").repeat_interleave(rows)
        values = torch.randn(sum(heights), columns, generator=generator, device="cpu")
        values *= torch.rand(sum(heights), 1, generator=generator, device="cpu").mul(3).exp()
        values = (values * 4.0 ** group_of_row[:, None]).to(device)
        how = CastConfig(dtype, columnwise=True)
        if microscaling:
            how.block, how.microscaling = (1, MX_BLOCK), True
        parts = [quantize(part, how) for part in values.split(heights)]
        if not microscaling:
            how.tiles = GroupTiles(group_of_row[::TILE_ROWS].to(device), len(heights))
        return [quantize(values, how), *parts]

    def by_columns(x: Quantized) -> Quantized:
        """As the kernels that cast leave it."""
        x = x.columnwise or x
        return Quantized(_contiguous(x.data.t()).t(), x.scale_inv, x.block)

    x, *xs = cast(sizes, inputs, _E4M3)
    weight, *weights = cast([outputs] * len(sizes), inputs, _E4M3)
    grad, *grads = cast(sizes, outputs, gradient_dtype)
    ends = torch.tensor(sizes, device="cpu").cumsum(0, dtype=torch.int32)
    tiles = torch.bucketize(torch.arange(0, sum(sizes), TILE_ROWS, device="cpu"), ends, right=True)
    groups = PaddedGroups(ends.to(device), GroupTiles(tiles.to(device), len(sizes)))
    found = (
        *grouped_matmul(x, weight, groups, is_forward=True).split(sizes),
        *grouped_matmul(grad, by_columns(weight), groups, is_forward=False).split(sizes),
        *grouped_weight_gradient(by_columns(grad), by_columns(x), groups),
    )
    pairs = (
        *zip(xs, (one.t() for one in weights), strict=True),
        *zip(grads, map(by_columns, weights), strict=True),
        *zip((by_columns(one).t() for one in grads), map(by_columns, xs), strict=True),
    )
    faults = (
        difference(product, emulated_matmul(a, b, torch.float32), _TRIAL_TOLERANCE)
        for product, (a, b) in zip(found, pairs, strict=True)
    )
    return next(filter(None, faults), None)
