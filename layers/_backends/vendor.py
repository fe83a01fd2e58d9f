"""What the vendors' kernels demand of their callers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fp8._casts import Quantized, Stack, as_stack

DEVICE_TYPE = "cuda"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)

_Method = TypeVar("_Method", bound=Callable[..., Any])


def on_input_device(method: _Method) -> _Method:
    """Run a kernel with its first operand's device current, and outside any compiled graph.

    Vendors launch on the current device, wherever the data is. Apex's norms then return zeros.
    """

    @functools.wraps(method)
    def guarded(self: Any, x: torch.Tensor | Stack | Quantized, *args: Any, **kwargs: Any) -> Any:
        first = x.data if isinstance(x, Quantized) else as_stack(x)[0]
        with torch.cuda.device(first.device):
            return method(self, x, *args, **kwargs)

    return cast(
        _Method,
        torch.compiler.disable(guarded, reason="a vendor's kernel; backend='torch' can be traced"),
    )


def takes(*tensors: torch.Tensor) -> bool:
    """Whether a vendor has kernels for these.

    None has float64, and a launch over no elements fails.
    """
    return all(x.dtype in FLOATS and x.numel() > 0 for x in tensors)


def is_dense(x: torch.Tensor) -> bool:
    """Whether `x` can be passed as a bare pointer, for 16-byte loads."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def dense(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`x` in `dtype`, copied if it is not dense."""
    x = x if dtype is None else x.to(dtype)
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


def shared_dtype(first: torch.dtype, *others: torch.dtype) -> torch.dtype:
    """The dtype for a kernel that takes only one, so that no operand is rounded."""
    return first if all(other == first for other in others) else torch.float32
