"""Device meshes made of a context's own groups."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._errors import LayoutError
from .._peers import collective_device
from .._topology import PLAIN_ROLES, RoleTable


def build_mesh(
    table: RoleTable, rank: int, groups: Mapping[str, dist.ProcessGroup], device_type: str | None
) -> DeviceMesh:
    """The mesh through `rank` that has one dimension for each of `groups`."""
    axes = [axis for name in groups for axis in PLAIN_ROLES[name].axes]
    if len(set(axes)) < len(axes):
        raise LayoutError(f"The mesh dimensions {tuple(groups)} overlap. Name each axis once.")
    # From the mesh's first rank, each dimension adds the distances within one of its groups.
    mesh = torch.tensor(table.layout.ranks(rank, *axes)[0], device="cpu")
    for name in groups:
        steps = table.layout.ranks(0, *PLAIN_ROLES[name].axes)
        mesh = mesh.unsqueeze(-1) + torch.tensor(steps, device="cpu")
    return DeviceMesh.from_group(
        list(groups.values()),
        device_type or collective_device(next(iter(groups.values()))).type,
        torch.tensor(table.members, device="cpu")[mesh],
        mesh_dim_names=tuple(groups),
    )
