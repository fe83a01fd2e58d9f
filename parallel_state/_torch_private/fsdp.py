"""FSDP2's units: making one, and reaching its state. A unit is a module after `fully_shard`.

Our units have the parameter groups of `fsdp_copies` and `fsdp_replicas` in place of torch's. FSDP2
is slow to import, so it and those two modules are imported only when a unit is made.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .autograd import call_in_backward_pass

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    from .fsdp_replicas import ReplicatedParamGroup


def fully_shard(
    unit: nn.Module, number: int, parameters: list[nn.Parameter], mesh: DeviceMesh, **options: Any
) -> FSDPModule:
    """Make `unit` an FSDP2 unit with our parameter groups, and return it.

    Args:
        number: Tells the unit from the model's others, and is the same on all replicas.
        parameters: The parameters that the unit will hold.
        options: Passed to torch's `fully_shard`.
    """
    from torch.distributed import fsdp

    from .fsdp_copies import UpToDateParamGroup, after_forward
    from .fsdp_replicas import ReplicatedParamGroup, UnitHeader

    header = None
    if mesh.size() > 1 and any(parameter.is_floating_point() for parameter in parameters):
        header = UnitHeader(number, parameters, mesh)
        unit.add_module("_fsdp_header", header)
    try:
        sharded = fsdp.fully_shard(unit, mesh=mesh, **options)
    finally:
        unit._modules.pop("_fsdp_header", None)  # FSDP2 keeps the header, and the model must not
    state = sharded._get_fsdp_state()
    for group in parameter_groups(state):
        group.__class__ = UpToDateParamGroup if header is None else ReplicatedParamGroup
        group.set_up(state)
        if header is not None:
            group.attach(header)
    unit.register_forward_hook(after_forward, always_call=True)
    return sharded


def fsdp_units(modules: Iterable[nn.Module]) -> list[Any]:
    """The FSDP2 units among `modules`. Each is both an `nn.Module` and an `FSDPModule`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)]


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether `module` lies in a unit of FSDP, ours or the user's."""
    return "_is_fsdp_managed_module" in vars(module)


def parameter_groups(state: FSDPState) -> list[Any]:
    """A unit's `FSDPParamGroup`s, whose attributes vary by release. Older ones have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def groups_with_headers(units: Iterable[FSDPModule]) -> list[ReplicatedParamGroup]:
    """The parameter groups of `units` that our `fully_shard` has given a `UnitHeader`."""
    groups = (group for unit in units for group in parameter_groups(unit._get_fsdp_state()))
    return [group for group in groups if hasattr(group, "begin_call")]


def end_backward_pass(unit: FSDPModule) -> None:
    """If `unit` is a root, reduce its and its inner units' gradients, as a pass's end does."""
    state = unit._get_fsdp_state()
    if state._is_root:
        call_in_backward_pass(state._register_root_post_backward_final_callback)


def abandon_passes(unit: FSDPModule) -> None:
    """After an error, drop a unit's unreduced gradients, which `zero_grad` cannot reach."""
    state = unit._get_fsdp_state()
    for group in parameter_groups(state):
        group._partial_reduce_output = None
        for record in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(record):  # torch 2.16 has no such buffer
                record.unsharded_accumulated_grad = None
            if hasattr(record, "_unsharded_param"):
                record.unsharded_param.grad = None
    for group in groups_with_headers([unit]):
        group.forget_passes()
    if state._is_root and hasattr(unit, "reset_iter_state"):
        unit.reset_iter_state()
    unit.reshard()


@contextmanager
def keeping_copies(units: Iterable[FSDPModule], *, after_forward: bool) -> Iterator[None]:
    """Have units keep their gathered copies after each backward pass in the block.

    Args:
        after_forward: Keep them after a forward pass too, whatever `reshard_after_forward` says.
    """
    states = [unit._get_fsdp_state() for unit in units]
    groups = [group for state in states for group in parameter_groups(state)]
    before = [(group.reshard_after_backward, group.post_forward_mesh_info) for group in groups]
    for group in groups:
        group.reshard_after_backward = False
        if after_forward:
            group.post_forward_mesh_info = None
    try:
        yield
    finally:
        for group, (reshards, mesh_info) in zip(groups, before, strict=True):
            group.reshard_after_backward = reshards
            if after_forward:
                group.post_forward_mesh_info = mesh_info
        for state in states:  # as FSDP2 decides in the first pass, which may have been in the block
            if state._is_root and state._auto_reshard_after_forward:
                for group in parameter_groups(state):
                    group.post_forward_mesh_info = None


@contextmanager
def surrounding_waits(
    units: Iterable[FSDPModule], surround: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """In the block, `surround()` encloses each call in which a unit may wait for its replicas."""

    def surrounded(method: Callable[..., object], *args: object, **kwargs: object) -> object:
        with surround():
            return method(*args, **kwargs)

    with ExitStack() as stack:
        for group in (one for unit in units for one in parameter_groups(unit._get_fsdp_state())):
            for name in {"unshard", "wait_for_unshard", "post_backward"} - vars(group).keys():
                setattr(group, name, functools.partial(surrounded, getattr(group, name)))
                stack.callback(delattr, group, name)
        yield


def asked_to_reshard(unit: FSDPModule) -> bool:
    """Whether a unit was made without `reshard_after_forward=False`."""
    state = unit._get_fsdp_state()
    groups = parameter_groups(state)
    return state._auto_reshard_after_forward or any(one.post_forward_mesh_info for one in groups)


def averages_gradients(unit: FSDPModule) -> bool:
    """Whether a unit divides its gradients by the number of its ranks, and has several."""
    return any(
        group.gradient_divide_factor is None and group.mesh_info.mesh.size() > 1
        for group in parameter_groups(unit._get_fsdp_state())
    )


def one_rank_mesh(device_type: str) -> DeviceMesh:
    """A mesh of this process alone, on which FSDP2 works even without torch.distributed."""
    return _OneRankMesh(device_type, [0], mesh_dim_names=("alone",), _init_backend=False, _rank=0)


class _OneRankMesh(DeviceMesh):
    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        return self._group

    def get_rank(self) -> int:
        return 0

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return 0

    @functools.cached_property
    def _group(self) -> dist.ProcessGroup:
        return dist.ProcessGroup(dist.HashStore(), 0, 1)  # FSDP2 only asks it for its size
