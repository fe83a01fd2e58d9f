"""Keeping `torch.autocast` out of operations that choose their own dtypes."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")


def is_autocast_on(x: torch.Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(
    x: torch.Tensor, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs
) -> _T:
    """Call `function` with autocast off on the device of `x`.

    Autocast would round what is meant to be float32, such as the sums of emulated FP8.
    """
    if not is_autocast_on(x):
        return function(*args, **kwargs)
    with torch.autocast(x.device.type, enabled=False):
        return function(*args, **kwargs)
