"""One rank of a dry run: it runs the script on the null GPU, and tells its supervisor."""

import os
import re
import threading
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch.optim import Optimizer

from parallel_state import _torch_private

from .._hardware import CONTEXT_BYTES, GPUS_PER_HOST
from .._user_script import SourceLine, current_line, torchrun_variables
from .choice import names_its_pipeline
from .device import NullGpu
from .launch import DryRunOptions
from .memory import MemoryTracker
from .messages import JobFailed, OutOfMemory
from .recording import MemoryPeak, RankRecording, StepWork
from .steps import ProgressHooks

Request = Literal["resume", "recording", "line"]
_SANDBOX_ERRORS = (
    "Read-only file system|Network is unreachable|name resolution|Offline|couldn't connect"
)


class RankEvent(NamedTuple):
    """A rank's news for its supervisor, who answers "paused" with "resume" or not at all."""

    kind: Literal["running", "paused", "ended"]
    steps: int | None  # None during the set-up


class _LogPosition(NamedTuple):
    commands: int
    launches: int
    host_waits: Counter[SourceLine]


class Rank:
    """Records the script's run. The messages that it sends are events, failures and answers.

    Args:
        is_probe: It runs alone, and only until it has shown its groups and its pipeline.
    """

    def __init__(
        self, gpu: NullGpu, options: DryRunOptions, supervisor: Connection, *, is_probe: bool
    ) -> None:
        self._gpu = gpu
        self._options = options
        self._supervisor = supervisor
        self._is_probe = is_probe
        self._sending = threading.Lock()
        self._resumed = threading.Semaphore(0)
        self._steps: int | None = None
        self._memory = MemoryTracker()
        self._setup_memory = self._step_memory = MemoryPeak()
        self._step_start = self._step_end = _LogPosition(0, 0, Counter())
        self._work: StepWork | None = None
        self._shortfall: OutOfMemory | None = None

    def run(self, rank: int, running: frozenset[int], folder: Path, port: int) -> object:
        """Run the script. Returns the last message."""
        self._rank = rank
        options = self._options
        os.environ.update(torchrun_variables(rank, options.world, port, GPUS_PER_HOST))
        self._gpu.join(folder, rank, options.world, running)
        if self._is_probe:
            self._gpu.nccl.on_next_stage = self.on_limit
        self._hooks = ProgressHooks(1 if self._is_probe else options.steps, self)
        observe = torch._C._cuda_attach_out_of_memory_observer  # type: ignore[attr-defined]
        torch.cuda._lazy_call(lambda: observe(self._on_full))
        threading.Thread(target=self._answer_requests, daemon=True).start()
        if (failure := options.script.run()) is None:
            return RankEvent("ended", self._steps)
        if self._shortfall and "OutOfMemoryError" in failure:
            return self._shortfall
        return JobFailed(f"Rank {rank} {failure}{self._likely_cause(failure)}")

    def _likely_cause(self, failure: str) -> str:
        """How the dry run itself may have made the script fail, as a further line."""
        if not self._options.allow_writes and re.search(_SANDBOX_ERRORS, failure):
            return (
                "\nA dry run has no network, and writes only under the working folder and the "
                "temporary one. Download first, choose an output folder there, or see "
                "--allow-writes."
            )
        if roots := self._gpu.client.absent_roots:
            root, line = next(iter(roots.items()))
            return f"\nAt {line} it got nothing from rank {root}, which did not run. See --ranks."
        if not self._options.is_simulated or "Traceback" not in failure:
            return ""
        if len(self._gpu.client.running) < self._options.world:
            return (
                "\nIt may need a guessed value, or a rank that did not run. See --values, --ranks."
            )
        return "\nIt may need a value that was guessed. See --values."

    def on_setup_end(self) -> None:
        with self._gpu.log.off_the_clock:
            self._memory.find_holders()
            self._setup_memory = self._memory.end_period(is_setup=True)
            self._step_end = self._position()
            self._announce(0)
        if self._is_probe and names_its_pipeline(self._gpu.groups.memberships):
            self.on_limit()

    def on_gradients(self, optimizer: Optimizer | None) -> None:
        with self._gpu.log.off_the_clock:
            if optimizer is not None:  # it may be newer than the set-up, and so may its model
                self._memory.add_holder(optimizer)
            self._memory.label_tensors()

    def on_step(self, number: int) -> None:
        with self._gpu.log.off_the_clock:
            self._step_memory = self._step_memory.followed_by(self._memory.end_period())
            if number != self._steps:
                self._step_start = self._step_end
                self._announce(number)
            self._step_end = self._position()
            self._work = self._work_since(self._step_start)

    def on_limit(self) -> None:
        self._send(RankEvent("paused", self._steps))
        self._resumed.acquire()

    def _announce(self, steps: int) -> None:
        self._steps = self._gpu.client.steps = steps
        self._send(RankEvent("running", steps))

    def _on_full(self, _device: int, wanted: int, _total: int, free: int) -> None:
        """Torch is about to raise, and the script may catch that."""
        self._shortfall = OutOfMemory.of(self._rank, current_line(), "torch", wanted, wanted - free)

    def _answer_requests(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                request: Request = self._supervisor.recv()
                if request == "resume":
                    self._resumed.release()
                else:
                    self._send(self._recording() if request == "recording" else current_line())

    def _send(self, message: object) -> None:
        with self._sending:
            self._supervisor.send(message)

    def _position(self) -> _LogPosition:
        gpu = self._gpu
        return _LogPosition(len(gpu.log), len(gpu.nccl.launches), gpu.host_waits.copy())

    def _work_since(self, start: _LogPosition) -> StepWork:
        gpu = self._gpu
        waits: Counter[str] = Counter()
        for line, count in (gpu.host_waits - start.host_waits).items():
            waits[str(line)] += count
        return StepWork(
            gpu.log.since(start.commands),
            gpu.log.kernel_names,
            _torch_private.allows_tf32(),
            launches=dict(gpu.nccl.launches[start.launches :]),
            host_waits=dict(waits.most_common()),
        )

    def _recording(self) -> RankRecording:
        is_setup = self._steps is None
        if is_setup:
            self._memory.find_holders()
        rest = self._memory.end_period(is_setup=is_setup)
        optimizers, has_stepped = self._memory.optimizers, self._hooks.has_stepped
        return RankRecording(
            self._rank,
            self._steps or 0,
            setup_memory=rest if is_setup else self._setup_memory,
            step_memory=MemoryPeak() if is_setup else rest.followed_by(self._step_memory),
            outside_bytes=CONTEXT_BYTES + self._gpu.nccl.most_buffer_bytes,
            sent_bytes=sum(work.sent_bytes for _, work in self._gpu.nccl.launches),
            work=self._work or self._work_since(self._step_start),
            groups=self._gpu.groups.memberships,
            used_groups=self._gpu.client.used_groups,
            next_stage=self._gpu.nccl.next_stage,
            absent_roots=sorted(self._gpu.client.absent_roots),
            routers=sorted(self._gpu.routers),
            idle_optimizers=[type(one).__name__ for one in optimizers if not has_stepped(one)],
        )
