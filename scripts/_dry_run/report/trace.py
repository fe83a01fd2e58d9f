"""A timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

from collections.abc import Callable, Iterator

from .timeline import COMPUTE, HOST, HOST_STREAM, Activity

_Event = dict[str, object]


def trace_of(
    by_rank: dict[int, list[Activity]], label_of: Callable[[int], str]
) -> dict[str, object]:
    """Each rank is a process, whose threads are its host and its streams."""
    events: list[_Event] = []
    for rank, activities in by_rank.items():
        events.append(_metadata("process_name", rank, 0, name=label_of(rank)))
        events.append(_metadata("process_sort_index", rank, 0, sort_index=rank))
        for stream in sorted({activity.stream for activity in activities}):
            name = "host" if stream == HOST_STREAM else f"stream {stream}"
            events.append(_metadata("thread_name", rank, stream, name=name))
        events += (event for activity in activities for event in _events_of(activity))
    return {"traceEvents": events, "otherData": {"source": "a model, by parallel-state dry-run"}}


def _events_of(activity: Activity) -> Iterator[_Event]:
    if activity.stream == HOST_STREAM:
        issued = (activity.host_wait.end if activity.host_wait else 0.0) + activity.host_seconds
        yield _slice(activity, "waits for the device", "wait", issued, activity.start)
    elif activity.use in (COMPUTE, HOST):
        yield _slice(activity, activity.name, "kernel", activity.start, activity.end)
    elif activity.name:
        name = f"{activity.name} ({activity.use})"
        if (launched := activity.after[0].end) < activity.start:
            yield _slice(activity, f"{name} waits for a peer", "wait", launched, activity.start)
        yield _slice(activity, name, "nccl", activity.start, activity.end)


def _slice(activity: Activity, name: str, category: str, start: float, end: float) -> _Event:
    # In microseconds. Both ends are rounded, so that slices that touch do not overlap.
    first, last = round(start * 1e9), round(end * 1e9)
    times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        **_track(activity.rank, activity.stream),
        **times,
    }


def _metadata(kind: str, rank: int, stream: int, **arguments: object) -> _Event:
    return {"ph": "M", "name": kind, **_track(rank, stream), "args": arguments}


def _track(rank: int, stream: int) -> dict[str, int]:
    return {"pid": rank, "tid": stream - HOST_STREAM + 1}
