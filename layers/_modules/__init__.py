"""The layers as `nn.Module`s, which own the parameters, their shard specs and the FP8 state."""

from .attention import DotProductAttention, Heads, MultiheadAttention
from .base import EXTRA_STATE, Layer, drop_extra_state, takes_extra_state
from .config import LayerConfig
from .declaration import (
    Declaration,
    declarations_of,
    has_random_values,
    note_loaded,
    on_parallel_declaration,
    own_shard_specs,
    shard_specs_of,
)
from .declare import declare, equal_share_spec
from .dropout import ActivationDropout, Dropout, mask_sources
from .embedding import VocabParallelEmbedding
from .experts import BalancingStats, GroupedLinear, MoE
from .init import Normal, normal_init
from .linear import LayerNormLinear, Linear
from .linear_base import ProjectingLayer, pop_fp8_state
from .live_objects import holders_of, live_modules, live_optimizers
from .mlp import LayerNormMLP
from .norm import LayerNorm, RMSNorm
from .partial_sum import PartialSum
from .rotary import RotaryPositionEmbedding
from .state_dicts import mark_state_of
from .transformer import TransformerLayer

__all__ = [
    "EXTRA_STATE",
    "ActivationDropout",
    "BalancingStats",
    "Declaration",
    "DotProductAttention",
    "Dropout",
    "GroupedLinear",
    "Heads",
    "Layer",
    "LayerConfig",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MoE",
    "MultiheadAttention",
    "Normal",
    "PartialSum",
    "ProjectingLayer",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "VocabParallelEmbedding",
    "declarations_of",
    "declare",
    "drop_extra_state",
    "equal_share_spec",
    "has_random_values",
    "holders_of",
    "live_modules",
    "live_optimizers",
    "mark_state_of",
    "mask_sources",
    "normal_init",
    "note_loaded",
    "on_parallel_declaration",
    "own_shard_specs",
    "pop_fp8_state",
    "shard_specs_of",
    "takes_extra_state",
]
