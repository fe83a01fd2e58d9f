"""Trials: running a kernel on a small input, before it is trusted with a model's tensors."""

import math
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch

from parallel_state._log import log_once
from parallel_state._simulation import IS_SIMULATED
from parallel_state._torch_private import is_capturing

trial_results: dict[Hashable, bool] = {}  # by the kind of product


def passes_trial(
    kind: Hashable, trial: Callable[[], str | None], *, subject: str, fallback: str
) -> bool:
    """Whether a `kind` of product passes its `trial`, which runs once. If not, it warns.

    Args:
        subject, fallback: What a message calls the product, and a sentence on what runs instead.
    """
    if kind not in trial_results:
        if is_capturing():
            log_once(f"{subject} cannot be checked while a CUDA graph is captured. {fallback}")
            return False
        fault = run_trial(trial)
        trial_results[kind] = fault is None
        if fault is not None:
            message = f"{subject} failed its check: {fault}. {fallback}"
            log_once(message)
            warnings.warn(message, stacklevel=2)
    return trial_results[kind]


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
