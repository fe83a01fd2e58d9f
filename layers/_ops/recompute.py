"""Trading computation for memory, without changing a bit of the result."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from fp8._autocast import reentering, thread
from parallel_state import current, use
from parallel_state._runtime import Tape

_T = TypeVar("_T")


def checkpoint(function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Call a function without keeping its activations, and run it again in the backward pass.

    The second run has the first one's FP8 recipe and scales, dropout masks and current context, and
    records no amaxes.

    Example:
        x = layers.checkpoint(layer, x, rotary_pos_emb=angles)

    Args:
        function: A module, or any function of tensors.
        args: Its positional arguments, which are kept.
        kwargs: Its keywords.
    """
    if torch.compiler.is_compiling():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
    tape = Tape()
    region = thread.region
    context = current()
    has_run = False

    def run(*inputs: Any) -> _T:
        nonlocal has_run
        if has_run:
            with reentering(region), use(context), tape.running(replaying=True):
                return function(*inputs, **kwargs)
        has_run = True
        with tape.running(replaying=False):
            return function(*inputs, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)
