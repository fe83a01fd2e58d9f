"""Constructors that take arguments in Transformer Engine's positions, as well as by keyword."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

from parallel_state import ArgumentError

_Init = TypeVar("_Init", bound=Callable[..., None])

# As in TE 2.20 and 2.21, up to the `ub_*` flags.
_POSITIONS = {
    "Linear": """
        in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group tp_size
        get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype
        parallel_mode parameters_split device
    """,
    "LayerNormLinear": """
        in_features out_features eps sequence_parallel fuse_wgrad_accumulation tp_group tp_size
        get_rng_state_tracker init_method bias normalization return_bias params_dtype parallel_mode
        return_layernorm_output return_layernorm_output_gathered parameters_split
        zero_centered_gamma device
    """,
    "LayerNormMLP": """
        hidden_size ffn_hidden_size eps sequence_parallel return_bias get_rng_state_tracker tp_group
        tp_size init_method bias normalization activation activation_params output_layer_init_method
        fuse_wgrad_accumulation params_dtype return_layernorm_output
        return_layernorm_output_gathered seq_length micro_batch_size set_parallel_mode
        zero_centered_gamma device
    """,
    "GroupedLinear": """
        num_gemms in_features out_features sequence_parallel fuse_wgrad_accumulation tp_group
        tp_size get_rng_state_tracker rng_tracker_name init_method bias return_bias params_dtype
        parallel_mode device
    """,
    "TransformerLayer": """
        hidden_size ffn_hidden_size num_attention_heads num_gqa_groups layernorm_epsilon
        hidden_dropout attention_dropout init_method output_layer_init_method layer_number
        kv_channels self_attn_mask_type window_size bottom_right_diagonal softcap
        enc_dec_attn_mask_type enc_dec_bottom_right_diagonal enc_dec_window_size tp_group tp_size
        params_dtype get_rng_state_tracker fuse_wgrad_accumulation seq_length micro_batch_size
        sequence_parallel apply_residual_connection_post_layernorm output_layernorm
        parallel_attention_mlp layer_type drop_path_rate set_parallel_mode fuse_qkv_params
        rotary_pos_interleaved zero_centered_gamma qkv_weight_interleaved
    """,
    "MultiheadAttention": """
        hidden_size num_attention_heads kv_channels attention_dropout layernorm_epsilon init_method
        output_layer_init_method layer_number attn_mask_type window_size bottom_right_diagonal
        softcap tp_group tp_size num_gqa_groups fuse_wgrad_accumulation get_rng_state_tracker
        sequence_parallel params_dtype return_bias return_layernorm_output input_layernorm
        attention_type set_parallel_mode fuse_qkv_params zero_centered_gamma qkv_weight_interleaved
        rotary_pos_interleaved
    """,
    "DotProductAttention": """
        num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format attn_mask_type
        window_size bottom_right_diagonal softcap sequence_parallel tp_size get_rng_state_tracker
        tp_group layer_number attention_type cp_group cp_global_ranks cp_stream cp_comm_type
        softmax_scale softmax_type return_max_logit name
    """,
    # A norm's third is `sequence_parallel` in TE, but `elementwise_affine` in torch and Apex.
    "_NormLayer": "normalized_shape eps",
}


def with_te_positions(init: _Init) -> _Init:
    """Decorate an `__init__`, whose own positional parameters must be TE's first ones."""
    names = _POSITIONS[init.__qualname__.partition(".")[0]].split()
    own = init.__code__.co_argcount - 1

    @functools.wraps(init)
    def call(self: object, *args: object, **kwargs: object) -> None:
        if len(args) > len(names):
            raise ArgumentError(
                f"{type(self).__name__} got {len(args)} arguments by position, but takes only "
                f"those up to {names[-1]} in that way. Pass the others by keyword."
            )
        init(self, *args[:own], **dict(zip(names[own:], args[own:], strict=False)), **kwargs)

    return cast(_Init, call)
