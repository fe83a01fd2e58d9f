"""What a stage takes and returns: a tensor, or tuples, lists and dictionaries of tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors in `value`, depth first."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def distinct_tensors(value: object) -> list[torch.Tensor]:
    """The tensors in `value`, depth first. One that occurs several times is listed once."""
    return list(dict.fromkeys(tensors_in(value)))


def copy_of(value: _T, *, detach: bool = True) -> _T:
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
