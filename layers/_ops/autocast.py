"""Keeping `torch.autocast` out of operations that choose their own dtypes."""

from contextlib import AbstractContextManager, nullcontext

import torch

_NOTHING = nullcontext()


def is_autocast_on(x: torch.Tensor) -> bool:
    if x.is_cuda:  # the usual case, as a device's name is slow to get
        return torch.is_autocast_enabled("cuda")
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: torch.Tensor) -> AbstractContextManager[object]:
    """A context in which autocast is off on the device of `x`.

    Autocast would round what is meant to be float32, such as the sums of emulated FP8.
    """
    return torch.autocast(x.device.type, enabled=False) if is_autocast_on(x) else _NOTHING
