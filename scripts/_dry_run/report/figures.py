"""The figures of a dry run, worked out from its ranks' recordings."""

from collections import Counter
from contextlib import suppress
from functools import cached_property
from graphlib import CycleError
from typing import NamedTuple

import numpy as np

from ..choice import PipelineAxis, pipeline_axes
from ..launch import DryRunOptions
from ..recording import CommandKind, RankRecording, RunResult, StepWork
from .timeline import BUBBLE, HOST, Timeline

_LAUNCHES = (CommandKind.KERNEL, CommandKind.HOST_COPY, CommandKind.NCCL_LAUNCH)
_MOST_COMMANDS = 150_000  # of all ranks together, past which one pipeline stands for the others
_HOST_BOUND_SHARE = 0.15  # of a step without its bubble, for which the GPU then waits for the host


class WorkCounts(NamedTuple):
    """The sums of a `StepWork`. A figure that is not known is None.

    Attributes:
        flops: Of matrix products and attention, recomputed ones included.
        sent_bytes: By the group's role, the largest first.
        host_seconds: The script's own CPU time on this machine.
    """

    launches: int | None
    flops: float | None
    sent_bytes: dict[str, int]
    host_seconds: float | None
    host_waits: dict[str, int]


class Figures:
    """What the screen and the JSON report both show.

    Attributes:
        axis: Where the job's pipelines lie.
        steps: The most steps that a rank has taken.
    """

    def __init__(self, options: DryRunOptions, result: RunResult) -> None:
        self._options = options
        self._result = result
        self.recordings = result.recordings
        self.steps = max((one.steps for one in self.recordings), default=0)
        axes = [pipeline_axes(one.groups, one.next_stage) for one in self.recordings[:1]]
        self.axis = next((axis for found in axes for axis in found), PipelineAxis())

    @property
    def fullest(self) -> RankRecording:
        return max(self.recordings, key=lambda one: one.memory.allocated + one.outside_bytes)

    def fullest_by_stage(self) -> dict[int, RankRecording]:
        ascending = sorted(self.recordings, key=lambda one: (one.memory.allocated, -one.rank))
        return dict(sorted({self.axis.stage_of(one.rank): one for one in ascending}.items()))

    def roles_not_compared(self) -> list[str]:
        """The kinds of group in which no two ranks have run."""
        running = set(self._result.ranks)
        shared = [
            group for one in self.recordings for group in one.used_groups if group.members[1:]
        ]
        compared = {role for role, members in shared if len(running.intersection(members)) > 1}
        return sorted({group.role for group in shared} - compared)

    def counts_of(self, work: StepWork) -> WorkCounts:
        sent: Counter[str] = Counter()
        for launch in work.launches.values():
            sent[launch.role] += launch.sent_bytes
        launches = flops = seconds = None
        if work.commands is not None:
            launches = int(np.isin(work.commands["kind"], _LAUNCHES).sum())
            if self._options.values != "none":  # the stub alone does not see attention's
                flops = float(work.commands["flops"].sum())
                seconds = float(np.ptp(work.commands["host_seconds"])) if launches else 0.0
        return WorkCounts(launches, flops, dict((+sent).most_common()), seconds, work.host_waits)

    @cached_property
    def timeline(self) -> Timeline | str:
        """The model of the last step, or why there is none."""
        if self._options.values == "none":
            return "--values none does not look at the kernels' tensors"
        works = {one.rank: one.work for one in self.recordings if one.steps == self.steps}
        logs = [work.commands for work in works.values() if work.commands is not None]
        if len(logs) < len(works):
            return "there were too many launches"
        if not any(map(len, logs)):
            return "nothing ran on the GPU"
        if sum(map(len, logs)) > _MOST_COMMANDS:
            pipeline = self.axis.pipeline_of(min(works))
            works = {rank: work for rank, work in works.items() if rank in pipeline}
        with suppress(CycleError):
            return Timeline(works, self._options.gpu, self.axis.stage_of)
        return "several threads of a rank waited for the device"

    @cached_property
    def uses(self) -> Counter[str]:
        """The seconds of the modelled step, by their use."""
        return Counter() if isinstance(self.timeline, str) else self.timeline.mean_uses()

    @property
    def is_host_bound(self) -> bool:
        return self.uses[HOST] > _HOST_BOUND_SHARE * (self.uses.total() - self.uses[BUBBLE])
