"""Accessors and setters for sizes and ranks.

Getters give 1 and 0 in a lone process, and raise in a larger world that has no context. A setter
changes what is reported and how new layers are sharded, never the groups; None undoes it. Each
getter is spelt out because a shared helper would double its cost.
"""

from .._groups import state
from .lookup import (
    DATA_PARALLEL_ROLES,
    data_parallel_role,
    is_member,
    lone_value,
    members,
    override,
    variant,
)


def get_tensor_model_parallel_world_size() -> int:
    """The number of tensor-parallel ranks."""
    try:
        return state.sizes["tp"]
    except KeyError:
        return lone_value(1, "tensor-parallel size")


def get_tensor_model_parallel_rank() -> int:
    """This rank's position among the tensor-parallel ranks."""
    try:
        return state.ranks["tp"]
    except KeyError:
        return lone_value(0, "tensor-parallel rank")


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    """Override the tensor-parallel size.

    Args:
        world_size: What to report. None brings back the real size.
    """
    override("sizes", world_size, "tp")


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    """Override the tensor-parallel rank.

    Args:
        rank: What to report. None brings back the real rank.
    """
    override("ranks", rank, "tp")


def get_context_parallel_world_size() -> int:
    """The number of context-parallel ranks."""
    try:
        return state.sizes["cp"]
    except KeyError:
        return lone_value(1, "context-parallel size")


def get_context_parallel_rank() -> int:
    """This rank's position among the context-parallel ranks."""
    try:
        return state.ranks["cp"]
    except KeyError:
        return lone_value(0, "context-parallel rank")


def get_tensor_and_context_parallel_world_size() -> int:
    """The number of TP x CP ranks."""
    try:
        return state.sizes["tp_cp"]
    except KeyError:
        return lone_value(1, "TP x CP size")


def get_tensor_and_context_parallel_rank() -> int:
    """This rank's position among the TP x CP ranks."""
    try:
        return state.ranks["tp_cp"]
    except KeyError:
        return lone_value(0, "TP x CP rank")


def get_model_parallel_world_size() -> int:
    """The number of TP x PP ranks.

    Megatron has dropped this name, but DeepSpeed asks its `mpu` for it.
    """
    try:
        return state.sizes["mp"]
    except KeyError:
        return lone_value(1, "TP x PP size")


def get_model_parallel_rank() -> int:
    """This rank's position among the TP x PP ranks. DeepSpeed names checkpoint files by it."""
    try:
        return state.ranks["mp"]
    except KeyError:
        return lone_value(0, "TP x PP rank")


def get_expert_model_parallel_world_size() -> int:
    """The number of expert-parallel ranks."""
    try:
        return state.sizes["ep"]
    except KeyError:
        return lone_value(1, "expert-parallel size")


def get_expert_model_parallel_rank() -> int:
    """This rank's position among the expert-parallel ranks."""
    try:
        return state.ranks["ep"]
    except KeyError:
        return lone_value(0, "expert-parallel rank")


def set_expert_model_parallel_world_size(world_size: int | None) -> None:
    """Override the expert-parallel size.

    Args:
        world_size: What to report. None brings back the real size.
    """
    override("sizes", world_size, "ep")


def set_expert_model_parallel_rank(rank: int | None) -> None:
    """Override the expert-parallel rank.

    Args:
        rank: What to report. None brings back the real rank.
    """
    override("ranks", rank, "ep")


def get_expert_tensor_parallel_world_size() -> int:
    """The number of expert tensor-parallel ranks."""
    try:
        return state.sizes["etp"]
    except KeyError:
        return get_tensor_model_parallel_world_size()


def get_expert_tensor_parallel_rank() -> int:
    """This rank's position among the expert tensor-parallel ranks."""
    try:
        return state.ranks["etp"]
    except KeyError:
        return get_tensor_model_parallel_rank()


def set_expert_tensor_parallel_world_size(world_size: int | None) -> None:
    """Override the expert tensor-parallel size.

    Args:
        world_size: What to report. None brings back the real size.
    """
    override("sizes", world_size, "etp")


def set_expert_tensor_parallel_rank(rank: int | None) -> None:
    """Override the expert tensor-parallel rank.

    Args:
        rank: What to report. None brings back the real rank.
    """
    override("ranks", rank, "etp")


def get_expert_tensor_and_model_parallel_world_size() -> int:
    """The number of expert TP x EP ranks."""
    try:
        return state.sizes["etp_ep"]
    except KeyError:
        return lone_value(1, "expert TP x EP size")


def get_expert_tensor_and_model_parallel_rank() -> int:
    """This rank's position among the expert TP x EP ranks."""
    try:
        return state.ranks["etp_ep"]
    except KeyError:
        return lone_value(0, "expert TP x EP rank")


def get_data_parallel_world_size(
    with_context_parallel: bool = False,
    partial_data_parallel: bool = False,
    *,
    with_gtp_remat: bool = True,
) -> int:
    """The size of `get_data_parallel_group` with the same arguments.

    Args:
        with_context_parallel: Include the context-parallel ranks.
        partial_data_parallel: Only this rank's optimiser instance. It needs
            `with_context_parallel`.
        with_gtp_remat: Include the ranks of the GTP axis, as our layers do.
    """
    try:
        if partial_data_parallel or not with_gtp_remat:
            role = "dp_cp" if with_context_parallel else "dp"
            return state.sizes[variant(role, partial_data_parallel, with_gtp_remat)]
        return state.sizes["dp_cp" if with_context_parallel else "dp"]
    except KeyError:
        return lone_value(
            1, f"{data_parallel_role(with_context_parallel, partial_data_parallel)} size"
        )


def get_expert_data_parallel_world_size(
    partial_expert_data_parallel: bool = False, *, with_gtp_remat: bool = True
) -> int:
    """The size of `get_expert_data_parallel_group` with the same argument.

    Args:
        partial_expert_data_parallel: Only this rank's optimiser instance.
        with_gtp_remat: Include the ranks of the GTP axis, as our layers do.
    """
    try:
        return state.sizes[variant("edp", partial_expert_data_parallel, with_gtp_remat)]
    except KeyError:
        return lone_value(1, "expert data-parallel size")


def get_data_parallel_rank(
    with_context_parallel: bool = False,
    partial_data_parallel: bool = False,
    *,
    with_gtp_remat: bool = True,
) -> int:
    """This rank's position in `get_data_parallel_group` with the same arguments.

    Args:
        with_context_parallel: Include the context-parallel ranks.
        partial_data_parallel: Only this rank's optimiser instance. It needs
            `with_context_parallel`.
        with_gtp_remat: Include the ranks of the GTP axis, as our layers do.
    """
    try:
        if partial_data_parallel or not with_gtp_remat:
            role = "dp_cp" if with_context_parallel else "dp"
            return state.ranks[variant(role, partial_data_parallel, with_gtp_remat)]
        return state.ranks["dp_cp" if with_context_parallel else "dp"]
    except KeyError:
        return lone_value(
            0, f"{data_parallel_role(with_context_parallel, partial_data_parallel)} rank"
        )


def get_expert_data_parallel_rank(
    partial_expert_data_parallel: bool = False, *, with_gtp_remat: bool = True
) -> int:
    """This rank's position in `get_expert_data_parallel_group` with the same argument.

    Args:
        partial_expert_data_parallel: Only this rank's optimiser instance.
        with_gtp_remat: Include the ranks of the GTP axis, as our layers do.
    """
    try:
        return state.ranks[variant("edp", partial_expert_data_parallel, with_gtp_remat)]
    except KeyError:
        return lone_value(0, "expert data-parallel rank")


def set_data_parallel_rank(rank: int | None) -> None:
    """Override the data-parallel rank, with and without context parallelism.

    Args:
        rank: What to report. None brings back the real rank.
    """
    override("ranks", rank, *DATA_PARALLEL_ROLES)


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of the first member of the tensor-parallel group."""
    try:
        return state.members["tp"][0]
    except KeyError:
        return lone_value(0, "source rank")


def get_model_parallel_src_rank() -> int:
    """The global rank of the first member of the TP x PP group."""
    try:
        return state.members["mp"][0]
    except KeyError:
        return lone_value(0, "source rank")


def get_expert_model_parallel_src_rank() -> int:
    """The global rank of the first member of the expert-parallel group."""
    try:
        return state.members["ep"][0]
    except KeyError:
        return lone_value(0, "source rank")


def get_data_parallel_src_rank(with_context_parallel: bool = False) -> int:
    """The global rank of the first member of the data-parallel group.

    As in Megatron, that is the group of `with_gtp_remat=False`.

    Args:
        with_context_parallel: Include the context-parallel ranks.
    """
    try:
        return state.members["dp_cp_no_gtp" if with_context_parallel else "dp_no_gtp"][0]
    except KeyError:
        return lone_value(0, "source rank")


def get_context_parallel_global_ranks(check_initialized: bool = True) -> list[int] | None:
    """The global ranks of the context-parallel group.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return list(members("cp")) if check_initialized or is_member("cp") else None


def get_all_ranks() -> str:
    """This rank's TP, DP, CP, PP and EP positions, joined by underscores. GTP's comes second."""
    return joined_ranks(with_gtp=state.sizes.get("gtp", 1) > 1)


def joined_ranks(*, with_gtp: bool) -> str:
    axes = ("tp", "dp", "cp", "pp", "ep")
    ranks = [state.ranks.get(axis) for axis in axes]
    if None in ranks:
        lone_value(0, f"{axes[ranks.index(None)]} rank")
    if with_gtp:
        ranks.insert(1, state.ranks.get("gtp"))
    return "_".join(str(rank or 0) for rank in ranks)
