"""The null GPU of one process."""

import ctypes
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from .._user_script import SourceLine, current_line
from . import stub
from .client import Client
from .gloo import Gloo
from .groups import Groups
from .interpreter import interpret_our_kernels
from .nccl import Nccl
from .operators import Operators


class NullGpu:
    """Serves the stub's calls. Make one in a process that preloads the stub, then fork the ranks.

    Args:
        values: Which results to compute: "none", "small" or "all".

    Attributes:
        host_waits: How often each line has made the host wait for the device.
        problems: What the null GPU could not do. The call that asked for it has failed too, but a
            program may catch that.
    """

    def __init__(self, values: str) -> None:
        self.host_waits: Counter[SourceLine] = Counter()
        self.problems: list[str] = []
        stub.COMPUTES_ALL.value = values == "all"
        self._report: Callable[[str], None] = self.problems.append
        self._nccl: Nccl | None = None
        self._hook = stub.Hook(torch.compiler.disable(self._on_call))
        stub.HOOK.value = ctypes.cast(self._hook, ctypes.c_void_p).value

        torch.backends.cudnn.enabled = False  # there is no stub of it
        torch.backends.cuda.enable_cudnn_sdp(False)
        if values != "none":
            self._operators = Operators(self._before_use)
            interpret_our_kernels(self._before_use)
        if values == "all":
            torch._TorchCompileInductorWrapper.__call__ = _without_inductor  # type: ignore[method-assign,assignment]

    def join(self, folder: Path, rank: int, world: int, running: Collection[int]) -> None:
        """Make this process a rank of the job whose matcher listens in `folder`."""
        client = Client(folder, rank, running)
        groups = Groups(rank, world, all_ranks_run=len(running) == world)
        self._report = client.report
        self._nccl = Nccl(client, groups)
        self._gloo = Gloo(client)

    def finish(self) -> None:
        """Wait for what this rank has launched, since it may never meet its peers."""
        if torch.cuda.is_initialized():
            waits = self.host_waits.copy()
            torch.cuda.synchronize()
            self.host_waits = waits

    @property
    def sent_bytes(self) -> int:
        """The bytes that this rank would have sent through NCCL."""
        return self._nccl.sent_bytes if self._nccl else 0

    def _before_use(self) -> None:
        """Write the results of NCCL that the current stream has waited for."""
        if self._nccl and stub.UNDELIVERED:
            with stub.plain_torch():
                self._nccl.deliver(stub.current_clock())

    def _on_call(self, pointer: "ctypes._Pointer[stub.StubCall]") -> int:
        """The stub's hook. Returns nonzero for a problem, since no exception can pass through C."""
        try:
            with stub.plain_torch():
                problem = self._serve(pointer.contents)
        except Exception:
            problem = f"The null GPU has failed.\n{traceback.format_exc()}"
        if problem is not None:
            self._report(problem)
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
            if self._nccl:
                self._nccl.wait_for(call.clock.contents)
        elif self._nccl is None:
            return f"{current_line()} calls NCCL in a process that is not a rank."
        elif what == "use":
            self._nccl.deliver(call.clock.contents)
        else:
            getattr(self._nccl, what)(call)
        return None


def _without_inductor(
    _wrapper: object, graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **_options: object
) -> object:
    """Compile for torch's own operators, since Inductor's kernels would write nothing here."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
