"""Checks before the step of any torch optimiser. Torch has one hook for all of them."""

import warnings
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from parallel_state import LayoutWarning, _torch_private, current

from .._modules import is_shard
from .._state import OptimizerOfMasters
from .elementwise import is_elementwise

_CALLER_OF_STEP = 4  # as a stack level, past torch's wrapper

_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _before_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _torch_private.backward_pass_id() is not None:
        return
    if optimizer not in _checked:
        _checked.add(optimizer)
        _warn_of_shards(optimizer)
        _warn_of_torchs_scaler(optimizer)


def _warn_of_shards(optimizer: Optimizer) -> None:
    if isinstance(optimizer, OptimizerOfMasters):
        return
    for group in optimizer.param_groups:
        shard = next(filter(is_shard, group["params"]), None)
        if shard is not None and not is_elementwise(optimizer, group):
            name = type(optimizer).__name__
            warnings.warn(
                f"{name} updates an element by others of its tensor, but the parameter of shape "
                f"{tuple(shard.shape)} is only a shard, so the step is not one process's. Use "
                f"layers.WholeTensorOptimizer(model, {name}, ...).",
                LayoutWarning,
                stacklevel=_CALLER_OF_STEP,
            )
            return


def _warn_of_torchs_scaler(optimizer: Optimizer) -> None:
    context = current()
    if context is None or max(map(context.layout.size, ("tp", "pp", "ep", "etp"))) == 1:
        return
    if _torch_private.is_stepped_by_torchs_scaler(optimizer):
        warnings.warn(
            "torch.amp.GradScaler sees only this rank's gradients, so after an overflow some "
            "ranks would skip the step and lower their scale, and others would not. Use "
            "layers.GradScaler(model).",
            LayoutWarning,
            stacklevel=_CALLER_OF_STEP,
        )


register_optimizer_step_pre_hook(_before_step)
