"""The copy of a rank's share from which a save in the background writes."""

import weakref

import numpy as np
import torch
from torch import nn

from ..catalog import Part
from .files import Contents

# Faulting in fresh pages can take ten times as long as the copy. A process has one save under way
# at most, so the next can take over the last one's buffers.
_buffers_by_model: weakref.WeakKeyDictionary[nn.Module, list[torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


def snapshot(files: list[Contents], model: nn.Module) -> list[Contents]:
    """The same with copies on the CPU, in one buffer for each file. `model` keeps the buffers."""
    gpus = {part.view.device for contents in files for part in contents if part.view.is_cuda}
    sizes = [sum(part.view.nbytes for part in contents) for contents in files]
    if model not in _buffers_by_model or list(map(len, _buffers_by_model[model])) != sizes:
        release_snapshot(model)
        _buffers_by_model[model] = [_allocate(size, is_pinned=bool(gpus)) for size in sizes]
    copies = list(map(_copy_into, _buffers_by_model[model], files))
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return copies


def release_snapshot(model: nn.Module) -> None:
    _buffers_by_model.pop(model, None)


@torch.inference_mode(False)  # or a later save outside that mode could not write to it
def _allocate(size: int, *, is_pinned: bool) -> torch.Tensor:
    if is_pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.from_numpy(np.empty(size, np.uint8))  # unlike torch, it asks for huge pages


def _copy_into(buffer: torch.Tensor, contents: Contents) -> Contents:
    copies = []
    rooms = buffer.split([part.view.nbytes for part in contents])
    for part, room in zip(contents, rooms, strict=True):
        copy = room.view(part.view.dtype).view(part.box.sizes).copy_(part.view, non_blocking=True)
        copies.append(Part(part.section, part.name, part.box, copy))
    return copies
