"""The attention half of a transformer layer."""

import torch

from parallel_state._errors import ArgumentError
from parallel_state._text import one_of
from parallel_state.rng._dropout import Dropout

from .._ops.attention import Attention, Visibility, check_mask, unpack_sequences
from .._ops.checks import require_all
from .._ops.sequence import positions
from .base import Layer
from .linear import Linear
from .norm import NORMALIZATIONS
from .qkv import BlockSettings, QKVProjection
from .site import Site


class SelfAttention(Layer):
    """A norm, the QKV projection, attention and the output projection."""

    def __init__(self, settings: BlockSettings, site: Site) -> None:
        super().__init__({"_site": site})
        self._settings, heads = settings, settings.heads
        self._dropout = Dropout(
            "attention_dropout",
            settings.attention_dropout,
            f"{site.name}.core_attention",
            site.placement,
        )
        self.q_norm = self.k_norm = None
        if kind := one_of("qk_norm_type", settings.qk_norm_type, (None, *NORMALIZATIONS)):
            # Ranks feed these different heads, so their gradients are partial as under sequence
            # parallelism.
            self.q_norm, self.k_norm = (
                NORMALIZATIONS[kind](
                    heads.size,
                    settings.qk_norm_eps,
                    zero_centered_gamma=settings.norm.zero_centered,
                    sequence_parallel=settings.is_parallel,
                    _site=site.child(name),
                )
                for name in ("q_norm", "k_norm")
            )
        self.layernorm_qkv = QKVProjection(settings, site.child("layernorm_qkv"))
        self.proj = Linear(
            heads.queries * heads.size,
            settings.hidden_size,
            bias=settings.bias,
            parallel_mode="row" if settings.is_parallel else None,
            sequence_parallel=settings.sequence_parallel,
            init_method=settings.output_layer_init_method,
            fuse_wgrad_accumulation=settings.fuse_wgrad_accumulation,
            _site=site.child("proj"),
        )

    def forward(
        self,
        x: torch.Tensor,
        causal: bool,
        mask: torch.Tensor | None,
        angles: torch.Tensor | None,
        cu_seqlens: torch.Tensor | None,
        is_first_microbatch: bool | None,
    ) -> torch.Tensor:
        placement, settings, heads = self._site.placement, self._settings, self._settings.heads
        cp_group = placement.group("cp")
        q, k, v = self.layernorm_qkv.split(self.layernorm_qkv(x, is_first_microbatch))
        backend = self._kernels(q)
        length = q.shape[0] * placement.sizes["cp"]
        visibility = Visibility(
            causal, None if mask is None else check_mask(mask, length, q.shape[1], q.device)
        )
        places = None
        if cu_seqlens is not None:
            visibility.segments, places = unpack_sequences(cu_seqlens, length, q.device)

        if settings.qk_norm_before_rope:
            q, k = self._normalize(q, k)
        if angles is not None:
            angles = self._own_angles(angles.to(q.device), length, places)
            angles = angles.to(torch.promote_types(angles.dtype, q.dtype))
            cos, sin = angles.cos(), angles.sin()
            q = backend.rotate(q, cos, sin)
            k = backend.rotate(k, cos, sin)
        if not settings.qk_norm_before_rope:
            q, k = self._normalize(q, k)

        dropout = self._dropout.draw(q.device) if self.training and self._dropout.p else None
        invariant = settings.invariant_attention_dropout
        if dropout is not None and (invariant is None or torch.compiler.is_compiling()):
            # Always true in a graph, where torch's generator cannot be reseeded.
            invariant = dropout.in_batch
        attend = Attention(
            backend,
            visibility,
            cp_group,
            heads.rank * heads.local_queries,
            heads.queries,
            dropout,
            bool(invariant),
        )
        return self.proj(attend(q, k, v).flatten(2), is_first_microbatch)

    def _normalize(self, q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (
            (q, k)
            if self.q_norm is None or self.k_norm is None
            else (self.q_norm(q), self.k_norm(k))
        )

    def _own_angles(
        self, angles: torch.Tensor, length: int, places: torch.Tensor | None
    ) -> torch.Tensor:
        """The rows of `angles` for this rank's tokens.

        Packed sequences each start again at row 0.
        """
        placement, size, rows = self._site.placement, self._settings.heads.size, angles.shape[0]
        fits = (
            angles.dim() == 4
            and angles.shape[1:3] == (1, 1)
            and angles.shape[3] <= size
            and angles.shape[3] % 2 == 0
        )
        if not fits or (places is None and rows < length):
            raise ArgumentError(
                f"rotary_pos_emb has shape {tuple(angles.shape)}, but the whole sequence has "
                f"{length} positions and heads have {size} values. Pass "
                f"RotaryPositionEmbedding({size})({length})."
            )
        if places is None and placement.sizes["cp"] == 1:
            return angles[:length]
        own = positions(length, placement.sizes["cp"], placement.ranks["cp"], angles.device)
        if places is None:
            return angles[own]
        require_all(
            places < rows,
            places,
            "position",
            f"is past the {rows} rows of rotary_pos_emb. Make it longer.",
        )
        return angles[places[own]]
