"""Mixture of experts: routing tokens, dispatching them, and the experts' grouped products."""

from .dispatch import Dispatch, DispatchGroups
from .grouped import MOST_GROUPS, GroupedProjection
from .routing import RouterScoring, with_loss
from .rows import PaddedRows, RowGroups
