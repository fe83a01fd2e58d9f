"""Layers whose weights are a stack of experts, split over the expert-parallel ranks."""

from .balancing import BalancingStats, count_slots
from .grouped_linear import GroupedLinear
from .local_experts import Experts
from .moe import MoE
from .placement import bias_term, dispatch_groups
from .tokens import RouterTokens
