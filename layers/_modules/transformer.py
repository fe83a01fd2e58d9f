"""A pre-norm transformer layer."""

import torch
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._checks import one_of, whole_number

from .._backends import Norm
from .attention import AttentionSettings, Heads, SelfAttention
from .base import Layer
from .config import LayerOptions
from .dropout import ActivationDropout
from .init import InitMethod
from .mlp import LayerNormMLP
from .norm import NORMALIZATIONS

_MASK_TYPES = ("causal", "padding_causal", "no_mask", "padding", "arbitrary")


class TransformerLayer(Layer):
    """Self-attention and a `LayerNormMLP`, each after a norm and on a residual connection.

    Under context parallelism the input is this rank's part of the sequence, as `split_sequence`
    gives it.

    Example:
        layer = layers.TransformerLayer(512, 2048, 8, set_parallel_mode=True, name="layers.0")
        y = layer(x, rotary_pos_emb=layers.RotaryPositionEmbedding(64)(len(x)))

    Args:
        hidden_size: The size of each token's input and output.
        ffn_hidden_size: The size inside the MLP, over all ranks.
        num_attention_heads: The query heads, over all ranks.
        num_gqa_groups: The KV heads; by default one for each query head. If they are fewer than the
            tensor-parallel ranks, ranks hold copies.
        kv_channels: The size of a head; by default `hidden_size / num_attention_heads`.
        hidden_dropout: The probability of dropout before each residual add.
        attention_dropout: The probability of dropout on the attention weights.
        invariant_attention_dropout: True makes that mask independent of the layout, at the price
            of keeping every score in memory. False uses the fused kernel. None is True inside
            `rng.batch`.
        self_attn_mask_type: "causal", "padding_causal", "no_mask", "padding" or "arbitrary".
        attn_input_format: "sbhd" or "thd". The input's shape decides either way.
        layernorm_epsilon: Added to the variance in both norms.
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Store the norms' weights minus one.
        activation: "gelu" (the tanh form), "relu", "silu", "geglu" or "swiglu".
        bias: Whether the products have one.
        qk_norm_type: None, "LayerNorm" or "RMSNorm", over each head of Q and K.
        qk_norm_eps: Added to the variance in those norms.
        qk_norm_before_rope: Apply them before the rotary positions, and not after.
        fuse_qkv_params: Keep one weight for Q, K and V, and not three.
        qkv_weight_interleaved: That weight's rows go by KV head, and not Q, then K, then V.
        set_parallel_mode: Split the heads and the MLP among the tensor-parallel ranks.
        sequence_parallel: It takes and returns this rank's part of the sequence.
        init_method: Fills the whole QKV and `fc1` weights, of which each rank keeps its shard.
        output_layer_init_method: The same for the attention's output and `fc2`.
        fuse_wgrad_accumulation: Add each weight's gradient into its `main_grad`.
        layer_number: Unused, as it is in Transformer Engine by default. `name` identifies a layer.
        options: The keywords of every layer: see `Linear`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        *,
        num_gqa_groups: int | None = None,
        kv_channels: int | None = None,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        invariant_attention_dropout: bool | None = None,
        self_attn_mask_type: str = "causal",
        attn_input_format: str = "sbhd",
        layernorm_epsilon: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        bias: bool = True,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        layer_number: int | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        config = self._config
        one_of("attn_input_format", attn_input_format, ("sbhd", "thd"))
        self.self_attn_mask_type = one_of("self_attn_mask_type", self_attn_mask_type, _MASK_TYPES)
        if sequence_parallel and not set_parallel_mode and config.size > 1:
            raise ArgumentError(
                "sequence_parallel=True splits the sequence that attention needs whole, and only "
                "parallel projections gather it. Pass set_parallel_mode=True as well."
            )
        whole_number("num_attention_heads", num_attention_heads)
        if num_gqa_groups is None:
            num_gqa_groups = num_attention_heads
        if kv_channels is None:
            kv_channels = _head_size(hidden_size, num_attention_heads)
        heads = Heads(
            queries=num_attention_heads,
            groups=num_gqa_groups,
            size=kv_channels,
            ranks=config.size if set_parallel_mode else 1,
            rank=config.rank if set_parallel_mode else 0,
        )
        settings = AttentionSettings(
            hidden_size=hidden_size,
            heads=heads,
            normalization=one_of("normalization", normalization, NORMALIZATIONS),
            norm=Norm(layernorm_epsilon, zero_centered_gamma),
            bias=bias,
            is_parallel=set_parallel_mode,
            sequence_parallel=sequence_parallel,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            attention_dropout=attention_dropout,
            invariant_attention_dropout=invariant_attention_dropout,
        )
        self.self_attention = SelfAttention(settings, config.child("self_attention"))
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            eps=layernorm_epsilon,
            normalization=normalization,
            zero_centered_gamma=zero_centered_gamma,
            activation=activation,
            bias=bias,
            set_parallel_mode=set_parallel_mode,
            sequence_parallel=sequence_parallel,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            _config=config.child("layernorm_mlp"),
        )
        self._after_attention = ActivationDropout(
            "hidden_dropout", hidden_dropout, self.self_attention._config, sequence_parallel
        )
        self._after_mlp = ActivationDropout(
            "hidden_dropout", hidden_dropout, self.layernorm_mlp._config, sequence_parallel
        )

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        self_attn_mask_type: str | None = None,
        *,
        rotary_pos_emb: torch.Tensor | None = None,
        cu_seqlens: torch.Tensor | None = None,
        is_first_microbatch: bool | None = None,
    ) -> torch.Tensor:
        """Apply the layer. The mask, the angles and the boundaries describe the whole sequence.

        Args:
            hidden_states: [sequence, batch, hidden], or packed [tokens, hidden] with `cu_seqlens`.
            attention_mask: True where a key is hidden. It applies whatever the mask type is.
            self_attn_mask_type: For this call; by default the layer's.
            rotary_pos_emb: The angles that a `RotaryPositionEmbedding` gives.
            cu_seqlens: The boundaries of packed sequences, from 0. Rotary positions restart at
                each.
            is_first_microbatch: With `fuse_wgrad_accumulation`, True overwrites `main_grad` instead
                of adding to it.
        """
        mask_type = one_of(
            "self_attn_mask_type", self_attn_mask_type or self.self_attn_mask_type, _MASK_TYPES
        )
        if mask_type not in ("causal", "no_mask") and attention_mask is None and cu_seqlens is None:
            raise ArgumentError(
                f"self_attn_mask_type={mask_type!r} needs attention_mask or cu_seqlens. Pass one."
            )
        is_flat = hidden_states.dim() == 2 and cu_seqlens is not None
        x = hidden_states.unsqueeze(1) if is_flat else hidden_states
        if x.dim() != 3:
            raise ArgumentError(
                f"{self._label} got an input of shape {tuple(x.shape)}. "
                "Pass [sequence, batch, hidden], or [tokens, hidden] with cu_seqlens."
            )
        attended = self.self_attention(
            x,
            mask_type.endswith("causal"),
            attention_mask,
            rotary_pos_emb,
            cu_seqlens,
            is_first_microbatch,
        )
        x = self._after_attention(attended, self.training, residual=x)
        x = self._after_mlp(self.layernorm_mlp(x, is_first_microbatch), self.training, residual=x)
        return x.squeeze(1) if is_flat else x


def _head_size(hidden_size: int, heads: int) -> int:
    if whole_number("hidden_size", hidden_size) % heads:
        raise ArgumentError(
            f"hidden_size={hidden_size} is not divisible by num_attention_heads={heads}. "
            "Change one of them, or give the size of a head as kv_channels."
        )
    return hidden_size // heads
