"""Choosing experts for tokens, taking the tokens to them, and the experts' products."""

from .dispatch import Dispatch, Peers
from .grouped import Groups, activate, grouped_linear
from .routing import Scoring, with_loss

__all__ = ["Dispatch", "Groups", "Peers", "Scoring", "activate", "grouped_linear", "with_loss"]
