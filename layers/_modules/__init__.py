"""The layers as `nn.Module`s, which own the parameters, their shard specs and the FP8 state."""

from .attention import Boundaries, DotProductAttention, Heads, InferenceParams, MultiheadAttention
from .base import EXTRA_STATE, Layer, drop_extra_state, takes_extra_state
from .config import LayerConfig
from .declaration import (
    Declaration,
    declarations_of,
    has_random_values,
    has_tied_buffers,
    note_loaded,
    on_parallel_declaration,
    own_shard_specs,
    shard_specs_of,
    tie_buffers,
)
from .declare import declare, declare_shard, equal_share_spec
from .dropout import Dropout, mask_sources
from .embedding import VocabParallelEmbedding, look_up_own_rows
from .experts import (
    BalancingStats,
    Experts,
    GroupedLinear,
    MoE,
    RouterTokens,
    bias_term,
    count_slots,
    dispatch_groups,
)
from .init import Initializer, normal_init
from .linear import LayerNormLinear, Linear
from .linear_base import LinearSettings, Product, ProjectingLayer, pop_fp8_state
from .live_objects import holders_of, live_modules, live_optimizers
from .mlp import LayerNormMLP
from .norm import LayerNorm, RMSNorm
from .partial_sum import PartialSum, has_partial_sum_hook
from .patching import override
from .rotary import RotaryPositionEmbedding
from .state_dicts import mark_state_of
from .transformer import TransformerLayer
