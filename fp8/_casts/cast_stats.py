"""Counting the values that one layer's casts saturate or round to zero, inside `monitor`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .cast import Quantized, dequantize

_OPERANDS = ("input", "weight", "gradient")
# A scale taken from the amax can put that very value an ulp beyond the range.
_ROUNDING = 1 + 2**-20


class CastStats(NamedTuple):
    """What the casts of one operand of one layer have lost on this rank.

    Attributes:
        amax: The largest magnitude; infinite if a value was not finite.
        scale: What that value was multiplied by.
        saturated: The share of values that were beyond the format's range.
        underflowed: The share of values that were not zero, and became zero.
    """

    amax: float
    scale: float
    saturated: float
    underflowed: float


@dataclass
class CastCounts:
    """The running totals behind a `CastStats`. They stay on the device until a report is read."""

    amax: torch.Tensor
    scale: torch.Tensor
    saturated: torch.Tensor
    underflowed: torch.Tensor
    values: int

    def __add__(self, later: CastCounts) -> CastCounts:
        return CastCounts(
            amax=torch.maximum(self.amax, later.amax),
            scale=torch.where(later.amax >= self.amax, later.scale, self.scale),
            saturated=self.saturated + later.saturated,
            underflowed=self.underflowed + later.underflowed,
            values=self.values + later.values,
        )


class LayerMonitor:
    """One layer's `CastCounts`, by product and operand."""

    def __init__(self, products: int) -> None:
        self._products = products
        self._counts: dict[tuple[int, int], CastCounts] = {}

    def add(self, product: int, operand: str, counts: CastCounts) -> None:
        key = product, _OPERANDS.index(operand)
        if key in self._counts:
            counts = self._counts[key] + counts
        self._counts[key] = counts

    def stats(self) -> dict[str, CastStats]:
        stats = {}
        for (product, operand), counts in sorted(self._counts.items()):
            prefix = f"fc{product + 1}_" if self._products > 1 else ""
            stats[prefix + _OPERANDS[operand]] = CastStats(
                amax=float(counts.amax),
                scale=float(counts.scale),
                saturated=int(counts.saturated) / counts.values,
                underflowed=int(counts.underflowed) / counts.values,
            )
        return stats


def count_cast(
    source: torch.Tensor, result: Quantized, known_scale: torch.Tensor | None
) -> CastCounts:
    """Compare a cast's `result` with its `source`. `known_scale` is that of delayed scaling."""
    if known_scale is not None:  # after an overflow, the result's own scale is NaN
        result = Quantized(result.data, known_scale.reciprocal())
    magnitudes = source.abs().nan_to_num(torch.inf, torch.inf)
    stored = result.data.float().abs()
    is_at_limit = stored == torch.finfo(result.data.dtype).max
    was_clamped = is_at_limit & (magnitudes > dequantize(result).abs() * _ROUNDING)
    amax, position = magnitudes.flatten().max(0)
    return CastCounts(
        amax=amax,
        scale=_scale_at(result, position),
        saturated=(was_clamped | magnitudes.isinf()).sum(),
        underflowed=((stored == 0) & (magnitudes > 0)).sum(),
        values=source.numel(),
    )


def _scale_at(x: Quantized, position: torch.Tensor) -> torch.Tensor:
    """The scale of the element at `position` of the flattened matrix."""
    scales = x.float_scale_inv().reciprocal()
    if x.block is None:
        return scales
    row = position // x.shape[1]
    column = position % x.shape[1]
    return scales.take(row // x.block[0] * scales.shape[1] + column // x.block[1])
