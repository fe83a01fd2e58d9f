"""`autocast`: regions in which layers multiply in FP8. A region has a recipe, and no history."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, _torch_private

from ._delayed import (
    Fp8Meta,
    Group,
    PendingUpdate,
    ScalingState,
    amax_group,
    check_is_group,
    is_managed,
    require_same_layers,
    runs_alone,
)
from ._recipes import AnyRecipe, DelayedScaling, Float8CurrentScaling, as_recipe


class Region(NamedTuple):
    """The arguments of an `autocast` that is enabled or calibrating."""

    recipe: AnyRecipe
    casts: bool  # false when only calibrating
    calibrating: bool
    group: Group  # as the user gave it


class Scope:
    """What delayed-scaling layers have recorded since the outermost region was entered."""

    def __init__(self) -> None:
        self.update = PendingUpdate(backward=False)
        # A delayed-scaling region inside this one, in which other ranks may have amaxes to reduce.
        self.delayed: Region | None = None
        self.saw_delayed_layer = False
        self.calibrated = False
        # For `undo`: the `ran` flags, and each history with its first row, or None for zeros.
        self._had_run: dict[ScalingState, bool] = {}
        self._amaxes: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    @property
    def has_work(self) -> bool:
        """Whether `finish` may have anything to do."""
        return self.saw_delayed_layer or self.delayed is not None

    def will_record(self, meta: Fp8Meta) -> None:
        """Save a layer's present amaxes for `undo`, before the layer raises them."""
        for scaling in meta.scalings():
            if scaling in self._had_run:
                return
            self._had_run[scaling] = scaling.ran
            # One copy serves all of a manager's layers, whose histories are views of its table.
            table = _torch_private.base_of(scaling.amax_history)
            history = scaling.amax_history if table is None else table
            if id(history) not in self._amaxes:
                is_clear = table is None and not scaling.ran
                self._amaxes[id(history)] = history, None if is_clear else history[0].clone()

    def undo(self) -> None:
        """Put back the amaxes that layers had before the region, which has raised."""
        for history, amaxes in self._amaxes.values():
            history[0] = 0 if amaxes is None else amaxes
        for scaling, ran in self._had_run.items():
            scaling.ran = ran

    def finish(self) -> None:
        """Update the forward scales of the unmanaged layers that ran in the region."""
        # A reentrant checkpoint turns gradients off during a forward pass that does train.
        trains = torch.is_grad_enabled() or _torch_private.inside_autograd_function()
        if not (trains or self.calibrated):
            return
        self.update.run()
        region = self.delayed
        is_recomputed = _torch_private.backward_pass_id() is not None
        if region is None or self.saw_delayed_layer or is_recomputed:
            return
        # This rank ran no layer. It joins the comparison, or the ranks that ran one would hang.
        if not is_managed(region.recipe):
            group = amax_group(None, region.group, is_alone=runs_alone())
            require_same_layers("forward", [], group)


class _AutocastState(threading.local):
    def __init__(self) -> None:  # not class-level defaults, which some compilers take for constants
        self.region: Region | None = None
        self.scope: Scope | None = None
        self.reentered = False


thread = _AutocastState()


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: object = None,
    amax_reduction_group: dist.ProcessGroup | None = None,
) -> Iterator[None]:
    """Run this thread's forward passes in FP8, and their backward passes, also after the region.

    For its backward pass, a layer keeps FP8 copies of its input and its weight. As in Transformer
    Engine, a forward product with per-tensor scales uses the tensor cores' fast accumulation, and
    the backward products do not. A region that ends in an exception records no amaxes.

    Example:
        with fp8.autocast(recipe=fp8.Float8CurrentScaling()):
            loss = model(x).sum()
        loss.backward()

    Args:
        enabled: False turns FP8 off, also inside another region.
        calibrating: Record amaxes even in evaluation mode, and with `enabled=False` do so without
            casting.
        recipe: A recipe of this package or of Transformer Engine. By default current scaling, or
            delayed scaling when calibrating.
        amax_reduction_group: The ranks that share delayed scaling's amaxes. By default TP x CP x DP
            of each layer's context. A layer with none uses the current context's, or else the
            world, unless it is built and run inside `parallel_state.use(None)`. A group is refused
            if it omits an axis along which a layer is split, or reaches another pipeline stage.
    """
    region = _region(enabled, calibrating, recipe, amax_reduction_group)
    outer_region = thread.region
    outer_scope = thread.scope
    scope = outer_scope or Scope()
    if region is not None and getattr(region.recipe, "reduce_amax", False):
        scope.delayed = region
    thread.region = region
    thread.scope = scope
    try:
        yield
    except BaseException:
        if outer_scope is None:
            scope.undo()
        raise
    finally:
        thread.region = outer_region
        thread.scope = outer_scope
    if outer_scope is None and scope.has_work and not torch.compiler.is_compiling():
        scope.finish()


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: object = None,
    fp8_group: dist.ProcessGroup | None = None,
) -> AbstractContextManager[None]:
    """Run forward passes in FP8: `autocast`, in Transformer Engine's older spelling.

    Args:
        enabled: False turns FP8 off, as for `autocast`.
        calibrating: Record amaxes even in evaluation mode, as for `autocast`.
        fp8_recipe: The `recipe` of `autocast`.
        fp8_group: The `amax_reduction_group` of `autocast`.
    """
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


@contextmanager
def reentering(region: Region | None) -> Iterator[None]:
    """Enter `region` again for an activation recomputation, which updates no scale."""
    before = thread.region, thread.reentered
    thread.region = region
    thread.reentered = True
    try:
        yield
    finally:
        thread.region, thread.reentered = before


def _region(enabled: bool, calibrating: bool, recipe: object, group: Group) -> Region | None:
    if not isinstance(enabled, int):
        raise ArgumentError(f"enabled={enabled!r} is not True or False. Pass a recipe as recipe=.")
    if not (enabled or calibrating):
        return None
    check_is_group(group)
    if recipe is None:
        recipe = DelayedScaling() if calibrating else Float8CurrentScaling()
    recipe = as_recipe(recipe)
    if calibrating and not isinstance(recipe, DelayedScaling):
        raise ArgumentError(
            f"{type(recipe).__name__} has no state to calibrate. Calibrate with DelayedScaling."
        )
    return Region(recipe, enabled, calibrating, group)
