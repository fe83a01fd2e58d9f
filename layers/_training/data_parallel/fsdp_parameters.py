"""What clipping and an optimiser's step must know of FSDP2, which replaces a model's parameters."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from parallel_state import StateError, _torch_private
from parallel_state._allow import is_allowed
from parallel_state._peers import wait_for
from parallel_state._sharding import is_dtensor

from ..._index import parameters_of

_STAND_IN = "_stand_in"  # an attribute of a parameter that FSDP2 does not train, which says why

_units: weakref.WeakSet[Any] = weakref.WeakSet()


def note_replaced(parameters: Iterable[torch.Tensor]) -> None:
    """FSDP2 has put shards in their place."""
    for parameter in parameters:
        vars(parameter)[_STAND_IN] = "before data_parallel() replaced the parameters by shards"


def note_gathered(parameters: Iterable[torch.Tensor]) -> None:
    """FSDP2 shows them in place of its shards, from a forward pass until the backward pass."""
    for parameter in parameters:
        vars(parameter)[_STAND_IN] = "of the gathered copies that a forward pass left in the model"


def note_unit(unit: nn.Module) -> None:
    """FSDP2 has sharded it. From now on, optimisers' steps are checked."""
    _units.add(unit)
    _torch_private.hook_optimizers(_before_step)


def require_equal_passes(parameters: Iterable[torch.Tensor]) -> None:
    """On CPUs, raise if other replicas of these shards are still in a pass. They all call this."""
    if _units and (shards := {one for one in parameters if is_dtensor(one) and one.is_cpu}):
        _torch_private.announce_reading(_groups_of(shards), wait_for)


def _groups_of(shards: set[torch.Tensor]) -> list[Any]:
    groups = _torch_private.groups_with_headers(list(_units))
    return [group for group in groups if group.holds_any(shards)]


def _before_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _torch_private.backward_pass_id() is not None or not _units:
        return
    parameters = parameters_of(optimizer)
    for parameter in parameters:
        if _STAND_IN in vars(parameter) and parameter.requires_grad and parameter.grad is None:
            raise StateError(
                f"This {type(optimizer).__name__} was made {vars(parameter)[_STAND_IN]}, so it "
                f"would never train the one of shape {tuple(parameter.shape)}. Make the optimiser "
                "just after data_parallel()."
            )
    if any(map(is_dtensor, parameters)):
        # A unit that the user has gathered, or told to keep its copies, would go on with those.
        for unit in _units:
            _torch_private.reshard(unit)
        for group in _groups_of(set(parameters)):
            group.count_step(is_compared=not is_allowed("settings"))
