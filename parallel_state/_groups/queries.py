"""What the rest of the library may ask of a context, beyond what its users can."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from .._topology import Options, RoleTable
from .context import ParallelContext


def groups_of(context: ParallelContext | None) -> Mapping[str, dist.ProcessGroup]:
    """This rank's groups by role. Empty if the context is offline, released or destroyed."""
    return {} if context is None else context._communicators.by_role


def numbered(groups: Mapping[str, dist.ProcessGroup], stem: str) -> dict[int, dist.ProcessGroup]:
    """The groups whose roles are `stem` and a number, by ascending number."""
    numbers = sorted(int(role.removeprefix(stem)) for role in groups if role.startswith(stem))
    return {number: groups[f"{stem}{number}"] for number in numbers}


def role_table_of(context: ParallelContext) -> RoleTable:
    """The table from which any rank's groups can be worked out."""
    return context._table


def options_of(context: ParallelContext) -> Options:
    return context._communicators.plan.options


def default_seed(context: ParallelContext | None) -> int:
    """The seed that holds until `manual_seed` is called: that of the context's first rank."""
    if context is None or context._seed is None:
        return torch.initial_seed()
    return context._seed
