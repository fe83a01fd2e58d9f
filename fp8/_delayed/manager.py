"""`Fp8Manager`: delayed scaling with one all-reduce a step, in which each layer has a slot."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from parallel_state import ArgumentError, NotInitializedError, ParallelContext, StateError, current
from parallel_state._peers import Peers, collective_device

from .._recipes import AnyRecipe, DelayedScaling, as_recipe
from .amax_reduction import Group, amax_group, check_is_group, reduce_max, runs_alone
from .registry import process_registry
from .scaling import NOT_RUN, ScalingTable
from .state import COLUMNS_PER_PRODUCT, Fp8Meta, fp8_layers

_UPDATE = "Fp8Manager.update()"
_NO_LAYERS = (
    "The model of this Fp8Manager has no layer that can run in FP8, so nothing would. Replace each "
    "torch.nn.Linear by a layers.Linear of the same sizes, which loads its state dict, or build "
    "the model from layers.LayerNormLinear, LayerNormMLP or TransformerLayer."
)


def is_managed(recipe: AnyRecipe) -> bool:
    """Whether some manager in this process uses `recipe`."""
    return any(manager.recipe == recipe for manager in list(process_registry.managers))


class _AmaxSlot(NamedTuple):
    """One layer's columns in the all-reduce of the amaxes."""

    path: str
    expert_index: int  # -1 for a dense layer
    columns: int

    @classmethod
    def of(cls, path: str, meta: Fp8Meta) -> "_AmaxSlot":
        expert_index = -1 if meta.expert_index is None else meta.expert_index
        return cls(path, expert_index, meta.products * sum(COLUMNS_PER_PRODUCT.values()))


class _StageLayerCheck:
    """Tells the other pipeline stages, through the store, whether this one has FP8 layers.

    One stage may rightly have none, and the others need not make a manager at the same point, or at
    all. So stages do not wait for each other here: each sets a key.
    """

    def __init__(self, context: ParallelContext, has_layers: bool) -> None:
        self._context = context
        self._has_layers = has_layers
        name = process_registry.new_identity("Fp8Manager()", context)
        self._keys = [f"{name} on stage {stage}" for stage in range(context.layout.pp)]
        own = self._keys[context.layout.index(context.rank, "pp")]
        with suppress(NotInitializedError, dist.DistError):  # an offline context has no store
            context.group("pp").get_group_store().set(own, "layers" if has_layers else "none")

    def require_layers(self) -> None:
        """Raise if no stage has FP8 layers. Only after a step has every stage made its manager."""
        if self._has_layers:
            return
        answers = []
        with suppress(NotInitializedError, dist.DistError):
            store = self._context.group("pp").get_group_store()
            if store.check(self._keys):
                answers = store.multi_get(self._keys)
        if set(answers) == {b"none"}:
            raise ArgumentError(_NO_LAYERS)


class Fp8Manager:
    """Updates a model's delayed scales once per optimiser step.

    Scales then stay fixed over a step's microbatches, ranks may run different layers, and the host
    never waits for the device. Every rank of the amax group makes a manager. The model is managed
    for as long as this object lives.

    A layer that is tied across pipeline stages has one state, and needs a manager on each of them.
    `Pipeline.step` and `GradientSync.finish` share its amaxes in one more all-reduce, so call
    `update` after those.

    Example:
        manager = fp8.Fp8Manager(model, fp8.DelayedScaling())
        with fp8.autocast(recipe=manager.recipe):
            loss = model(x).sum()
        loss.backward()
        if not manager.update():
            optimizer.step()

    Args:
        model: A module, a DDP or FSDP2 wrapper, or a list of pipeline chunks. On some stage it must
            have a layer of ours that can run in FP8. With stages, the first `update` checks that.
        recipe: A `DelayedScaling`, ours or Transformer Engine's.
        amax_reduction_group: The ranks that share amaxes. By default as for `autocast`.

    Attributes:
        recipe: The recipe, to pass to `autocast`.
        overflowed: What the last `update` returned.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        recipe: object,
        *,
        amax_reduction_group: dist.ProcessGroup | None = None,
    ) -> None:
        recipe = as_recipe(recipe)
        if not isinstance(recipe, DelayedScaling):
            raise ArgumentError(
                f"{type(recipe).__name__} has no state to manage. Pass a DelayedScaling, or use "
                "this recipe with autocast() alone."
            )
        check_is_group(amax_reduction_group)
        self.recipe: DelayedScaling = recipe
        found = fp8_layers(model)
        self._metas: list[Fp8Meta] = [module.fp8_meta for module in found.values()]
        contexts = {meta.coordinates.context for meta in self._metas}
        if len(contexts) > 1:
            raise ArgumentError(
                f"The model's layers belong to {len(contexts)} contexts. Make a manager for each."
            )
        self._context = next(iter(contexts), None)
        self._is_alone = runs_alone(*(meta.coordinates for meta in self._metas))
        self._given_group = amax_reduction_group
        self._axes = {"cp", *(meta.axis for meta in self._metas)}
        self._stage_check: _StageLayerCheck | None = None  # until the first update
        self._slots, self._width = self._agree_on_slots(list(found))
        for meta, module in zip(self._metas, found.values(), strict=True):
            meta.prepare(recipe.amax_history_len, module._device)
        self.overflowed = torch.tensor(False, device="cpu")
        self._register()

    @torch.no_grad()
    def update(self) -> torch.Tensor:
        """Update forward and backward scales, by one all-reduce of the amaxes since last time.

        Every rank of the amax group calls this.

        Returns:
            A boolean tensor on the model's device, which is true if any rank of the group met a
            NaN or an infinity. Those amaxes are dropped, and the caller should skip the step.
        """
        if self._stage_check is not None:
            self._stage_check.require_layers()
            self._stage_check = None
        table = self._current_table()
        group = self._group()
        if table is None:
            amax = torch.empty(0, device="cpu" if group is None else collective_device(group))
        else:
            amax = table.collect()
        if self.recipe.reduce_amax:
            self._slots = self._slots.to(amax.device, non_blocking=True)
            own = amax.new_full((self._width,), NOT_RUN).index_copy_(0, self._slots, amax)
            everyones = reduce_max(own, group, _UPDATE)
            amax = everyones[self._slots]
            self.overflowed = everyones.isinf().any()
        else:
            self.overflowed = reduce_max(amax.isinf().any().float(), group, _UPDATE) > 0
        self._require_shared_amaxes()
        if table is not None:
            table.advance(amax, self.recipe)
        for meta in self._metas:
            meta.scale_updates += 1
        return self.overflowed

    def attach(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Call `update` after each step of an optimiser, and leave its result in `overflowed`.

        The step has been taken by then. To skip one that overflows, call `update` yourself.

        Args:
            optimizer: The optimiser that trains the model.

        Returns:
            A handle whose `remove()` undoes this.
        """

        def after_step(*_: object) -> None:
            self.update()

        return optimizer.register_step_post_hook(after_step)

    def _group(self) -> Group:
        return amax_group(self._context, self._given_group, self._axes, is_alone=self._is_alone)

    def _require_shared_amaxes(self) -> None:
        for meta in self._metas:
            if meta.has_unshared_amaxes:
                raise StateError(
                    f"Layer {meta.name} is tied across pipeline stages, and its copies have not "
                    "shared their amaxes yet, so their scales would differ. Call update() after "
                    "Pipeline.step() or GradientSync.finish(), also when you calibrate."
                )

    def _agree_on_slots(self, paths: list[str]) -> tuple[torch.Tensor, int]:
        """Give a slot to every layer of any rank in the group, as ranks hold different experts.

        Returns where each of this rank's columns lies in the all-reduce, and the width of that.
        """
        mine = [_AmaxSlot.of(path, meta) for path, meta in zip(paths, self._metas, strict=True)]
        group = self._group()
        peers = Peers.of(group)
        peers.agree("Fp8Manager()")
        recipes, by_rank = zip(*peers.all_gather((_settings_of(self.recipe), mine)), strict=True)
        peers.require_equal("Fp8Manager()", recipes, "Pass the same recipe on every rank.")

        everyones = {_AmaxSlot(*fields) for slots in by_rank for fields in slots}
        starts = {}
        width = 0
        for slot in sorted(everyones):
            starts[slot] = width
            width += slot.columns
        self._check_for_layers(group, has_layers=width > 0)
        columns = [starts[slot] + column for slot in mine for column in range(slot.columns)]
        return torch.tensor(columns, dtype=torch.int64, device="cpu"), max(width, 1)

    def _check_for_layers(self, group: Group, has_layers: bool) -> None:
        """Refuse a model with no FP8 layer. `has_layers` is whether any rank of `group` has one."""
        context = self._context or current()
        if context is not None and context.layout.pp > 1:
            self._stage_check = _StageLayerCheck(context, has_layers)
        elif not has_layers:
            # A group smaller than the default may be one stage of another library's pipeline.
            default = amax_group(context, None, is_alone=self._is_alone)
            if Peers.of(group).size == Peers.of(default).size:
                raise ArgumentError(_NO_LAYERS)

    def _register(self) -> None:
        self._table: ScalingTable | None = None
        for meta in self._metas:
            meta.set_manager(self)
        process_registry.managers.add(self)
        self._current_table()

    def _current_table(self) -> ScalingTable | None:
        """The table of which the layers' states are views. It is rebuilt if the model has moved."""
        if not self._metas or (self._table is not None and self._table.is_shared()):
            return self._table
        parts = [part for meta in self._metas for part in meta.scalings_with_limits(self.recipe)]
        with torch.inference_mode(False):
            self._table = ScalingTable(parts)
        self._table.share()
        return self._table

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_table": None, "_stage_check": None}

    def __deepcopy__(self, memo: dict[int, object]) -> "Fp8Manager":
        copied = memo[id(self)] = object.__new__(type(self))
        memo[id(self._given_group)] = self._given_group  # a group cannot be copied
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._register()  # a copy made together with the model manages the model's copy


def _settings_of(recipe: DelayedScaling) -> dict[str, str]:
    """The recipe's fields as text for ranks to compare, without the addresses of functions."""
    fields = vars(recipe).items()
    return {name: "a function" if callable(value) else str(value) for name, value in fields}
