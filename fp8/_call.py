"""What a layer asks of FP8 for one forward pass and its backward pass."""

from __future__ import annotations

import copy

import torch
import torch.distributed as dist

from parallel_state import _torch_private
from parallel_state._errors import ArgumentError, StateError
from parallel_state._replay import replayable

from ._autocast import Region, Visit, thread
from ._cast import Quantizer, amax_of
from ._recipes import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Recipe, gradient_dtype
from ._reduction import Group, amax_group
from ._state import COLUMNS_PER_PRODUCT, Fp8Meta
from ._unmanaged import PendingUpdate, update_after_backward

_FORWARD_DTYPE = torch.float8_e4m3fn
_FORWARD_COLUMNS, _BACKWARD_COLUMNS = COLUMNS_PER_PRODUCT.values()


class Call:
    """The casts of a stateless recipe. `product` counts the layer's matrix products from 0.

    `group` is the ranks that will gather the cast shards, and so need one scale.
    """

    casts = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def input(self, product: int, group: Group) -> Quantizer:
        return self._stateless("x", _FORWARD_DTYPE, group)

    def weight(self, product: int) -> Quantizer:
        return self._stateless("w", _FORWARD_DTYPE, None)

    def gradient(self, product: int) -> Quantizer:
        """Only during the backward pass."""
        return self._stateless("grad", gradient_dtype(self.recipe), None)

    def observe(self, product: int, x: torch.Tensor, weight: torch.Tensor) -> None:
        """Note the amaxes of operands that are not cast."""

    def replayed(self) -> Call:
        return self

    def _stateless(self, role: str, dtype: torch.dtype, group: Group) -> Quantizer:
        recipe = self.recipe
        if isinstance(recipe, Float8CurrentScaling):
            return Quantizer(dtype, group=group, power_of_two=recipe.use_power_2_scales)
        if isinstance(recipe, Float8BlockScaling):
            tiled = getattr(recipe, f"{role}_block_scaling_dim") == 2
            return Quantizer(dtype, block=(128 if tiled else 1, 128), power_of_two=not recipe.use_f32_scales)
        tiled = role == "w" and getattr(recipe, "enable_2d_quantization", False)
        return Quantizer(dtype, block=(32 if tiled else 1, 32), microscaling=True)


class _DelayedCall(Call):
    """The casts of delayed scaling, with the forward scales as they were when the call began."""

    recipe: DelayedScaling

    def __init__(self, meta: Fp8Meta, region: Region, visit: Visit, training: bool, x: torch.Tensor) -> None:
        super().__init__(region.recipe)
        self.casts, self._meta, self._training = region.casts, meta, training
        self._managed = meta.manager is not None
        self._backward_update: PendingUpdate | None = None
        if self._managed:
            _check_against_manager(meta, region)
        meta.prepare(self.recipe.amax_history_len, x.device)
        forward = meta["scaling_fwd"]
        self._scale = forward.scale.clone()
        self._has_tokens = x.numel() > 0  # an expert that got none is idle
        self._amax: torch.Tensor | None = None
        visit.saw_delayed_layer = True
        if training or region.calibrating:
            self._group = None
            if not self._managed:
                if self.recipe.reduce_amax:
                    self._group = amax_group(meta.placement.context, region.group, (meta.axis, "cp"))
                visit.update.add(meta, self.recipe, self._group)
                visit.calibrated |= region.calibrating
            if self._has_tokens:
                visit.will_record(forward)
                visit.will_record(meta["scaling_bwd"])
                self._amax, forward.ran = forward.amax_history[0], True

    def input(self, product: int, group: Group) -> Quantizer:
        if group is not None and not self.recipe.reduce_amax:
            raise ArgumentError(
                "reduce_amax=False lets ranks drift to different scales, but sequence parallelism joins "
                "their FP8 shards into one tensor. Set reduce_amax=True."
            )
        return self._forward(product * _FORWARD_COLUMNS)

    def weight(self, product: int) -> Quantizer:
        return self._forward(product * _FORWARD_COLUMNS + 1)

    def gradient(self, product: int) -> Quantizer:
        backward, column, amax = self._meta["scaling_bwd"], product * _BACKWARD_COLUMNS, None
        if self._training and not self._managed:
            (self._backward_update or update_after_backward()).add(self._meta, self.recipe, self._group)
        if self._training and self._has_tokens:
            amax, backward.ran = backward.amax_history[0, column], True
        return Quantizer(gradient_dtype(self.recipe), backward.scale[column], amax)

    def observe(self, product: int, x: torch.Tensor, weight: torch.Tensor) -> None:
        if self._amax is not None:
            for column, operand in enumerate((x, weight), product * _FORWARD_COLUMNS):
                self._amax[column].clamp_(min=amax_of(operand))

    def replayed(self) -> Call:
        again = copy.copy(self)
        again._amax = None
        if not self._managed and not self._backward_update and _torch_private.backward_pass_id() is not None:
            # A reentrant checkpoint runs a pass of its own, but scales must hold until the outer one ends.
            again._backward_update = update_after_backward()
        return again

    def _forward(self, column: int) -> Quantizer:
        return Quantizer(_FORWARD_DTYPE, self._scale[column], None if self._amax is None else self._amax[column])


def begin_call(meta: Fp8Meta, training: bool, x: torch.Tensor) -> Call | None:
    """The casts for a layer's forward pass on `x`, or None for high precision."""
    region, visit = thread.region, thread.visit
    if torch.compiler.is_compiling():
        if region is not None and isinstance(region.recipe, DelayedScaling):
            return torch.compiler.disable(begin_call)(meta, training, x)  # state cannot live in a graph
        if region is not None:
            meta.used = True
            return Call(region.recipe)
        if meta.used:
            _refuse_blind_recompute(_NEVER_DROPPED)
        return None

    def first_run() -> Call | None:
        if region is None:
            return None
        meta.used = True
        if not isinstance(region.recipe, DelayedScaling):
            return Call(region.recipe)
        if visit is None:
            raise StateError("A recomputation ran an FP8 layer that its first run did not. Make the two alike.")
        return _DelayedCall(meta, region, visit, training, x)

    call, replayed = replayable(meta, first_run, matters=meta.used)
    return call.replayed() if call is not None and replayed else call


_NEVER_DROPPED = torch.zeros(1, device="cpu")  # the compiler keeps an operation that claims to write to this


@torch.library.custom_op("parallel_state::refuse_blind_recompute", mutates_args=("token",))
def _refuse_blind_recompute(token: torch.Tensor) -> None:
    """A compiled layer has no tape, so it cannot know whether the run that it repeats was in FP8."""
    if _torch_private.backward_pass_id() is not None and not thread.reentered:
        raise StateError(
            "A compiled layer that has run in FP8 is being recomputed outside its autocast region, so its "
            "gradients could be wrong. Recompute it with layers.checkpoint(), which enters the region again."
        )


def _check_against_manager(meta: Fp8Meta, region: Region) -> None:
    manager = meta.manager
    if region.recipe != manager.recipe:
        raise ArgumentError(
            f"autocast() has {region.recipe}, but the Fp8Manager of layer {meta.name} has {manager.recipe}. "
            "Pass recipe=manager.recipe."
        )
    if region.group is not None and region.group is not (theirs := manager._group()):
        members = dist.get_process_group_ranks(theirs) if theirs else [dist.get_rank()]
        if dist.get_process_group_ranks(region.group) != members:
            raise ArgumentError(
                f"autocast() has an amax group of {region.group.size()} ranks, but the Fp8Manager of layer "
                f"{meta.name} reduces over another. Give the group to the manager instead."
            )
