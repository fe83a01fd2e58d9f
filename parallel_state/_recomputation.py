"""Lets a recomputed forward pass see what the original one saw.

Dropout keys and FP8 scales move on between a forward pass and its recomputation. So a layer
obtains them through `replayable`, which keeps them on a tape that lives exactly as long as the
activation checkpoint around the call.

`layers.checkpoint` owns a `RecomputeLog`, and enters it for each run. Torch's own checkpoints have
no hook for that, so `_runs_of_torchs_checkpoints` finds them and gives each a log.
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
    """The values that each caller obtained inside one checkpoint, in order."""

    def __init__(self) -> None:
        self._values: dict[Hashable, list[Any]] = {}
        self._cursors: Counter[Hashable] = Counter()
        self._backward_pass: int | None = None

    @contextmanager
    def running(self, *, replaying: bool) -> Iterator[None]:
        """Record what this thread obtains in the block, or give it that again."""
        self._cursors.clear()
        outer = _thread.nesting
        of_torch = _runs_of_torchs_checkpoints()
        runs = [*outer.with_later(of_torch), _Run(self, replaying)]
        _thread.nesting = _Nesting(runs, of_torch=len(of_torch))
        try:
            yield
        finally:
            _thread.nesting = outer

    def has(self, caller: Hashable) -> bool:
        return caller in self._values

    def record(self, caller: Hashable, value: Any) -> None:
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


class _Run(NamedTuple):
    """One run of a checkpointed function."""

    tape: RecomputeLog
    replaying: bool


class _Nesting(NamedTuple):
    """The runs that were under way when a tape was last entered, outermost first."""

    runs: list[_Run]
    of_torch: int  # how many of them are runs of torch's checkpoints

    def with_later(self, of_torch: list[_Run]) -> list[_Run]:
        """All runs now, given all those of torch's checkpoints."""
        return [*self.runs, *of_torch[self.of_torch :]]


class _Thread(threading.local):
    nesting = _Nesting([], of_torch=0)


_thread = _Thread()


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
    for run in reversed(_thread.nesting.with_later(_runs_of_torchs_checkpoints())):
        if run.replaying:
            source = run.tape
            break
        recorders.append(run.tape)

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
    for tape in recorders:
        tape.record(caller, value)
    return value, replayed


def _runs_of_torchs_checkpoints() -> list[_Run]:
    """Outermost first. Each tape is kept on torch's record of its checkpoint, and dies with it."""
    runs = []
    for record, replaying in _torch_private.running_checkpoints():
        tape = vars(record).setdefault("_parallel_state_tape", RecomputeLog())
        runs.append(_Run(tape, replaying))
    return runs
