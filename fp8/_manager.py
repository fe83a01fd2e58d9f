"""Delayed scaling with fixed slots and one all-reduce a step."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from parallel_state._collectives import all_gather_json, collective_device
from parallel_state._errors import AgreementError, ArgumentError

from ._recipes import DelayedScaling, Recipe, as_recipe
from ._reduction import Group, amax_group, reduce_max
from ._scaling import NOT_RUN, ScalingTable
from ._state import COLUMNS_PER_PRODUCT, Fp8Meta, fp8_layers

_live: "weakref.WeakSet[Fp8Manager]" = weakref.WeakSet()


def is_managed(recipe: Recipe) -> bool:
    """Whether some manager in this process uses `recipe`."""
    return any(manager.recipe == recipe for manager in list(_live))


class Fp8Manager:
    """Updates a model's delayed scales once per optimiser step.

    Every rank of the amax group makes one. Scales then hold still over a step's microbatches, ranks
    may run different layers, and nothing waits for the host. The model is managed for as long as
    this object lives.

    Args:
        model: A module, a DDP or FSDP2 wrapper, or a list of pipeline chunks.
        amax_reduction_group: By default TP x CP x DP of the layers' context.

    Attributes:
        overflowed: What the last `update` returned.
    """

    _slots: torch.Tensor  # where each local column lies in the reduced tensor

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        recipe: Any,
        *,
        amax_reduction_group: dist.ProcessGroup | None = None,
    ) -> None:
        recipe = as_recipe(recipe)
        if not isinstance(recipe, DelayedScaling):
            raise ArgumentError(
                f"{type(recipe).__name__} has no state to manage. Pass a DelayedScaling, or use "
                "this recipe with autocast() alone."
            )
        self.recipe: DelayedScaling = recipe
        found = fp8_layers(model)
        self._metas: list[Fp8Meta] = [module.fp8_meta for module in found.values()]
        contexts = {meta.placement.context for meta in self._metas}
        if len(contexts) > 1:
            raise ArgumentError(
                f"The model's layers belong to {len(contexts)} contexts. Make a manager for each."
            )
        self._context = next(iter(contexts), None)
        self._given_group = amax_reduction_group
        self._axes = {"cp", *(meta.axis for meta in self._metas)}
        self._agree_on_slots(list(found))
        for meta, module in zip(self._metas, found.values(), strict=True):
            meta.prepare(recipe.amax_history_len, next(module.parameters()).device)
        self.overflowed = torch.tensor(False, device="cpu")
        self._take_over()

    @torch.no_grad()
    def update(self) -> torch.Tensor:
        """Move both directions' scales, by one all-reduce of the amaxes since the last call.

        Returns a boolean on the model's device: whether any rank of the group met a NaN or an
        infinity. Those amaxes are dropped, and the caller should skip the step.
        """
        table, group = self._current_table(), self._group()
        if table is None:
            amax = torch.empty(0, device="cpu" if group is None else collective_device(group))
        else:
            amax = table.collect()
        if self.recipe.reduce_amax:
            slots = self._slots = self._slots.to(amax.device, non_blocking=True)
            everyones = reduce_max(
                amax.new_full((self._width,), NOT_RUN).index_copy_(0, slots, amax), group
            )
            amax, self.overflowed = everyones[slots], everyones.isinf().any()
        else:
            self.overflowed = reduce_max(amax.isinf().any().float(), group) > 0
        if table is not None:
            table.advance(amax, self.recipe)
        for meta in self._metas:
            meta.scale_updates += 1
        return self.overflowed

    def attach(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Call `update` after each of `optimizer`'s steps, until the returned handle is removed."""

        def after_step(*_: object) -> None:
            self.update()

        return optimizer.register_step_post_hook(after_step)

    def _group(self) -> Group:
        return amax_group(self._context, self._given_group, self._axes)

    def _agree_on_slots(self, paths: list[str]) -> None:
        """Give a slot to every layer on any rank of the group.

        Ranks differ in the experts that they hold.
        """
        per_product = sum(COLUMNS_PER_PRODUCT.values())
        mine = [
            (
                path,
                -1 if meta.expert_index is None else meta.expert_index,
                meta.products * per_product,
            )
            for path, meta in zip(paths, self._metas, strict=True)
        ]
        settings = {
            name: "a function" if callable(value) else str(value)
            for name, value in vars(self.recipe).items()
        }
        gathered = all_gather_json([settings, mine], self._group())
        for position, (theirs, _) in enumerate(gathered):
            if differing := [name for name in settings if theirs[name] != gathered[0][0][name]]:
                raise AgreementError(
                    f"Members 0 and {position} of the amax group have "
                    f"{differing[0]}={gathered[0][0][differing[0]]} and {theirs[differing[0]]} in "
                    "their recipes. Pass the same recipe on every rank."
                )
        starts, self._width = {}, 0
        for slot in sorted({tuple(slot) for _, slots in gathered for slot in slots}):
            starts[slot] = self._width
            self._width += slot[-1]
        self._width = max(self._width, 1)
        columns = [starts[slot] + column for slot in mine for column in range(slot[-1])]
        self._slots = torch.tensor(columns, dtype=torch.int64, device="cpu")

    def _take_over(self) -> None:
        self._table: ScalingTable | None = None
        for meta in self._metas:
            meta._manager = weakref.ref(self)
        _live.add(self)
        self._current_table()

    def _current_table(self) -> ScalingTable | None:
        """The table that the layers' state is a view of. Made again if the model has moved."""
        table = self._table
        if self._metas and (
            table is None
            or any(
                s.scale is not view
                for s, (_, view) in zip(table.scalings, table.views, strict=True)
            )
        ):
            scalings, limits = zip(
                *(part for meta in self._metas for part in meta.parts(self.recipe)), strict=True
            )
            with torch.inference_mode(False):
                table = self._table = ScalingTable(scalings, limits, scalings[0].scale.device)
            for scaling, views in zip(scalings, table.views, strict=True):
                scaling.amax_history, scaling.scale = views
        return table

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_over()  # a copy made together with the model manages the model's copy
