"""The cache of one layer's FP8 weights, which it has inside `cache_weights`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch

from parallel_state import StateError, _torch_private

from .cast import CastConfig, Quantized, Stack

Quantizer = Callable[[Stack, CastConfig], Quantized]


@dataclass
class _CachedWeight:
    weight: Stack
    versions: list[Hashable]  # of the weight, when it was cast
    settings: Hashable
    result: Quantized
    amax: torch.Tensor | None


class WeightCache:
    """One layer's weights in FP8, by the number of the product that uses each."""

    def __init__(self, layer_name: str) -> None:
        self._layer_name = layer_name
        self._entries: dict[int, _CachedWeight] = {}

    def cast(
        self, product: int, weight: Stack, how: CastConfig, scales: Hashable, quantize: Quantizer
    ) -> Quantized:
        """Return `quantize(weight, how)`, cast again only for another weight or other `scales`."""
        # Tensors made in inference mode cannot be saved for a backward pass.
        settings = scales, torch.is_inference_mode_enabled()
        weight = tuple(map(_parameter_of, weight))
        entry = self._entries.get(product)
        if entry is None or not all(a is b for a, b in zip(entry.weight, weight, strict=True)):
            entry = None  # a parametrization, say, makes a new weight for each call
        elif entry.versions != _versions_of(weight):
            raise StateError(
                f"A weight of layer {self._layer_name} changed inside fp8.cache_weights(), so its "
                "cached cast is stale. Leave the scope before you change it, and enter it again "
                "afterwards."
            )
        if entry is None or entry.settings != settings:
            # Later calls may need what this one does not: the backward pass's layout, and the amax.
            amax = None if how.scale is None else torch.zeros_like(how.scale)
            result = quantize(weight, replace(how, amax=amax, columnwise=True))
            entry = _CachedWeight(weight, _versions_of(weight), settings, result, amax)
            self._entries[product] = entry
        if how.amax is not None and entry.amax is not None:
            how.amax.clamp_(min=entry.amax)
        return entry.result


def _parameter_of(part: torch.Tensor) -> torch.Tensor:
    """The parameter of which `part` is a whole view, or else `part` itself.

    A layer that reroutes a weight's gradient passes a new view of the weight on each call.
    """
    base = _torch_private.base_of(part)
    if base is not None and base.shape == part.shape and base.stride() == part.stride():
        return base
    return part


def _versions_of(weight: Stack) -> list[Hashable]:
    """Each part's version counter, dtype and device. A change makes the cached cast stale."""
    return [(_torch_private.writes_to(part), part.dtype, part.device) for part in weight]
