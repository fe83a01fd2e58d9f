"""The null GPU of one process."""

import ctypes
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from .._source_lines import SourceLine, current_line
from . import stub
from .client import Client
from .gloo import Gloo
from .groups import Groups
from .interpreter import interpret_our_kernels
from .nccl import Nccl
from .operators import Operators, is_small


class NullGpu:
    """Takes the stub's calls. Make one in a process that has the stub preloaded, and fork it.

    Args:
        values: Which to compute: "none", "small" or "all".

    Attributes:
        host_waits: How often each line has made the host wait for the device.
        problems: What the null GPU could not do. The call that asked for it has failed too, but a
            program may catch that.
    """

    def __init__(self, values: str) -> None:
        self.host_waits: Counter[SourceLine] = Counter()
        self.problems: list[str] = []
        self._computes_all = stub.COMPUTES_ALL.value = values == "all"
        self._report: Callable[[str], None] = self.problems.append
        self._nccl: Nccl | None = None
        self._hook = stub.Hook(torch.compiler.disable(self._on_call))
        stub.HOOK.value = ctypes.cast(self._hook, ctypes.c_void_p).value

        torch.backends.cudnn.enabled = False  # there is no stub of it
        torch.backends.cuda.enable_cudnn_sdp(False)
        if values != "none":
            self._operators = Operators(
                computes_all=self._computes_all, before_use=self._before_use
            )
            interpret_our_kernels(self._operators.are_computed, self._before_use)
        if self._computes_all:
            torch._TorchCompileInductorWrapper.__call__ = _without_inductor  # type: ignore[method-assign,assignment]

    def join(self, folder: Path, rank: int, world: int, running: Collection[int]) -> None:
        """Make this process a rank of the job whose matcher listens in `folder`."""
        client = Client(folder, rank, running)
        groups = Groups(rank, world, all_ranks_run=len(running) == world)
        self._report = client.report
        self._nccl = Nccl(client, groups, self._is_computed)
        self._gloo = Gloo(client)

    def finish(self) -> None:
        """Wait for what this rank has launched, since it may never meet its peers."""
        if torch.cuda.is_initialized():
            waits = self.host_waits.copy()
            torch.cuda.synchronize()
            self.host_waits = waits

    @property
    def sent_bytes(self) -> int:
        """Through NCCL."""
        return self._nccl.sent_bytes if self._nccl else 0

    def _is_computed(self, dtype: torch.dtype, count: int) -> bool:
        return self._computes_all or is_small(dtype, count)

    def _before_use(self) -> None:
        if self._nccl and stub.UNDELIVERED:
            with stub.plain_torch():
                self._nccl.deliver(stub.current_clock())

    def _on_call(self, pointer: Any) -> int:
        """No exception can pass through C."""
        try:
            with stub.plain_torch():
                problem = self._serve(pointer.contents)
        except Exception:
            problem = f"The null GPU has failed.\n{traceback.format_exc()}"
        if problem is not None:
            self._report(problem)
        return problem is not None

    def _serve(self, call: stub.Call) -> str | None:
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
            if self._nccl:
                self._nccl.wait_for(call.clock.contents)
        elif self._nccl is None:
            return f"{current_line()} calls NCCL in a process that is not a rank."
        elif what == "use":
            self._nccl.deliver(call.clock.contents)
        else:
            getattr(self._nccl, what)(call)
        return None


def _without_inductor(_wrapper: object, graph: Any, inputs: Any, **_options: Any) -> Any:
    """The same graphs on torch's operators, since Inductor's kernels would write nothing."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
