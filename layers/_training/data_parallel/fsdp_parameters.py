"""Checks before clipping and an optimiser's step under FSDP2, which replaces the parameters."""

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

_NOT_A_SHARD = "_not_a_shard"  # an attribute of a parameter that FSDP2 does not train: why not

_units: weakref.WeakSet[Any] = weakref.WeakSet()


def register_unit(unit: nn.Module, replaced: Iterable[torch.Tensor]) -> None:
    """Check optimisers' steps from now on for a new unit, whose shards have `replaced` these."""
    for parameter in replaced:
        vars(parameter)[_NOT_A_SHARD] = "before data_parallel() replaced the parameters by shards"
    _units.add(unit)
    _torch_private.hook_optimizers(_before_step)


def mark_gathered(copies: Iterable[torch.Tensor]) -> None:
    """Mark the copies that FSDP2 shows in place of its shards, so that no optimiser takes them."""
    for copy in copies:
        vars(copy)[_NOT_A_SHARD] = "of the gathered copies that a forward pass left in the model"


def require_equal_passes(parameters: Iterable[torch.Tensor]) -> None:
    """On CPUs, raise if other replicas of these shards are still in a pass. Each one calls this."""
    if _units and (shards := {one for one in parameters if is_dtensor(one) and one.is_cpu}):
        groups = _torch_private.groups_with_headers(_units)
        by_mesh = {group.mesh_dim_names: group for group in groups if group.holds_any(shards)}
        for names in sorted(by_mesh):  # every replica checks its meshes in one order
            by_mesh[names].check_order(wait=wait_for)


def _before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """Refuse an optimiser that lacks the shards, free gathered copies, and count the step."""
    if torch.compiler.is_compiling() or _torch_private.backward_pass_id() is not None or not _units:
        return
    parameters = parameters_of(optimizer)
    for parameter in parameters:
        if _NOT_A_SHARD in vars(parameter) and parameter.requires_grad and parameter.grad is None:
            raise StateError(
                f"This {type(optimizer).__name__} was made {vars(parameter)[_NOT_A_SHARD]}, so it "
                f"would never train the one of shape {tuple(parameter.shape)}. Make the optimiser "
                "just after data_parallel()."
            )
    if any(map(is_dtensor, parameters)):
        # A unit that the user has gathered, or told to keep its copies, would go on with those.
        for unit in _units:
            _torch_private.reshard(unit)
        shards = set(parameters)
        for group in _torch_private.groups_with_headers(_units):
            if group.holds_any(shards):
                group.count_step(is_compared=not is_allowed("settings"))
