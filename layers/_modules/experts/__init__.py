"""Layers whose weights are a stack of experts, split over the expert-parallel ranks."""

from .balancing import BalancingStats
from .grouped_linear import GroupedLinear
from .moe import MoE
