"""What a rank keeps of a script's run, and the reference that one process's run becomes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from parallel_state import Layout
from parallel_state._sharding import whole

from .compare import Subject, compare_shard, default_tolerance, gradient_scales
from .routing import Routings
from .trace import Record, Shard


class Step(NamedTuple):
    """One optimiser step of one parameter."""

    gradient: Shard | None
    update: Shard
    clipped_by: float | None  # None unless clipping was seen


@dataclass(eq=False)
class History:
    """A rank's part of one parameter, through a run. Tensors are copies on the CPU.

    Attributes:
        names: All that it has in its model.
        is_named: The user gave them, so they mean this tensor on every stage.
        is_ours: It is in one of our layers.
        is_parallel: It is sharded, or under DDP.
        model: Counted from 1, in the order of the models' first steps.
        later_steps: How many it has begun after those that were recorded.
        local_gradient: The norm of its first, before any sum over ranks.
        has_gradient: This rank has computed one, whether or not an optimiser has seen it.
        has_changed: Something other than an optimiser of this rank updates it.
        counterpart: Its label in the `Reference`, if it has one there.
    """

    names: list[str]
    initial: Shard
    is_frozen: bool
    is_named: bool = False
    is_ours: bool = False
    is_parallel: bool = False
    model: int = 0
    steps: list[Step] = field(default_factory=list)
    later_steps: int = 0
    local_gradient: float = 0.0
    has_gradient: bool = False
    has_changed: bool = False
    counterpart: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor."""
        return self.initial[1].global_shape


@dataclass
class Recording:
    """One rank's run.

    Attributes:
        layout: That of the first model that was trained.
        stage: This rank's in the pipeline, or None if it has no context.
        later_steps: The most of any parameter, when the last step was recorded.
        flipped: How many tokens were given the reference's experts.
        has_trainable_parameters: In the modules that have run.
        has_our_layers: With trainable parameters.
        has_ended: The script has run to its end.
        has_loose_tensors: An optimiser has tensors that are in no module, and no master copies.
        trained_by_hand: The modules that have changed, of models that no optimiser has stepped.
        waiting_optimizers: The classes of those that had not stepped when the rank was stopped.
    """

    histories: list[History] = field(default_factory=list)
    layout: Layout | None = None
    stage: int | None = None
    dtypes: set[torch.dtype] = field(default_factory=set)
    in_fp8: bool = False
    routings: dict[Hashable, Routings] = field(default_factory=dict)
    later_steps: int = 0
    flipped: int = 0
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


class Reference:
    """The run without model parallelism, in whole tensors. It has several ranks if it has replicas.

    Attributes:
        histories: By a label that is unique among all models.
        records: The same by step.
        later_steps: The most of any rank.
    """

    def __init__(self, recordings: list[Recording], tolerance: float | None) -> None:
        self.recordings = recordings
        copies: dict[tuple[int, str, int], list[History]] = defaultdict(list)
        self.routings: dict[Hashable, Routings] = defaultdict(Routings)
        for recording in recordings:
            uses: Counter[str] = Counter()
            for history in recording.histories:
                name = history.names[0]
                uses[name] += 1
                copies[history.model, name, uses[name]].append(history)
            for key, routings in recording.routings.items():
                self.routings[key].calls += routings.calls
        self.histories: dict[str, History] = {}
        for (model, name, _), found in copies.items():
            label = f"model {model}'s {name}" if name in self.histories else name
            while label in self.histories:
                label += "'"
            self.histories[label] = _joined(found, label)
        steps = max(recording.steps for recording in recordings)
        self.later_steps = max(recording.later_steps for recording in recordings)
        self.records = records_of(list(self.histories.values()), steps, recordings)
        self.tolerance = default_tolerance(self.records[0]) if tolerance is None else tolerance
        self._scales: dict[int, dict[str, float]] = {}

    def gradient(self, label: str | None, step: int) -> Shard | None:
        return self.records[step].gradients.get(label or "") if step < len(self.records) else None

    def has_gradient(self, gradient: Shard | None, label: str | None, step: int) -> bool:
        """Whether `gradient` is a part of that parameter's in that step, within the tolerance."""
        if gradient is None or label is None or (theirs := self.gradient(label, step)) is None:
            return False
        if step not in self._scales:
            self._scales[step] = gradient_scales(self.records[step])
        subject = Subject("gradient", label)
        finding = compare_shard(subject, gradient, theirs[0], self._scales[step][label])
        return finding.error <= self.tolerance


def records_of(histories: list[History], steps: int, runs: Sequence[Recording]) -> list[Record]:
    """The `histories` by step, under their counterparts' labels, in the precision of all `runs`."""
    labelled = {history.counterpart: history for history in histories if history.counterpart}
    initial = {label: history.initial for label, history in labelled.items()}
    dtypes = set().union(*(run.dtypes for run in runs))
    in_fp8 = any(run.in_fp8 for run in runs)
    records = [Record(initial=initial, dtypes=dtypes, in_fp8=in_fp8) for _ in range(steps)]
    for label, history in labelled.items():
        for record, step in zip(records, history.steps, strict=False):
            record.updates[label] = step.update
            if step.gradient is not None:
                record.gradients[label] = step.gradient
    return records


def _joined(copies: list[History], label: str) -> History:
    """The whole tensor's history, from those of the ranks that hold it or a part."""
    steps = []
    for number in range(max(len(history.steps) for history in copies)):
        parts = [history.steps[number] for history in copies if number < len(history.steps)]
        gradients = [part.gradient for part in parts if part.gradient is not None]
        update = _whole([part.update for part in parts])
        factor = next(filter(None, (part.clipped_by for part in parts)), None)
        steps.append(Step(_whole(gradients) if gradients else None, update, factor))
    initial = _whole([history.initial for history in copies])
    return replace(copies[0], initial=initial, steps=steps, counterpart=label)


def _whole(shards: list[Shard]) -> Shard:
    held, spec = shards[0]
    if held.shape == spec.global_shape and len(spec.pieces) == 1:
        return held, whole(spec.global_shape)
    tensor = held.new_zeros(spec.global_shape)
    for part, place in shards:
        for piece in place.pieces:
            tensor[piece.in_whole] = part[piece.in_local]
    return tensor, whole(spec.global_shape)
