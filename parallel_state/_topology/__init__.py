"""Layouts, the table of groups and their options. All of it loads without torch."""

from .layout import DEFAULT_ORDER, Layout, with_word
from .megatron_releases import replaced_megatron_release, require_served_by
from .nccl_config import Tuning, check_tuning, read_config
from .options import (
    Options,
    RankChooser,
    default_embedding_ranks,
    default_position_embedding_ranks,
    get_valid_dynamic_context_parallel_group_sizes,
    minutes,
)
from .roles import BUILT_BY, PLAIN_ROLES, Lane, Ranks, Role, RoleTable
