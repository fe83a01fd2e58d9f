"""Torch's `fully_shard`, with our parameter groups in place of its own."""

from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .wrappers import parameter_groups


def fully_shard(
    unit: nn.Module, number: int, parameters: list[nn.Parameter], mesh: DeviceMesh, **options: Any
) -> Any:
    """Make `unit` an FSDP2 unit, and return it.

    Args:
        number: It tells the unit from the model's others, and is the same on all replicas.
        parameters: Those that the unit will hold.
        options: Of torch's function.
    """
    from torch.distributed import fsdp  # these are slow to import

    from .fsdp_copies import FreshParamGroup, after_forward
    from .fsdp_replicas import Header, ReplicatedParamGroup

    header = None
    if mesh.size() > 1 and any(parameter.is_floating_point() for parameter in parameters):
        header = Header(number, parameters, mesh)
    with nullcontext() if header is None else header.inside(unit):
        sharded = fsdp.fully_shard(unit, mesh=mesh, **options)
    for group in parameter_groups(sharded._get_fsdp_state()):
        group.__class__ = FreshParamGroup if header is None else ReplicatedParamGroup
        group.set_up()
        if header is not None:
            group.attach(header)
    unit.register_forward_hook(after_forward, always_call=True)
    return sharded
