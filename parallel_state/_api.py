"""The public names that need torch."""

from ._accessors import *
from ._groups import ParallelContext as ParallelContext
from ._groups import TeardownStage as TeardownStage
from ._groups import create_all_gather_groups as create_all_gather_groups
from ._groups import create_context as create_context
from ._groups import current as current
from ._groups import destroy_model_parallel as destroy_model_parallel
from ._groups import get_nccl_options as get_nccl_options
from ._groups import initialize_model_parallel as initialize_model_parallel
from ._groups import register_model_parallel_teardown as register_model_parallel_teardown
from ._groups import update_pg_timeout as update_pg_timeout
from ._groups import use as use
from ._launch.join import init_distributed as init_distributed
from ._preemption import ignore_stop_signals as ignore_stop_signals
from ._preemption import stop_requested as stop_requested
from ._sampler import GlobalBatchSampler as GlobalBatchSampler
from ._topology import default_embedding_ranks as default_embedding_ranks
from ._topology import default_position_embedding_ranks as default_position_embedding_ranks
from ._topology import (
    get_valid_dynamic_context_parallel_group_sizes,  # noqa: F401
)
from ._watchdog import watchdog as watchdog
from .rng._internal import manual_seed as manual_seed
