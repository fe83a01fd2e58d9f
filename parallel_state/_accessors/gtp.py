"""Accessors for the axes of Megatron's generalised tensor parallelism (GTP).

Each axis takes some of the data-parallel ranks, and has size 1 unless it was asked for.
"""

from torch.distributed import ProcessGroup as _Group

from .._groups import state
from .lookup import group, is_member, lone_value, members


def get_gtp_weight_remat_group(check_initialized: bool = True) -> _Group | None:
    """The ranks over which Megatron shards a dense weight, and gathers it for each use.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("gtp", check_initialized)


def get_gtp_weight_remat_world_size() -> int:
    """The number of GTP ranks."""
    return state.sizes.get("gtp") or lone_value(1, "gtp size")


def get_gtp_weight_remat_rank() -> int:
    """This rank's position among the GTP ranks."""
    try:
        return state.ranks["gtp"]
    except KeyError:
        return lone_value(0, "gtp rank")


def get_gtp_weight_remat_global_ranks(check_initialized: bool = True) -> list[int] | None:
    """The global ranks of the GTP group.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return list(members("gtp")) if check_initialized or is_member("gtp") else None


def get_expert_gtp_weight_remat_group(check_initialized: bool = True) -> _Group | None:
    """The ranks over which Megatron shards an expert's weight, and gathers it for each use.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("egtp", check_initialized)


def get_expert_gtp_weight_remat_world_size() -> int:
    """The number of expert GTP ranks."""
    return state.sizes.get("egtp") or lone_value(1, "egtp size")


def get_expert_gtp_weight_remat_rank() -> int:
    """This rank's position among the expert GTP ranks."""
    try:
        return state.ranks["egtp"]
    except KeyError:
        return lone_value(0, "egtp rank")


def get_expert_gtp_weight_remat_global_ranks(check_initialized: bool = True) -> list[int] | None:
    """The global ranks of the expert GTP group.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return list(members("egtp")) if check_initialized or is_member("egtp") else None
