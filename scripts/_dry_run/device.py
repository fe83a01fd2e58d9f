"""The null GPU of one process."""

import ctypes
import traceback
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch

from parallel_state._gpus import GPUS, Gpu

from .._hardware import CONTEXT_BYTES
from .._user_script import SourceLine, current_line
from . import stub
from .client import Client
from .command_log import CommandLog
from .gloo import Gloo
from .groups import Groups
from .interpreter import interpret_our_kernels
from .messages import JobFailed, OutOfMemory
from .nccl import Nccl
from .operators import Operators


class NullGpu:
    """Serves the stub's calls. Make one in a process that preloads the stub, then fork the ranks.

    Args:
        values: Which results to compute: "none", "small" or "all".

    Attributes:
        host_waits: How often each line has made the host wait for the device.
        routers: The lines at which experts were chosen from scores that were not computed.
        problems: What the null GPU could not do. The call that asked for it has failed too, but a
            program may catch that.
        client, groups, nccl: Those of this rank, after `join`.
    """

    def __init__(self, values: str) -> None:
        self.host_waits: Counter[SourceLine] = Counter()
        self.routers: set[str] = set()
        self.problems: list[str] = []
        self.log = CommandLog()
        self._is_rank = False
        self._hook = stub.Hook(torch.compiler.disable(self._on_call))
        stub.HOOK.value = ctypes.cast(self._hook, ctypes.c_void_p).value
        stub.COMPUTES_ALL.value = values == "all"
        self.pose_as(GPUS["h100"])

        torch.backends.cudnn.enabled = False  # there is no stub of it
        torch.backends.cuda.enable_cudnn_sdp(False)
        if values != "none":
            self._operators = Operators(self._before_use, self.log, self.routers)
            interpret_our_kernels(self._before_use)
            self.log.follow_triton()
        if values == "all":
            torch._TorchCompileInductorWrapper.__call__ = _without_inductor  # type: ignore[method-assign,assignment]

    def pose_as(self, gpu: Gpu, *, overcommit: int = 1) -> None:
        """Choose the GPU, before CUDA starts. It hands out `overcommit` times what it shows."""
        self._gpu = gpu
        stub.GPU.name = f"NVIDIA {gpu.name} (null)".encode()
        for field in ("major_capability", "multiprocessors", "shared_memory", "memory"):
            setattr(stub.GPU, field, getattr(gpu, field))
        stub.GPU.limit = overcommit * gpu.memory
        stub.USED_BYTES.value = CONTEXT_BYTES

    def join(self, folder: Path, rank: int, world: int, running: Collection[int]) -> None:
        """Make this process a rank of the job whose matcher listens in `folder`."""
        self.client = Client(folder, rank, running)
        self.groups = Groups(rank, world, all_ranks_run=len(running) == world)
        self.nccl = Nccl(self.client, self.groups, self._gpu)
        self._gloo = Gloo(self.client)
        self._is_rank = True

    def _before_use(self) -> None:
        """Write the results of NCCL that the current stream has waited for."""
        if self._is_rank and stub.UNDELIVERED:
            with stub.plain_torch():
                self.nccl.deliver(stub.current_clock())

    def _on_call(self, pointer: "ctypes._Pointer[stub.StubCall]") -> int:
        """The stub's hook. Returns nonzero for a problem, since no exception can pass through C."""
        try:
            with self.log.off_the_clock, stub.plain_torch():
                problem = self._serve(pointer.contents)
        except OutOfMemory as shortfall:
            self.client.report(shortfall)
            return True
        except Exception:
            problem = f"The null GPU has failed.\n{traceback.format_exc()}"
        if problem is not None:
            self.problems.append(problem)
            if self._is_rank:
                self.client.report(JobFailed(f"Rank {self.client.rank}: {problem}"))
        return problem is not None

    def _serve(self, call: stub.StubCall) -> str | None:
        what = call.what.decode()
        if what == "unknown":
            return f"{current_line()} calls {call.name.decode()}, which the null GPU does not have."
        if what == "kernel":
            return (
                f"{current_line()} launches a kernel whose values the null GPU cannot compute. "
                "Use --values small, which guesses them."
            )
        if what == "synchronize":
            self.host_waits[current_line()] += 1
            if self._is_rank:
                self.nccl.wait_for(call.clock.contents)
        elif not self._is_rank:
            return f"{current_line()} calls NCCL in a process that is not a rank."
        elif what == "use":
            self.nccl.deliver(call.clock.contents)
        else:
            getattr(self.nccl, what)(call)
        return None


def _without_inductor(
    _wrapper: object, graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **_options: object
) -> object:
    """Compile for torch's own operators, since Inductor's kernels would write nothing here."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
