"""The copy of a rank's share from which a save in the background writes."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from .tensor_files import FileParts

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU

# Faulting in fresh pages can take ten times as long as the copy. A process has one save under way
# at most, so the next can take over the last one's buffers.
_buffers_by_model: weakref.WeakKeyDictionary[nn.Module, list[torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


def snapshot(files: list[FileParts], model: nn.Module) -> list[FileParts]:
    """Copy the parts of `files` to the CPU, into a buffer for each file, which `model` keeps."""
    gpus = {part.view.device for contents in files for part in contents if part.view.is_cuda}
    sizes = [sum(part.view.nbytes for part in contents) for contents in files]
    if model not in _buffers_by_model or list(map(len, _buffers_by_model[model])) != sizes:
        release_snapshot(model)
        _buffers_by_model[model] = [_allocate(size, next(iter(gpus), None)) for size in sizes]
    copies = list(map(_copy_into, _buffers_by_model[model], files))
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return copies


def release_snapshot(model: nn.Module) -> None:
    _buffers_by_model.pop(model, None)


@torch.inference_mode(False)  # or a later save outside that mode could not write to it
def _allocate(size: int, gpu: torch.device | None) -> torch.Tensor:
    """Bytes on the CPU, which are pinned if they are to be filled from a `gpu`.

    Torch's `pin_memory=True` would round the size up to a power of two, and never give it back.
    """
    if gpu is None or size == 0:
        return torch.from_numpy(np.empty(size, np.uint8))  # unlike torch, it asks for huge pages
    # A mapping has its pages to itself, which CUDA requires, and a fork does not copy it.
    array = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    address = array.ctypes.data
    with torch.cuda.device(gpu):
        runtime = torch.cuda.cudart()
        if runtime.cudaHostRegister(address, size, _PORTABLE) == runtime.cudaError.success:
            weakref.finalize(array, _unpin, address, gpu).atexit = False
        else:
            # Pageable memory is only slower. But CUDA keeps the error, and the next launch would
            # raise it.
            with suppress(RuntimeError):
                torch.ones(1, device=gpu)
    return torch.from_numpy(array)


def _unpin(address: int, gpu: torch.device) -> None:
    if torch.cuda.is_initialized():  # not in a forked child
        with torch.cuda.device(gpu):  # the writer's thread would otherwise open a context on GPU 0
            torch.cuda.cudart().cudaHostUnregister(address)


def _copy_into(buffer: torch.Tensor, contents: FileParts) -> FileParts:
    copies = []
    slices = buffer.split([part.view.nbytes for part in contents])
    for part, memory in zip(contents, slices, strict=True):
        copy = memory.view(part.view.dtype).view(part.box.sizes).copy_(part.view, non_blocking=True)
        copies.append(part._replace(view=copy))
    return copies
