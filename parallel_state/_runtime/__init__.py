"""Live contexts: joining the world, agreeing, building groups, and acting on all their ranks."""

from .alarm import failing_together
from .audit_channel import AuditChannel, Finding, is_audited
from .collectives import (
    all_gather_json,
    all_reduce_anywhere,
    as_bytes,
    broadcast_json,
    collective_device,
    dtype_name,
    dtype_named,
    from_json_bytes,
    is_same_on_all,
    world_group,
)
from .context import ParallelContext
from .coordinates import Coordinates
from .current_context import current, is_lone_process, require, state, use
from .device import device_arguments
from .exit_status import fail_at_exit
from .initialize import (
    create_all_gather_groups,
    create_context,
    destroy_model_parallel,
    initialize_current,
    initialize_model_parallel,
    single_rank_context,
    update_pg_timeout,
)
from .join import init_distributed
from .megatron_collection import numbered, require_served_by
from .participants import Participants
from .ranks import ContextRanks, GroupRanks, Ranks, ranks_that_differ
from .step_calls import wait_for
from .store_ranks import BackgroundWork, StoreRanks
from .tape import Tape, replayable
from .teardown import TeardownStage, register_model_parallel_teardown, teardown_callbacks
from .tuning import get_nccl_options
from .watchdog import Failure, Report, Watch, exit_now, watchdog

__all__ = [
    "AuditChannel",
    "BackgroundWork",
    "ContextRanks",
    "Coordinates",
    "Failure",
    "Finding",
    "GroupRanks",
    "ParallelContext",
    "Participants",
    "Ranks",
    "Report",
    "StoreRanks",
    "Tape",
    "TeardownStage",
    "Watch",
    "all_gather_json",
    "all_reduce_anywhere",
    "as_bytes",
    "broadcast_json",
    "collective_device",
    "create_all_gather_groups",
    "create_context",
    "current",
    "destroy_model_parallel",
    "device_arguments",
    "dtype_name",
    "dtype_named",
    "exit_now",
    "fail_at_exit",
    "failing_together",
    "from_json_bytes",
    "get_nccl_options",
    "init_distributed",
    "initialize_current",
    "initialize_model_parallel",
    "is_audited",
    "is_lone_process",
    "is_same_on_all",
    "numbered",
    "ranks_that_differ",
    "register_model_parallel_teardown",
    "replayable",
    "require",
    "require_served_by",
    "single_rank_context",
    "state",
    "teardown_callbacks",
    "update_pg_timeout",
    "use",
    "wait_for",
    "watchdog",
    "world_group",
]
