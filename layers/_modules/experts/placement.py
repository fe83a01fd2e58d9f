"""Which ranks exchange a mixture's tokens, and which of them adds an expert's last bias."""

import torch
import torch.distributed as dist

from parallel_state._groups import Coordinates

from ..._ops import DispatchGroups


def joint_group(coordinates: Coordinates, *axes: str) -> dist.ProcessGroup | None:
    """The context's group over several axes, or None if it is this rank alone."""
    groups = [coordinates.group(axis) for axis in axes]  # each refuses a stale layer
    if coordinates.context is None or not any(groups):
        return None
    return coordinates.context.group("_".join(axes))


def dispatch_groups(coordinates: Coordinates, local_experts: int) -> DispatchGroups:
    group = joint_group(coordinates, "etp", "ep")
    ep_ranks = [0]
    if group is not None and coordinates.context is not None:
        layout = coordinates.context.layout
        members = layout.ranks(coordinates.context.rank, "etp", "ep")
        ep_ranks = [layout.index(member, "ep") for member in members]
    return DispatchGroups(group, ep_ranks, coordinates.ranks["ep"], local_experts)


def bias_term(bias: torch.Tensor | None, coordinates: Coordinates) -> torch.Tensor | None:
    """`bias` on the first expert-TP rank, and elsewhere zeros that get its gradient."""
    if bias is None or coordinates.ranks["etp"] == 0:
        return bias
    return bias - bias.detach()
