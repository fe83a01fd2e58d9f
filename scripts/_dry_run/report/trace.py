"""A timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

from collections.abc import Callable, Iterator

from .timeline import COMPUTE, HOST, HOST_STREAM, Span

_Event = dict[str, object]


def trace_of(
    spans_by_rank: dict[int, list[Span]], label_of: Callable[[int], str]
) -> dict[str, object]:
    """Each rank is a process, whose threads are its host and its streams."""
    events: list[_Event] = []
    for rank, spans in spans_by_rank.items():
        events.append(_metadata("process_name", rank, 0, name=label_of(rank)))
        events.append(_metadata("process_sort_index", rank, 0, sort_index=rank))
        for stream in sorted({span.stream for span in spans}):
            name = "host" if stream == HOST_STREAM else f"stream {stream}"
            events.append(_metadata("thread_name", rank, stream, name=name))
        events += (event for span in spans for event in _events_of(span))
    return {"traceEvents": events, "otherData": {"source": "a model, by parallel-state dry-run"}}


def _events_of(span: Span) -> Iterator[_Event]:
    if span.stream == HOST_STREAM:
        issued = (span.host_wait.end if span.host_wait else 0.0) + span.host_seconds
        yield _slice(span, "waits for the device", "wait", issued, span.start)
    elif span.use in (COMPUTE, HOST):
        yield _slice(span, span.name, "kernel", span.start, span.end)
    elif span.name:
        name = f"{span.name} ({span.use})"
        if (launched := span.after[0].end) < span.start:
            yield _slice(span, f"{name} waits for a peer", "wait", launched, span.start)
        yield _slice(span, name, "nccl", span.start, span.end)


def _slice(span: Span, name: str, category: str, start: float, end: float) -> _Event:
    # In microseconds. Both ends are rounded, so that slices that touch do not overlap.
    first, last = round(start * 1e9), round(end * 1e9)
    times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
    return {"ph": "X", "name": name, "cat": category, **_track(span.rank, span.stream), **times}


def _metadata(kind: str, rank: int, stream: int, **arguments: object) -> _Event:
    return {"ph": "M", "name": kind, **_track(rank, stream), "args": arguments}


def _track(rank: int, stream: int) -> dict[str, int]:
    return {"pid": rank, "tid": stream - HOST_STREAM + 1}
