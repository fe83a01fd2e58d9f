"""What a stage takes and returns: a tensor, or tuples, lists and dictionaries of tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._runtime import dtype_name, dtype_named

_SCALARS = (bool, int, float, str, type(None))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in `value`, depth first."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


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
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return ["tensor", dtype_name(value.dtype), value.shape, value.requires_grad, value.is_cpu]
    if type(value) in _SCALARS:
        return ["scalar", value]
    if type(value) in (tuple, list):
        return [type(value).__name__, *(describe(item, stage) for item in value)]
    if type(value) is dict and all(type(key) in _SCALARS for key in value):
        return ["dict", *([key, describe(item, stage)] for key, item in value.items())]
    kind = f"{value.layout} tensor" if isinstance(value, torch.Tensor) else type(value).__name__
    raise ArgumentError(
        f"Stage {stage} returned a {kind}, which cannot be sent. Return dense tensors, numbers, "
        "strings and None, alone or in plain tuples, lists and dictionaries."
    )


def allocate(description: Any, device: torch.device) -> Any:
    """A value like the one described, with empty tensors. Those that were on a CPU stay there."""
    kind, *fields = description
    if kind == "tensor":
        dtype, shape, requires_grad, is_cpu = fields
        return torch.empty(
            shape,
            dtype=dtype_named(dtype),
            device="cpu" if is_cpu else device,
            requires_grad=requires_grad,
        )
    if kind == "scalar":
        return fields[0]
    if kind == "dict":
        return {key: allocate(item, device) for key, item in fields}
    items = [allocate(item, device) for item in fields]
    return tuple(items) if kind == "tuple" else items
