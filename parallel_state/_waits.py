"""The places where a rank may wait for others. A profiler shows them, and a meter times them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Protocol
from weakref import WeakSet

import torch
import torch.distributed as dist

from . import _torch_private


class WaitTimer(Protocol):
    def timing(self, for_stage: bool) -> AbstractContextManager[None]:
        """Surround a wait, which may be for another stage of the pipeline."""


#: Every wait is timed by each of these, until that timer is garbage-collected.
timers: WeakSet[WaitTimer] = WeakSet()
_UNOBSERVED = nullcontext()


def profiled(name: str) -> AbstractContextManager[object]:
    """A profiler's range. It costs next to nothing while no profiler runs."""
    if torch.compiler.is_compiling() or not _torch_private.is_profiling():
        return nullcontext()
    return torch.profiler.record_function(f"parallel_state::{name}")


def waiting(name: str, group: dist.ProcessGroup | None = None) -> AbstractContextManager[None]:
    """Surround a collective on `group`, or the wait for one that was started earlier."""
    if torch.compiler.is_compiling() or not (timers or _torch_private.is_profiling()):
        return _UNOBSERVED
    if group is None:
        return _observed(name, for_stage=False)
    return _observed(f"{name}({group.group_desc})", for_stage=group.group_desc == "pp")


def all_reduce_max_(x: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Replace `x` by its elementwise maximum over `group`. With None it stays as it is."""
    if group is not None:
        with waiting("all_reduce", group):
            dist.all_reduce(x, dist.ReduceOp.MAX, group)
    return x


@contextmanager
def _observed(name: str, for_stage: bool) -> Iterator[None]:
    with profiled(name), ExitStack() as stack:
        for timer in timers:
            stack.enter_context(timer.timing(for_stage))
        yield
