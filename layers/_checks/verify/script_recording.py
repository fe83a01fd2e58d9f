"""`Recording`, what a rank keeps of a script's run, and the `ReferenceRun` of one process."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from parallel_state import Layout
from parallel_state._sharding import whole

from .compare import Quantity, compare_shard
from .routing import RouterCalls
from .step_record import ShardCopy, StepRecord


class ParameterStep(NamedTuple):
    """One optimiser step of one parameter."""

    gradient: ShardCopy | None
    update: ShardCopy
    clipped_by: float | None  # None unless clipping was seen


@dataclass(eq=False)
class ParameterHistory:
    """A rank's part of one parameter, through a run. Tensors are copies on the CPU.

    Attributes:
        names: All the names that the parameter has in its model.
        is_named: The user gave those names, so they mean this tensor on every stage.
        is_ours: The parameter is in one of our layers.
        is_parallel: The parameter is sharded, or under DDP.
        model: Its model's number, from 1, in the order of the models' first steps.
        later_steps: How many steps it has begun after those that were recorded.
        local_gradient: The norm of its first gradient, before any sum over ranks.
        has_gradient: This rank has computed a gradient, whether or not an optimiser has seen it.
        has_changed: Something other than an optimiser of this rank updates the parameter.
        counterpart: Its label in the `ReferenceRun`, if it has one there.
    """

    names: list[str]
    initial: ShardCopy
    is_frozen: bool
    is_named: bool = False
    is_ours: bool = False
    is_parallel: bool = False
    model: int = 0
    steps: list[ParameterStep] = field(default_factory=list)
    later_steps: int = 0
    local_gradient: float = 0.0
    has_gradient: bool = False
    has_changed: bool = False
    counterpart: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The whole tensor's shape."""
        return self.initial[1].global_shape


@dataclass
class Recording:
    """All that a `Recorder` has seen of a script on one rank.

    Attributes:
        layout: The layout of the first model that was trained.
        stage: This rank's place in the pipeline, or None if it has no context.
        later_steps: The most unrecorded steps of any parameter, when the last step was recorded.
        flipped_tokens: How many tokens were given the reference's experts.
        has_trainable_parameters: A module that has run has some.
        has_our_layers: There is a layer of ours with trainable parameters.
        has_ended: The script has run to its end.
        has_loose_tensors: An optimiser has tensors that are in no module, and no master copies.
        trained_by_hand: The modules that have changed, of models that no optimiser has stepped.
        waiting_optimizers: The classes of optimisers that had not stepped at an early stop.
    """

    histories: list[ParameterHistory] = field(default_factory=list)
    layout: Layout | None = None
    stage: int | None = None
    dtypes: set[torch.dtype] = field(default_factory=set)
    in_fp8: bool = False
    router_calls: RouterCalls = field(default_factory=dict)
    later_steps: int = 0
    flipped_tokens: int = 0
    scaler_updates: int = 0
    has_run_a_module: bool = False
    has_trainable_parameters: bool = False
    has_our_layers: bool = False
    has_layout: bool = False
    has_ended: bool = False
    has_loose_tensors: bool = False
    trained_by_hand: list[str] = field(default_factory=list)
    waiting_optimizers: list[str] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return max((len(history.steps) for history in self.histories), default=0)


class ReferenceRun:
    """The run without model parallelism, in whole tensors. It has several ranks if it has replicas.

    Attributes:
        histories: Each parameter's, by a label that is unique among all models.
        records: The tensors of the histories, by step.
        later_steps: The most of any rank's `Recording.later_steps`.
    """

    def __init__(self, recordings: list[Recording], tolerance: float | None) -> None:
        self.recordings = recordings
        copies: dict[tuple[int, str, int], list[ParameterHistory]] = defaultdict(list)
        self.router_calls: RouterCalls = defaultdict(list)
        for recording in recordings:
            uses: Counter[str] = Counter()
            for history in recording.histories:
                name = history.names[0]
                uses[name] += 1
                copies[history.model, name, uses[name]].append(history)
            for key, calls in recording.router_calls.items():
                self.router_calls[key] += calls
        self.histories: dict[str, ParameterHistory] = {}
        for (model, name, _), found in copies.items():
            label = f"model {model}'s {name}" if name in self.histories else name
            while label in self.histories:
                label += "'"
            self.histories[label] = _join_histories(found, label)
        steps = max(recording.steps for recording in recordings)
        self.later_steps = max(recording.later_steps for recording in recordings)
        self.records = records_of(list(self.histories.values()), steps, recordings)
        self.tolerance = self.records[0].default_tolerance if tolerance is None else tolerance

    def gradient(self, label: str | None, step: int) -> ShardCopy | None:
        return self.records[step].gradients.get(label or "") if step < len(self.records) else None

    def matches_gradient(self, gradient: ShardCopy | None, label: str | None, step: int) -> bool:
        """Whether `gradient` is its part of that parameter's in that step, within tolerance."""
        if gradient is None or label is None or (theirs := self.gradient(label, step)) is None:
            return False
        scale = self.records[step].gradient_scales[label]
        deviation = compare_shard(Quantity("gradient", label), gradient, theirs[0], scale)
        return deviation.error <= self.tolerance


def records_of(
    histories: list[ParameterHistory], steps: int, runs: Sequence[Recording] = ()
) -> list[StepRecord]:
    """Rearrange `histories` by step, under their counterparts' labels, in the dtypes of `runs`."""
    labelled = {history.counterpart: history for history in histories if history.counterpart}
    initial = {label: history.initial for label, history in labelled.items()}
    dtypes = set().union(*(run.dtypes for run in runs))
    in_fp8 = any(run.in_fp8 for run in runs)
    records = [
        StepRecord(step=step, initial=initial, dtypes=dtypes, in_fp8=in_fp8)
        for step in range(steps)
    ]
    for label, history in labelled.items():
        for record, step in zip(records, history.steps, strict=False):
            record.updates[label] = step.update
            record.clipped_by[label] = step.clipped_by
            if step.gradient is not None:
                record.gradients[label] = step.gradient
    return records


def _join_histories(copies: list[ParameterHistory], label: str) -> ParameterHistory:
    """The whole tensor's history, from those of the ranks that hold it or a part."""
    steps = []
    for number in range(max(len(history.steps) for history in copies)):
        parts = [history.steps[number] for history in copies if number < len(history.steps)]
        gradients = [part.gradient for part in parts if part.gradient is not None]
        update = _join_shards([part.update for part in parts])
        factor = next(filter(None, (part.clipped_by for part in parts)), None)
        steps.append(ParameterStep(_join_shards(gradients) if gradients else None, update, factor))
    initial = _join_shards([history.initial for history in copies])
    return replace(copies[0], initial=initial, steps=steps, counterpart=label)


def _join_shards(shards: list[ShardCopy]) -> ShardCopy:
    held, spec = shards[0]
    if held.shape == spec.global_shape and len(spec.pieces) == 1:
        return held, whole(spec.global_shape)
    tensor = held.new_zeros(spec.global_shape)
    for part, place in shards:
        for piece in place.pieces:
            tensor[piece.in_whole] = part[piece.in_local]
    return tensor, whole(spec.global_shape)
