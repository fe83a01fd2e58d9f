"""Small tools for the converter's overrides of `forward`, whose signatures it does not know."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.overrides import wrap_torch_function

_F = TypeVar("_F", bound=Callable[..., object])
_Change = Callable[[torch.Tensor], torch.Tensor]
Forward = Callable[..., Any]  # the method that an override replaces


def one_operation(function: _F) -> _F:
    """Have the check of the first call see `function` as one operation, and not what it calls."""

    def tensors(*args: object, **_: object) -> list[torch.Tensor]:
        return [one for one in args if isinstance(one, torch.Tensor)]

    return cast(_F, wrap_torch_function(tensors)(function))


def with_input(
    change: _Change, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with `change` applied to the activations, which come first."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, kwargs | {name: change(kwargs[name])}


def with_output(change: _Change, output: Any) -> Any:
    """A module's output, with `change` applied to the activations, which come first."""
    if isinstance(output, tuple | list):
        return type(output)([change(output[0]), *output[1:]])
    return change(output)
