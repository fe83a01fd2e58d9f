"""The arguments of a `MultiheadAttention` that shape its parts."""

from dataclasses import dataclass

from ..._backends import Norm
from ..init import InitMethod
from .heads import Heads


@dataclass(frozen=True)
class AttentionSettings:
    """Fields have the arguments' names, but `is_parallel` is `set_parallel_mode`."""

    hidden_size: int
    heads: Heads
    normalization: str
    norm: Norm
    bias: bool
    is_parallel: bool
    sequence_parallel: bool
    fuse_qkv_params: bool
    qkv_weight_interleaved: bool
    fuse_wgrad_accumulation: bool
    init_method: InitMethod | None
    output_layer_init_method: InitMethod | None
    qk_norm_type: str | None
    qk_norm_eps: float
    qk_norm_before_rope: bool
    # Pickles of earlier releases lack these, and get the defaults.
    attention_type: str = "self"
    input_layernorm: bool = True
    return_layernorm_output: bool = False
    return_bias: bool = False
    rotary_pos_interleaved: bool = False
