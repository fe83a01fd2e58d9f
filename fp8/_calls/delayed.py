"""The casts of delayed scaling, which read a layer's scales and raise its amaxes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, StateError, _torch_private
from parallel_state._waits import all_reduce_max_

from .._autocast import Region, Scope
from .._casts import CastConfig, Stack, amax_of, amax_of_stack, scale_for
from .._delayed import (
    COLUMNS_PER_PRODUCT,
    Fp8Meta,
    Group,
    PendingUpdate,
    amax_group,
    runs_alone,
    update_after_backward,
)
from .._recipes import AnyRecipe, DelayedScaling, gradient_dtype
from .stateless import FORWARD_DTYPE, Fp8Call


def column_of(product: int, operand: str) -> int:
    """The column of the "input", "weight" or "gradient" in its direction's state."""
    if operand == "gradient":
        return product * COLUMNS_PER_PRODUCT["scaling_bwd"]
    return product * COLUMNS_PER_PRODUCT["scaling_fwd"] + ("input", "weight").index(operand)


class BaseDelayedCall(Fp8Call):
    """What eager and compiled calls under delayed scaling have in common."""

    recipe: DelayedScaling

    def __init__(self, meta: Fp8Meta, recipe: AnyRecipe) -> None:
        super().__init__(meta, recipe)
        if meta.manager is not None and recipe != meta.manager.recipe:
            raise ArgumentError(
                f"autocast() has {recipe}, but the Fp8Manager of layer {meta.name} has "
                f"{meta.manager.recipe}. Pass recipe=manager.recipe."
            )

    def input(self, product: int, group: Group) -> CastConfig:
        if group is not None:
            self._require_shared_scales()
        return self._forward(column_of(product, "input"))

    def weight(self, product: int) -> CastConfig:
        return self._forward(column_of(product, "weight"))

    def _forward(self, column: int) -> CastConfig:
        raise NotImplementedError

    def _require_shared_scales(self) -> None:
        if not self.recipe.reduce_amax:
            raise ArgumentError(
                "reduce_amax=False lets ranks drift to different scales, but sequence parallelism "
                "joins their FP8 shards into one tensor. Set reduce_amax=True."
            )

    def _without_history(self, group: Group) -> CastConfig:
        """The cast of a gradient that has no amax history: its scale comes from its own values.

        A scale of 1 would round the gradients of a large batch's mean loss to zero. Under a power
        of two, a value rounds alike whichever other values its rank has.
        """
        return CastConfig(gradient_dtype(self.recipe), group=group, power_of_two=True)

    def _scale_or_own(
        self, scale: torch.Tensor, gradient: torch.Tensor, group: Group
    ) -> torch.Tensor:
        """`scale`, from the layer's `gradient_scales`, or if it is 0 one that fits `gradient`."""
        amax = all_reduce_max_(amax_of(gradient), group)
        return torch.where(scale > 0, scale, scale_for(amax, self._without_history(group)))


class DelayedCall(BaseDelayedCall):
    """The casts of one call of a layer under delayed scaling, outside a compiled graph.

    Args:
        has_tokens: False for an expert that got none, which counts as idle.
    """

    def __init__(
        self,
        meta: Fp8Meta,
        region: Region,
        scope: Scope,
        *,
        training: bool,
        has_tokens: bool,
        device: torch.device,
    ) -> None:
        super().__init__(meta, region.recipe)
        self.casts = region.casts
        self.training = training
        self._has_tokens = has_tokens
        self._managed = meta.manager is not None
        self._scale_updates = meta.scale_updates
        self._backward_update: PendingUpdate | None = None
        _check_group(meta, region.group)
        meta.prepare(self.recipe.amax_history_len, device)
        forward = meta["scaling_fwd"]
        self.forward_scales, amaxes = forward.columns()
        self._amaxes: Stack | None = None  # the forward ones, if this call records them
        scope.saw_delayed_layer = True
        self._group: Group = None
        if training or region.calibrating:
            if not self._managed:
                self._schedule_update(region, scope)
            if has_tokens:
                scope.will_record(meta)
                self._amaxes = amaxes
                forward.ran = True
            meta.has_unshared_amaxes = meta.is_tied

    def gradient(
        self, product: int, values: Callable[[], torch.Tensor], group: Group
    ) -> CastConfig:
        if not self.training:  # evaluation records no amax, so the history may not fit
            return self._without_history(group)
        if group is not None:
            self._require_shared_scales()
        cast = self.gradient_by_history(product)
        if (amax := cast.amax) is None:
            return cast
        has_history = self._meta.has_gradient_history(product)
        if has_history is None:
            scale = self._meta.gradient_scales()[column_of(product, "gradient")]
            cast.scale = self._scale_or_own(scale, values(), group)
        elif not has_history:
            cast = replace(self._without_history(group), amax=amax)
        elif group is not None:  # another rank's host may not know yet, and ask for the amax
            all_reduce_max_(torch.zeros_like(amax), group)
        return cast

    def gradient_by_history(self, product: int) -> CastConfig:
        """A gradient's cast in training, if it has a history. With no tokens it records no amax."""
        if not self._managed:
            update = self._backward_update or update_after_backward()
            update.add(self._meta, self.recipe, self._group)
        backward = self._meta["scaling_bwd"]
        backward.ran |= self._has_tokens
        scales, amaxes = backward.columns()
        column = column_of(product, "gradient")
        amax = amaxes[column] if self._has_tokens else None
        return CastConfig(gradient_dtype(self.recipe), scales[column], amax)

    def observe(self, product: int, x: torch.Tensor, weight: Stack) -> None:
        if self._amaxes is not None:
            self._amaxes[column_of(product, "input")].clamp_(min=amax_of(x))
            self._amaxes[column_of(product, "weight")].clamp_(min=amax_of_stack(weight))

    def replayed(self) -> DelayedCall:
        again = copy.copy(self)
        again._amaxes = None
        is_in_backward = _torch_private.backward_pass_id() is not None
        if is_in_backward and not self._managed and not self._backward_update:
            # A reentrant checkpoint runs a nested backward pass, but the scales must not change
            # until the outer pass ends.
            again._backward_update = update_after_backward()
        return again

    def _schedule_update(self, region: Region, scope: Scope) -> None:
        """Have an unmanaged layer's forward scales updated when the outermost region ends."""
        meta = self._meta
        if meta.is_tied:
            raise StateError(
                f"Layer {meta.name} is tied across pipeline stages. Without a manager, delayed "
                "scaling would move each copy's scales on its own. Make an fp8.Fp8Manager on every "
                "stage, or use a recipe that has no state."
            )
        if self.recipe.reduce_amax:
            context, is_alone = meta.coordinates.context, runs_alone(meta.coordinates)
            self._group = amax_group(context, region.group, (meta.axis, "cp"), is_alone=is_alone)
        scope.update.add(meta, self.recipe, self._group)
        scope.calibrated |= region.calibrating

    def _weight_scales(self) -> Hashable | None:
        # Without a manager the scales change with every microbatch, so nothing is cached.
        return self._scale_updates if self._managed else None

    def _forward(self, column: int) -> CastConfig:
        amax = None if self._amaxes is None else self._amaxes[column]
        return CastConfig(FORWARD_DTYPE, self.forward_scales[column], amax)


def _check_group(meta: Fp8Meta, group: Group) -> None:
    """Refuse a region whose amax group has other ranks than that of the layer's manager."""
    if group is None or meta.manager is None or group is (theirs := meta.manager._group()):
        return
    members = dist.get_process_group_ranks(theirs) if theirs else [dist.get_rank()]
    if dist.get_process_group_ranks(group) != members:
        raise ArgumentError(
            f"autocast() has an amax group of {group.size()} ranks, but the Fp8Manager of "
            f"layer {meta.name} reduces over another. Give the group to the manager instead."
        )
