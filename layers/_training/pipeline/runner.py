"""`ScheduleRunner`: the loop that takes a rank's chunks through a pipeline schedule."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import torch

from parallel_state import _torch_private
from parallel_state._waits import profiled
from parallel_state.rng._internal import counting_calls

from ..._index import ModelIndex
from ..._modules import mask_sources
from ..._ops import WgradQueue
from .accumulation import Accumulation
from .microbatches import Microbatch
from .schedule import Pass, Schedule, Tick
from .stage import LossFn, Stage, TrainingStage
from .transfers import DynamicShapeTransfers, FixedShapeTransfers, Transfers
from .uneven import IdlePasses
from .values import copy_of


class ScheduleRunner:
    """Runs this rank's passes and transfers. Only the last stage's rank gets any results.

    Args:
        activation: A meta tensor like every stage's result. With None, a header describes each.
        is_zero_bubble: Give the weights' gradients passes of their own.
    """

    def __init__(
        self,
        index: ModelIndex,
        microbatches: int,
        activation: torch.Tensor | None,
        is_zero_bubble: bool,
    ) -> None:
        ranks = index.coordinates.sizes["pp"]
        rank = index.coordinates.ranks["pp"]
        schedule = Schedule(
            ranks, len(index.chunks), microbatches, has_backward=True, is_zero_bubble=is_zero_bubble
        )
        self._is_zero_bubble = is_zero_bubble
        self._coordinates = index.coordinates
        self._device = index.device
        self._shared_dropouts = _shared_dropouts(index)
        # The counts of those dropouts' calls are sent with each result, which takes a header.
        self._activation = None if self._shared_dropouts else activation
        self._first_chunk = index.chunks[0]
        self._idle_passes = IdlePasses(self._first_chunk, microbatches)
        self._chunks = dict(zip(schedule.stages[rank::ranks], index.chunks, strict=True))
        self._last = schedule.stages[-1]
        self._training_ticks = schedule.ticks_of(rank)
        self._forward_schedule = schedule._replace(has_backward=False)

    def train(self, microbatches: list[Microbatch], loss_fn: LossFn) -> list[torch.Tensor]:
        """Run the forward and backward passes, and return the microbatches' losses."""
        units = self._units()
        frees_units = self._frees(units)
        with ExitStack() as stack:
            if self._last > 0:
                stack.enter_context(_torch_private.keeping_copies(units, after_forward=True))
            stages = {}
            for number, chunk in self._chunks.items():
                accumulation = Accumulation(
                    chunk,
                    len(microbatches),
                    is_first_stage=number == 0,
                    has_other_stages=self._last > 0,
                    frees_units=frees_units,
                )
                stack.enter_context(accumulation.step())
                is_last = number == self._last
                delays = self._is_zero_bubble and number > 0  # no stage waits for the first
                queue = WgradQueue(is_scheduled=True) if delays else None
                stages[number] = TrainingStage(
                    chunk, loss_fn if is_last else None, accumulation, queue
                )
            with self._idle_passes.call(units if frees_units else [], trains=True):
                losses = self._run(self._training_ticks, stages, microbatches, self._idle_passes)
            for stage in stages.values():
                stage.accumulation.finish()
        return losses

    def forward(self, microbatches: list[Microbatch], loss_fn: LossFn | None) -> list[Any]:
        """Run any number of forward passes. Returns the losses, or with no `loss_fn` outputs."""
        schedule = self._forward_schedule._replace(microbatches=len(microbatches))
        ticks = schedule.ticks_of(self._coordinates.ranks["pp"])
        idle_passes = IdlePasses(self._first_chunk, len(microbatches))
        stages = {
            number: Stage(chunk, loss_fn if number == self._last else None)
            for number, chunk in self._chunks.items()
        }
        units = self._units()
        try:
            with (
                _torch_private.keeping_copies(units, after_forward=self._last > 0),
                idle_passes.call(units if self._frees(units) else [], trains=False),
            ):
                return self._run(ticks, stages, microbatches, idle_passes)
        finally:
            for unit in units:
                unit.reshard()

    def _units(self) -> list[Any]:
        chunks = self._chunks.values()
        return _torch_private.fsdp_units(module for chunk in chunks for module in chunk.modules())

    def _frees(self, units: list[Any]) -> bool:
        """Whether FSDP2 frees its units after each microbatch, and gathers them for the next.

        In a pipeline it would hold a whole chunk after each backward pass anyway, and replicas
        with different numbers of microbatches would gather in different orders.
        """
        return self._last == 0 and any(map(_torch_private.asked_to_reshard, units))

    def _run(
        self,
        ticks: list[Tick],
        stages: Mapping[int, Stage],
        microbatches: list[Microbatch],
        idle_passes: IdlePasses,
    ) -> list[Any]:
        transfers = self._new_transfers()
        results = []
        for tick in ticks:
            own = tick.own
            to_send = {}
            if own is not None:
                with profiled(str(own)):
                    idle_passes.before(own)
                    result = self._compute(own, stages[own.stage], microbatches, transfers)
                if own.next_stage > self._last:
                    results.append(copy_of(result))  # the next pass may refill it
                elif own.next_stage >= 0:
                    to_send[own] = result
            transfers.exchange(to_send, tick)
            for one in tick.weights:
                with profiled(f"weights(stage {one.stage}, microbatch {one.microbatch})"):
                    cast(TrainingStage, stages[one.stage]).compute_weight_gradients(one.microbatch)
            transfers.complete(tick.due)
        transfers.finish()
        return results

    def _new_transfers(self) -> Transfers:
        group = self._coordinates.group("pp")
        if self._activation is None:
            return DynamicShapeTransfers(group, self._device)
        return FixedShapeTransfers(group, self._device, self._activation)

    def _compute(
        self, own: Pass, stage: Stage, microbatches: list[Microbatch], transfers: Transfers
    ) -> object:
        number = own.microbatch
        if not own.is_forward:
            grads = None if own.stage == self._last else transfers.take(own.source)
            return cast(TrainingStage, stage).backward(number, grads)
        microbatch = microbatches[number]
        is_received = own.stage > 0
        x: Any = transfers.take(own.source) if is_received else microbatch.input
        if not self._shared_dropouts:
            return stage.forward(number, microbatch, x)
        x, earlier = x if is_received else (x, dict.fromkeys(self._shared_dropouts, 0))
        with counting_calls(earlier) as calls:
            result = stage.forward(number, microbatch, x)
        return result if own.stage == self._last else (result, calls)


def _shared_dropouts(index: ModelIndex) -> list[str]:
    """The names of the dropouts that several stages have. Every stage calls this.

    In one process each call draws a new mask, so a stage must continue the earlier stages' count.
    """
    mine = [
        list({one.name for _, module in modules for one in mask_sources(module) if one.p})
        for modules in map(index.modules_of, range(len(index.chunks)))
    ]
    by_rank = index.stages.all_gather(mine)
    stages = Counter(name for chunks in by_rank for names in chunks for name in names)
    return sorted(name for name, count in stages.items() if count > 1)
