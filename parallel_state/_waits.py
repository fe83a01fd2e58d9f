"""The places where a rank may wait for others. A profiler shows them, and a meter times them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
import torch.distributed as dist

from . import _torch_private

#: It surrounds a wait, and is told whether that is for another stage of the pipeline.
WaitTimer = Callable[[bool], AbstractContextManager[None]]

_timers: list[WaitTimer] = []


def profiled(name: str) -> AbstractContextManager[object]:
    """A profiler's range. It costs next to nothing while no profiler runs."""
    if torch.compiler.is_compiling() or not _torch_private.is_profiling():
        return nullcontext()
    return torch.profiler.record_function(f"parallel_state::{name}")


def waiting(name: str, group: dist.ProcessGroup | None = None) -> AbstractContextManager[None]:
    """Surround a collective on `group`, or the wait for one that was started earlier."""
    if torch.compiler.is_compiling() or not (_timers or _torch_private.is_profiling()):
        return nullcontext()
    if group is None:
        return _observed(name, for_stage=False)
    return _observed(f"{name}({group.group_desc})", for_stage=group.group_desc == "pp")


@contextmanager
def timing_waits(timer: WaitTimer) -> Iterator[None]:
    _timers.append(timer)
    try:
        yield
    finally:
        _timers.remove(timer)


@contextmanager
def _observed(name: str, for_stage: bool) -> Iterator[None]:
    with profiled(name), ExitStack() as stack:
        for timer in _timers:
            stack.enter_context(timer(for_stage))
        yield
