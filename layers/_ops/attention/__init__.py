"""Attention in memory that grows with the length, on one rank or over the context-parallel ones."""

from .core import CP_COMM_TYPES, Attention
from .visibility import Packing, Visibility

__all__ = ["CP_COMM_TYPES", "Attention", "Packing", "Visibility"]
