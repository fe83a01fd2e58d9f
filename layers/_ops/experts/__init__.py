"""Choosing experts for tokens, taking the tokens to them, and the experts' products."""

from .dispatch import Dispatch, DispatchGroups
from .grouped import RowGroups, grouped_products
from .routing import RouterScoring, with_loss

__all__ = [
    "Dispatch",
    "DispatchGroups",
    "RouterScoring",
    "RowGroups",
    "grouped_products",
    "with_loss",
]
