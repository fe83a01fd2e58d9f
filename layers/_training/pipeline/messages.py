"""A stage's result as one message: a JSON header that describes it, then its tensors' bytes."""

import itertools
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from parallel_state import ArgumentError
from parallel_state._encoding import as_bytes, dtype_name, dtype_named, from_json_bytes
from parallel_state._validation import ceil_div

from .values import distinct_tensors

HEADER_BYTES = 8192  # enough for about 150 tensors
_ALIGNMENT = torch.complex128.itemsize  # so that bytes can be viewed as any dtype
_SCALARS = (bool, int, float, str, type(None))
_OVERLAPS = "_overlapped_another"  # an attribute of a received tensor


def pack(value: object, stage: int, min_bytes: int, device: torch.device) -> torch.Tensor:
    """Pack what `stage` returned into a message, padded to `min_bytes` if it is shorter."""
    header = _header_of(value, stage)
    message = torch.empty(max(message_bytes(value), min_bytes), dtype=torch.uint8, device=device)
    message[:HEADER_BYTES].copy_(header, non_blocking=True)  # or the host would wait for the pass
    for tensor, part in _parts(value, message):
        part.copy_(tensor)
    return message


def read_header(message: torch.Tensor, device: torch.device) -> object:
    """Allocate the value that `message` describes, unfilled. The host waits for the device."""
    return _allocate(from_json_bytes(message[:HEADER_BYTES]), device, tensors=[])


def unpack(message: torch.Tensor, value: object) -> None:
    """Copy `message` into the tensors from `read_header`. Views would keep the padding alive."""
    for tensor, part in _parts(value, message):
        tensor.copy_(part)


def message_bytes(value: object) -> int:
    """The size of the message for `value`, before padding."""
    return HEADER_BYTES + sum(map(_aligned_bytes, distinct_tensors(value)))


def overlapped_another(received: torch.Tensor) -> bool:
    """Whether a tensor shared memory with another in the same result, before it was sent."""
    return _OVERLAPS in vars(received)


def _header_of(value: object, stage: int) -> torch.Tensor:
    dense = [x for x in distinct_tensors(value) if x.layout == torch.strided and x.numel()]
    overlapping = {x for pair in itertools.combinations(dense, 2) if _overlap(*pair) for x in pair}
    description = _describe(value, stage, overlapping, numbers={})
    text = json.dumps(description, separators=(",", ":")).encode()
    if len(text) > HEADER_BYTES:
        raise ArgumentError(
            f"What stage {stage} returned takes {len(text)} bytes to describe, and the limit "
            f"is {HEADER_BYTES}. Stack its tensors, and put long lists of numbers into tensors."
        )
    return as_bytes(text.ljust(HEADER_BYTES))


def _parts(value: object, message: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor of `value` that has elements, and a view of their place in `message`."""
    start = HEADER_BYTES
    for tensor in distinct_tensors(value):
        if tensor.numel():
            part = message[start : start + tensor.nbytes]
            yield tensor.detach(), part.view(tensor.dtype).view(tensor.shape)
            start += _aligned_bytes(tensor)


def _aligned_bytes(tensor: torch.Tensor) -> int:
    return ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT


def _describe(
    value: Any, stage: int, overlapping: set[torch.Tensor], numbers: dict[torch.Tensor, int]
) -> list[object]:
    """JSON that holds all of `value` but its tensors' elements."""
    if isinstance(value, torch.Tensor) and value in numbers:
        return ["same", numbers[value]]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        numbers[value] = len(numbers)
        kind = "overlapping" if value in overlapping else "tensor"
        return [kind, dtype_name(value.dtype), value.shape, value.requires_grad, value.is_cpu]
    if type(value) in _SCALARS:
        return ["scalar", value]
    inner = partial(_describe, stage=stage, overlapping=overlapping, numbers=numbers)
    if type(value) in (tuple, list):
        return [type(value).__name__, *map(inner, value)]
    if type(value) is dict and all(type(key) in _SCALARS for key in value):
        return ["dict", *([key, inner(item)] for key, item in value.items())]
    kind = f"{value.layout} tensor" if isinstance(value, torch.Tensor) else type(value).__name__
    raise ArgumentError(
        f"Stage {stage} returned a {kind}, which cannot be sent. Return dense tensors, numbers, "
        "strings and None, alone or in plain tuples, lists and dictionaries."
    )


def _allocate(description: list[Any], device: torch.device, tensors: list[torch.Tensor]) -> object:
    """A value like the one described, with empty tensors. Those that were on a CPU stay there."""
    kind, *fields = description
    if kind in ("tensor", "overlapping"):
        dtype, shape, requires_grad, is_cpu = fields
        tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu" if is_cpu else device)
        if kind == "overlapping":
            vars(tensor)[_OVERLAPS] = True
        tensors.append(tensor.requires_grad_(requires_grad))
        return tensor
    if kind == "same":
        return tensors[fields[0]]
    if kind == "scalar":
        return fields[0]
    if kind == "dict":
        return {key: _allocate(item, device, tensors) for key, item in fields}
    items = [_allocate(item, device, tensors) for item in fields]
    return tuple(items) if kind == "tuple" else items


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have a byte in common. Slices of one tensor often have none."""
    if first.untyped_storage() is not second.untyped_storage():
        return False
    anchor = np.zeros(1, np.uint8)  # only addresses are compared, and no memory is read

    def bytes_of(x: torch.Tensor) -> np.typing.NDArray[np.uint8]:
        shape = int(x.storage_offset()) + 1, *x.shape, x.itemsize
        strides = *(x.itemsize * stride for stride in (1, *x.stride())), 1
        return np.lib.stride_tricks.as_strided(anchor, shape, strides)[-1]

    return np.shares_memory(bytes_of(first), bytes_of(second))
