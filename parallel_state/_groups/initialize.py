"""`initialize_model_parallel`, and the other public calls that make and end contexts."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, cast, overload

import torch.distributed as dist

from .._errors import ArgumentError, LayoutError, StateError
from .._peers import world_group
from .._topology import DEFAULT_ORDER, Layout, Options, RankChooser, RoleTable, check_tuning
from .._validation import whole_number
from .arguments import (
    DEFAULT_SIZES,
    LAYOUT_ARGUMENTS,
    OPTIONS,
    ContextArguments,
    keeps_only_replicas,
)
from .build_groups import can_build_alone
from .communicators import Communicators
from .context import ParallelContext
from .create import create, require_world
from .current_context import current, require, state
from .group_plan import GroupPlan
from .teardown import run_teardown_callbacks


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    pipeline_model_parallel_comm_backend: str | None = None,
    use_sharp: bool = False,
    context_parallel_size: int = 1,
    hierarchical_context_parallel_sizes: Sequence[int] | None = None,
    hybrid_context_parallel: bool = False,
    expert_model_parallel_size: int = 1,
    num_distributed_optimizer_instances: int = 1,
    expert_tensor_parallel_size: int | None = None,
    nccl_communicator_config_path: str | None = None,
    distributed_timeout_minutes: float = 30,
    order: str = DEFAULT_ORDER,
    get_embedding_ranks: RankChooser | None = None,
    get_position_embedding_ranks: RankChooser | None = None,
    create_gloo_process_groups: bool = True,
    high_priority_stream_groups: Sequence[str] | None = None,
    sharp_enabled_group: str | None = None,
    create_all_gather_group: bool | None = False,
    *,
    use_fp8: bool = False,
    pipeline_model_parallel_split_rank: int | None = None,
    share_communicators: bool = True,
    rank_offset: int = 0,
    local_world_size: int | None = None,
    dynamic_context_parallel: bool = False,
    min_dynamic_context_parallel_size: int = 1,
    gtp_remat_size: int = 1,
    expert_gtp_remat_size: int = 1,
    gtp_remat_num_sequence_shards: int = 1,
    expert_num_distributed_optimizer_instances: int | None = None,
    create_separate_param_all_gather_groups: bool = False,
) -> ParallelContext:
    """Build every group of a layout over all ranks, and make it the current context.

    The positional arguments are those of megatron-core 0.16, and later releases' are keywords.
    Every rank must call this with the same values. Data parallelism takes the ranks that the
    other sizes leave.

    Example:
        init_distributed()
        initialize_model_parallel(tensor_model_parallel_size=2, pipeline_model_parallel_size=4)
        group = get_tensor_model_parallel_group()

    Args:
        tensor_model_parallel_size: The ranks that split each weight.
        pipeline_model_parallel_size: The ranks that split the layers.
        virtual_pipeline_model_parallel_size: The model chunks on each pipeline rank, for an
            interleaved schedule.
        pipeline_model_parallel_comm_backend: "nccl", "ucc" or "gloo", for the pipeline group. By
            default the world's. "ucc" needs a torch built with it, and refuses
            `CUDA_DEVICE_MAX_CONNECTIONS=1`. It sets those of Megatron's `UCX_*`, `UCC_*` and
            related variables that you have not set, until the group is destroyed.
        use_sharp: Reduce in the InfiniBand switches, on the group that `sharp_enabled_group` names.
            It needs NCCL 2.27. `NCCL_COLLNET_ENABLE` must be unset, as it applies to every group.
        context_parallel_size: The ranks that split each sequence.
        hierarchical_context_parallel_sizes: Factors of that size, nearest ranks first. Each gets
            a group.
        hybrid_context_parallel: Also build groups of 2, 4, 8 and so on neighbours in DP x CP.
        expert_model_parallel_size: The ranks that hold different experts.
        num_distributed_optimizer_instances: The number of parts into which DP x CP is cut. Each
            shards a whole copy of the optimiser's state.
        expert_tensor_parallel_size: The ranks that split each expert's weights. By default
            `tensor_model_parallel_size`.
        nccl_communicator_config_path: Megatron's YAML file of NCCL options for each group, which
            `get_nccl_options` describes. It is read by `yaml.safe_load`, and may have 64 KiB, and
            2,000 entries with its aliases expanded. Ranks compare its content, not its path.
        distributed_timeout_minutes: Bounds the wait for other ranks, and every collective on every
            group.
        order: The axes, from the one whose ranks are neighbours to the slowest.
        get_embedding_ranks: From a pipeline's global ranks to those that hold the word embedding.
            By default the first and the last.
        get_position_embedding_ranks: The same for the position embedding. By default the first.
        create_gloo_process_groups: Also build Gloo twins of the data-parallel groups.
        high_priority_stream_groups: The groups that get a high-priority CUDA stream, under their
            names in Megatron's YAML file.
        sharp_enabled_group: "dp" for DP x CP, which is the default, or "dp_replica" for the group
            between optimiser instances.
        create_all_gather_group: Build a second DP x CP group, so that all-gathers can overlap with
            the reduction of gradients.
        use_fp8: Changes nothing, since the amax groups always exist.
        pipeline_model_parallel_split_rank: The first decoder stage of an encoder-decoder model.
        share_communicators: Let groups that have the same ranks and carry the same kind of traffic
            use one communicator. `ParallelContext.group` lists the kinds.
        rank_offset: The first rank of a layout that takes only a part of the world.
        local_world_size: The number of ranks in that part. The others need not call this, and may
            initialize parts of their own at the same time. Under `TORCH_DIST_INIT_BARRIER=1`, all
            ranks must make the same call.
        dynamic_context_parallel: Build groups of 1, 2, 4 and so on neighbours in DP x CP, with and
            without their tensor-parallel peers, for Megatron to give each sequence what it needs.
        min_dynamic_context_parallel_size: The smallest of those groups.
        gtp_remat_size: Of the data-parallel ranks, those over which Megatron's generalised tensor
            parallelism shards a weight. Our layers treat them as any other data-parallel ranks.
        expert_gtp_remat_size: The same for experts.
        gtp_remat_num_sequence_shards: The factor of `gtp_remat_size` that is taken from the
            context-parallel ranks instead.
        expert_num_distributed_optimizer_instances: The instances for experts. By default
            `num_distributed_optimizer_instances`.
        create_separate_param_all_gather_groups: Build what `create_all_gather_groups` does.

    Returns:
        The context, which owns the groups. A rank outside the part that `local_world_size` asks
        for gets None, and stays uninitialized.

    Raises:
        AgreementError: On every rank, if one has other arguments or does not arrive. It names them.
        LayoutError: The sizes do not fit the world, or each other.
    """
    arguments = dict(locals())
    sizes = {field: arguments[name] for field, name in LAYOUT_ARGUMENTS.items()}
    options = {name: arguments[name] for name in OPTIONS}
    part = None if keeps_only_replicas() else _part_of_world(rank_offset, local_world_size)
    return initialize_current(sizes, options, part)


def initialize_current(
    sizes: Mapping[str, object], options: Mapping[str, object], part: range | None = None
) -> ParallelContext:
    """Create a context from keywords of `Layout` and of `Options`, and make it current.

    Args:
        part: The context's ranks, if those are not all.
    """
    if (existing := current()) is not None:
        raise StateError(
            f"Model parallelism is already initialized, as {existing.layout}. Call "
            "destroy_model_parallel() first, or create_context() for a second layout beside it."
        )
    sizes = {**DEFAULT_SIZES, **sizes}
    if part is not None:
        sizes |= {"world_size": len(part)}
    members_only = part is not None and can_build_alone()
    context = create(
        ContextArguments("initialize_model_parallel", sizes, options, part, members_only)
    )
    if context is None:
        return cast(ParallelContext, None)  # so that other callers need no check of the type
    # As in Megatron, what the setters said beforehand still holds.
    reported = context._reported
    reported.sizes.update({**state.sizes, **_only(reported.sizes, "vpp")})
    reported.ranks.update({**state.ranks, **_only(reported.ranks, "vpp", "split")})
    state.switch(context)
    return context


@overload
def create_context(layout: Layout, *, ranks: None = None, **options: Any) -> ParallelContext: ...
@overload
def create_context(
    layout: Layout, *, ranks: Iterable[int] | None, **options: Any
) -> ParallelContext | None: ...
def create_context(
    layout: Layout, *, ranks: Iterable[int] | None = None, **options: Any
) -> ParallelContext | None:
    """Build the groups of a layout without making them current. Every rank of the world calls this.

    Example:
        context = create_context(Layout(2, tp=2), ranks=[6, 7])
        if context is not None:
            critic = layers.Linear(8, 8, parallel_mode="column", context=context)

    Args:
        layout: The sizes and their order.
        ranks: The global ranks that form the layout, ascending; by default all.
        options: Any keywords of `initialize_model_parallel` that `layout` does not hold.

    Returns:
        The context, or None on a rank that is not among `ranks`.
    """
    if not isinstance(layout, Layout):
        raise ArgumentError(
            f"create_context() got {layout!r}. Pass a Layout, such as Layout(8, tp=2)."
        )
    sizes = {field: getattr(layout, field) for field in ("world_size", *LAYOUT_ARGUMENTS)}
    members = None if ranks is None else list(ranks)
    return create(ContextArguments("create_context", sizes, options, members))


def single_rank_context(context: ParallelContext | None) -> ParallelContext:
    """A context in which this rank of `context` is alone. No other rank takes part in making it.

    It borrows a group of one, so that a framework's own collectives run too. If every axis is
    larger than 1 there is none to borrow, and it is offline.
    """
    if context is not None and not context.is_offline:
        for axis in ("cp", "ep", "pp", "tp", "dp"):
            if context.layout.size(axis) == 1:
                table = RoleTable(Layout(1), Options(), members=[context.global_rank])
                communicators = Communicators(GroupPlan(table, Options(), rank=0))
                communicators.borrow(context.group(axis))
                return ParallelContext(communicators, rank=0, seed=context._seed)
    return ParallelContext.offline(Layout(1), rank=0)


def destroy_model_parallel() -> None:
    """Destroy the current context's groups and forget what the setters said.

    Safe to call at any time. It first runs the callbacks of `register_model_parallel_teardown`, and
    destroys nothing if one of them raises.
    """
    run_teardown_callbacks()
    state.sizes.clear()
    state.ranks.clear()
    if state.context is not None:
        state.context.destroy()


def create_all_gather_groups(
    for_expert_parallelism: bool = False,
    timeout: timedelta | None = None,
    nccl_comm_cfgs: Mapping[str, Mapping[str, object]] | None = None,
) -> tuple[dist.ProcessGroup, dist.ProcessGroup | None]:
    """Build second groups over the ranks that shard the optimiser, to overlap gathers and sums.

    Every rank of the current context calls this. The context owns the groups.

    Args:
        for_expert_parallelism: Also build one for the experts, if EP is above 1.
        timeout: For their collectives. By default the context's.
        nccl_comm_cfgs: As for `get_nccl_options`. They take the entries "dp_cp" and "ep_dp".

    Returns:
        The group for dense parameters, and the one for experts or None.
    """
    context = require("all-gather group")
    with_experts = bool(for_expert_parallelism) and context.layout.ep > 1
    roles = {"param_all_gather": "dp_cp"}  # each with its key
    if with_experts:
        roles["expert_param_all_gather"] = "ep_dp"
    given = nccl_comm_cfgs or {}
    tunings = {role: check_tuning(key, given[key]) for role, key in roles.items() if given.get(key)}
    context._add_param_all_gather(with_experts=with_experts, tunings=tunings)
    groups = {role: context.group(role) for role in roles}
    if timeout is not None:
        for group in groups.values():
            group.set_timeout(timeout)
    return groups["param_all_gather"], groups.get("expert_param_all_gather")


def update_pg_timeout(timeout: timedelta, pg: dist.ProcessGroup | None = None) -> None:
    """Change how long collectives may wait.

    Args:
        timeout: The new limit.
        pg: The group. By default the world group, and every group of the current context.
    """
    # Torch also takes a float, as seconds. The context keeps the value, and computes with it.
    limit: object = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    if not isinstance(limit, timedelta):
        raise ArgumentError(
            f"timeout={timeout!r} is not valid. Pass a timedelta, such as timedelta(minutes=10)."
        )
    if pg is None:
        require("timeout of the groups")._communicators.set_timeout(limit)
        pg = world_group()
    pg.set_timeout(limit)


def _part_of_world(offset: int, size: int | None) -> range | None:
    """The ranks that `rank_offset` and `local_world_size` select, unless those are all."""
    require_world("initialize_model_parallel")
    world = range(dist.get_world_size())
    first = whole_number("rank_offset", offset, 0, LayoutError)
    count = len(world) if size is None else whole_number("local_world_size", size, 1, LayoutError)
    if first + count > len(world):
        raise LayoutError(
            f"rank_offset={first} and local_world_size={size} select ranks {first} to "
            f"{first + count - 1}, but the world has {len(world)}. Pass both, with a sum of at "
            "most that."
        )
    return None if count == len(world) else range(first, first + count)


def _only(table: dict[str, int], *names: str) -> dict[str, int]:
    return {name: table[name] for name in names if name in table}
