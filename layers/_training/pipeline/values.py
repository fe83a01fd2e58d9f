"""What a stage takes and returns: a tensor, or tuples, lists and dictionaries of tensors."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from parallel_state import ArgumentError
from parallel_state._encoding import dtype_name, dtype_named

_SCALARS = (bool, int, float, str, type(None))
_OVERLAPS = "_overlapped_another"  # an attribute of a received tensor


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in `value`, depth first."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def distinct_tensors(value: Any) -> list[torch.Tensor]:
    """The same, with a tensor that occurs several times only at its first place."""
    return list(dict.fromkeys(tensors_in(value)))


def copy_of(value: Any, *, detach: bool = True) -> Any:
    """`value` with a copy of each tensor in its plain containers."""
    return map_tensors(cache(lambda x: (x.detach() if detach else x).clone()), value)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its plain containers."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def describe(value: Any, stage: int) -> Any:
    """JSON that holds all of `value` but its tensors' elements."""
    dense = [x for x in distinct_tensors(value) if x.layout == torch.strided and x.numel()]
    overlapping = {x for pair in itertools.combinations(dense, 2) if _overlap(*pair) for x in pair}
    return _describe(value, stage, overlapping, numbers={})


def allocate(description: Any, device: torch.device) -> Any:
    """A value like the one described, with empty tensors. Those that were on a CPU stay there."""
    return _allocate(description, device, tensors=[])


def overlapped_another(received: torch.Tensor) -> bool:
    """Whether it shared elements with another tensor of the value, before it was sent."""
    return _OVERLAPS in vars(received)


def _describe(
    value: Any, stage: int, overlapping: set[torch.Tensor], numbers: dict[torch.Tensor, int]
) -> Any:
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


def _allocate(description: Any, device: torch.device, tensors: list[torch.Tensor]) -> Any:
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

    def bytes_of(x: torch.Tensor) -> Any:
        shape = int(x.storage_offset()) + 1, *x.shape, x.itemsize
        strides = *(x.itemsize * stride for stride in (1, *x.stride())), 1
        return np.lib.stride_tricks.as_strided(anchor, shape, strides)[-1]

    return np.shares_memory(bytes_of(first), bytes_of(second))
