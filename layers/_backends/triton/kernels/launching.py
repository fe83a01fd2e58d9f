"""Launching a Triton kernel, on a GPU or in the interpreter, and sizing its grid."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import triton
from triton.compiler import CompiledKernel

from parallel_state._torch_private import current_gpu, current_raw_stream

# Triton reads TRITON_INTERPRET as it is imported, so a later change of the variable does not count.
IS_INTERPRETED = not isinstance(triton.language.max, triton.JITFunction)

_MOST_PLANS = 4096  # experts and packed batches bring new shapes all the time

_Plan = TypeVar("_Plan")
plans: dict[tuple[object, ...], Any] = {}  # by kernel, sizes and signature. None holds a tensor.


class KernelLauncher:
    """Launches one compiled variant of a kernel, on a grid of one dimension.

    Only that dimension may exceed 65,535 programs. The first call's arguments choose the variant,
    so later ones must have the same types, alignments and numbers. `kernel[grid](*args)` works all
    that out anew, which takes the host several times as long as the launch.
    """

    def __init__(
        self, kernel: triton.JITFunction, programs: int, device: torch.device, warps: int
    ) -> None:
        self.kernel = kernel
        self.programs = programs
        self.warps = warps
        self._gpu = device.index or 0
        self._launch: Callable[..., None] | None = None

    def __call__(self, *args: object) -> None:
        if IS_INTERPRETED:
            with np.errstate(all="ignore"):  # a GPU does not warn of overflow either
                self.kernel[(self.programs,)](*_with_fp8_as_bytes(args))
            return
        if self._gpu != current_gpu():
            with torch.cuda.device(self._gpu):  # Triton launches there, wherever the data is
                self(*args)
            return
        if self._launch is None:
            compiled = self.compile(*args)
            launch = partial(compiled.run, self.programs, 1, 1)  # which loads `function`
            no_hooks = None, None, None
            self._handles = compiled.function, compiled.packed_metadata, *no_hooks
            self._launch = launch
        self._launch(current_raw_stream(self._gpu), *self._handles, *args)

    def compile(self, *args: object) -> CompiledKernel:
        # A fused multiply-add rounds once and torch twice. Kernels bound by memory need none.
        options = {"num_warps": self.warps, "enable_fp_fusion": False}
        return self.kernel.warmup(*_with_fp8_as_bytes(args), grid=(self.programs,), **options)


def _with_fp8_as_bytes(x: Any) -> Any:
    """Kernel arguments, with each FP8 tensor viewed as the bytes that our kernels write.

    Triton has no E8M0, and no E4M3 before Ada. A compiled kernel takes only addresses, so its
    launches need no such views.
    """
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(map(_with_fp8_as_bytes, x))
    is_fp8 = isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize == 1
    return x.view(torch.uint8) if is_fp8 else x


def launch(
    kernel: triton.JITFunction,
    programs: int,
    device: torch.device,
    *args: object,
    warps: int = 4,
    varying: int = 0,
) -> None:
    """Run `kernel`, unless it has no programs.

    Args:
        varying: So many first arguments have a declared type and are not specialised.
    """
    if programs:
        key = kernel.fn, programs, device, warps, *signature_of(args[varying:])
        (plans.get(key) or keep_plan(key, KernelLauncher(kernel, programs, device, warps)))(*args)


def keep_plan(key: tuple[object, ...], plan: _Plan) -> _Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def signature_of(args: tuple[object, ...]) -> list[object]:
    """All that Triton may compile into a kernel for these arguments, which may be nested."""
    signature: list[object] = []
    for x in args:
        if isinstance(x, torch.Tensor):
            signature += x.dtype, x.data_ptr() % 16
        elif isinstance(x, tuple):
            signature += signature_of(x)
        else:
            signature.append(x)
    return signature


def block_shape(columns: int, size: int) -> tuple[int, int]:
    """The height and width, both powers of two, of a block of `size` values in rows that long."""
    width = min(1 << (columns - 1).bit_length(), size)
    return size // width, width
