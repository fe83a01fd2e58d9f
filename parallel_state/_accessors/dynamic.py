"""Accessors for the groups of dynamic context parallelism, which Megatron first called hybrid."""

from torch.distributed import ProcessGroup as _Group

from .._errors import NotInitializedError
from .lookup import by_size, group, is_member, members


def get_dynamic_data_context_parallel_groups(
    check_initialized: bool = True, group_size: int | None = None
) -> _Group | None:
    """This rank's run of `group_size` consecutive members of DP x CP.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        group_size: A size that `dynamic_context_parallel` has built, or the size of all DP x CP.
    """
    if group("dp_cp_no_gtp", check_initialized) is None:
        return None
    if group_size == len(members("dp_cp_no_gtp")):
        return group("dp_cp_no_gtp")
    return _of_size("dynamic_", group_size, check_initialized)


def get_dynamic_tensor_data_context_parallel_group(
    check_initialized: bool = True, group_size: int | None = None
) -> _Group | None:
    """A dynamic context-parallel group, together with its members' tensor-parallel peers.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        group_size: The size of that group without the peers.
    """
    if group("tp", check_initialized) is None:
        return None
    if len(members("tp")) == 1:
        return get_dynamic_data_context_parallel_groups(check_initialized, group_size)
    return _of_size("tp_dynamic_", group_size, check_initialized)


def get_dynamic_data_context_parallel_group_map() -> dict[int, _Group]:
    """This rank's dynamic context-parallel groups by size, if it has any."""
    return by_size("dynamic_")


def get_dynamic_tensor_data_context_parallel_group_map() -> dict[int, _Group]:
    """This rank's dynamic groups joined with their TP peers, by their size without the peers."""
    return by_size("tp_dynamic_")


def _of_size(stem: str, size: int | None, check_initialized: bool) -> _Group | None:
    if check_initialized and not is_member(f"{stem}{size}"):
        raise NotInitializedError(
            f"A dynamic group with group_size={size} was not built for this layout, which has the "
            f"sizes {list(by_size(stem))}. Initialize with dynamic_context_parallel=True, and ask "
            "for a power of two that divides DP x CP, or for all of it."
        )
    return group(f"{stem}{size}", check_initialized)
