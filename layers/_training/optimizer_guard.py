"""Checks before the step of any torch optimiser. Torch has one hook for all of them."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from parallel_state import LayoutWarning, StateError, _torch_private, current
from parallel_state._sharding import is_dtensor

from .._modules import is_shard
from .._state import OptimizerOfMasters
from .elementwise import is_elementwise

_STAND_IN = "_stand_in"  # an attribute of a parameter that FSDP2 does not train, which says why
_CALLER_OF_STEP = 4  # as a stack level, past torch's wrapper

_units: weakref.WeakSet[Any] = weakref.WeakSet()
_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def note_replaced(parameters: Iterable[torch.Tensor]) -> None:
    """FSDP2 has put shards in their place."""
    for parameter in parameters:
        vars(parameter)[_STAND_IN] = "before data_parallel() replaced the parameters by shards"


def note_gathered(parameters: Iterable[torch.Tensor]) -> None:
    """FSDP2 shows them in place of its shards, from a forward pass until the backward pass."""
    for parameter in parameters:
        vars(parameter)[_STAND_IN] = "after a forward pass, which left gathered copies in the model"


def note_unit(unit: nn.Module) -> None:
    """FSDP2 has sharded it."""
    _units.add(unit)


def _before_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _torch_private.backward_pass_id() is not None:
        return
    if _units:
        parameters = _parameters_of(optimizer)
        _refuse_stand_ins(optimizer, parameters)
        if any(map(is_dtensor, parameters)):
            # After a forward pass alone, FSDP2 would go on with the copies that it gathered then.
            for unit in _units:
                _torch_private.reshard(unit)
    if optimizer not in _checked:
        _checked.add(optimizer)
        _warn_of_shards(optimizer)
        _warn_of_torchs_scaler(optimizer)


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _refuse_stand_ins(optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        if _STAND_IN in vars(parameter) and parameter.requires_grad and parameter.grad is None:
            raise StateError(
                f"This {type(optimizer).__name__} was made {vars(parameter)[_STAND_IN]}, so it "
                f"would never train the one of shape {tuple(parameter.shape)}. Make the optimiser "
                "just after data_parallel()."
            )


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
