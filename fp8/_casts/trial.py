"""Trials: running a kernel on a small input, before it is trusted with a model's tensors."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from parallel_state._simulation import IS_SIMULATED


def run_trial(trial: Callable[[], str | None]) -> str | None:
    """Run `trial`, and return the fault that it finds or the error that it raises, or None.

    The trial has a thread of its own. Torch keeps autocast, gradient mode, checkpoint hooks and
    dispatch modes per thread, so the caller's neither affect the trial nor see it.
    """
    if IS_SIMULATED:
        return None

    def alone() -> str | None:
        # A backward pass would queue for the device's autograd thread, which may be the one that
        # waits here.
        with torch.autograd.set_multithreading_enabled(False):
            return trial()

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(alone).result()
        except Exception as error:  # compilers, drivers and kernels raise anything
            lines = str(error).strip().splitlines() or [""]
            # A compiler's long message has the cause in its last line.
            return f"it raised {type(error).__name__}: {lines[-1]}"


def difference(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    """Describe how two tensors differ: in shape, in what is finite, or in relative L2 error."""
    if found.shape != expected.shape:
        return f"its result has shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    found = found.detach().cpu().double()
    expected = expected.detach().cpu().double()
    finite = expected.isfinite()
    if not torch.equal(found.isfinite(), finite):
        return "its NaNs and infinities are not where torch's are"
    error = float((found - expected)[finite].norm())
    size = float(expected[finite].norm())
    if error > tolerance * size:
        return (
            f"it differs from torch by {error / size if size else math.inf:.1e}, where "
            f"{tolerance:g} is allowed"
        )
    return None
