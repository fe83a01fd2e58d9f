"""The functions and variables of null_gpu.c, and the CPU's view of its memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

import numpy as np
import torch

from .build import LIBRARY
from .recording import COMMAND

_MOST_STREAMS = 512
_LOG_SIZE = 2**20
_CPU = torch.device("cpu")
SEQUENCES = list, tuple  # quicker than `list | tuple`, which every operator would build anew


class Clock(ctypes.Structure):
    """A stream's or an event's vector clock: each stream's latest NCCL launch that precedes it."""

    _fields_ = (("latest", c_uint32 * _MOST_STREAMS),)

    def launches(self) -> list[int]:
        latest = np.frombuffer(memoryview(self), np.uint32)
        return latest[latest > 0].tolist()


class GpuProperties(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 64),
        ("major_capability", c_int),
        ("multiprocessors", c_int),
        ("shared_memory", c_int),
        ("memory", c_size_t),
        ("limit", c_size_t),
    )


class CommunicatorHandle(ctypes.Structure):
    _fields_ = (("size", c_int), ("rank", c_int), ("charged", c_size_t))


class StubCall(ctypes.Structure):
    """What the stub passes to its hook. Which fields are set depends on `what`."""

    _fields_ = (
        ("what", c_char_p),
        ("name", c_char_p),
        ("clock", POINTER(Clock)),
        ("communicator", c_void_p),
        ("source", c_void_p),
        ("target", c_void_p),
        ("count", c_size_t),
        ("dtype", c_int),
        ("reduction", c_int),
        ("peer", c_int),
    )


Hook = ctypes.CFUNCTYPE(c_int, POINTER(StubCall))

LIBRARY_HANDLE = ctypes.PyDLL(LIBRARY)
HOOK = c_void_p.in_dll(LIBRARY_HANDLE, "null_hook")
COMPUTES_ALL = c_bool.in_dll(LIBRARY_HANDLE, "null_computes_all")
UNDELIVERED = c_uint32.in_dll(LIBRARY_HANDLE, "null_undelivered")
POLLED = Clock.in_dll(LIBRARY_HANDLE, "null_polled")
IS_FINISHED = c_void_p.in_dll(LIBRARY_HANDLE, "null_is_finished")
GPU = GpuProperties.in_dll(LIBRARY_HANDLE, "null_gpu")
USED_BYTES = c_size_t.in_dll(LIBRARY_HANDLE, "null_used")
LOG = np.frombuffer(
    memoryview((c_char * (_LOG_SIZE * COMMAND.itemsize)).in_dll(LIBRARY_HANDLE, "null_log")),
    COMMAND,
)
LOG_LENGTH = c_size_t.in_dll(LIBRARY_HANDLE, "null_log_length")
LAST_KERNEL = c_size_t.in_dll(LIBRARY_HANDLE, "null_last_kernel")
HOST_SECONDS = c_double.in_dll(LIBRARY_HANDLE, "null_host_seconds")

LIBRARY_HANDLE.null_set_in_operator.argtypes = [c_bool]
LIBRARY_HANDLE.null_set_in_operator.restype = c_bool
LIBRARY_HANDLE.null_clock_of.argtypes = [c_void_p]
LIBRARY_HANDLE.null_clock_of.restype = POINTER(Clock)
LIBRARY_HANDLE.null_add_launch.argtypes = [c_void_p, c_void_p, c_uint32]
LIBRARY_HANDLE.null_log_launch.argtypes = [c_void_p, c_uint32]
LIBRARY_HANDLE.null_charge.argtypes = [c_void_p, c_size_t]
LIBRARY_HANDLE.null_charge.restype = c_size_t


def current_clock() -> Clock:
    """The clock of the current CUDA stream."""
    stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
    return LIBRARY_HANDLE.null_clock_of(stream).contents


@contextmanager
def in_operator() -> Iterator[bool]:
    """Have the stub accept kernels and skip copies, since the caller will write the results.

    Yields whether this thread was in an operator already.
    """
    was_inside = LIBRARY_HANDLE.null_set_in_operator(True)
    try:
        yield was_inside
    finally:
        LIBRARY_HANDLE.null_set_in_operator(was_inside)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Hide our own work on the CPU from the script's modes, autocast and autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def memory_at(address: int, size: int) -> torch.Tensor:
    """A CPU tensor over those bytes."""
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage)


def fill(tensor: torch.Tensor, is_one: bool) -> None:
    """Fill a new CUDA tensor with ones or zeros, as a rule without another operator."""
    with torch._C.DisableTorchFunction():
        if tensor.layout == torch.strided and tensor.is_contiguous():
            values = _bytes_of(int(is_one), tensor.dtype) * tensor.numel()
            ctypes.memmove(tensor.data_ptr(), values, len(values))
            return
    with plain_torch():
        on_cpu(tensor).copy_(torch.tensor(is_one, device=_CPU))


@cache
def _bytes_of(number: int, dtype: torch.dtype) -> bytes:
    with plain_torch():
        return torch.tensor([number], device=_CPU).to(dtype).view(torch.uint8).numpy().tobytes()


def on_cpu(value: Any) -> Any:
    """An argument, with each CUDA tensor replaced by a CPU tensor over the same bytes."""
    if isinstance(value, torch.Tensor):
        return _view_on_cpu(value) if value.is_cuda else value
    if isinstance(value, SEQUENCES):
        make = getattr(value, "_make", type(value))  # Triton's kernels take named tuples
        return make(map(on_cpu, value))
    if isinstance(value, torch.Generator):
        return None
    return _CPU if isinstance(value, torch.device) else value


def _view_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in `value`, which may be nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, SEQUENCES) else ():
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, SEQUENCES):
            found += tensors_in(item)
    return found
