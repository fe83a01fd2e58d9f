"""`TransformerLayer`, with Transformer Engine's keywords and submodule names."""

from functools import partial

import torch
from torch import nn
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._validation import one_of

from .attention import (
    FORMATS,
    MASK_TYPES,
    Angles,
    AttentionBase,
    AttentionMask,
    Boundaries,
    InferenceParams,
    MaxSeqlen,
    MultiheadAttention,
    check_window,
    from_sequence_first,
    is_packed_input,
    sequence_first_ids,
    to_sequence_first,
    with_four_dimensions,
)
from .config import LayerOptions
from .custom_mlp import call_mlp, checked_mlp
from .dropout import ActivationDropout
from .init import InitMethod
from .mlp import LayerNormMLP
from .norm import NORMALIZATIONS
from .te_keywords import check_keywords, without_idle_overlaps
from .te_positions import with_te_positions

_WITHOUT_PADDING = {
    "padding": "no_mask",
    "padding_causal": "causal",
    "padding_causal_bottom_right": "causal_bottom_right",
}

# The output of attention or the MLP, paired with its norm's output if that is the residual.
_SublayerOutput = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class TransformerLayer(AttentionBase):
    """A transformer layer: `MultiheadAttention` and `LayerNormMLP`, each with a norm and residual.

    Under context parallelism the input is this rank's part of the sequence, as `split_sequence`
    gives it.

    Example:
        layer = layers.TransformerLayer(512, 2048, 8, set_parallel_mode=True, name="layers.0")
        y = layer(x, rotary_pos_emb=layers.RotaryPositionEmbedding(64)(len(x)))

    Args:
        hidden_size: The size of each token's input and output.
        ffn_hidden_size: The size inside the MLP, over all ranks.
        num_attention_heads: The query heads, over all ranks.
        num_gqa_groups, kv_channels, fuse_qkv_params, qkv_weight_interleaved: As for
            `MultiheadAttention`.
        qk_norm_type, qk_norm_eps, qk_norm_before_rope, rotary_pos_interleaved: As for
            `MultiheadAttention`.
        attention_dropout, invariant_attention_dropout: As for `DotProductAttention`.
        window_size, bottom_right_diagonal, softmax_scale, softcap, cp_comm_type: As for
            `DotProductAttention`.
        self_attn_mask_type: As `attn_mask_type` of `DotProductAttention`, but a mask hides only
            keys, so padded positions still attend to the others.
        hidden_dropout: The probability of dropout before each residual add.
        attn_input_format: "sbhd", "bshd" or "thd". An input of two dimensions is always packed.
        layer_type: "decoder" adds cross-attention to `encoder_output`, before the MLP.
        enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: The mask type,
            window and alignment of that cross-attention.
        apply_residual_connection_post_layernorm: Each residual is its norm's result, not its input.
        output_layernorm: Move the first norm to the end of the layer, as in BERT.
        parallel_attention_mlp: Attention and the MLP take one input and share a residual add.
        mlp: A module to take the place of the `LayerNormMLP`, after a `pre_mlp_norm`. A `MoE` also
            gets the call's padding and boundaries. `ffn_hidden_size` and `activation` are unused.
        layernorm_epsilon: Added to the variance in the norms.
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Store the norms' weights minus one.
        activation: As for `LayerNormMLP`.
        bias: Whether the linear products add a learned bias.
        set_parallel_mode: Split the heads and the MLP among the tensor-parallel ranks.
        sequence_parallel: The layer takes and returns this rank's part of the sequence.
        init_method: Fills the whole QKV and `fc1` weights, of which each rank keeps its shard.
        output_layer_init_method: Fills the whole weights of the attention's output and of `fc2`.
        fuse_wgrad_accumulation: Add each weight's gradient into its `main_grad`.
        layer_number: Unused, as it is in Transformer Engine by default. `name` identifies a layer.
        options: The keywords of every layer: see `Linear`.
    """

    @with_te_positions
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
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softmax_scale: float | None = None,
        softcap: float | None = None,
        cp_comm_type: str | None = None,
        attn_input_format: str = "sbhd",
        layer_type: str = "encoder",
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        mlp: nn.Module | None = None,
        layernorm_epsilon: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        bias: bool = True,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        rotary_pos_interleaved: bool = False,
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
        super().__init__(without_idle_overlaps(options))
        config = self._config
        self.attn_input_format = one_of("attn_input_format", attn_input_format, FORMATS)
        self.self_attn_mask_type = one_of("self_attn_mask_type", self_attn_mask_type, MASK_TYPES)
        self.window_size = check_window("window_size", window_size)
        self.layer_type = one_of("layer_type", layer_type, ("encoder", "decoder"))
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        self._check_parallel_attention_mlp()
        attention = partial(
            MultiheadAttention,
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            num_gqa_groups=num_gqa_groups,
            invariant_attention_dropout=invariant_attention_dropout,
            softmax_scale=softmax_scale,
            softcap=softcap,
            cp_comm_type=cp_comm_type,
            qkv_format="thd" if attn_input_format == "thd" else "sbhd",
            return_layernorm_output=apply_residual_connection_post_layernorm,
            layernorm_epsilon=layernorm_epsilon,
            normalization=normalization,
            zero_centered_gamma=zero_centered_gamma,
            bias=bias,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            rotary_pos_interleaved=rotary_pos_interleaved,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            set_parallel_mode=set_parallel_mode,
            sequence_parallel=sequence_parallel,
            init_method=init_method,
            output_layer_init_method=output_layer_init_method,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
        )

        def dropout_after(name: str) -> ActivationDropout:
            return ActivationDropout(
                "hidden_dropout", hidden_dropout, config.child(name), sequence_parallel
            )

        def norm_named(name: str) -> nn.Module:
            return NORMALIZATIONS[normalization](
                hidden_size,
                layernorm_epsilon,
                zero_centered_gamma=zero_centered_gamma,
                sequence_parallel=sequence_parallel,
                _config=config.child(name),
            )

        self.self_attention = attention(
            input_layernorm=not output_layernorm,
            bottom_right_diagonal=bottom_right_diagonal,
            _config=config.child("self_attention"),
        )
        self._after_attention = dropout_after("self_attention")
        if layer_type == "decoder":
            self.inter_attention = attention(
                attention_type="cross",
                input_layernorm=True,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                _config=config.child("inter_attention"),
            )
            self._after_inter_attention = dropout_after("inter_attention")
        if mlp is None:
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
                return_layernorm_output=apply_residual_connection_post_layernorm,
                init_method=init_method,
                output_layer_init_method=output_layer_init_method,
                fuse_wgrad_accumulation=fuse_wgrad_accumulation,
                _config=config.child("layernorm_mlp"),
            )
        else:
            self.pre_mlp_norm = norm_named("pre_mlp_norm")
            self.mlp = checked_mlp(mlp, sequence_parallel and config.size > 1)
        self._after_mlp = dropout_after("layernorm_mlp")
        if output_layernorm:
            self.layernorm = norm_named("layernorm")

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: AttentionMask = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: torch.Tensor | None = None,
        enc_dec_attn_mask: AttentionMask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: MaxSeqlen = None,
        max_seqlen_kv: MaxSeqlen = None,
        *,
        position_ids: torch.Tensor | None = None,
        cu_seqlens: torch.Tensor | None = None,
        softcap: float | None = None,
        **options: object,
    ) -> torch.Tensor:
        """Apply the layer. Masks, angles, positions and boundaries describe the whole sequence.

        Args:
            hidden_states: In the layer's `attn_input_format`.
            attention_mask: True where a key is hidden. It applies whatever the mask type is.
            self_attn_mask_type, window_size, bottom_right_diagonal: For this call; by default the
                layer's.
            enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: For this
                call's cross-attention; by default the layer's.
            encoder_output, enc_dec_attn_mask: What a decoder's cross-attention sees, and its mask.
            rotary_pos_emb, position_ids, inference_params: As for `MultiheadAttention.forward`.
            softcap, core_attention_bias_type, core_attention_bias, alibi_slopes: As for
                `DotProductAttention.forward`. Cross-attention takes the cap and ALiBi, but no bias.
            cu_seqlens, cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q, checkpoint_core_attention:
                As for `DotProductAttention.forward`.
            cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv: Likewise, for `encoder_output`.
            is_first_microbatch: With `fuse_wgrad_accumulation`, True overwrites `main_grad` instead
                of adding to it.
            options: Transformer Engine's other keywords. One that turns a feature on is refused.
        """
        check_keywords(self.forward, options)
        self._check_encoder_output(encoder_output, "layer_type", self.layer_type, "decoder")
        x = self._sequence_first(hidden_states)
        boundaries = Boundaries(cu_seqlens, cu_seqlens_q, cu_seqlens_q_padded=cu_seqlens_q_padded)
        is_packed = is_packed_input(x, self.attn_input_format, boundaries)
        documents = cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded
        cuts = self._after_mlp.cuts_of(x, documents) if is_packed else None
        shared = {
            "rotary_pos_emb": rotary_pos_emb,
            "position_ids": sequence_first_ids(position_ids, self.attn_input_format),
            "cu_seqlens": cu_seqlens,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
            "softcap": softcap,
            "alibi_slopes": alibi_slopes,
            "inference_params": inference_params,
            "checkpoint_core_attention": checkpoint_core_attention,
            "is_first_microbatch": is_first_microbatch,
        }
        attention_mask, mask_type = self._mask_and_type(attention_mask, self_attn_mask_type, x)
        attended = self.self_attention(
            x,
            attention_mask,
            attn_mask_type=mask_type,
            window_size=self.window_size if window_size is None else window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            **shared,
        )
        if not self.parallel_attention_mlp:
            x = self._add_residual(x, attended, self._after_attention, cuts)
        if encoder_output is not None:
            has_alibi = core_attention_bias_type == "alibi"
            result = self.inter_attention(
                x,
                enc_dec_attn_mask,
                self._sequence_first(encoder_output),
                enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                max_seqlen_kv=max_seqlen_kv,
                core_attention_bias_type="alibi" if has_alibi else "no_bias",
                **shared,
            )
            x = self._add_residual(x, result, self._after_inter_attention, cuts)
        if hasattr(self, "layernorm_mlp"):
            result = self.layernorm_mlp(x, is_first_microbatch)
        else:
            normed = self.pre_mlp_norm(x)
            boundaries = boundaries if inference_params is None else Boundaries()
            y = call_mlp(self.mlp, normed, attention_mask, boundaries, is_packed)
            result = (y, normed) if self.apply_residual_connection_post_layernorm else y
        if self.parallel_attention_mlp:
            result = attended + result
        x = self._add_residual(x, result, self._after_mlp, cuts)
        if self.output_layernorm:
            x = self.layernorm(x)
        return x if x.dim() == 2 else from_sequence_first(x, hidden_states, self.attn_input_format)

    def _sequence_first(self, x: torch.Tensor) -> torch.Tensor:
        """Convert an input to what the submodules take: packed tokens, or the sequence first."""
        return x if x.dim() == 2 else to_sequence_first(x, self.attn_input_format, self._label)

    def _mask_and_type(
        self, mask: AttentionMask, given: str | None, x: torch.Tensor
    ) -> tuple[AttentionMask, str]:
        mask_type = one_of("self_attn_mask_type", given or self.self_attn_mask_type, MASK_TYPES)
        if isinstance(mask, torch.Tensor):  # a single mask hides only keys, never queries
            mask = with_four_dimensions(mask, mask_type, 1 if x.dim() == 2 else x.shape[1])
            return mask, _WITHOUT_PADDING.get(mask_type, mask_type)
        return mask, mask_type

    def _add_residual(
        self,
        x: torch.Tensor,
        result: _SublayerOutput,
        dropout: ActivationDropout,
        cuts: torch.Tensor | None,
    ) -> torch.Tensor:
        """Add `dropout(result)` to the residual, which is `x` unless `result` brings its own."""
        y, residual = result if isinstance(result, tuple) else (result, x)
        if y.dim() == 3:
            return dropout(y, self.training, residual, cuts)
        return dropout(y.unsqueeze(1), self.training, residual.unsqueeze(1), cuts).squeeze(1)

    def _check_parallel_attention_mlp(self) -> None:
        is_post_norm = self.apply_residual_connection_post_layernorm or self.output_layernorm
        if self.parallel_attention_mlp and (is_post_norm or self.layer_type == "decoder"):
            raise ArgumentError(
                "parallel_attention_mlp=True has one residual add, after two norms. Leave out "
                "apply_residual_connection_post_layernorm, output_layernorm and layer_type."
            )
