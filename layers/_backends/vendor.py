"""What TE's, Apex's and Triton's kernels need of their operands: device, dtype and alignment."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch

from fp8._casts import Stack
from parallel_state._torch_private import current_gpu

from .interface import NormInputs, Operand, data_of

DEVICE_TYPE = "cuda"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)

_Operands = Operand | Stack | NormInputs
_Method = TypeVar("_Method", bound=Callable[..., object])


def on_input_device(method: _Method) -> _Method:
    """Run a kernel with its first operand's device current, and outside any compiled graph.

    Vendors launch on the current device, wherever the data is. Apex's norms then return zeros.
    """

    @functools.wraps(method)
    def guarded(self: object, x: _Operands, *args: object, **kwargs: object) -> object:
        first = x[0] if isinstance(x, tuple) else data_of(x)
        if first.get_device() == current_gpu():
            return method(self, x, *args, **kwargs)
        with torch.cuda.device(first.device):
            return method(self, x, *args, **kwargs)

    reason = "a vendor's kernel; backend='torch' can be traced"
    return cast(_Method, torch.compiler.disable(guarded, reason=reason))


def is_supported(*tensors: torch.Tensor) -> bool:
    """Whether a vendor's kernels take these. None has float64, and an empty launch fails."""
    for x in tensors:  # noqa: SIM110, since `all` takes three times as long
        if x.dtype not in FLOATS or not x.numel():
            return False
    return True


def is_dense(x: torch.Tensor) -> bool:
    """Whether `x` can be passed as a bare pointer, for 16-byte loads."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def dense(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`x` in `dtype`, copied if it is not dense."""
    x = x if dtype in (None, x.dtype) else x.to(dtype)
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


def shared_dtype(first: torch.dtype, *others: torch.dtype) -> torch.dtype:
    """The dtype for a kernel whose operands must all have one, chosen so that none is rounded."""
    return first if all(other == first for other in others) else torch.float32
