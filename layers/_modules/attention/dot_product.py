"""`DotProductAttention`: attention on queries, keys and values that are already projected."""

import math
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._validation import one_of, whole_number
from parallel_state.rng._internal import MaskSource

from ..._ops import (
    CP_COMM_TYPES,
    Attention,
    ScoreBias,
    Visibility,
    checkpoint,
    is_autocast_on,
    positions,
    require_even_chunks,
)
from ..config import LayerOptions
from ..init import non_negative
from ..te_keywords import check_keywords
from ..te_positions import with_te_positions
from .bias import BiasArguments
from .context_parallel import (
    AttentionBase,
    groups_for,
    require_divisible_heads,
    require_same_cp_comm_type,
    take_cp_group,
)
from .formats import FORMATS
from .heads import Heads
from .kv_cache import InferenceParams, attend_with_cache
from .masks import (
    MASK_TYPES,
    AttentionMask,
    Boundaries,
    Masking,
    MaxSeqlen,
    ScoresShape,
    check_window,
    refuse_inverted_mask,
)


class DotProductAttention(AttentionBase):
    """Attention, `softmax(q @ k.T * softmax_scale) @ v`, in memory that is linear in the length.

    It takes all heads, or this tensor-parallel rank's share. Under context parallelism it takes
    this rank's part of the sequence, as `split_sequence` gives it. It never computes in FP8.

    Example:
        attention = layers.DotProductAttention(8, 64, window_size=(1023, 0), name="attention")
        y = attention(q, k, v)  # [sequence, batch, 8, 64] each; y is [sequence, batch, 512]

    Args:
        num_attention_heads: The query heads, over all ranks.
        kv_channels: The size of a head, or the sizes of a key and of a value.
        num_gqa_groups: The KV heads, over all ranks; by default one for each query head.
        attention_dropout: The probability of dropout on the attention weights.
        invariant_attention_dropout: True makes that mask independent of the layout, but no fused
            kernel can draw it. None means True inside `rng.batch`, and False outside. A compiled
            layer's mask is always invariant. Where no fused kernel can draw a mask, as on a CPU,
            False holds only up to 1,024 tokens, and without a window, changed scores, a ring or
            documents that were split one by one.
        qkv_format: The order of sequence, batch, heads and head size: "sbhd" or "bshd". "thd" is
            packed tokens, with no batch.
        attn_mask_type: "causal", "causal_bottom_right" or "no_mask"; the same with padding, which
            are "padding_causal", "padding_causal_bottom_right" and "padding"; or "arbitrary". With
            padding, a padded query gets zeros. If there are more keys than queries, "bottom_right"
            aligns the last query with the last key.
        window_size: How many keys before its own a query sees, and how many after. -1 is all.
        bottom_right_diagonal: Where the lengths differ and the mask type is not causal, False
            aligns the window with the first key, and not the last.
        softmax_scale: By default the inverse square root of a key's size.
        softcap: Turns the scaled scores into `softcap * tanh(scores / softcap)`, before the mask.
            No fused kernel can do that. None and 0 leave the scores as they are.
        attention_type: "self" or "cross". In the first, one padding mask serves queries and keys.
        cp_comm_type: "all_gather", the default, gathers the keys and values. "p2p" sends them round
            a ring. "a2a" trades the sequence for heads. "a2a+p2p" does that within the first
            hierarchical group, with a ring over the second.
        cp_group: As for `set_context_parallel_group`.
        sequence_parallel: Unused: the projections around it gather and split the sequence.
        options: The keywords of every layer: see `Linear`.
    """

    @with_te_positions
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        *,
        invariant_attention_dropout: bool | None = None,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softmax_scale: float | None = None,
        softcap: float | None = None,
        attention_type: str = "self",
        cp_comm_type: str | None = None,
        cp_group: dist.ProcessGroup | list[dist.ProcessGroup] | None = None,
        sequence_parallel: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        config = self._config
        sizes = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
        self._value_size = whole_number("kv_channels", sizes[1])
        self._heads = Heads(
            queries=whole_number("num_attention_heads", num_attention_heads),
            groups=num_attention_heads if num_gqa_groups is None else num_gqa_groups,
            size=sizes[0],
        )
        self.qkv_format = one_of("qkv_format", qkv_format, FORMATS)
        self.attn_mask_type = one_of("attn_mask_type", attn_mask_type, MASK_TYPES)
        self.window_size = check_window("window_size", window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softmax_scale = sizes[0] ** -0.5 if softmax_scale is None else float(softmax_scale)
        if not 0 < self.softmax_scale < math.inf:
            raise ArgumentError(f"softmax_scale={softmax_scale!r} is not valid. Pass one above 0.")
        self.softcap = 0.0 if softcap is None else non_negative("softcap", softcap)
        self.attention_type = one_of("attention_type", attention_type, ("self", "cross"))
        self.cp_comm_type = one_of("cp_comm_type", cp_comm_type, (None, *CP_COMM_TYPES))
        self.invariant_attention_dropout = invariant_attention_dropout
        self._has_read_mask = False
        self._compared_cp_comm_type: str | None = None
        take_cp_group(config.coordinates, cp_group)
        self._dropout = MaskSource(
            "attention_dropout", attention_dropout, config.name, config.coordinates
        )

    def forward(
        self,
        query_layer: torch.Tensor,
        key_layer: torch.Tensor,
        value_layer: torch.Tensor,
        attention_mask: AttentionMask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: MaxSeqlen = None,
        max_seqlen_kv: MaxSeqlen = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        *,
        cu_seqlens: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        inference_params: InferenceParams | None = None,
        **options: object,
    ) -> torch.Tensor:
        """Compute each query's output, with its heads joined. A query that sees no key gets zeros.

        A query sees a key only if the mask type, the window, the mask and the boundaries all allow
        it. They describe the whole sequence, also under context parallelism.

        Args:
            query_layer, key_layer, value_layer: In `qkv_format`.
            attention_mask: True where a key is hidden, whatever the mask type is. It is [batch,
                heads, queries, keys], where each of the first three may be 1. Or it is a pair: the
                padding of the queries, and of the keys. With two dimensions it is [queries, keys]
                under the mask type "arbitrary" or if its rows are not the batch's, and otherwise
                [batch, keys]. In torch and transformers True means visible. A causal layer refuses
                a mask that is inverted in that way, but cannot tell if it is of padding alone.
            qkv_format, attn_mask_type, window_size, bottom_right_diagonal, softcap: For this call;
                by default the layer's.
            cu_seqlens: The boundaries of packed documents, from 0, in tokens that `split_sequence`
                cut as one sequence. Tokens past the last boundary are one more document.
            cu_seqlens_q, cu_seqlens_kv: Transformer Engine's. In "thd" they are such boundaries,
                but each document is cut on its own, and what is past the last is padding. In the
                other formats they are the running sums of the samples' lengths.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: The boundaries in "thd", if each document is
                followed by padding. The former two then give only the lengths.
            max_seqlen_q, max_seqlen_kv: At least the longest length in `cu_seqlens_q` and
                `cu_seqlens_kv`. They save time where those are on a GPU, or the layer is compiled.
                One that is too small is an error.
            sinks: A logit for each head of `query_layer`, which joins the softmax's denominator and
                has no value. It is neither scaled nor capped. Under context parallelism, all ranks
                pass the same, and each gets a term of the gradient, which `data_parallel` sums.
            core_attention_bias_type: "post_scale_bias" adds `core_attention_bias` to the scaled and
                capped scores, and "pre_scale_bias" adds it before both. "alibi" subtracts each
                head's slope times the key's distance.
            core_attention_bias: [batch, heads, queries, keys], where each of the first three may be
                1. A value of -100,000 or less hides its key. The heads are this rank's, or all of
                them, and the gradient of a bias that tensor-parallel ranks share is summed over
                them. If each rank has one head, a bias of one head counts as that rank's own, so
                `expand` a shared one. Under context parallelism it is treated as `sinks` are.
            alibi_slopes: [heads] or [batch, heads], for all heads or this rank's. By default the
                published ones. They get no gradient.
            inference_params: A KV cache, to which the keys and values are added. Its `pre_step` has
                the lengths, so there is no mask, and Transformer Engine's `cu_seqlens` are unused.
            checkpoint_core_attention: Keep only the inputs for the backward pass.
            options: Transformer Engine's other keywords. One that turns a feature on is refused.
        """
        check_keywords(self.forward, options)
        qkv_format = one_of("qkv_format", qkv_format or self.qkv_format, FORMATS)
        q, k, v = self._sequence_first((query_layer, key_layer, value_layer), qkv_format)
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        masking = Masking(
            mask_type=one_of("attn_mask_type", attn_mask_type or self.attn_mask_type, MASK_TYPES),
            window_size=self.window_size if window_size is None else window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            attention_mask=attention_mask,
            boundaries=Boundaries(
                cu_seqlens, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded
            ),
            max_seqlens=(max_seqlen_q, max_seqlen_kv),
        )
        is_packed = qkv_format == "thd"
        attend = partial(
            self._attend,
            softcap=self.softcap if softcap is None else non_negative("softcap", softcap),
            bias=BiasArguments(
                core_attention_bias_type or "no_bias", core_attention_bias, alibi_slopes
            ),
        )
        if inference_params is not None:
            self._heads_of(q, k, v)  # which refuses wrong shapes before they reach the cache
            attend = partial(attend, sinks=sinks)
            y = attend_with_cache(self, attend, inference_params, masking, (q, k, v), is_packed)
        else:
            visibility = self._visibility(masking, is_packed, q, k, (query_layer, key_layer))
            inputs = visibility, q, k, v, sinks
            y = checkpoint(attend, *inputs) if checkpoint_core_attention else attend(*inputs)
        if qkv_format == "bshd":
            return y.transpose(0, 1).flatten(2).contiguous()
        return y.flatten(1) if qkv_format == "thd" else y.flatten(2)

    def extra_repr(self) -> str:
        return f"{self._heads.queries}, {self._heads.size}, name={self.name!r}"

    def _visibility(
        self,
        masking: Masking,
        is_packed: bool,
        q: torch.Tensor,
        k: torch.Tensor,
        given: tuple[torch.Tensor, torch.Tensor],
    ) -> Visibility:
        """The checked mask. The queries and keys that were `given` know how they were split."""
        cp = self._config.coordinates.sizes["cp"]
        scores = scores_of(q, k, cp)
        is_self = self.attention_type == "self"
        visibility = masking.visibility(scores, is_packed=is_packed, is_self=is_self, cp=cp)
        if masking.boundaries.cu_seqlens is not None or masking.boundaries.cu_seqlens_q is not None:
            of_queries, of_keys = visibility.packing or (None, None)
            self._require_cut(given[0], scores.queries, of_queries)
            self._require_cut(given[1], scores.keys, of_keys)
        if visibility.hidden is not None:
            is_first = not (torch.compiler.is_compiling() or self._has_read_mask)
            refuse_inverted_mask(visibility, may_wait=is_first)
            if is_first:
                self._has_read_mask = True
        return visibility

    def _compare_cp_comm_type(self) -> None:
        """Check that all CP ranks have one `cp_comm_type`, in the first call and after a change."""
        cp_comm_type = self.cp_comm_type or "all_gather"
        if not torch.compiler.is_compiling() and cp_comm_type != self._compared_cp_comm_type:
            if (group := self._config.coordinates.group("cp")) is not None:
                require_same_cp_comm_type(cp_comm_type, group, self._label)
            self._compared_cp_comm_type = cp_comm_type

    def _attend(
        self,
        visibility: Visibility,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        *,
        softcap: float,
        bias: BiasArguments,
    ) -> torch.Tensor:
        coordinates = self._config.coordinates
        cp = coordinates.sizes["cp"]
        heads = self._heads_of(q, k, v)
        if sinks is not None:
            self._check_sinks(sinks, q)
        self._compare_cp_comm_type()
        head_group, key_group = groups_for(self.cp_comm_type, coordinates)
        if head_group is not None:
            require_divisible_heads(heads.local_queries, head_group.size())
        dropout = self._dropout.draw(q.device) if self.training and self._dropout.p else None
        invariant = self.invariant_attention_dropout
        if invariant is None or torch.compiler.is_compiling():
            # Always true in a graph, where torch's generator cannot be reseeded.
            invariant = dropout is not None and dropout.in_batch
        attention = Attention(
            self._backend_for(q),
            visibility,
            scale=self.softmax_scale,
            head_group=head_group,
            key_group=key_group,
            is_ring=self.cp_comm_type in ("p2p", "a2a+p2p"),
            first_head=heads.rank * heads.local_queries,
            total_heads=heads.queries,
            dropout=dropout,
            is_dropout_invariant=dropout is not None and invariant,
            sinks=sinks,
            softcap=softcap,
            bias=self._own_bias(bias, heads, q, k),
        )
        y = attention(q, k, v)
        if (padded := visibility.padded_queries) is None:
            return y
        cuts = None if visibility.packing is None else visibility.packing[0].cuts
        own = positions(len(q) * cp, cp, coordinates.ranks["cp"], q.device, cuts)
        return y.masked_fill(padded.t()[own, :, None, None], 0)

    def _own_bias(
        self, bias: BiasArguments, heads: Heads, q: torch.Tensor, k: torch.Tensor
    ) -> ScoreBias | None:
        if bias.kind == "no_bias" and bias.values is None and bias.slopes is None:
            return None
        scores = scores_of(q, k, self._config.coordinates.sizes["cp"])
        return bias.for_own_heads(scores, heads, self._config.group() if heads.ranks > 1 else None)

    def _check_sinks(self, sinks: object, q: torch.Tensor) -> None:
        if not isinstance(sinks, torch.Tensor):
            found = f"type {type(sinks).__name__}"
        elif (
            sinks.shape != q.shape[2:3] or sinks.device != q.device or not sinks.is_floating_point()
        ):
            found = f"shape {tuple(sinks.shape)} and {sinks.dtype} on {sinks.device}"
        else:
            return
        raise ArgumentError(
            f"{self._label} got sinks of {found}. Pass a floating tensor of shape ({q.shape[2]},) "
            f"on {q.device}: one logit for each query head in this call."
        )

    def _sequence_first(
        self, tensors: tuple[torch.Tensor, ...], qkv_format: str
    ) -> list[torch.Tensor]:
        """Convert Q, K and V to [sequence, batch, heads, head size], and to the compute dtype."""
        first = tensors[0]
        if any(x.dim() != len(qkv_format) or x.device != first.device for x in tensors):
            found = ", ".join(f"{tuple(x.shape)} on {x.device}" for x in tensors)
            raise ArgumentError(
                f"{self._label} got {found}. In qkv_format={qkv_format!r}, pass tensors of "
                f"{len(qkv_format)} dimensions on one device."
            )
        if is_autocast_on(first) and first.dtype != torch.float64:
            tensors = tuple(x.to(torch.get_autocast_dtype(first.device.type)) for x in tensors)
        elif any(x.dtype != first.dtype or not x.is_floating_point() for x in tensors):
            raise ArgumentError(
                f"{self._label} got {', '.join(str(x.dtype) for x in tensors)}. Pass one floating "
                "dtype, or run under torch.autocast."
            )
        if qkv_format == "thd":
            return [x.unsqueeze(1) for x in tensors]
        return [x.transpose(0, 1) if qkv_format == "bshd" else x for x in tensors]

    def _heads_of(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Heads:
        """Check the inputs' shapes, and return their `Heads`: all of them, or this rank's."""
        heads = self._heads
        config = self._config
        if q.shape[2] != heads.queries:
            config.group()  # refuses a layer that predates the layout
            heads = replace(heads, ranks=config.size, rank=config.rank)
        of_q = heads.local_queries, heads.size
        of_k = heads.local_groups, heads.size
        of_v = heads.local_groups, self._value_size
        has_its_heads = q.shape[2:] == of_q and k.shape[2:] == of_k and v.shape[2:] == of_v
        if not has_its_heads or k.shape[:2] != v.shape[:2] or q.shape[1] != k.shape[1]:
            found = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
            raise ArgumentError(
                f"{self._label} got queries, keys and values of [sequence, batch, heads, size] = "
                f"{found}. They must end in {of_q}, {of_k} and {of_v}, with one batch size, and as "
                "many values as keys."
            )
        return heads


def scores_of(q: torch.Tensor, k: torch.Tensor, cp: int) -> ScoresShape:
    """The scores' shape, from one of `cp` ranks' Q and K of [sequence, batch, heads, head size]."""
    scores = ScoresShape(q.shape[1], q.shape[2], len(q) * cp, len(k) * cp, q.device)
    require_even_chunks(scores.queries, cp)
    require_even_chunks(scores.keys, cp)
    return scores
