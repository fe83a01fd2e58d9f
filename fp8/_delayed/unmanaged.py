"""Delayed scaling without an `Fp8Manager`, on Transformer Engine's timing.

Forward scales are updated when the outermost autocast region ends, and backward scales when the
backward pass does. Only the layers that ran take part, and nothing outlives the update.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import torch
import torch.distributed as dist

from parallel_state import AgreementError, _torch_private
from parallel_state._peers import Peers
from parallel_state._validation import listed

from .._recipes import DelayedScaling
from .amax_reduction import Group, reduce_max
from .registry import process_registry
from .scaling import ScalingTable
from .state import Fp8Meta

_UPDATE = "The update of FP8 scales without an Fp8Manager"


class PendingUpdate:
    """An update of the forward or the backward scales, and the layers that have joined it."""

    def __init__(self, backward: bool) -> None:
        self._backward = backward
        self._layers: dict[Fp8Meta, tuple[DelayedScaling, Group]] = {}

    def add(self, meta: Fp8Meta, recipe: DelayedScaling, group: Group) -> None:
        self._layers[meta] = recipe, group

    def run(self) -> None:
        layers, self._layers = self._layers, {}
        by_group: dict[Group, list[Fp8Meta]] = defaultdict(list)
        for meta, (_, group) in layers.items():
            by_group[group].append(meta)

        direction = "backward" if self._backward else "forward"
        # Ranks may have come to the groups, and run the layers, in different orders.
        for group in sorted(by_group, key=lambda group: "" if group is None else group.group_name):
            metas = sorted(by_group[group], key=lambda meta: meta.identity)
            require_same_layers(direction, [meta.identity for meta in metas], group)
            for recipe, members in itertools.groupby(metas, key=lambda meta: layers[meta][0]):
                self._advance(list(members), recipe, group)

    @torch.no_grad()
    def _advance(self, metas: list[Fp8Meta], recipe: DelayedScaling, group: Group) -> None:
        direction = 1 if self._backward else 0
        table = ScalingTable([meta.scalings_with_limits(recipe)[direction] for meta in metas])
        table.advance(reduce_max(table.collect(), group, _UPDATE), recipe)
        table.copy_back()


def update_after_backward() -> PendingUpdate:
    """The update that runs when the present backward pass ends."""
    backward_pass = _torch_private.backward_pass_id()
    pending = process_registry.pending_updates.get(backward_pass)
    if pending is None:
        pending = PendingUpdate(backward=True)
        process_registry.pending_updates[backward_pass] = pending
        _torch_private.after_backward_pass(pending.run)
    return pending


def require_same_layers(direction: str, layers: list[str], group: Group) -> None:
    """Raise unless all of `group` is about to reduce these layers' amaxes. The host waits."""
    if group is None:
        return
    fix = "Use an fp8.Fp8Manager, which gives every layer a fixed slot."
    peers = Peers.of(group)
    try:
        with peers.step_call(_UPDATE):
            ran_the_same = peers.all_equal(repr((direction, layers)))
    except RuntimeError as error:
        who = f"\n{error}" if isinstance(error, AgreementError) else ""
        raise AgreementError(
            f"Not every rank of the amax group came to update its {direction} FP8 scales. Without "
            "a manager, all must enter the same autocast regions and run the same backward passes. "
            f"{fix}{who}"
        ) from error
    if not ran_the_same:
        shown = listed(layers, most=8)
        raise AgreementError(
            "The ranks of the amax group ran different FP8 layers, so their amaxes cannot be "
            f"matched up. The {direction} pass of rank {dist.get_rank()} ran {shown or 'none'}. "
            f"{fix}"
        )
