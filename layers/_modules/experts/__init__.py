"""Layers whose weights are a stack of experts, split over the expert-parallel ranks."""

from .balancing import Tally
from .grouped_linear import GroupedLinear
from .moe import MoE

__all__ = ["GroupedLinear", "MoE", "Tally"]
