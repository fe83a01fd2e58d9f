"""What a rank has recorded of its run, from which the report is made. Needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .messages import OperationKey


class CommandKind(IntEnum):
    """What the host can ask of a stream."""

    KERNEL = 0
    HOST_COPY = 1
    NCCL_LAUNCH = 2
    RECORD = 3  # an event
    STREAM_WAIT = 4  # for an event
    HOST_WAIT = 5  # for an event if there is one, or else for the stream


ALL_STREAMS = -1
#: An entry of the stub's log: `struct command` in null_gpu.c.
COMMAND = np.dtype(
    [
        ("kind", "i4"),
        ("stream", "i4"),
        ("dtype", "i4"),  # of a product's operands: see `PRECISIONS`
        ("name", "i4"),  # a kernel's, as an index into `StepWork.kernel_names`
        ("subject", "u8"),  # an event's address, or the number of NCCL's launch
        ("flops", "f8"),
        ("bytes", "f8"),
        ("host_seconds", "f8"),  # the script's own CPU time before it
    ]
)
#: By CUDA's number for a dtype. Any other counts as fp32.
PRECISIONS = {2: "bf16", 14: "bf16", 3: "fp8", 28: "fp8", 29: "fp8"}


class NcclWork(NamedTuple):
    """One launch of NCCL's: a collective, or a batch of sends and receives.

    Attributes:
        role: Its group's role, such as "tp".
        keys: Its operations' keys, which the other ranks' launches have too.
        sent_bytes: With each collective as a ring.
        seconds: Its modelled time, once all its ranks have come.
    """

    name: str
    role: str
    communicator: int
    keys: tuple[OperationKey, ...]
    sent_bytes: int
    seconds: float


@dataclass(frozen=True)
class StepWork:
    """All that a rank has done in its last step, or in its whole run if it took none.

    Attributes:
        commands: Of dtype `COMMAND`. None if they were too many for the log.
        launches: By their numbers.
        host_waits: How often each source line has made the host wait for the device.
    """

    commands: NDArray[np.void] | None
    kernel_names: list[str]
    allows_tf32: bool
    launches: dict[int, NcclWork]
    host_waits: dict[str, int]


class MemoryPeak(NamedTuple):
    """The peaks of torch's allocator in some time, in bytes. The parts add up to `allocated`.

    Attributes:
        activations: Those, and all else that the step has made or freed, such as gathered weights.
        other: What outlasts the step, such as DDP's buckets and cuBLAS's workspaces.
    """

    allocated: int = 0
    reserved: int = 0
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0

    def followed_by(self, later: "MemoryPeak") -> "MemoryPeak":
        """The peaks of both times together."""
        higher = later if later.allocated >= self.allocated else self
        return higher._replace(reserved=max(self.reserved, later.reserved))


class Membership(NamedTuple):
    """A process group that a rank has made, and belongs to."""

    role: str
    members: tuple[int, ...]


@dataclass(frozen=True)
class RankRecording:
    """One rank's run.

    Attributes:
        steps: How many steps its optimisers have taken.
        setup_memory: Up to the first forward pass.
        step_memory: From then on.
        outside_bytes: The most that was allowed for CUDA's context and NCCL's buffers.
        sent_bytes: Through NCCL, in the whole run.
        groups: All groups that it has made, of which it has communicated on `used_groups`.
        next_stage: The first rank that it sent to without receiving, as a pipeline's stage does.
        absent_roots: The ranks that did not run, from which it was to get a broadcast.
        routers: The lines at which experts were chosen from scores that were not computed.
        idle_optimizers: The classes of the optimisers that have not stepped.
    """

    rank: int
    steps: int
    setup_memory: MemoryPeak
    step_memory: MemoryPeak
    outside_bytes: int
    sent_bytes: int
    work: StepWork
    groups: list[Membership]
    used_groups: set[Membership]
    next_stage: int | None
    absent_roots: list[int]
    routers: list[str]
    idle_optimizers: list[str]

    @property
    def memory(self) -> MemoryPeak:
        return self.setup_memory.followed_by(self.step_memory)


class RunResult(NamedTuple):
    """How a run of `ranks` has ended.

    Attributes:
        recordings: There are none after a problem, unless the run was a probe.
        was_stopped: The script would have gone on.
    """

    ranks: Sequence[int]
    recordings: list[RankRecording]
    problems: list[str]
    is_out_of_memory: bool = False
    was_stopped: bool = False
