"""The model of a step's time: the ranks' commands, replayed by CUDA's and NCCL's rules.

A command starts when the host has issued it and all before it on its stream has ended. NCCL's data
moves once all its ranks have started. Streams do not slow each other down.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from parallel_state._gpus import Gpu

from ..._hardware import HOST_COPY_BANDWIDTH, KernelCost, kernel_seconds
from ..messages import OperationKey
from ..recording import ALL_STREAMS, PRECISIONS, CommandKind, StepWork

COMPUTE, BUBBLE, HOST = "compute", "bubble", "host"  # any other use of time is a group's role
HOST_STREAM = -1
_LAUNCH_SECONDS = 4e-6  # of the host's, in the driver, which the stub has replaced


@dataclass(eq=False, slots=True)
class Activity:
    """A command in time. Waits have no name and no length.

    Attributes:
        use: What its time counts as.
        after: The rank's activities that it waits for.
        host_wait: The host's last wait before it, after which the host works for `host_seconds`.
        peers: For NCCL's data, the other ranks' launches.
        cause: The rank's activity that has held it up longest.
    """

    rank: int
    stream: int
    after: list["Activity"]
    host_wait: "Activity | None" = None
    host_seconds: float = 0.0
    name: str = ""
    use: str = ""
    seconds: float = 0.0
    peers: list["Activity"] = field(default_factory=list)
    cause: "Activity | None" = None
    start: float = 0.0
    end: float = 0.0

    def place(self) -> None:
        """Work out its times, from those of the activities that it waits for."""
        self.cause = self.host_wait
        self.start = (self.host_wait.end if self.host_wait else 0.0) + self.host_seconds
        for earlier in self.after:
            if earlier.end >= self.start:
                self.cause, self.start = earlier, earlier.end
        for peer in self.peers:
            self.start = max(self.start, peer.end)
        self.end = self.start + self.seconds


class Timeline:
    """One step of the ranks that ran.

    Attributes:
        activities: By rank.
        seconds: The step's time.

    Raises:
        graphlib.CycleError: Several threads of a rank have waited, which one host cannot replay.
    """

    def __init__(
        self, works: dict[int, StepWork], gpu: Gpu, stage_of: Callable[[int], int]
    ) -> None:
        self._stage_of = stage_of
        transfers: dict[OperationKey, list[Activity]] = defaultdict(list)
        self.activities = {
            rank: [*_activities_of(rank, one, gpu, transfers)] for rank, one in works.items()
        }
        for parts in transfers.values():
            for part in parts:
                part.peers += (other.after[0] for other in parts if other is not part)
        order: TopologicalSorter[Activity] = TopologicalSorter()
        for activities in self.activities.values():
            for activity in activities:
                order.add(
                    activity, *activity.after, *activity.peers, *filter(None, [activity.host_wait])
                )
        self.seconds = 0.0
        for activity in order.static_order():
            activity.place()
            self.seconds = max(self.seconds, activity.end)

    def uses_of(self, rank: int) -> dict[str, float]:
        """The seconds in which this rank's GPU computes, and the others by what it waits for."""
        uses: dict[str, float] = defaultdict(float)
        activities = self.activities[rank]
        busy_until = 0.0
        for kernel in sorted(
            (one for one in activities if one.use == COMPUTE), key=lambda one: one.start
        ):
            self._add_idle_time(uses, kernel, since=busy_until)
            uses[COMPUTE] += max(0.0, kernel.end - max(kernel.start, busy_until))
            busy_until = max(busy_until, kernel.end)
        end = Activity(rank, HOST_STREAM, after=activities)
        end.place()
        self._add_idle_time(uses, end, since=busy_until)
        is_pipelined = len(set(map(self._stage_of, self.activities))) > 1
        uses[BUBBLE if is_pipelined else "other ranks"] += self.seconds - end.end
        return {use: seconds for use, seconds in uses.items() if seconds > 0}

    def mean_uses(self) -> Counter[str]:
        """`uses_of`, as a mean over the ranks."""
        total: Counter[str] = Counter()
        for rank in self.activities:
            total.update(
                {use: one / len(self.activities) for use, one in self.uses_of(rank).items()}
            )
        return total

    def _add_idle_time(self, uses: dict[str, float], last: Activity, since: float) -> None:
        """Go back through what has held `last` up, as far as the time `since`."""
        activity: Activity | None = last
        while activity is not None and activity.start > since:
            cause = activity.cause
            uses[self._awaited_by(activity)] += activity.start - max(
                since, cause.end if cause else 0.0
            )
            if cause is not None and cause.seconds:
                uses[cause.use] += max(0.0, cause.end - max(since, cause.start))
            activity = cause

    def _awaited_by(self, activity: Activity) -> str:
        """What an activity waits for, after all on its own GPU that it needs has ended."""
        if not activity.peers:
            return HOST
        latest = max(activity.peers, key=lambda peer: peer.end)
        return (
            activity.use if self._stage_of(latest.rank) == self._stage_of(activity.rank) else BUBBLE
        )


def _activities_of(
    rank: int, work: StepWork, gpu: Gpu, transfers: dict[OperationKey, list[Activity]]
) -> Iterator[Activity]:
    """A rank's activities, in the host's order. Those of NCCL's data also go into `transfers`."""
    streams: dict[int, Activity] = {}  # the last activity of each
    events: dict[int, Activity | None] = {}
    communicators: dict[int, Activity] = {}
    host_wait, host_seconds = None, 0.0
    commands = [] if work.commands is None else work.commands.tolist()
    clock = commands[0][-1] if commands else 0.0
    for kind, stream, dtype, name, subject, flops, moved, now in commands:
        host_seconds, clock = host_seconds + now - clock, now
        if kind == CommandKind.RECORD:
            events[subject] = streams.get(stream)
            continue
        activity = Activity(rank, stream, _present([streams.get(stream)]), host_wait, host_seconds)
        yield activity
        if kind == CommandKind.HOST_WAIT:
            if subject or stream == ALL_STREAMS:
                activity.after = _present([events.get(subject)] if subject else streams.values())
            activity.stream, host_wait, host_seconds = HOST_STREAM, activity, 0.0
            continue
        if kind == CommandKind.STREAM_WAIT:
            activity.after += _present([events.get(subject)])
        elif kind == CommandKind.KERNEL:
            activity.name, activity.use = work.kernel_names[name], COMPUTE
            precision = PRECISIONS.get(dtype, "tf32" if work.allows_tf32 else "fp32")
            cost = KernelCost(moved, flops, precision, is_attention="attention" in activity.name)
            activity.seconds = kernel_seconds(gpu, cost)
        elif kind == CommandKind.HOST_COPY:
            activity.name, activity.use, activity.seconds = (
                "copy",
                HOST,
                moved / HOST_COPY_BANDWIDTH,
            )
        elif launch := work.launches.get(subject):
            activity.after += _present([communicators.get(launch.communicator)])
            activity = Activity(
                rank, stream, [activity], None, 0.0, launch.name, launch.role, launch.seconds
            )
            communicators[launch.communicator] = activity
            for key in launch.keys:
                transfers[key].append(activity)
            yield activity
        streams[stream] = activity
        host_seconds += _LAUNCH_SECONDS if activity.name else 0.0


def _present(activities: Iterable[Activity | None]) -> list[Activity]:
    return [activity for activity in activities if activity is not None]
