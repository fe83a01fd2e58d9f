"""Timing on the device: with CUDA's events on a GPU, so that the host need not wait."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parallel_state import _torch_private
from parallel_state._waits import timers

Moment = torch.cuda.Event | float

STEPS, BETWEEN_STEPS = "steps", "between steps"
FOR_STAGES, FOR_OTHERS = "waits for other stages", "other waits"
_MOST_OPEN = 4096  # intervals that are kept before the ended ones are summed


class Stopwatch:
    """Sums the time in steps and between them, and that of the waits in both."""

    def __init__(self, device: torch.device) -> None:
        self.is_in_step = False
        self._device = device
        self._totals: dict[str, float] = defaultdict(float)
        self._open: deque[tuple[str, Moment, Moment]] = deque()  # the GPU may not have got there
        self._last_end: Moment | None = None
        self._is_waiting = False

    @contextmanager
    def step(self) -> Iterator[None]:
        timers.add(self)
        self._collect()
        start = self._now()
        if self._last_end is not None:
            self._add(BETWEEN_STEPS, self._last_end, start)
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = False
            self._last_end = self._now()
            self._add(STEPS, start, self._last_end)

    @contextmanager
    def timing(self, for_stage: bool) -> Iterator[None]:
        """Time the block as a wait: for another pipeline stage, or else for any other rank."""
        is_stopped = not (self.is_in_step or self._last_end)
        # An event in a CUDA graph has no time.
        if is_stopped or self._is_waiting or _torch_private.is_capturing(self._device):
            yield
            return
        self._is_waiting, start = True, self._now()
        try:
            yield
        finally:
            self._is_waiting = False
            name = FOR_STAGES if for_stage and self.is_in_step else FOR_OTHERS
            self._add(name, start, self._now())

    @contextmanager
    def stopped(self) -> Iterator[dict[str, float]]:
        """Wait for the device, and give the seconds since the last stop. The block is left out."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._collect()
        totals, self._totals, self._last_end = self._totals, defaultdict(float), None
        yield totals
        self._last_end = self._now()

    def _now(self) -> Moment:
        """The moment at which the device will have done all that it has been given."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _add(self, name: str, start: Moment, end: Moment) -> None:
        self._open.append((name, start, end))
        if len(self._open) > _MOST_OPEN:
            self._collect()

    def _collect(self) -> None:
        """Sum the intervals that have ended. It does not wait."""
        while self._open and all(map(_has_passed, self._open[0][1:])):
            name, start, end = self._open.popleft()
            self._totals[name] += _seconds_between(start, end)


def _has_passed(moment: Moment) -> bool:
    return isinstance(moment, float) or moment.query()


def _seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000
