"""Choosing experts for tokens, taking the tokens to them, and the experts' products."""

from .dispatch import Dispatch, Peers
from .grouped import Groups, grouped_products
from .routing import RouterScoring, with_loss

__all__ = ["Dispatch", "Groups", "Peers", "RouterScoring", "grouped_products", "with_loss"]
