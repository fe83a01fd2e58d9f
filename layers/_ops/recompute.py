"""Trading computation for memory, without changing a bit of the result."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from fp8._autocast import reentering, thread
from parallel_state._current import current, use
from parallel_state._replay import Tape

_T = TypeVar("_T")


def checkpoint(function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Call `function` without keeping its activations, and run it again in the backward pass.

    The second run has the first one's FP8 recipe and scales, dropout masks and current context, and
    records no amaxes.
    """
    if torch.compiler.is_compiling():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
    tape, region, context, runs = Tape(), thread.region, current(), 0

    def run(*inputs: Any) -> _T:
        nonlocal runs
        runs += 1
        if runs == 1:
            return tape.run(False, lambda: function(*inputs, **kwargs))
        with reentering(region), use(context):
            return tape.run(True, lambda: function(*inputs, **kwargs))

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)
