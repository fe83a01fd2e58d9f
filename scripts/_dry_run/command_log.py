"""The stub's log of commands, to which Python adds each kernel's work and the host's own time."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime import JITFunction

from .._hardware import KernelCost
from . import stub
from .costs import bytes_of
from .recording import PRECISIONS, CommandKind
from .triton_launches import intercept_launches

_T = TypeVar("_T")
_DTYPE_NUMBERS = {precision: number for number, precision in PRECISIONS.items()}
_FIELDS = {name: stub.LOG[name] for name in stub.LOG.dtype.names or ()}


class _HostClock(threading.local):
    """Counts a thread's CPU time, except in a block that it guards: that is the null GPU's work."""

    def __init__(self) -> None:
        self._depth = 0
        self._resumed_at = 0.0

    def __enter__(self) -> None:
        if not self._depth:
            stub.HOST_SECONDS.value += time.thread_time() - self._resumed_at
        self._depth += 1

    def __exit__(self, *_error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._resumed_at = time.thread_time()


class CommandLog:
    """Describes the kernels in the stub's log, which itself knows only cuBLAS's FLOPs.

    Attributes:
        off_the_clock: A context manager, whose time does not count as the script's.
    """

    def __init__(self) -> None:
        self.off_the_clock = _HostClock()
        self._numbers = {"kernel": 0}  # by name

    def __len__(self) -> int:
        return stub.LOG_LENGTH.value

    @property
    def kernel_names(self) -> list[str]:
        return list(self._numbers)

    def since(self, start: int) -> NDArray[np.void] | None:
        """A copy of the commands from position `start` on, unless some have been overwritten."""
        if len(self) - start > len(stub.LOG):
            return None
        return stub.LOG.take(np.arange(start, len(self)), mode="wrap")

    def run(self, name: str, launch: Callable[[], _T], cost_of: Callable[[_T], KernelCost]) -> _T:
        """Call `launch`, and give its whole cost to the last kernel that is its own."""
        with self.off_the_clock:
            start = len(self)
            result = launch()
            for position in range(stub.LAST_KERNEL.value - 1, start - 1, -1):
                place = position % len(stub.LOG)
                if _is_undescribed(place):
                    with torch._C.DisableTorchFunction():
                        self._describe(place, name, cost_of(result), start)
                    break
        return result

    def follow_triton(self) -> None:
        """Patch Triton and Inductor. A kernel is taken to move each of its tensors once."""
        # On torch 2.11 the import asks for a GPU, and asking CUDA would spoil it for a fork.
        with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
            from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        run_tuned, compile_kernel = CachingAutotuner.run, JITFunction._do_compile

        def follow(name: str, args: object, launch: Callable[[], _T]) -> _T:
            return self.run(name, launch, lambda _: KernelCost(bytes_of(args)))

        def follow_tuned(kernel: Any, *args: object, **kwargs: Any) -> object:
            name = kernel.inductor_meta["kernel_name"]
            return follow(name, args, partial(run_tuned, kernel, *args, **kwargs))

        intercept_launches(lambda kernel, _, args, launch: follow(kernel.fn.__name__, args, launch))

        def compile_off_the_clock(*args: object, **kwargs: object) -> object:
            with self.off_the_clock:
                return compile_kernel(*args, **kwargs)

        JITFunction._do_compile = compile_off_the_clock
        CachingAutotuner.run = follow_tuned  # type: ignore[method-assign,assignment]

    def _describe(self, place: int, name: str, cost: KernelCost, start: int) -> None:
        _FIELDS["name"][place] = self._numbers.setdefault(name, len(self._numbers))
        _FIELDS["bytes"][place] = cost.moved_bytes
        if cost.flops and (own := self.since(start)) is not None and not own["flops"].any():
            _FIELDS["flops"][place] = cost.flops
            _FIELDS["dtype"][place] = _DTYPE_NUMBERS.get(cost.precision, 0)


def _is_undescribed(place: int) -> bool:
    return _FIELDS["kind"].item(place) == CommandKind.KERNEL and not _FIELDS["name"].item(place)
