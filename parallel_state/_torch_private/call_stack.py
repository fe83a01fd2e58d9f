"""Finding torch's functions on the Python stack, and reading their variables, where it has no hook.

This rests on the names of torch's functions and local variables, so check it with each release.
"""

import sys
from types import FrameType
from typing import Any

from torch.autograd.function import FunctionCtx
from torch.optim import Optimizer


def locals_of_caller(module: str, function: str) -> dict[str, Any] | None:
    """The local variables of `function` of `module`, if this thread is inside a call of it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame.f_locals
        frame = frame.f_back
    return None


def is_stepped_by_torchs_scaler(optimizer: Optimizer) -> bool:
    """Whether this thread is inside `step(optimizer)` of an enabled scaler of torch's own class."""
    step = locals_of_caller("torch.amp.grad_scaler", "step")
    if step is None or step["optimizer"] is not optimizer:
        return False
    return type(step["self"]).__module__.startswith("torch.") and step["self"].is_enabled()


def running_checkpoints() -> list[tuple[object, bool]]:
    """The activation checkpoints that this thread is inside, outermost first.

    Each is given as an object that lives as long as the checkpoint, and whether it is recomputing.
    """
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        checkpoint = _reentrant_checkpoint(frame) or _non_reentrant_checkpoint(frame)
        if checkpoint is not None:
            found.append(checkpoint)
        frame = frame.f_back
    return found[::-1]


def _reentrant_checkpoint(frame: FrameType) -> tuple[object, bool] | None:
    """The `ctx` of an autograd function, which Megatron's and DeepSpeed's checkpoints are too."""
    code = frame.f_code
    if code.co_name not in ("forward", "backward") or not code.co_argcount:
        return None
    first_argument = code.co_varnames[0]
    if first_argument == "self":  # a module; reading a frame's locals is slow
        return None
    ctx = frame.f_locals.get(first_argument)
    return (ctx, code.co_name == "backward") if isinstance(ctx, FunctionCtx) else None


def _non_reentrant_checkpoint(frame: FrameType) -> tuple[object, bool] | None:
    """The checkpoint's `_CheckpointFrame`, which a paused generator holds in the first run."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    if frame.f_code.co_name == "unpack_hook" and "frame" in frame.f_locals:
        return frame.f_locals["frame"], True
    paused = getattr(frame.f_locals.get("gen"), "gi_frame", None)
    if paused is not None and "new_frame" in paused.f_locals:
        return paused.f_locals["new_frame"], False
    return None
