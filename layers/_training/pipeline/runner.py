"""The loop that takes a rank's chunks through a schedule."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import torch

from ..._state import ModelIndex
from .accumulation import Accumulation
from .microbatches import Microbatch
from .schedule import Pass, Schedule, Tick
from .stage import LossFn, Stage, TrainingStage
from .transfers import DynamicShapeTransfers, FixedShapeTransfers, Transfers


class Runner:
    """Its calls return each microbatch's result on the last stage, and nothing on other ranks.

    Args:
        activation: A meta tensor like every result. Without it, a header describes each.
    """

    def __init__(
        self,
        index: ModelIndex,
        microbatches: int,
        device: torch.device,
        activation: torch.Tensor | None,
    ) -> None:
        ranks = index.coordinates.sizes["pp"]
        rank = index.coordinates.ranks["pp"]
        schedule = Schedule(ranks, len(index.chunks), microbatches, has_backward=True)
        self._coordinates = index.coordinates
        self._device = device
        self._activation = activation
        self._chunks = dict(zip(schedule.stages[rank::ranks], index.chunks, strict=True))
        self._last = schedule.stages[-1]
        self._training_ticks = schedule.ticks_of(rank)
        self._forward_ticks = schedule._replace(has_backward=False).ticks_of(rank)

    def train(self, microbatches: list[Microbatch], loss_fn: LossFn) -> list[torch.Tensor]:
        """Forward and backward passes."""
        with ExitStack() as stack:
            stages = {}
            accumulations = []
            for number, chunk in self._chunks.items():
                accumulation = Accumulation(
                    chunk,
                    len(microbatches),
                    is_first_stage=number == 0,
                    has_other_stages=self._last > 0,
                )
                stack.enter_context(accumulation.step())
                accumulations.append(accumulation)
                is_last = number == self._last
                stages[number] = TrainingStage(chunk, loss_fn if is_last else None, accumulation)
            losses = self._run(self._training_ticks, stages, microbatches)
            for accumulation in accumulations:
                accumulation.finish()
        return [loss.detach() for loss in losses]

    def forward(self, microbatches: list[Microbatch], loss_fn: LossFn | None) -> list[Any]:
        """Forward passes alone. Without `loss_fn`, the results are the model's outputs."""
        stages = {
            number: Stage(chunk, loss_fn if number == self._last else None)
            for number, chunk in self._chunks.items()
        }
        return self._run(self._forward_ticks, stages, microbatches)

    def _run(
        self, ticks: list[Tick], stages: Mapping[int, Stage], microbatches: list[Microbatch]
    ) -> list[Any]:
        transfers = self._new_transfers()
        results = []
        for tick in ticks:
            own = tick.own
            to_send = {}
            if own is not None:
                result = self._compute(own, stages[own.stage], microbatches, transfers)
                if own.next_stage > self._last:
                    results.append(result)
                elif own.next_stage >= 0:
                    to_send[own] = result
            transfers.exchange(to_send, tick)
        transfers.finish()
        return results

    def _new_transfers(self) -> Transfers:
        group = self._coordinates.group("pp")
        if self._activation is None:
            return DynamicShapeTransfers(group, self._device)
        return FixedShapeTransfers(group, self._device, self._activation)

    def _compute(
        self, own: Pass, stage: Stage, microbatches: list[Microbatch], transfers: Transfers
    ) -> Any:
        number = own.microbatch
        if not own.is_forward:
            grads = None if own.stage == self._last else transfers.take(own.source)
            return cast(TrainingStage, stage).backward(number, grads)
        microbatch = microbatches[number]
        if own.stage == 0:
            return stage.forward(number, microbatch, microbatch.input, is_received=False)
        return stage.forward(number, microbatch, transfers.take(own.source), is_received=True)
