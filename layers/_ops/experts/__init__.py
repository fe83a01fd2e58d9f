"""Mixture of experts: routing tokens, dispatching them, and the experts' grouped products."""

from .dispatch import Dispatch, DispatchGroups
from .grouped import RowGroups, grouped_products
from .routing import RouterScoring, with_loss
