"""The pipeline schedule: which pass a rank runs when, and when results go to other ranks.

The order of a rank's passes is that of torch's `Schedule1F1B` and `ScheduleInterleaved1F1B`. Time
is cut into ticks of one pass. A result is sent at the end of its tick, and its receiver posts the
receive at the end of the same tick. So both ends of every transfer come in one order, which NCCL
needs, and no rank can wait for one that waits for it. Every rank works out all ranks' passes.

The zero-bubble schedule is ZB-H1, from "Zero Bubble Pipeline Parallelism" (Qi et al., 2023). It has
the same ticks, but backward passes leave the weights' gradients for later, and so hand the input's
on sooner. Those weight passes have no tick of their own: they are shorter than the others, and a
tick lasts as long as the longest pass among neighbours.

Torch's own `PipelineStage` is not used: it fixes its shapes, and clears FSDP2's gradients when it
evaluates.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from parallel_state import LayoutError

SCHEDULES = ("1f1b", "zero_bubble")


class Pass(NamedTuple):
    """One microbatch through one stage. Chunk `v` of rank `r` is stage `v * ranks + r`."""

    stage: int
    microbatch: int
    is_forward: bool

    def __str__(self) -> str:
        kind = "forward" if self.is_forward else "backward"
        return f"{kind}(stage {self.stage}, microbatch {self.microbatch})"

    @property
    def next_stage(self) -> int:
        """The stage that gets this pass's result."""
        return self.stage + 1 if self.is_forward else self.stage - 1

    @property
    def source(self) -> "Pass":
        """The neighbouring stage's pass whose result this one starts from."""
        return self._replace(stage=self.stage - 1 if self.is_forward else self.stage + 1)


class Tick(NamedTuple):
    """What one rank runs, sends and receives in one time slot of the schedule.

    Attributes:
        own: The pass that it runs, if it is not idle.
        arrivals: Other ranks' passes whose results it then starts to receive.
        weights: Its backward passes whose weight gradients it computes during those transfers.
        due: The passes, its own or others', whose results it sends or receives, and which their
            receivers use in the next tick.
    """

    own: Pass | None
    arrivals: list[Pass]
    weights: list[Pass]
    due: list[Pass]


class Schedule(NamedTuple):
    """The schedule of a whole pipeline. It is interleaved if ranks have several chunks."""

    ranks: int
    chunks: int
    microbatches: int
    has_backward: bool
    is_zero_bubble: bool = False

    @property
    def stages(self) -> range:
        return range(self.ranks * self.chunks)

    def ticks_of(self, rank: int) -> list[Tick]:
        """The ticks in which `rank` runs a pass, sends or receives."""
        ticks = []
        weights_after = self._weight_passes_of(rank)
        for passes, following in pairwise([*self._passes_by_tick(), []]):
            own = next((one for one in passes if self._rank_of(one.stage) == rank), None)
            arrivals = [one for one in passes if self._rank_of(one.next_stage) == rank]
            sources = [one.source for one in following if one.source.stage in self.stages]
            due = [one for one in sources if rank in self._ends_of(one)]
            if own is not None or arrivals or due:
                ticks.append(Tick(own, arrivals, weights_after.get(own, []), due))
        return ticks

    def order_of(self, rank: int) -> list[Pass]:
        """A rank's passes: forward ones to warm up, then both kinds in turn, then the rest."""
        forwards = self._passes_of(rank, is_forward=True)
        if not self.has_backward:
            return forwards
        backwards = self._passes_of(rank, is_forward=False)
        count = len(forwards)
        warm_up = min(self._warm_up_of(rank), count)
        order = forwards[:warm_up]
        for forward, backward in zip(forwards[warm_up:], backwards, strict=False):
            order += forward, backward
        return order + backwards[count - warm_up :]

    def _weight_passes_of(self, rank: int) -> dict[Pass | None, list[Pass]]:
        """The weight passes that follow each backward pass.

        Rank `r` has `r` fewer microbatches in flight than rank 0, and so lags by that many.
        """
        backwards = [one for one in self.order_of(rank) if not one.is_forward]
        if not (self.is_zero_bubble and backwards):
            return {}
        pairs = zip(backwards[rank:], backwards, strict=False)
        after: dict[Pass | None, list[Pass]] = {one: [earlier] for one, earlier in pairs}
        after[backwards[-1]] = backwards[-1 - rank :]
        return after

    def _passes_by_tick(self) -> list[list[Pass]]:
        """All ranks' passes in each tick. A rank runs its next pass as soon as that can start."""
        queues = [deque(self.order_of(rank)) for rank in range(self.ranks)]
        done: set[Pass] = set()
        ticks = []
        while any(queues):
            ready = [queue for queue in queues if queue and self._can_start(queue[0], done)]
            ticks.append([queue.popleft() for queue in ready])
            done.update(ticks[-1])
        return ticks

    def _warm_up_of(self, rank: int) -> int:
        later_ranks = self.ranks - 1 - rank
        if self.chunks == 1:
            return later_ranks
        return (self.chunks - 1) * self.ranks + 2 * later_ranks

    def _passes_of(self, rank: int, *, is_forward: bool) -> list[Pass]:
        """A rank's passes of one kind. Rounds of `ranks` microbatches go through each chunk."""
        stages = self.stages[rank :: self.ranks]
        return [
            Pass(stage, microbatch, is_forward)
            for first in range(0, self.microbatches, self.ranks)
            for stage in (stages if is_forward else reversed(stages))
            for microbatch in range(first, min(first + self.ranks, self.microbatches))
        ]

    def _can_start(self, one: Pass, done: set[Pass]) -> bool:
        return one.source.stage not in self.stages or one.source in done

    def _rank_of(self, stage: int) -> int | None:
        return stage % self.ranks if stage in self.stages else None

    def _ends_of(self, one: Pass) -> tuple[int | None, int | None]:
        """The ranks that send and receive a pass's result."""
        return self._rank_of(one.stage), self._rank_of(one.next_stage)


def check_microbatches(microbatches: int, ranks: int, chunks: int) -> None:
    """Refuse a number of microbatches that the schedule cannot run."""
    if microbatches < ranks or (chunks > 1 and microbatches % ranks):
        rule = f"a multiple of {ranks}" if chunks > 1 else f"at least {ranks}"
        raise LayoutError(
            f"{microbatches} microbatches cannot keep pp={ranks} busy: its schedule needs {rule}. "
            "Use smaller microbatches, or a larger batch."
        )
