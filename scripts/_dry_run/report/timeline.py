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
class Span:
    """A command in time. Waits have no name and no length.

    Attributes:
        use: What its time counts as.
        after: The rank's spans that it waits for.
        host_wait: The host's last wait before it, after which the host works for `host_seconds`.
        peers: For NCCL's data, the other ranks' launches.
        cause: The rank's span that has held it up longest.
    """

    rank: int
    stream: int
    after: list["Span"]
    host_wait: "Span | None" = None
    host_seconds: float = 0.0
    name: str = ""
    use: str = ""
    seconds: float = 0.0
    peers: list["Span"] = field(default_factory=list)
    cause: "Span | None" = None
    start: float = 0.0
    end: float = 0.0

    def place(self) -> None:
        """Work out its times, from those of the spans that it waits for."""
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
        spans: By rank.
        seconds: The step's time.

    Raises:
        graphlib.CycleError: Several threads of a rank have waited, which one host cannot replay.
    """

    def __init__(
        self, works: dict[int, StepWork], gpu: Gpu, stage_of: Callable[[int], int]
    ) -> None:
        self._stage_of = stage_of
        transfers: dict[OperationKey, list[Span]] = defaultdict(list)
        self.spans = {rank: [*_spans_of(rank, one, gpu, transfers)] for rank, one in works.items()}
        for parts in transfers.values():
            for part in parts:
                part.peers += (other.after[0] for other in parts if other is not part)
        order: TopologicalSorter[Span] = TopologicalSorter()
        for spans in self.spans.values():
            for span in spans:
                order.add(span, *span.after, *span.peers, *filter(None, [span.host_wait]))
        self.seconds = 0.0
        for span in order.static_order():
            span.place()
            self.seconds = max(self.seconds, span.end)

    def uses_of(self, rank: int) -> dict[str, float]:
        """The seconds in which this rank's GPU computes, and the others by what it waits for."""
        uses: dict[str, float] = defaultdict(float)
        spans = self.spans[rank]
        busy_until = 0.0
        for kernel in sorted(
            (one for one in spans if one.use == COMPUTE), key=lambda one: one.start
        ):
            self._add_idle_time(uses, kernel, since=busy_until)
            uses[COMPUTE] += max(0.0, kernel.end - max(kernel.start, busy_until))
            busy_until = max(busy_until, kernel.end)
        end = Span(rank, HOST_STREAM, after=spans)
        end.place()
        self._add_idle_time(uses, end, since=busy_until)
        is_pipelined = len(set(map(self._stage_of, self.spans))) > 1
        uses[BUBBLE if is_pipelined else "other ranks"] += self.seconds - end.end
        return {use: seconds for use, seconds in uses.items() if seconds > 0}

    def mean_uses(self) -> Counter[str]:
        """`uses_of`, as a mean over the ranks."""
        total: Counter[str] = Counter()
        for rank in self.spans:
            total.update({use: one / len(self.spans) for use, one in self.uses_of(rank).items()})
        return total

    def _add_idle_time(self, uses: dict[str, float], last: Span, since: float) -> None:
        """Go back through what has held `last` up, as far as the time `since`."""
        span: Span | None = last
        while span is not None and span.start > since:
            cause = span.cause
            uses[self._awaited_by(span)] += span.start - max(since, cause.end if cause else 0.0)
            if cause is not None and cause.seconds:
                uses[cause.use] += max(0.0, cause.end - max(since, cause.start))
            span = cause

    def _awaited_by(self, span: Span) -> str:
        """What a span waits for, after all on its own GPU that it needs has ended."""
        if not span.peers:
            return HOST
        latest = max(span.peers, key=lambda peer: peer.end)
        return span.use if self._stage_of(latest.rank) == self._stage_of(span.rank) else BUBBLE


def _spans_of(
    rank: int, work: StepWork, gpu: Gpu, transfers: dict[OperationKey, list[Span]]
) -> Iterator[Span]:
    """A rank's spans, in the host's order. Those of NCCL's data also go into `transfers`."""
    streams: dict[int, Span] = {}  # the last span of each
    events: dict[int, Span | None] = {}
    communicators: dict[int, Span] = {}
    host_wait, host_seconds = None, 0.0
    commands = [] if work.commands is None else work.commands.tolist()
    clock = commands[0][-1] if commands else 0.0
    for kind, stream, dtype, name, subject, flops, moved, now in commands:
        host_seconds, clock = host_seconds + now - clock, now
        if kind == CommandKind.RECORD:
            events[subject] = streams.get(stream)
            continue
        span = Span(rank, stream, _present([streams.get(stream)]), host_wait, host_seconds)
        yield span
        if kind == CommandKind.HOST_WAIT:
            if subject or stream == ALL_STREAMS:
                span.after = _present([events.get(subject)] if subject else streams.values())
            span.stream, host_wait, host_seconds = HOST_STREAM, span, 0.0
            continue
        if kind == CommandKind.STREAM_WAIT:
            span.after += _present([events.get(subject)])
        elif kind == CommandKind.KERNEL:
            span.name, span.use = work.kernel_names[name], COMPUTE
            precision = PRECISIONS.get(dtype, "tf32" if work.allows_tf32 else "fp32")
            cost = KernelCost(moved, flops, precision, is_attention="attention" in span.name)
            span.seconds = kernel_seconds(gpu, cost)
        elif kind == CommandKind.HOST_COPY:
            span.name, span.use, span.seconds = "copy", HOST, moved / HOST_COPY_BANDWIDTH
        elif launch := work.launches.get(subject):
            span.after += _present([communicators.get(launch.communicator)])
            span = Span(rank, stream, [span], None, 0.0, launch.name, launch.role, launch.seconds)
            communicators[launch.communicator] = span
            for key in launch.keys:
                transfers[key].append(span)
            yield span
        streams[stream] = span
        host_seconds += _LAUNCH_SECONDS if span.name else 0.0


def _present(spans: Iterable[Span | None]) -> list[Span]:
    return [span for span in spans if span is not None]
