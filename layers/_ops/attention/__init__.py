"""Attention in memory that is linear in the length, on one rank or under context parallelism."""

from .core import CP_COMM_TYPES, Attention
from .kernel_call import ScoreBias
from .visibility import CAUSAL, NO_WINDOW, Packing, Visibility
