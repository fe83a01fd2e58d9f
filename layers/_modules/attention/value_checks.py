"""Checks of a tensor argument's values, which avoid waiting for a GPU where they must."""

import torch

from parallel_state import ArgumentError
from parallel_state._simulation import IS_SIMULATED
from parallel_state._torch_private import are_plain_tensors, assert_on_device, is_capturing


def can_read(x: torch.Tensor) -> bool:
    """Whether the host can read the values of `x`, if need be by waiting for its device."""
    return are_plain_tensors(x) and not (x.is_meta or is_capturing(x.device))


def refuse_if(is_wrong: torch.Tensor, message: str, *, may_wait: bool) -> None:
    """Raise if the scalar `is_wrong` is true. If the host cannot read it, assert on its device.

    Args:
        message: The error's text. CUDA's assertion takes at most 254 characters.
        may_wait: Whether the host may wait for a GPU, as it may in a layer's first call.
    """
    may_wait = may_wait and not IS_SIMULATED  # a dry run may not have computed it
    if not ((is_wrong.is_cpu or may_wait) and can_read(is_wrong)):
        assert_on_device(~is_wrong, message)
    elif is_wrong:
        raise ArgumentError(message)
