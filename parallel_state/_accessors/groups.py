"""Accessors for process groups.

A missing group raises, or is None under `check_initialized=False`.
"""

import warnings
from itertools import count, takewhile

from torch.distributed import ProcessGroup as _Group

from .._groups import current
from .deepspeed import gradient_group
from .dynamic import get_dynamic_data_context_parallel_groups
from .lookup import data_parallel_role, group, is_member, variant


def is_initialized() -> bool:
    """Whether there is a current context with process groups."""
    context = current()
    return context is not None and not context.is_offline


def model_parallel_is_initialized() -> bool:
    """Whether there is a current context with process groups, as `is_initialized` says."""
    return is_initialized()


def is_unitialized() -> bool:
    """Whether there are no groups. Deprecated, and spelt as in Megatron: use `is_initialized`."""
    warnings.warn(
        "is_unitialized() is deprecated: use is_initialized().", DeprecationWarning, stacklevel=2
    )
    return not is_initialized()


def get_tensor_model_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The ranks that split one layer's weights.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("tp", check_initialized)


def get_pipeline_model_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The ranks of this rank's pipeline, one for each stage.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("pp", check_initialized)


def get_context_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The ranks that split one sequence.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("cp", check_initialized)


def get_model_parallel_group(check_initialized: bool = True) -> _Group | None:
    """TP x PP, and GTP if there is any: the ranks that hold one copy of Megatron's dense model.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("mp", check_initialized)


def get_tensor_and_context_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The TP x CP ranks, which work on one batch in one pipeline stage.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("tp_cp", check_initialized)


def get_embedding_group(check_initialized: bool = True) -> _Group | None:
    """The stages that hold the word embedding. Other stages do not have this group.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("embedding", check_initialized)


def get_position_embedding_group(check_initialized: bool = True) -> _Group | None:
    """The stages that hold the position embedding. Other stages do not have this group.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("position_embedding", check_initialized)


def get_expert_model_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The ranks that hold different experts.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("ep", check_initialized)


def get_expert_tensor_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The ranks that split one expert's weights.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("etp", check_initialized)


def get_expert_tensor_and_model_parallel_group(check_initialized: bool = True) -> _Group | None:
    """The expert TP x EP ranks, which hold one copy of a layer's experts.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("etp_ep", check_initialized)


def get_expert_tensor_model_pipeline_parallel_group(
    check_initialized: bool = True, *, with_egtp_remat: bool = False
) -> _Group | None:
    """Expert TP x EP x PP: the ranks that hold one copy of all experts.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        with_egtp_remat: Include the ranks of the experts' GTP axis.
    """
    return group("etp_ep_egtp_pp" if with_egtp_remat else "etp_ep_pp", check_initialized)


def get_intra_distributed_optimizer_instance_group(check_initialized: bool = True) -> _Group | None:
    """All ranks of this rank's optimizer instance.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    return group("optimizer_instance", check_initialized)


def get_inter_distributed_optimizer_instance_group(
    check_initialized: bool = True, *, expert: bool = False
) -> _Group | None:
    """The ranks that hold the same optimizer shard, one in each instance.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        expert: The shard of the experts, and not that of the dense layers.
    """
    return group("inter_edp" if expert else "inter_dp_cp", check_initialized)


def get_data_parallel_group(
    with_context_parallel: bool = False,
    partial_data_parallel: bool = False,
    independent_all_gather: bool = False,
    *,
    with_gtp_remat: bool = True,
) -> _Group:
    """The ranks that hold the same dense weights. Gradients are reduced `with_context_parallel`.

    Args:
        with_context_parallel: Include the context-parallel ranks.
        partial_data_parallel: Only this rank's optimiser instance. It needs
            `with_context_parallel`.
        independent_all_gather: With `with_context_parallel`, the second group that
            `create_all_gather_group` builds.
        with_gtp_remat: Include the ranks of the GTP axis, as our layers do.
    """
    if independent_all_gather and with_context_parallel and not partial_data_parallel:
        return group("dp_cp_all_gather")
    return group(data_parallel_role(with_context_parallel, partial_data_parallel, with_gtp_remat))


def get_data_parallel_group_gloo(
    with_context_parallel: bool = False,
    partial_data_parallel: bool = False,
    *,
    check_initialized: bool = True,
) -> _Group | None:
    """A Gloo group with the ranks of `get_data_parallel_group`, for tensors on the CPU.

    Args:
        with_context_parallel: Include the context-parallel ranks.
        partial_data_parallel: Only this rank's optimiser instance. It needs
            `with_context_parallel`.
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    role = data_parallel_role(with_context_parallel, partial_data_parallel)
    return group(f"{role}_gloo", check_initialized)


def get_sequence_data_parallel_group() -> _Group:
    """The ranks over which DeepSpeed averages gradients, when this module is its `mpu`.

    Every engine asks for it before touching the model, so a layout that it would train wrongly is
    refused here.
    """
    return gradient_group(shards_over_cp=False)


def has_separate_all_gather_group() -> bool:
    """Whether there is a second DP x CP group, which `create_all_gather_group` builds."""
    return is_member("dp_cp_all_gather")


def get_tensor_and_data_parallel_group(
    check_initialized: bool = True, with_context_parallel: bool = False
) -> _Group | None:
    """The TP x DP ranks, or the TP x DP x CP ranks, which make up one pipeline stage.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        with_context_parallel: Include the context-parallel ranks.
    """
    return group("tp_dp_cp" if with_context_parallel else "tp_dp", check_initialized)


def get_amax_reduction_group(
    with_context_parallel: bool = False, tp_only_amax_red: bool = False
) -> _Group:
    """The ranks that share FP8 scales.

    It always exists. Under context parallelism, ask for CP too.

    Args:
        with_context_parallel: Include the context-parallel ranks.
        tp_only_amax_red: Leave the data-parallel ranks out.
    """
    if tp_only_amax_red:
        return group("amax_tp_cp" if with_context_parallel else "amax_tp")
    return group("tp_dp_cp" if with_context_parallel else "tp_dp")


def get_hierarchical_context_parallel_groups(check_initialized: bool = True) -> list[_Group] | None:
    """One group for each of `hierarchical_context_parallel_sizes`.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    if group("hcp_0", check_initialized) is None:
        return None
    levels = (f"hcp_{level}" for level in count())
    return [group(name) for name in takewhile(is_member, levels)]


def get_hybrid_data_context_parallel_groups(
    check_initialized: bool = True, group_size: int | None = None
) -> _Group | None:
    """The older name of `get_dynamic_data_context_parallel_groups`.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        group_size: A size that `hybrid_context_parallel` has built, or the size of all DP x CP.
    """
    return get_dynamic_data_context_parallel_groups(check_initialized, group_size)


def get_expert_data_parallel_group(
    check_initialized: bool = True,
    partial_expert_data_parallel: bool = False,
    *,
    with_gtp_remat: bool = True,
) -> _Group | None:
    """The ranks that hold the same expert weights.

    Args:
        check_initialized: If false, give None instead of raising when this rank has no such group.
        partial_expert_data_parallel: Only this rank's optimiser instance.
        with_gtp_remat: Include the ranks of the GTP axis, as our layers do.
    """
    role = variant("edp", partial_expert_data_parallel, with_gtp_remat)
    return group(role, check_initialized)


def get_expert_data_parallel_group_gloo(
    partial_expert_data_parallel: bool = False, *, check_initialized: bool = True
) -> _Group | None:
    """A Gloo group with the ranks of `get_expert_data_parallel_group`, for tensors on the CPU.

    Args:
        partial_expert_data_parallel: Only this rank's optimiser instance.
        check_initialized: If false, give None instead of raising when this rank has no such group.
    """
    role = variant("edp", partial_expert_data_parallel)
    return group(f"{role}_gloo", check_initialized)


def get_data_modulo_expert_parallel_group(
    partial_expert_data_parallel: bool = False,
) -> _Group | None:
    """The deprecated name of `get_expert_data_parallel_group`.

    Args:
        partial_expert_data_parallel: Only this rank's optimiser instance.
    """
    warnings.warn(
        "get_data_modulo_expert_parallel_group() is deprecated: use "
        "get_expert_data_parallel_group().",
        DeprecationWarning,
        stacklevel=2,
    )
    return get_expert_data_parallel_group(True, partial_expert_data_parallel)
