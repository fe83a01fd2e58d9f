"""`monitor`: measuring how many values the casts to FP8 saturate or round to zero."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from parallel_state import StateError, _torch_private

from ._casts import CastConfig, CastStats, LayerMonitor, Quantized, Stack, converted, count_cast
from ._delayed import Fp8Meta, fp8_layers, meta_of


class CastReport(dict[str, dict[str, CastStats]]):
    """The statistics of the casts, by layer and then by operand. It prints as a table."""

    def __str__(self) -> str:
        rows = {f"{layer} {name}": stats for layer in self for name, stats in self[layer].items()}
        if not rows:
            return "No layer has cast anything to FP8."
        width = max(map(len, rows))
        lines = [f"{'':{width}}  {'amax':>9}  {'scale':>9}  saturated  underflowed"]
        for label, (amax, scale, saturated, underflowed) in rows.items():
            lines.append(
                f"{label:{width}}  {amax:9.3g}  {scale:9.3g}  {saturated:9.2%}  {underflowed:11.2%}"
            )
        return "\n".join(lines)


class CastMonitor:
    """The object that `monitor` yields, from which its report is read."""

    def __init__(self, layers: dict[str, LayerMonitor]) -> None:
        self._layers = layers

    def report(self) -> CastReport:
        """Return the statistics of the casts so far, as `report[layer][operand]`.

        It waits for the device, but for no other rank.
        """
        stats = {name: layer.stats() for name, layer in self._layers.items()}
        return CastReport({name: found for name, found in stats.items() if found})


@contextmanager
def monitor(model: nn.Module | Iterable[nn.Module]) -> Iterator[CastMonitor]:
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

    Yields:
        An object whose `report()` gives the casts so far, also after the scope has ended. The
        report prints as a table. `report[layer][operand]` has the largest magnitude as `amax`, its
        `scale`, and the shares of values that `saturated` and that `underflowed` to zero. The
        `amax` is infinite if a value was not finite.
    """
    metas = _by_label(model)
    for meta in metas.values():
        if meta.monitor is not None:
            raise StateError(
                f"Layer {meta.name} is inside an fp8.monitor() already. Read that one's report."
            )
    layers = {name: LayerMonitor(meta.products) for name, meta in metas.items()}
    for name, meta in metas.items():
        meta.monitor = layers[name]
    try:
        yield CastMonitor(layers)
    finally:
        for meta in metas.values():
            meta.monitor = None


def _by_label(model: nn.Module | Iterable[nn.Module]) -> dict[str, Fp8Meta]:
    """Each FP8 layer's state, under its name, or its path if the name is missing or taken."""
    metas: dict[str, Fp8Meta] = {}
    for path, layer in fp8_layers(model).items():
        meta = layer.fp8_meta
        is_numbered = meta.name.startswith("#")
        use_path = path and (is_numbered or meta.name in metas)
        label = path if use_path else meta.name
        if label in metas:  # its path is another layer's name
            label = f"{meta.name} at {path}"
        metas[label] = meta
    return metas


def measured(
    meta: Fp8Meta, product: int, operand: str, source: Stack, cast: CastConfig, result: Quantized
) -> Quantized:
    """Have the layer's monitor compare the cast `result` with its `source`, and return `result`."""
    parts = [part.detach() for part in source]
    block = list(result.block or ())
    columnwise = result.columnwise
    scales = [one.scale_inv for one in (result, columnwise) if one is not None]
    scales = _measure(scales, meta.handle, product, operand, parts, result.data, block, cast.scale)
    if columnwise is not None:
        columnwise = Quantized(columnwise.data, scales[1], columnwise.block)
    return Quantized(result.data, scales[0], result.block, columnwise)


@torch.library.custom_op(
    "parallel_state::measure_fp8_cast", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _measure(
    scale_invs: list[torch.Tensor],
    handle: torch.Tensor,
    product: int,
    operand: str,
    source: list[torch.Tensor],
    data: torch.Tensor,
    block: list[int],
    scale: torch.Tensor | None,
) -> list[torch.Tensor]:
    """Add one cast to the layer's monitor. As a custom op, it also runs in a compiled graph.

    It returns each layout's inverse scales for the products to use, so that no compiler drops it.
    """
    meta = meta_of(handle)
    is_recomputed = operand != "gradient" and _torch_private.backward_pass_id() is not None
    if meta is not None and meta.monitor is not None and data.numel() and not is_recomputed:
        result = Quantized(data, scale_invs[0], (block[0], block[1]) if block else None)
        counts = count_cast(converted(tuple(source), torch.float32), result, scale)
        meta.monitor.add(product, operand, counts)
    return [one.clone() for one in scale_invs]


@_measure.register_fake
def _(scale_invs: list[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [one.clone() for one in scale_invs]
