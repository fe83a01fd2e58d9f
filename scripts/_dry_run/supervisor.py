"""One run of a dry run's ranks: it matches their operations, and decides when they are done."""

import fcntl
import gc
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import triton.compiler

from parallel_state._validation import name_ranks

from .._processes import Child, ChildDied, IdleTimer, child_processes
from .._user_script import SourceLine, free_port
from .build import cache_folder
from .device import NullGpu
from .launch import DryRunOptions
from .matcher import Matcher, Standstill
from .messages import JobFailed, OperationKey, OutOfMemory
from .rank import Rank, RankEvent, Request
from .recording import RankRecording, RunResult

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 60.0


def supervise(
    gpu: NullGpu,
    options: DryRunOptions,
    ranks: Sequence[int],
    folder: Path,
    is_probe: bool,
    parent: Connection,
) -> RunResult:
    """Fork `ranks`, and run them.

    Args:
        parent: Now and then it gets each rank's steps, or None for one in its set-up.
    """
    _prepare_for_many_ranks()
    work = partial(_rank_main, gpu, options, frozenset(ranks), folder, free_port(), is_probe)
    with closing(Matcher(folder, ranks)) as matcher, child_processes(ranks, work) as children:
        supervisor = _Supervisor(matcher, children, options, is_probe)
        try:
            supervisor.run(parent.send)
        except JobFailed as failure:
            recordings = supervisor.ask("recording", RankRecording) if is_probe else {}
            is_full = isinstance(failure, OutOfMemory)
            return RunResult(ranks, list(recordings.values()), list(failure.args), is_full)
        recordings = supervisor.ask("recording", RankRecording)
        problems = []
        if silent := set(ranks) - recordings.keys():
            problems.append(f"The dry run got no figures from {name_ranks(silent)}.")
        return RunResult(ranks, list(recordings.values()), problems, False, supervisor.was_stopped)


def _prepare_for_many_ranks() -> None:
    """Have the ranks share what they can, since they may be many on few cores."""
    gc.freeze()  # so that their collectors do not copy the pages of torch's objects
    # Each would compile the modules that lack bytecode, which the sandbox does not let it store.
    sys.pycache_prefix, sys.dont_write_bytecode = str(cache_folder() / "bytecode"), False
    triton.compiler.compile = partial(_compile_in_turn, triton.compiler.compile)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # they take longer turns


def _compile_in_turn(
    compile_kernel: Callable[..., object], *args: object, **options: object
) -> object:
    """The first rank compiles a kernel, and the others then find it in the cache."""
    with (cache_folder() / "compiling.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return compile_kernel(*args, **options)


def _rank_main(
    gpu: NullGpu,
    options: DryRunOptions,
    running: frozenset[int],
    folder: Path,
    port: int,
    is_probe: bool,
    rank: int,
    supervisor: Connection,
) -> object:
    return Rank(gpu, options, supervisor, is_probe=is_probe).run(rank, running, folder, port)


class _Supervisor:
    def __init__(
        self, matcher: Matcher, children: list[Child], options: DryRunOptions, is_probe: bool
    ) -> None:
        self._matcher = matcher
        self._children = {child.connection: child for child in children}
        self._options = options
        self._is_probe = is_probe
        self._events = {child.rank: RankEvent("running", None) for child in children}
        self._overdue: set[OperationKey] | None = None

    @property
    def was_stopped(self) -> bool:
        return bool(self._ranks_that_are("paused"))

    def run(self, show: Callable[[list[int | None]], None]) -> None:
        """Serve the ranks until none can go on. Raises `JobFailed` for a problem."""
        idle = IdleTimer()
        while True:
            try:
                for connection in self._matcher.wait(list(self._children), _POLL_SECONDS):
                    self._on_event(self._children[connection])
                is_still = not self._ranks_that_are("running")
            except Standstill:
                is_still = True
            show([event.steps for event in self._events.values()])
            if is_still and self._is_done():
                return
            if idle.seconds() > self._options.timeout:
                raise JobFailed(self._describe_idling())

    def ask(self, request: Request, kind: type) -> dict[int, Any]:
        """The answers of the ranks that give one, which are of that `kind`."""
        children = [child for child in self._children.values() if child.process.is_alive()]
        for child in children:
            child.connection.send(request)
        answers = {}
        deadline = time.monotonic() + _ANSWER_SECONDS
        for child in children:
            while child.connection.poll(max(0.0, deadline - time.monotonic())):
                if isinstance(message := _receive(child), kind):
                    answers[child.rank] = message
                if child.rank in answers or not child.process.is_alive():
                    break
        return answers

    def _on_event(self, child: Child) -> None:
        message = _receive(child)
        if isinstance(message, JobFailed):
            raise message
        self._events[child.rank] = message
        if message.kind != "running":
            self._matcher.rank_has_ended(child.rank, is_paused=message.kind == "paused")

    def _is_done(self) -> bool:
        """Judge a standstill. The ranks that wait may only be ahead of those that are paused.

        So the paused ones get one more step, and what then still waits is a hang. A pipeline is
        spared that: its later stages always wait for the next step's first message.
        """
        unmatched = self._matcher.unmatched()
        if self._is_probe or not unmatched:
            return True
        if not self.was_stopped or not unmatched.keys().isdisjoint(self._overdue or ()):
            raise JobFailed(*self._matcher.hangs())
        if self._overdue is not None:
            return True
        self._overdue = {
            key
            for key, (launch, operation) in unmatched.items()
            if launch.steps < self._options.steps or not operation.is_receive
        }
        if not self._overdue:
            return True
        for child in self._children.values():
            if (event := self._events[child.rank]).kind == "paused":
                self._events[child.rank] = event._replace(kind="running")
                self._matcher.rank_goes_on(child.rank)
                child.connection.send("resume")
        return False

    def _ranks_that_are(self, kind: str) -> list[int]:
        return [rank for rank, event in self._events.items() if event.kind == kind]

    def _describe_idling(self) -> str:
        lines = self.ask("line", SourceLine)
        places = defaultdict(list)
        for rank in self._ranks_that_are("running"):
            places[f"at {lines[rank]}" if rank in lines else "does not answer"].append(rank)
        return "\n".join(
            [
                f"Hang: no rank has computed for {self._options.timeout:g} s.",
                *(f"  {name_ranks(ranks)}: {place}" for place, ranks in places.items()),
                "If that waits for a rank that does not run, choose others with --ranks. If it is "
                "only slow, raise --timeout.",
            ]
        )


def _receive(child: Child) -> Any:
    try:
        return child.receive()
    except ChildDied as cause:
        return JobFailed(f"Rank {child.rank} {cause}.")
