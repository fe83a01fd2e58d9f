"""Delayed scaling without a manager, on Transformer Engine's timing.

Forward scales move when the outermost autocast region ends, and backward scales when the backward
pass does. Only the layers that ran take part, and nothing outlives the update.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch

from parallel_state import _torch_private

from ._recipes import DelayedScaling
from ._reduction import Group, reduce_max, require_same_layers
from ._scaling import ScalingTable
from ._state import Fp8Meta


class PendingUpdate:
    """The layers whose scales in one direction are due to move."""

    def __init__(self, backward: bool) -> None:
        self._backward = backward
        self._layers: dict[Fp8Meta, tuple[DelayedScaling, Group]] = {}

    def add(self, meta: Fp8Meta, recipe: DelayedScaling, group: Group) -> None:
        self._layers[meta] = recipe, group

    @torch.no_grad()
    def run(self) -> None:
        layers, self._layers = self._layers, {}
        for group in dict.fromkeys(group for _, group in layers.values()):
            metas = sorted(
                (meta for meta in layers if layers[meta][1] is group),
                key=lambda meta: meta.identity,
            )
            require_same_layers(
                "backward" if self._backward else "forward",
                [meta.identity for meta in metas],
                group,
            )
            buckets: list[tuple[DelayedScaling, list[Fp8Meta]]] = []
            for meta in metas:
                if not buckets or buckets[-1][0] != layers[meta][0]:
                    buckets.append((layers[meta][0], []))
                buckets[-1][1].append(meta)
            for recipe, members in buckets:
                self._advance(members, recipe, group)

    def _advance(self, metas: list[Fp8Meta], recipe: DelayedScaling, group: Group) -> None:
        scalings, limits = zip(*(meta.parts(recipe)[self._backward] for meta in metas), strict=True)
        table = ScalingTable(scalings, limits, scalings[0].scale.device)
        table.advance(reduce_max(table.collect(), group), recipe)
        for scaling, (history, scale) in zip(scalings, table.views, strict=True):
            scaling.amax_history.copy_(history)
            scaling.scale.copy_(scale)


# The engine's callback holds each entry, so it goes when its pass ends or fails.
_by_pass: WeakValueDictionary[int | None, PendingUpdate] = WeakValueDictionary()


def update_after_backward() -> PendingUpdate:
    """The update that runs when the present backward pass ends."""
    pending = _by_pass.get(_torch_private.backward_pass_id())
    if pending is None:
        pending = _by_pass[_torch_private.backward_pass_id()] = PendingUpdate(backward=True)
        _torch_private.after_backward_pass(pending.run)
    return pending
