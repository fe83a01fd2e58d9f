"""`MultiheadAttention`: attention with its input and output projections."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._validation import one_of

from ..._backends import Norm
from ..._ops import Packing
from ..config import LayerOptions
from ..init import InitMethod
from ..linear import Linear
from ..norm import NORMALIZATIONS
from ..te_keywords import check_keywords
from ..te_positions import with_te_positions
from .apply_rotary import require_pairing, rotation_of
from .context_parallel import AttentionBase, require_divisible_heads
from .dot_product import DotProductAttention, scores_of
from .formats import from_sequence_first, is_packed_input, sequence_first_ids, to_sequence_first
from .heads import head_size
from .kv_cache import DecodingStep, InferenceParams, require_no_diagonal
from .masks import AttentionMask, Boundaries, MaxSeqlen, check_window
from .qkv import QKV, AttentionSettings, QKVProjection
from .value_checks import can_read

Angles = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None
PositionIds = torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None] | None


class MultiheadAttention(AttentionBase):
    """An optional norm, the QKV projection, attention and the output projection.

    Example:
        attention = layers.MultiheadAttention(512, 8, set_parallel_mode=True, name="attention")
        y = attention(x, rotary_pos_emb=layers.RotaryPositionEmbedding(64)(len(x)))

    Args:
        hidden_size: The size of each token's input and output.
        num_attention_heads: The query heads, over all ranks.
        kv_channels: The size of a head; by default `hidden_size / num_attention_heads`.
        num_gqa_groups: The KV heads; by default one for each query head. If they are fewer than the
            tensor-parallel ranks, ranks hold copies.
        attention_type: "self", or "cross" for keys and values from `encoder_output`.
        attention_dropout, invariant_attention_dropout, attn_mask_type: As for
            `DotProductAttention`.
        window_size, bottom_right_diagonal, softmax_scale, softcap, cp_comm_type: As for
            `DotProductAttention`.
        qkv_format: "sbhd" takes [sequence, batch, hidden], "bshd" [batch, sequence, hidden], and
            "thd" packed [tokens, hidden]. An input of two dimensions is always packed.
        input_layernorm: Normalise the input of the queries' projection.
        return_layernorm_output: Return that norm's result too, last.
        layernorm_epsilon: Added to the variance in that norm.
        normalization: "LayerNorm" or "RMSNorm".
        zero_centered_gamma: Store the norms' weights minus one.
        bias: Whether the linear products add a learned bias.
        return_bias: Return the output's bias beside the result, and do not add it.
        qk_norm_type: None, "LayerNorm" or "RMSNorm", over each head of Q and K.
        qk_norm_eps: Added to the variance in those norms.
        qk_norm_before_rope: Apply them before the rotary positions, and not after.
        rotary_pos_interleaved: Rotate each value with its neighbour, and not with the one half a
            head further. The `RotaryPositionEmbedding` must be `interleaved` too.
        fuse_qkv_params: Keep one weight for Q, K and V, and not three.
        qkv_weight_interleaved: That weight's rows go by KV head, and not Q, then K, then V.
        set_parallel_mode: Split the heads among the tensor-parallel ranks.
        sequence_parallel: The layer takes and returns this rank's part of the sequence.
        init_method: Fills the whole weights of Q, K and V, of which each rank keeps its shard.
        output_layer_init_method: Fills the whole weight of the output projection.
        fuse_wgrad_accumulation: Add each weight's gradient into its `main_grad`.
        options: The keywords of every layer: see `Linear`.
    """

    @with_te_positions
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        *,
        num_gqa_groups: int | None = None,
        attention_type: str = "self",
        invariant_attention_dropout: bool | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softmax_scale: float | None = None,
        softcap: float | None = None,
        cp_comm_type: str | None = None,
        qkv_format: str = "sbhd",
        input_layernorm: bool = False,
        return_layernorm_output: bool = False,
        layernorm_epsilon: float = 1e-5,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        bias: bool = True,
        return_bias: bool = False,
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
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        config = self._config
        if sequence_parallel and not set_parallel_mode and config.size > 1:
            raise ArgumentError(
                "sequence_parallel=True splits the sequence that attention needs whole, and only "
                "parallel projections gather it. Pass set_parallel_mode=True as well."
            )
        core_attention = DotProductAttention(
            num_attention_heads,
            head_size(hidden_size, num_attention_heads, kv_channels),
            num_gqa_groups,
            attention_dropout,
            invariant_attention_dropout=invariant_attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            bottom_right_diagonal=bottom_right_diagonal,
            softmax_scale=softmax_scale,
            softcap=softcap,
            attention_type=attention_type,
            cp_comm_type=cp_comm_type,
            _config=config.child("core_attention"),
        )
        heads = core_attention._heads
        if set_parallel_mode:
            heads = replace(heads, ranks=config.size, rank=config.rank)
        if cp_comm_type == "a2a":
            require_divisible_heads(heads.local_queries, config.coordinates.sizes["cp"])
        self._settings = AttentionSettings(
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
            output_init=output_layer_init_method,
            input_layernorm=input_layernorm,
            return_layernorm_output=return_layernorm_output and input_layernorm,
            return_bias=return_bias,
        )
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size = check_window("window_size", window_size)
        self._attention_type = attention_type
        self._qk_norm_before_rope = qk_norm_before_rope
        self._rotary_pos_interleaved = bool(rotary_pos_interleaved)
        self._has_checked_angles = False
        self.q_norm = self._head_norm("q_norm", qk_norm_type, qk_norm_eps)
        self.k_norm = self._head_norm("k_norm", qk_norm_type, qk_norm_eps)
        self._add_submodules(core_attention)

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: AttentionMask = None,
        encoder_output: torch.Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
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
        position_ids: PositionIds = None,
        cu_seqlens: torch.Tensor | None = None,
        softcap: float | None = None,
        **options: object,
    ) -> Any:
        """Apply the layer. Masks, angles, positions and boundaries describe the whole sequence.

        Args:
            hidden_states: In the layer's `qkv_format`.
            encoder_output: For cross-attention, in that format and split among ranks in that way.
            rotary_pos_emb: The angles that a `RotaryPositionEmbedding` gives, or a pair: those of
                the queries and of the keys. Positions start again in each packed document.
            position_ids: Each token's row of `rotary_pos_emb` instead: [sequence], or with a batch
                dimension where `hidden_states` has it. Cross-attention applies them to the queries
                alone, unless they are a pair. Use them for padding on the left, for positions that
                go on across documents, or for a table with a row for each packed image patch.
            attention_mask, attn_mask_type, window_size, bottom_right_diagonal: As for
                `DotProductAttention.forward`.
            cu_seqlens, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded: As
                for `DotProductAttention.forward`.
            max_seqlen_q, max_seqlen_kv, checkpoint_core_attention: As for
                `DotProductAttention.forward`.
            softcap, core_attention_bias_type, core_attention_bias, alibi_slopes: As for
                `DotProductAttention.forward`.
            inference_params: A KV cache. `hidden_states` is then the step's new tokens, and
                `rotary_pos_emb` still starts at position 0. Under sequence parallelism, each rank
                passes either its part of those tokens, padded to a multiple of TP, or all of them,
                which repeats a prompt's work on every rank. `position_ids` and a pair of masks need
                the first form, and `encoder_output` is split in both.
            is_first_microbatch: With `fuse_wgrad_accumulation`, True overwrites `main_grad` instead
                of adding to it.
            options: Transformer Engine's other keywords. One that turns a feature on is refused.

        Returns:
            The output, in the input's format. Under `return_bias` or `return_layernorm_output` it
                is a tuple: the output, then the bias, then the norm's result, as far as asked for.
        """
        check_keywords(self.forward, options)
        boundaries = Boundaries(
            cu_seqlens, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded
        )
        (q, k, v), normed = self._project(hidden_states, encoder_output, is_first_microbatch)
        is_packed = is_packed_input(hidden_states, self.qkv_format, boundaries)
        packing: tuple[Packing | None, Packing | None] = None, None
        cp = self._config.coordinates.sizes["cp"]
        has_boundaries = cu_seqlens is not None or cu_seqlens_q is not None
        step = None if inference_params is None else DecodingStep.of(inference_params, self)
        is_cached = step is not None and self._attention_type == "self"
        mask_type = attn_mask_type or self.attn_mask_type
        window = self.window_size if window_size is None else window_size
        if step is not None and not is_cached:
            require_no_diagonal(self, mask_type, window, core_attention_bias_type)
        if step is not None and rotary_pos_emb is not None and position_ids is None:
            ids = step.position_ids(q, is_packed)
            position_ids = ids.t() if self.qkv_format == "bshd" else ids
        if has_boundaries and not is_cached and (rotary_pos_emb is not None or cp > 1):
            packing = boundaries.packing(scores_of(q, k, cp), is_packed=is_packed, cp=cp) or packing
            self._require_cut(hidden_states, len(q) * cp, packing[0])
            if encoder_output is not None:
                self._require_cut(encoder_output, len(k) * cp, packing[1])
        if self.q_norm is not None and self.k_norm is not None and self._qk_norm_before_rope:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary_pos_emb is not None:
            q, k = self._rotate(q, k, rotary_pos_emb, position_ids, packing)
        if self.q_norm is not None and self.k_norm is not None and not self._qk_norm_before_rope:
            q, k = self.q_norm(q), self.k_norm(k)
        attended = self.core_attention(
            *(x.squeeze(1) if is_packed else x for x in (q, k, v)),
            attention_mask,
            "thd" if is_packed else "sbhd",
            attn_mask_type=mask_type,
            window_size=window,
            bottom_right_diagonal=bottom_right_diagonal,
            cu_seqlens=cu_seqlens,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            softcap=softcap,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            inference_params=inference_params if is_cached else None,
            checkpoint_core_attention=checkpoint_core_attention,
        )
        if step is not None and self.proj.sequence_parallel:
            attended = self._repeated_if_short(attended, step.length(is_packed))
        result = self.proj(attended.unsqueeze(1) if is_packed else attended, is_first_microbatch)
        y, *rest = result if self._settings.return_bias else [result]
        if normed is not None:
            rest.append(from_sequence_first(normed, hidden_states, self.qkv_format))
        y = from_sequence_first(y, hidden_states, self.qkv_format)
        return (y, *rest) if rest else y

    def _repeated_if_short(self, attended: torch.Tensor, new_tokens: int) -> torch.Tensor:
        """If the first rank's part of the sequence has all new tokens, give every rank its results.

        One token cannot be split, so the other ranks have passed the same one, or else padding.
        """
        parts = attended.chunk(self._config.size)
        return torch.cat([parts[0]] * len(parts)) if new_tokens <= len(parts[0]) else attended

    def _add_submodules(self, core_attention: DotProductAttention) -> None:
        """Add the projections and the attention, under Transformer Engine's names."""
        settings = self._settings
        config = self._config
        for name, parts in self._projections().items():
            self.add_module(name, QKVProjection(settings, config.child(name), parts))
        self.core_attention = core_attention
        self.proj = Linear(
            settings.heads.queries * settings.heads.size,
            settings.hidden_size,
            bias=settings.bias,
            return_bias=settings.return_bias,
            parallel_mode="row" if settings.is_parallel else None,
            sequence_parallel=settings.sequence_parallel,
            init_method=settings.output_init,
            fuse_wgrad_accumulation=settings.fuse_wgrad_accumulation,
            _config=config.child("proj"),
        )

    def _projections(self) -> dict[str, tuple[str, ...]]:
        """Which of Q, K and V each projection gives, by the submodule's name."""
        has_norm = self._settings.input_layernorm
        if self._attention_type == "self":
            return {"layernorm_qkv" if has_norm else "qkv": QKV}
        return {"layernorm_query" if has_norm else "query_layer": QKV[:1], "key_value": QKV[1:]}

    def _head_norm(self, name: str, kind: str | None, eps: float) -> nn.Module | None:
        settings = self._settings
        if kind is None:
            return None
        return NORMALIZATIONS[one_of("qk_norm_type", kind, (None, *NORMALIZATIONS))](
            settings.heads.size,
            eps,
            zero_centered_gamma=settings.norm.zero_centered,
            # Ranks feed it different heads, so its gradient is summed as in sequence parallelism.
            sequence_parallel=settings.is_parallel,
            _config=self._config.child(name),
        )

    def _project(
        self, x: torch.Tensor, encoder_output: torch.Tensor | None, is_first_microbatch: bool | None
    ) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """Compute Q, K and V as [sequence, batch, heads, head size], and the norm's output."""
        self._check_encoder_output(encoder_output, "attention_type", self._attention_type, "cross")
        results: list[torch.Tensor] = []
        normed = None
        sources = [x] if encoder_output is None else [x, encoder_output]
        for name, source in zip(self._projections(), sources, strict=True):
            projection = getattr(self, name)
            source = to_sequence_first(source, self.qkv_format, self._label)
            joined = projection(source, is_first_microbatch)
            if self._settings.return_layernorm_output and normed is None:
                joined, normed = joined
            results += projection.split(joined)
        return results, normed

    def _query_and_key_ids(self, position_ids: PositionIds) -> list[torch.Tensor | None]:
        """The position ids of the queries and of the keys, with the sequence first."""
        if isinstance(position_ids, tuple | list):
            return [sequence_first_ids(ids, self.qkv_format) for ids in position_ids]
        ids = sequence_first_ids(position_ids, self.qkv_format)
        return [ids, ids if self._attention_type == "self" else None]

    def _rotate(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        angles: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        position_ids: PositionIds,
        packing: tuple[Packing | None, Packing | None],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        coordinates = self._config.coordinates
        ids = self._query_and_key_ids(position_ids)
        is_interleaved = self._rotary_pos_interleaved
        of_q, of_k = angles if isinstance(angles, tuple | list) else (angles, angles)
        is_first = can_read(of_q) and not self._has_checked_angles
        for_q = for_k = rotation_of(q, of_q, ids[0], packing[0], coordinates, may_wait=is_first)
        is_alike = of_k is of_q and ids[1] is ids[0] and packing[1] is packing[0]
        if not is_alike or len(k) != len(q):
            for_k = rotation_of(k, of_k, ids[1], packing[1], coordinates, may_wait=is_first)
        if len(of_q) and (is_first or torch.compiler.is_compiling()):
            require_pairing(of_q, is_interleaved)
        if len(of_q) and is_first:
            self._has_checked_angles = True
        backend = self._backend_for(q)
        return for_q.apply(q, backend, is_interleaved), for_k.apply(k, backend, is_interleaved)
