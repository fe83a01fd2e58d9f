"""A stage's result as bytes: a header that describes it, and then its tensors' elements."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._encoding import as_bytes, from_json_bytes
from parallel_state._validation import ceil_div

from .values import allocate, describe, distinct_tensors

HEADER_BYTES = 8192  # enough for about 150 tensors
_ALIGNMENT = torch.complex128.itemsize  # so that bytes can be viewed as any dtype


def pack(value: Any, stage: int, min_bytes: int, device: torch.device) -> torch.Tensor:
    """The message for what `stage` returned, padded to `min_bytes` if it is shorter."""
    header = _header_of(value, stage)
    message = torch.empty(max(message_bytes(value), min_bytes), dtype=torch.uint8, device=device)
    message[:HEADER_BYTES].copy_(header, non_blocking=True)  # or the host would wait for the pass
    for tensor, part in _parts(value, message):
        part.copy_(tensor)
    return message


def read_header(message: torch.Tensor, device: torch.device) -> Any:
    """A value like the one in `message`, with empty tensors. The host waits for the device."""
    return allocate(from_json_bytes(message[:HEADER_BYTES]), device)


def unpack(message: torch.Tensor, value: Any) -> None:
    """Fill the tensors that `read_header` made. As views, they would keep the padding alive."""
    for tensor, part in _parts(value, message):
        tensor.copy_(part)


def message_bytes(value: Any) -> int:
    """The size of its message, before padding."""
    return HEADER_BYTES + sum(map(_aligned_bytes, distinct_tensors(value)))


def _header_of(value: Any, stage: int) -> torch.Tensor:
    text = json.dumps(describe(value, stage), separators=(",", ":")).encode()
    if len(text) > HEADER_BYTES:
        raise ArgumentError(
            f"What stage {stage} returned takes {len(text)} bytes to describe, and the limit "
            f"is {HEADER_BYTES}. Stack its tensors, and put long lists of numbers into tensors."
        )
    return as_bytes(text.ljust(HEADER_BYTES))


def _parts(value: Any, message: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor of `value` that has elements, and a view of their place in `message`."""
    start = HEADER_BYTES
    for tensor in distinct_tensors(value):
        if tensor.numel():
            part = message[start : start + tensor.nbytes]
            yield tensor.detach(), part.view(tensor.dtype).view(tensor.shape)
            start += _aligned_bytes(tensor)


def _aligned_bytes(tensor: torch.Tensor) -> int:
    return ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
