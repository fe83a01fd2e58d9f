"""Reading torch's flight recorder of communications, and observing the sends that it omits."""

import functools
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from .autograd import never_compiled
from .distributed import backends_of, live_groups

_BEGINNING_METHODS = ("send", "recv", "recv_anysource")
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class Operation(NamedTuple):
    """A communication that this rank has begun."""

    group_name: str
    name: str  # such as "all_reduce"
    number: int  # among the group's collectives, so the same on all members
    inputs: str  # such as "Float[4, 8]"
    age: float  # in seconds
    is_p2p: bool
    is_finished: bool  # or has failed


def recorder_switched_off_by() -> str | None:
    """The environment variable that sets the flight recorder's size to 0, if one does."""
    given = (name for name in _SIZE_VARIABLES if os.environ.get(name))
    deciding = next(given, None)
    return deciding if deciding and os.environ[deciding].strip() == "0" else None


def communication_progress() -> dict[tuple[int, str], tuple[int, int]]:
    """For each communicator, the numbers of the last operations begun and finished. It is quick."""
    return {
        (recorder, key): (status["last_enqueued_collective"], status["last_completed_collective"])
        for recorder, dump in enumerate(_dumps(with_operations=False))
        for key, status in dump.get("pg_status", {}).items()
    }


def recorded_operations() -> list[Operation]:
    """The latest 2,000 or so operations, oldest first. Reading them takes about 50 ms."""
    entries = [entry for dump in _dumps(with_operations=True) for entry in dump.get("entries", ())]
    # A batch has an entry for each member, which never finishes, and then one for the whole.
    batches = {_batch_of(entry): entry for entry in entries if _is_batch(entry)}
    kept = []
    for entry in sorted(entries, key=lambda entry: entry["time_created_ns"]):
        if _batch_of(entry) in batches and not _is_batch(entry):
            batches[_batch_of(entry)]["is_p2p"] |= entry["is_p2p"]
        # Only some releases record Gloo's sends, so `observing_sends` serves on all.
        elif not (entry["is_p2p"] and entry["profiling_name"].startswith("gloo")):
            kept.append(entry)
    now = time.time_ns()
    return [_operation(entry, now) for entry in kept]


def unfinished_operations() -> list[Operation]:
    if all(begun == finished for begun, finished in communication_progress().values()):
        return []
    return [operation for operation in recorded_operations() if not operation.is_finished]


class SendObserver(Protocol):
    def note_transfer(
        self, operation: str, group: dist.ProcessGroup, peer: int | None, tag: int, work: Any
    ) -> None:
        """Called when a send or a receive has begun.

        The peer is a rank of the group, or None for any. For a tensor on a GPU the tag is 0, as
        NCCL has none, and the work is None, as the recorder has that wait.
        """

    def note_waiting(self, work: dist.Work | None) -> None:
        """Called when this thread begins to wait for any `work`, and with None when it stops."""


@contextmanager
def observing_sends(observer: SendObserver) -> Iterator[None]:
    """Tell `observer` of each send, receive and wait. Torch has no hook, so this wraps methods."""

    def beginning(name: str) -> Callable[..., object]:
        original = getattr(dist.ProcessGroup, name)
        operation = name.removesuffix("_anysource")

        def begin(group: dist.ProcessGroup, *args: Any, **kwargs: object) -> dist.Work:
            work = original(group, *args, **kwargs)
            if args and not kwargs:  # as `isend` and `irecv` call it
                peer = args[1] if operation == name else None
                tag, waitable = (args[-1], work) if args[0][0].is_cpu else (0, None)
                observer.note_transfer(operation, group, peer, tag, waitable)
            return work

        return begin

    original_wait = dist.Work.wait

    def wait(self: dist.Work, *args: timedelta, **kwargs: timedelta) -> bool:
        observer.note_waiting(self)
        try:
            return original_wait(self, *args, **kwargs)
        finally:
            observer.note_waiting(None)

    with ExitStack() as stack:
        methods = [(dist.ProcessGroup, name, beginning(name)) for name in _BEGINNING_METHODS]
        for owner, name, method in [*methods, (dist.Work, "wait", wait)]:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, never_compiled(method))
        yield


def _is_batch(entry: dict[str, Any]) -> bool:
    return entry["profiling_name"].endswith(":coalesced")


def _batch_of(entry: dict[str, Any]) -> tuple[str, int, int]:
    return entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]


def _dumps(*, with_operations: bool) -> list[dict[str, Any]]:
    """A dump of each flight recorder, without the stacks, which would import Inductor."""
    c10d: Any = torch._C._distributed_c10d
    dumpers = [c10d._dump_fr_trace]
    if hasattr(c10d, "_dump_nccl_trace"):
        dumpers.append(c10d._dump_nccl_trace)
    # Later releases have a recorder for each back end. Only the docstring shows C++'s signature.
    if "backend:" in c10d._dump_fr_trace.__doc__:
        names = {backend.name() for group in live_groups() for backend in backends_of(group)}
        for name in sorted(names - {"gloo"}):
            dumpers.append(functools.partial(c10d._dump_fr_trace, backend=name))
    return [pickle.loads(dump(with_operations, False, False)) for dump in dumpers]


def _operation(entry: dict[str, Any], now: int) -> Operation:
    inputs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    return Operation(
        group_name=entry["process_group"][0],
        name=entry["profiling_name"].partition(":")[2],
        number=entry["collective_seq_id"],
        inputs=next((f"{dtype}{list(sizes)}" for dtype, sizes in inputs), ""),
        age=(now - entry["time_created_ns"]) / 1e9,
        is_p2p=entry["is_p2p"],
        is_finished=entry["retired"] or entry["state"] == "completed",
    )
