"""Delayed scaling: each layer's state, its reduction over ranks, and its updates."""

from .amax_reduction import Group, amax_group, check_is_group, runs_alone, share_amaxes
from .manager import Fp8Manager, is_managed
from .scaling import ScalingState
from .state import (
    COLUMNS_PER_PRODUCT,
    STATE_KEYS,
    Fp8Meta,
    ask_for_gradient_histories,
    fp8_layers,
    gradient_histories,
    meta_of,
    root_of,
)
from .unmanaged import PendingUpdate, require_same_layers, update_after_backward
