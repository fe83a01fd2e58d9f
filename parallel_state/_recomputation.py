"""`replayable`, which lets a recomputed forward pass see the values that the original one saw.

Dropout keys, FP8 scales and a router's choices may change between a forward pass and its
recomputation. So a layer obtains them through `replayable`, which records them in the
`RecomputeLog` of the activation checkpoint around the call.

`layers.checkpoint` owns its log, and enters it for each run. Torch's checkpoints have no hook, so
they are found on the Python stack, and a log is kept on each. A log thus lives exactly as long as
the activations would have, with no count of the microbatches in flight.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from . import _torch_private
from ._errors import StateError

_T = TypeVar("_T")


class RecomputeLog:
    """The values that each caller of `replayable` obtained inside one checkpoint, in order."""

    def __init__(self) -> None:
        self._values: dict[Hashable, list[Any]] = {}
        self._cursors: Counter[Hashable] = Counter()
        self._backward_pass: int | None = None

    @contextmanager
    def running(self, *, replaying: bool) -> Iterator[None]:
        """Record the values that this thread obtains in the block, or replay them."""
        self._cursors.clear()
        outer = _thread.nesting
        runs, of_torch = _current_nesting()
        _thread.nesting = _CheckpointNesting([*runs, _CheckpointRun(self, replaying)], of_torch)
        try:
            yield
        finally:
            _thread.nesting = outer

    def has(self, caller: Hashable) -> bool:
        return caller in self._values

    def record(self, caller: Hashable, value: object) -> None:
        self._values.setdefault(caller, []).append(value)

    def replay(self, caller: Hashable) -> Any:
        backward_pass = _torch_private.backward_pass_id()
        if backward_pass != self._backward_pass:  # a retained graph replays from the start
            self._backward_pass = backward_pass
            self._cursors.clear()
        values = self._values[caller]
        position = self._cursors[caller] % len(values)
        self._cursors[caller] += 1
        return values[position]


class _CheckpointRun(NamedTuple):
    """One run of a checkpointed function."""

    log: RecomputeLog
    replaying: bool


class _CheckpointNesting(NamedTuple):
    """The runs that are under way, outermost first."""

    runs: list[_CheckpointRun]
    of_torch: int  # how many of them are runs of torch's checkpoints


class _CheckpointThreadState(threading.local):
    nesting = _CheckpointNesting([], of_torch=0)  # as of when a log was last entered


_thread = _CheckpointThreadState()


def replayable(
    caller: Hashable, produce: Callable[[], _T], *, matters: bool = True
) -> tuple[_T, bool]:
    """Call `produce`, or in a recomputation give what it gave at first. Also says if it replayed.

    Args:
        matters: Refuse a recomputation that cannot be traced back to its first run. Otherwise
            `produce` is called again.
    """
    if not _torch_private.may_be_checkpointed():
        return produce(), False

    # The innermost run that replays is the source. First runs inside it record what it gives.
    source = None
    recorders = []
    for run in reversed(_current_nesting().runs):
        if run.replaying:
            source = run.log
            break
        recorders.append(run.log)

    replayed = False
    if source is not None and source.has(caller):
        value = source.replay(caller)
        replayed = True
    elif matters and _torch_private.backward_pass_id() is not None:
        raise StateError(
            "A layer with dropout, FP8 or a router was run during a backward pass, by a "
            "recomputation that it cannot match to its first run, so the gradients would be wrong. "
            "Recompute it with layers.checkpoint(), outside any torch.compile region."
        )
    else:
        value = produce()
    for log in recorders:
        log.record(caller, value)
    return value, replayed


def _current_nesting() -> _CheckpointNesting:
    """The thread's nesting, and then the runs of torch's checkpoints that have begun since."""
    runs = list(_thread.nesting.runs)
    of_torch = _torch_private.running_checkpoints()
    for record, replaying in of_torch[_thread.nesting.of_torch :]:
        # The log dies with torch's record.
        log = vars(record).setdefault("_parallel_state_recompute_log", RecomputeLog())
        runs.append(_CheckpointRun(log, replaying))
    return _CheckpointNesting(runs, len(of_torch))
