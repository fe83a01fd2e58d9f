"""A pre-norm transformer layer."""

import torch
from typing_extensions import Unpack

from parallel_state._errors import ArgumentError
from parallel_state._text import one_of, whole_number
from parallel_state.rng._dropout import Dropout

from .._backends.interface import Norm
from .._backends.select import choose
from .._ops.sequence import positions
from .attention import SelfAttention
from .base import InitMethod, Layer
from .mlp import LayerNormMLP
from .norm import NORMALIZATIONS
from .qkv import BlockSettings, Heads
from .site import LayerOptions, Site

_MASK_TYPES = ("causal", "padding_causal", "no_mask", "padding", "arbitrary")


class HiddenDropout:
    """Dropout on [sequence, batch, hidden] activations, however the sequence is split."""

    _backend = "auto"  # for a pickled model that stored none

    def __init__(self, argument: str, p: float, site: Site, sequence_parallel: bool) -> None:
        self._dropout, self._placement = (
            Dropout(argument, p, site.name, site.placement),
            site.placement,
        )
        self._ranks, self._rank = (site.size, site.rank) if sequence_parallel else (1, 0)
        self._backend = site.backend

    def __call__(
        self, x: torch.Tensor, training: bool, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`residual + dropout(x)`."""
        if not training or not self._dropout.p:
            return x if residual is None else residual + x
        held = x.shape[0]
        cp_size, cp_rank = self._placement.sizes["cp"], self._placement.ranks["cp"]
        length = held * self._ranks * cp_size
        own = positions(length, cp_size, cp_rank, x.device).narrow(0, self._rank * held, held)
        backend = choose(self._backend, x.device).backend
        return backend.dropout_add(x, residual, self._dropout.draw(x.device), own, length)


class TransformerLayer(Layer):
    """Self-attention and a `LayerNormMLP`, each on a residual connection.

    Other arguments are the MLP's. Under context parallelism the input is this rank's part of the
    sequence, as `split_sequence` gives it.

    Args:
        num_gqa_groups: KV heads. If they are fewer than the tensor-parallel ranks, ranks hold
            copies.
        kv_channels: The size of a head; by default `hidden_size / num_attention_heads`.
        self_attn_mask_type: "causal", "padding_causal", "no_mask", "padding" or "arbitrary".
        fuse_qkv_params: Keep one QKV weight, whose rows go by KV head if `qkv_weight_interleaved`.
        qk_norm_type: None, "LayerNorm" or "RMSNorm", over each head of Q and K.
        invariant_attention_dropout: True makes attention's mask independent of the layout, at the
            price of keeping every score in memory. False uses the fused kernel. None is True inside
            `rng.batch`.
        layer_number: Unused, as it is in Transformer Engine by default. `name` identifies a layer.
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
        site = self._site
        one_of("attn_input_format", attn_input_format, ("sbhd", "thd"))
        self.self_attn_mask_type = one_of("self_attn_mask_type", self_attn_mask_type, _MASK_TYPES)
        if sequence_parallel and not set_parallel_mode and site.size > 1:
            raise ArgumentError(
                "sequence_parallel=True splits the sequence that attention needs whole, and only "
                "parallel projections gather it. Pass set_parallel_mode=True as well."
            )
        heads = Heads(
            whole_number("num_attention_heads", num_attention_heads),
            num_attention_heads if num_gqa_groups is None else num_gqa_groups,
            _head_size(hidden_size, num_attention_heads) if kv_channels is None else kv_channels,
            *((site.size, site.rank) if set_parallel_mode else (1, 0)),
        )
        settings = BlockSettings(
            hidden_size,
            heads,
            one_of("normalization", normalization, NORMALIZATIONS),
            Norm(layernorm_epsilon, zero_centered_gamma),
            bias,
            set_parallel_mode,
            sequence_parallel,
            fuse_qkv_params,
            qkv_weight_interleaved,
            fuse_wgrad_accumulation,
            init_method,
            output_layer_init_method,
            qk_norm_type,
            qk_norm_eps,
            qk_norm_before_rope,
            attention_dropout,
            invariant_attention_dropout,
        )
        self.self_attention = SelfAttention(settings, site.child("self_attention"))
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
            _site=site.child("layernorm_mlp"),
        )
        self._after_attention, self._after_mlp = (
            HiddenDropout("hidden_dropout", hidden_dropout, half._site, sequence_parallel)
            for half in (self.self_attention, self.layernorm_mlp)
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
        """Apply the layer to [sequence, batch, hidden], or to packed [tokens, hidden].

        The mask, the angles and the boundaries describe the whole sequence, however it is split.

        Args:
            attention_mask: True where a key is hidden. It applies whatever the mask type is.
            cu_seqlens: The boundaries of packed sequences, from 0. Rotary positions restart at
                each.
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
        causal = mask_type.endswith("causal")
        attended = self.self_attention(
            x, causal, attention_mask, rotary_pos_emb, cu_seqlens, is_first_microbatch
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
