"""Making a context: check the arguments, have the ranks agree on them, then build the groups."""

from datetime import timedelta

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import NotInitializedError
from .._launch import mpi
from .._log import logger
from .._peers import Proposal, RollCall, world_log
from .._topology import Options, RoleTable, replaced_megatron_release, require_served_by
from .arguments import ContextArguments, keeps_only_replicas
from .build_groups import NAMES_PER_RANK
from .communicators import Communicators
from .context import ParallelContext
from .device import check_world_device
from .group_plan import GroupPlan
from .tuning import Tunings

# Each part of the world that builds groups alone has this many names, beyond any counter's reach.
_NAMES_PER_PART = 10**32


def require_world(call: str) -> None:
    if not dist.is_initialized():
        raise NotInitializedError(
            f"{call} needs torch.distributed, which is not initialized. "
            "Call init_distributed() or torch.distributed.init_process_group() first."
        )


def create(arguments: ContextArguments) -> ParallelContext | None:
    """A new context, or None on a rank that is not among the layout's."""
    require_world(arguments.call)
    if keeps_only_replicas():
        arguments = arguments.without_model_parallelism()
    if arguments.members_only and dist.get_rank() not in (arguments.ranks or ()):
        return None
    settings = arguments.settings()
    timeout = Options().timeout
    try:
        options = arguments.options()
        timeout = options.timeout
        plan = _checked_plan(arguments, options, settings)
        numbers = {"held": plan.most_needed()}
    except Exception as failure:
        # Take the failure to the roll call, or the other ranks would wait for this one in vain.
        _agree(arguments, Proposal(settings, failure=failure), timeout)
        raise

    if not arguments.members_only:
        numbers["name"] = _torch_private.group_counter() or 0
    members = plan.table.members
    proposal = Proposal(settings, numbers, seed=torch.initial_seed(), seed_from=members[0])
    agreed = _agree(arguments, proposal, timeout)
    if options._init_mpi_proc_group and not dist.is_mpi_available():
        mpi.world("init_mpi_proc_group=True", dist.get_rank(), dist.get_world_size(), timeout)
    communicators = Communicators(plan)
    communicators.build(agreed["name"], agreed["held"], with_all_ranks=not arguments.members_only)
    if plan.rank == 0:
        layout = plan.table.layout
        message = "%s built %s with dp=%d, on %s. Its first rank holds %d communicators."
        logger.info(message, arguments.call, layout, layout.dp, dist.get_backend(), plan.count())
    return None if plan.rank is None else ParallelContext(communicators, plan.rank, agreed["seed"])


def _checked_plan(
    arguments: ContextArguments, options: Options, settings: dict[str, str]
) -> GroupPlan:
    """Make every check that needs no other rank. What ranks must compare is added to `settings`."""
    layout = arguments.layout()
    options.check(layout)
    if release := replaced_megatron_release():
        require_served_by(release, layout, options)
    table = RoleTable(layout, options, arguments.members(layout))
    rank = table.members.index(dist.get_rank()) if dist.get_rank() in table.members else None
    tunings = Tunings(options, table)
    settings |= tunings.settings()
    plan = GroupPlan(table, options, rank, tunings)
    # The other calls come through `initialize_current`.
    plan.check_tunings(stacklevel=4 if arguments.call == "create_context" else 5)
    check_world_device()
    if options._init_mpi_proc_group and not dist.is_mpi_available():
        mpi.require("init_mpi_proc_group=True")
    for name in ("embedding", "position_embedding"):
        chosen = table.divide(table.roles[name], layout.ranks(0, "pp"))
        settings[f"get_{name}_ranks"] = str(chosen)
    return plan


def _agree(arguments: ContextArguments, proposal: Proposal, timeout: timedelta) -> dict[str, int]:
    """Hold the roll call. Returns its numbers, where "name" is the first that groups may have."""
    world_size = dist.get_world_size()
    part = arguments.ranks if arguments.members_only else None
    ranks = range(world_size) if part is None else part
    scope = f"world of {world_size}" if part is None else f"ranks {part[0]}-{part[-1]}"
    roll_call = RollCall(world_log(), ranks, scope, arguments.call, on_failure="built no group")
    agreed = roll_call.hold(proposal, timeout)
    # A new world group restarts torch's counter, but its store may still hold the old groups'
    # addresses.
    unused = roll_call.call.number * NAMES_PER_RANK * world_size
    if part is not None:
        unused += (part[0] * world_size + len(part)) * _NAMES_PER_PART
    return {**agreed, "name": max(agreed.get("name", 0), unused)}
