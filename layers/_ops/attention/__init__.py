"""Attention in memory that is linear in the length, on one rank or under context parallelism."""

from .core import CP_COMM_TYPES, Attention
from .visibility import Packing, Visibility
