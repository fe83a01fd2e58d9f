"""Counting what one layer's casts lose, while `monitor` holds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .cast import Quantized, dequantize

_OPERANDS = ("input", "weight", "gradient")
# A scale taken from the amax can put that very value an ulp beyond the range.
_ROUNDING = 1 + 2**-20


class Reading(NamedTuple):
    """One operand of one layer, over all its casts on this rank.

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
class _Tally:
    """Tensors stay on the device until someone asks for a report."""

    amax: torch.Tensor
    scale: torch.Tensor
    saturated: torch.Tensor
    underflowed: torch.Tensor
    values: int

    def __add__(self, later: _Tally) -> _Tally:
        return _Tally(
            amax=torch.maximum(self.amax, later.amax),
            scale=torch.where(later.amax >= self.amax, later.scale, self.scale),
            saturated=self.saturated + later.saturated,
            underflowed=self.underflowed + later.underflowed,
            values=self.values + later.values,
        )


class LayerMonitor:
    """One layer's tallies, by product and operand."""

    def __init__(self, products: int) -> None:
        self._products = products
        self._tallies: dict[tuple[int, int], _Tally] = {}

    def add(self, product: int, operand: str, tally: _Tally) -> None:
        key = product, _OPERANDS.index(operand)
        if key in self._tallies:
            tally = self._tallies[key] + tally
        self._tallies[key] = tally

    def readings(self) -> dict[str, Reading]:
        readings = {}
        for (product, operand), tally in sorted(self._tallies.items()):
            prefix = f"fc{product + 1}_" if self._products > 1 else ""
            readings[prefix + _OPERANDS[operand]] = Reading(
                amax=float(tally.amax),
                scale=float(tally.scale),
                saturated=int(tally.saturated) / tally.values,
                underflowed=int(tally.underflowed) / tally.values,
            )
        return readings


def tally_of(source: torch.Tensor, result: Quantized, known_scale: torch.Tensor | None) -> _Tally:
    if known_scale is not None:  # an overflow spoils the result's own scale
        result = Quantized(result.data, known_scale.reciprocal())
    magnitudes = source.abs().nan_to_num(torch.inf, torch.inf)
    stored = result.data.float().abs()
    is_at_limit = stored == torch.finfo(result.data.dtype).max
    was_clamped = is_at_limit & (magnitudes > dequantize(result).abs() * _ROUNDING)
    amax, position = magnitudes.flatten().max(0)
    return _Tally(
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
