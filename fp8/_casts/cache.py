"""One layer's cast weights, kept while `cache_weights` holds it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch

from parallel_state import StateError, _torch_private

from .cast import CastConfig, Quantized, Stack


@dataclass
class _Entry:
    weight: Stack
    state: list[Hashable]  # of the weight, when it was cast
    settings: Hashable
    result: Quantized
    amax: torch.Tensor | None


class WeightCache:
    """One layer's cast weights, by product."""

    def __init__(self, layer_name: str) -> None:
        self._layer_name = layer_name
        self._entries: dict[int, _Entry] = {}

    def cast(
        self,
        product: int,
        weight: Stack,
        how: CastConfig,
        scales: Hashable,
        quantize: Callable[[Stack, CastConfig], Quantized],
    ) -> Quantized:
        """`quantize(weight, how)`, made anew only for another weight or other `scales`."""
        # Tensors made in inference mode cannot be saved for a backward pass.
        settings = scales, torch.is_inference_mode_enabled()
        weight = tuple(map(_stored, weight))
        entry = self._entries.get(product)
        if entry is None or not all(a is b for a, b in zip(entry.weight, weight, strict=True)):
            entry = None  # a parametrization, say, makes a new weight for each call
        elif entry.state != _state_of(weight):
            raise StateError(
                f"A weight of layer {self._layer_name} changed inside fp8.cache_weights(), so its "
                "cached cast is stale. Leave the scope before you change it, and enter it again "
                "afterwards."
            )
        if entry is None or entry.settings != settings:
            # Later calls may need what this one does not: the backward pass's layout, and the amax.
            amax = None if how.scale is None else torch.zeros_like(how.scale)
            result = quantize(weight, replace(how, amax=amax, columnwise=True))
            entry = self._entries[product] = _Entry(
                weight, _state_of(weight), settings, result, amax
            )
        if how.amax is not None and entry.amax is not None:
            how.amax.clamp_(min=entry.amax)
        return entry.result


def _stored(part: torch.Tensor) -> torch.Tensor:
    """The parameter itself.

    A layer that reroutes its gradient passes a new view of it on each call.
    """
    base = _torch_private.base_of(part)
    if base is not None and base.shape == part.shape and base.stride() == part.stride():
        return base
    return part


def _state_of(weight: Stack) -> list[Hashable]:
    """A guard against stale casts, and never a key: a change raises."""
    return [(_torch_private.writes_to(part), part.dtype, part.device) for part in weight]
