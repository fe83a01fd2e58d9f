"""The scratch memory that Megatron's layers keep in `parallel_state`. It dies with the context."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._errors import NotInitializedError
from .._groups import require, state
from .._peers import collective_device


class _MemoryBuffer:
    """Named scratch tensors that grow on demand. Two live tensors must not use one name."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffer: dict[tuple[str, torch.dtype], torch.Tensor] = {}

    def get_tensor(
        self,
        tensor_shape: Sequence[int],
        dtype: torch.dtype,
        name: str,
        mem_alloc_context: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> torch.Tensor:
        count = math.prod(tensor_shape)
        held = self.buffer.get((name, dtype))
        if held is None or held.numel() < count:
            with (mem_alloc_context or nullcontext)():
                held = torch.empty(count, dtype=dtype, device=self.device)
                self.buffer[name, dtype] = held
        return held[:count].view(tuple(tensor_shape))


def get_global_memory_buffer() -> _MemoryBuffer:
    """Scratch tensors on the device that the tensor-parallel group uses."""
    context = require("global memory buffer")
    if "plain" not in state.buffers:
        state.buffers["plain"] = _MemoryBuffer(collective_device(context.group("tp")))
    return state.buffers["plain"]


def get_global_symmetric_memory_buffer() -> Any:
    """The symmetric memory that Megatron's inference engine has set up."""
    require("global symmetric memory buffer")
    if "symmetric" not in state.buffers:
        raise NotInitializedError(
            "The global symmetric memory buffer is not initialized: it was not built for this "
            "context. Megatron's inference engine builds it, after compat.install_as_megatron()."
        )
    return state.buffers["symmetric"]


def destroy_global_memory_buffer() -> None:
    """Free the scratch tensors."""
    state.buffers.pop("plain", None)


def destroy_global_symmetric_memory_buffer() -> None:
    """Free the symmetric memory."""
    state.buffers.pop("symmetric", None)
