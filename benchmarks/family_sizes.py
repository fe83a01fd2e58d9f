"""The values that shrink transformers' configurations, by the names of their fields."""

from typing import Any

LAYERS = 4
EXPERTS = 4
VOCABULARY = 131  # no number of ranks divides it

_WIDTH = 64
_WINDOW = 6


def _each(names: str, value: object) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


# Set wherever a configuration has the field.
SIZES: dict[str, Any] = {
    **_each("num_hidden_layers n_layer", LAYERS),
    **_each("vocab_size vocab_size_per_layer_input", VOCABULARY),
    **_each("hidden_size n_embd", _WIDTH),
    **_each("max_position_embeddings original_max_position_embeddings n_positions n_ctx", 256),
    # Attention
    **_each("num_attention_heads swa_num_attention_heads n_head", 4),
    **_each("num_key_value_heads swa_num_key_value_heads", 2),
    **_each("head_dim swa_head_dim v_head_dim query_pre_attn_scalar", 16),
    **_each("sliding_window sliding_window_size attention_chunk_size", _WINDOW),
    **_each("max_window_layers no_rope_layer_interval", 2),
    "use_sliding_window": True,
    "rotary_dim": 8,
    # Sparse attention
    **_each("index_n_heads indexer_n_heads", 4),
    **_each("index_head_dim indexer_head_dim", 16),
    **_each("index_topk indexer_budget", 8),
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 2,
    # MLPs and experts
    **_each("intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size", 96),
    **_each("mlp_only_intermediate_size n_inner", 96),
    **_each("moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size", 32),
    **_each("shared_expert_intermediate_size shared_experts_intermediate_size", 32),
    "moe_shared_expert_intermediate_size": 32,
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", EXPERTS),
    **_each("num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts", 2),
    **_each("n_group num_expert_group topk_group n_shared_experts", 1),
    **_each("first_k_dense_replace num_dense_layers", 1),
    # Linear attention and state spaces
    **_each("linear_num_heads linear_num_value_heads", 4),
    "linear_num_key_heads": 2,
    **_each("linear_head_dim linear_key_head_dim linear_value_head_dim", 16),
    **_each("mamba_n_heads mamba_num_heads", 8),
    **_each("mamba_d_head mamba_head_dim", 16),
    **_each("mamba_d_state ssm_state_size mamba_dt_rank mamba_chunk_size chunk_size block_size", 8),
    "mamba_d_ssm": 2 * _WIDTH,
    "n_groups": 2,
    # Low-rank paths
    **_each("hidden_size_per_layer_input laurel_rank hc_lowrank o_lora_rank loop_gate_rank", 16),
    # Factors that are 1 by default, where leaving one out would not show
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}

# Set only where the default turns the feature on. The caps are low enough to bend tiny logits.
OPTIONAL_SIZES: dict[str, Any] = {
    "q_lora_rank": 32,
    "unpadded_vocab_size": VOCABULARY - 2,
    **_each("attn_logit_softcapping final_logit_softcapping", 3.0),
}

# Multi-head latent attention has a key and a value for every query head.
LATENT_ATTENTION: dict[str, Any] = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    **_each("qk_rope_head_dim head_dim", 8),
}

# The vision and audio models of a composite type, which text input does not reach.
TOWER_SIZES: dict[str, Any] = {
    **_each("num_hidden_layers num_blocks depth encoder_layers", 1),
    **_each("hidden_size intermediate_size d_model encoder_ffn_dim mlp_dim output_channels", 32),
    **_each("ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels", 32),
    **_each("num_attention_heads num_key_value_heads encoder_attention_heads", 2),
}

_SLIDING_AND_FULL = ["sliding_attention", "full_attention"] * 2
_LINEAR_AND_FULL = ["linear_attention", "full_attention"] * 2
_CONV_AND_FULL = ["conv", "full_attention"] * 2

# What the names of the fields do not tell, by the text model's type.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "layer_types": _SLIDING_AND_FULL,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
            for kind in _SLIDING_AND_FULL
        },
    },
    "deepseek_v4": {
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "num_key_value_heads": 1,
        "o_groups": 2,
        "partial_rotary_factor": 0.5,
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 16,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0],
    },
    "gemma4_text": {"global_head_dim": 32, "num_kv_shared_layers": 2, "enable_moe_block": True},
    "gemma4_unified_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": _LINEAR_AND_FULL},
    "hrm_text": {"num_hidden_layers": 2, "H_cycles": 1, "L_cycles": 1},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "inkling_text": {"dense_mlp_idx": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "mlp_only_layers": [0],
        **_each("index_num_heads index_compression index_num_local_tokens", 2),
        "index_num_sink_tokens": 1,
        "index_pool_size": 12,
    },
    "laguna": {"layer_types": _SLIDING_AND_FULL},
    "lfm2": {"layer_types": _CONV_AND_FULL, "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": _CONV_AND_FULL},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2},
    "mellum": {"layer_types": _SLIDING_AND_FULL},
    "mimo_v2_flash": {"head_dim": 24},
    "minicpm3": {"dim_model_base": 32},
}
