"""Timing on the device: with CUDA's events on a GPU, so that the host need not wait."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

Moment = torch.cuda.Event | float


class Stopwatch:
    """Sums the lengths of intervals, by their names."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._totals: dict[str, float] = defaultdict(float)
        self._open: deque[tuple[str, Moment, Moment]] = deque()  # the GPU may not have got there

    def now(self) -> Moment:
        """The moment at which the device will have done all that it has been given."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add(self, name: str, start: Moment, end: Moment) -> None:
        self._open.append((name, start, end))

    @contextmanager
    def interval(self, name: str) -> Iterator[None]:
        start = self.now()
        yield
        self.add(name, start, self.now())

    def collect(self) -> None:
        """Sum the intervals that have ended, so that their events do not pile up. No wait."""
        while self._open and all(map(_has_passed, self._open[0][1:])):
            name, start, end = self._open.popleft()
            self._totals[name] += _seconds_between(start, end)

    def take_totals(self) -> dict[str, float]:
        """Wait for the device, and return the seconds by name since the last call."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.collect()
        totals, self._totals = self._totals, defaultdict(float)
        return totals


def _has_passed(moment: Moment) -> bool:
    return isinstance(moment, float) or moment.query()


def _seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000
