"""Building a layout's process groups, and the context that owns them.

`initialize` has the public calls. `create` checks their `arguments`, makes a `group_plan` and has
the ranks agree on it. `build_groups` then calls torch, and `communicators` keeps the result.
"""

from .context import ParallelContext
from .context_peers import agreeing_after_audit, audit_channel_of, failing_together, peers_of
from .coordinates import Coordinates
from .current_context import current, is_lone_process, require, state, use
from .device import device_arguments
from .initialize import (
    create_all_gather_groups,
    create_context,
    destroy_model_parallel,
    initialize_current,
    initialize_model_parallel,
    single_rank_context,
    update_pg_timeout,
)
from .queries import default_seed, groups_of, numbered, options_of, role_table_of
from .teardown import TeardownStage, register_model_parallel_teardown, teardown_callbacks
from .tuning import (
    BLOCK_VARIABLE,
    check_environment,
    get_nccl_options,
    ib_block,
    nccl_options,
    network_tuning,
)
