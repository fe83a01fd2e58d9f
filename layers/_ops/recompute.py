"""Activation checkpointing, whose recomputation repeats the forward pass to the bit."""

import inspect
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.utils.checkpoint

from fp8._autocast import reentering, thread
from parallel_state import ArgumentError, current, use
from parallel_state._recomputation import RecomputeLog

_T = TypeVar("_T")

# Keywords of Transformer Engine's `checkpoint`. They choose how to recompute, and change no result.
_TE_KEYWORDS = (
    "context_fn",
    "debug",
    "determinism_check",
    "distribute_saved_activations",
    "get_rng_state_tracker",
    "tp_group",
    "use_reentrant",
)


def checkpoint(function: Callable[..., _T], *args: object, **kwargs: object) -> _T:
    """Call a function without keeping its activations, and run it again in the backward pass.

    The second run has the first one's FP8 recipe and scales, dropout masks and current context, and
    records no amaxes.

    Example:
        x = layers.checkpoint(layer, x, rotary_pos_emb=angles)

    Args:
        function: A module, or any function of tensors.
        args: Its positional arguments, which are kept.
        kwargs: Its keywords. Those of Transformer Engine's `checkpoint` are dropped, unless the
            function takes them.
    """
    if any(key in _TE_KEYWORDS for key in kwargs):
        kwargs = _own_keywords(function, kwargs)
    if torch.compiler.is_compiling():
        # Torch would take keywords such as `debug` and `use_reentrant` for its own.
        return torch.utils.checkpoint.checkpoint(
            lambda *inputs: function(*inputs, **kwargs), *args, use_reentrant=False
        )
    log = RecomputeLog()
    region = thread.region
    context = current()
    has_run = False

    def run(*inputs: object) -> _T:
        nonlocal has_run
        if has_run:
            with reentering(region), use(context), log.running(replaying=True):
                return function(*inputs, **kwargs)
        has_run = True
        with log.running(replaying=False):
            return function(*inputs, **kwargs)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)


def _own_keywords(function: Callable[..., object], kwargs: dict[str, object]) -> dict[str, object]:
    called = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = inspect.signature(called).parameters
    except ValueError:  # one of torch's operations
        parameters = inspect.Signature().parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return kwargs
    dropped = {key: kwargs[key] for key in _TE_KEYWORDS if key in kwargs and key not in parameters}
    if dropped.get("distribute_saved_activations"):
        raise ArgumentError(
            "checkpoint does not implement Transformer Engine's distribute_saved_activations=True. "
            "Leave it out: under sequence parallelism, each rank keeps only its part anyway."
        )
    contexts = dropped.get("context_fn")
    if contexts is not None and getattr(contexts, "__name__", None) != "noop_context_fn":
        raise ArgumentError(
            "checkpoint does not implement context_fn. Pass it to torch's own checkpoint, which "
            "works with these layers too."
        )
    return {key: value for key, value in kwargs.items() if key not in dropped}
