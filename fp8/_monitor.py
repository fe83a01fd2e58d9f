"""Measuring what the casts to FP8 lose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from parallel_state import _torch_private
from parallel_state._errors import StateError

from ._cast import Quantized, Quantizer, Stack, converted, dequantize
from ._state import Fp8Meta, fp8_layers, meta_of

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


class Report(dict[str, dict[str, Reading]]):
    """Readings by layer and operand. It prints as a table."""

    def __str__(self) -> str:
        readings = {
            f"{layer} {name}": reading for layer in self for name, reading in self[layer].items()
        }
        if not readings:
            return "No layer has cast anything to FP8."
        width = max(map(len, readings))
        lines = [f"{'':{width}}  {'amax':>9}  {'scale':>9}  saturated  underflowed"]
        for label, (amax, scale, saturated, underflowed) in readings.items():
            lines.append(
                f"{label:{width}}  {amax:9.3g}  {scale:9.3g}  {saturated:9.2%}  {underflowed:11.2%}"
            )
        return "\n".join(lines)


class Monitor:
    """What `monitor` gives."""

    def __init__(self, layers: dict[str, LayerMonitor]) -> None:
        self._layers = layers

    def report(self) -> Report:
        """The casts so far, as `report[layer][operand]`.

        It waits for the device, but for no other rank.
        """
        readings = {name: layer.readings() for name, layer in self._layers.items()}
        return Report({name: found for name, found in readings.items() if found})


@contextmanager
def monitor(model: nn.Module | Iterable[nn.Module]) -> Iterator[Monitor]:
    """Measure the casts of the forward and backward passes that run inside this scope.

    It changes no result. It is slow, so use it on a step now and then; outside it, it costs
    nothing.

    Example:
        with fp8.monitor(model) as watch, fp8.autocast():
            model(x).sum().backward()
        print(watch.report())

    Args:
        model: A module, a DDP or FSDP2 wrapper, or a list of pipeline chunks. A layer is reported
            under its `name`, or under its path if it has none. Its operands are "input", "weight"
            and "gradient", which an MLP has twice, as "fc1_input" and so on.
    """
    metas: dict[str, Fp8Meta] = {}
    for path, layer in fp8_layers(model).items():
        meta = layer.fp8_meta
        if meta.monitor is not None:
            raise StateError(
                f"Layer {meta.name} is inside an fp8.monitor() already. Read that one's report."
            )
        is_numbered = meta.name.startswith("#")
        metas[path if path and (is_numbered or meta.name in metas) else meta.name] = meta
    layers = {name: LayerMonitor(meta.products) for name, meta in metas.items()}
    for name, meta in metas.items():
        meta.monitor = layers[name]
    try:
        yield Monitor(layers)
    finally:
        for meta in metas.values():
            meta.monitor = None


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
        self._tallies[key] = self._tallies[key] + tally if key in self._tallies else tally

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


def measured(
    meta: Fp8Meta, product: int, operand: str, source: Stack, cast: Quantizer, result: Quantized
) -> Quantized:
    """`result`, once the layer's monitor has compared it with its `source`."""
    parts = [part.detach() for part in source]
    block = list(result.block or ())
    scale_inv = _measure(
        meta.handle, product, operand, parts, result.data, result.scale_inv, block, cast.scale
    )
    return Quantized(result.data, scale_inv, result.block, result.columnwise)


@torch.library.custom_op(
    "parallel_state::measure_fp8_cast", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _measure(
    handle: torch.Tensor,
    product: int,
    operand: str,
    source: list[torch.Tensor],
    data: torch.Tensor,
    scale_inv: torch.Tensor,
    block: list[int],
    scale: torch.Tensor | None,
) -> torch.Tensor:
    """Opaque, so that it works in a graph too.

    It passes `scale_inv` on, so that the compiler cannot drop it.
    """
    meta = meta_of(handle)
    is_recomputed = operand != "gradient" and _torch_private.backward_pass_id() is not None
    if meta is not None and meta.monitor is not None and data.numel() and not is_recomputed:
        result = Quantized(data, scale_inv, (block[0], block[1]) if block else None)
        meta.monitor.add(
            product, operand, _tally(converted(tuple(source), torch.float32), result, scale)
        )
    return scale_inv.clone()


@_measure.register_fake
def _(
    handle: torch.Tensor,
    product: int,
    operand: str,
    source: list[torch.Tensor],
    data: torch.Tensor,
    scale_inv: torch.Tensor,
    block: list[int],
    scale: torch.Tensor | None,
) -> torch.Tensor:
    return scale_inv.clone()


def _tally(source: torch.Tensor, result: Quantized, known_scale: torch.Tensor | None) -> _Tally:
    if known_scale is not None:  # an overflow spoils the result's own scale
        result = Quantized(result.data, known_scale.reciprocal())
    magnitudes = source.abs().nan_to_num(torch.inf, torch.inf)
    stored = result.data.float().abs()
    was_clamped = (stored == torch.finfo(result.data.dtype).max) & (
        magnitudes > dequantize(result).abs() * _ROUNDING
    )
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
    row, column = position // x.shape[1], position % x.shape[1]
    return scales.take(row // x.block[0] * scales.shape[1] + column // x.block[1])
