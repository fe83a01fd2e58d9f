"""Casting each weight once for all the microbatches of a step."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from parallel_state import _torch_private
from parallel_state._dtensor import is_dtensor
from parallel_state._errors import StateError

from ._cast import Quantized, Quantizer, Stack
from ._state import Fp8Meta, fp8_layers, root_of


@contextmanager
def cache_weights(model: nn.Module | Iterable[nn.Module]) -> Iterator[None]:
    """Cast each of the model's weights to FP8 once, and use that cast until the scope ends.

    Results and amaxes are those without the cache. It holds up to two bytes for each element of a
    weight. Weights that FSDP2 manages, compiled layers, selective checkpoints and delayed scaling
    without an `Fp8Manager` cast on every call as before.

    Example:
        with fp8.cache_weights(model), fp8.autocast():
            for microbatch in microbatches:
                model(microbatch).sum().backward()
        optimizer.step()

    Args:
        model: A module, a DDP or FSDP2 wrapper, or a list of pipeline chunks. Its weights must not
            change inside the scope. As a safeguard, any optimiser's step empties the cache, and a
            layer that finds a weight changed in place raises a `StateError`. Nothing sees a write
            through `.data`.
    """
    # Outer scopes keep theirs.
    metas = [meta for meta in _cacheable(root_of(model)) if meta.weight_cache is None]

    def start_afresh(*_: object) -> None:
        for meta in metas:
            meta.weight_cache = WeightCache(meta.name)

    start_afresh()
    try:
        # Fused optimisers, and those that keep master weights, change a weight without marking it.
        with register_optimizer_step_post_hook(start_afresh):
            yield
    finally:
        for meta in metas:
            meta.weight_cache = None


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
        how: Quantizer,
        scales: Hashable,
        quantize: Callable[[Stack, Quantizer], Quantized],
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
    base = part._base
    return (
        base
        if base is not None and base.shape == part.shape and base.stride() == part.stride()
        else part
    )


def _state_of(weight: Stack) -> list[Hashable]:
    """A guard against stale casts, and never a key: a change raises."""
    return [(_torch_private.writes_to(part), part.dtype, part.device) for part in weight]


def _cacheable(root: nn.Module) -> Iterator[Fp8Meta]:
    """The layers whose weights stay in place.

    A whole copy of one that FSDP2 shards would undo the sharding.
    """
    under_fsdp: set[nn.Module] = set()
    # Slow to import, and without it nothing is sharded.
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        units = [module for module in root.modules() if isinstance(module, fsdp.FSDPModule)]
        under_fsdp = {module for unit in units for module in unit.modules()}
    for layer in fp8_layers(root).values():
        # After a forward pass alone, FSDP2 shows plain tensors. `data_parallel` keeps experts out
        # of it.
        is_gathered = layer in under_fsdp and layer.fp8_meta.expert_index is None
        if not is_gathered and not any(map(is_dtensor, layer.parameters(recurse=False))):
            yield layer.fp8_meta
