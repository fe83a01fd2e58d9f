"""Choosing, for one call of attention, which ranks it communicates with and which kernel runs."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state import _torch_private
from parallel_state._log import log_once
from parallel_state._validation import ceil_div
from parallel_state.rng._internal import Mask

from ..._backends import AttentionOptions, Backend
from ..context_parallel import HeadExchange, positions
from ..mappings import gather_from_sequence_parallel_region
from .kernel_call import ScoreBias
from .tiled import TiledAttention, TiledSettings
from .visibility import CAUSAL, NO_WINDOW, Packing, Visibility

CP_COMM_TYPES = ("all_gather", "p2p", "a2a", "a2a+p2p")

# Torch's unfused attention keeps every score. It beats tiles up to this many scores a head.
_FEW_SCORES = 1024 * 1024
_NO_FUSED_KERNEL = (
    "Attention falls back to torch's unfused kernel, which keeps every score: no fused one "
    "supports this dtype, head size or dropout on this device."
)
_MASK_IN_MEMORY = (
    "Attention with dropout falls back to a mask in memory: FlashAttention cannot run."
)


@dataclass
class Attention:
    """One call of attention, on this rank's rows of [sequence, batch, heads, head size].

    The ranks of `head_group` first exchange their parts of the sequence for a share of the heads,
    by an all-to-all. The ranks of `key_group` then send each other their keys and values.
    """

    backend: Backend
    visibility: Visibility
    scale: float
    head_group: dist.ProcessGroup | None
    key_group: dist.ProcessGroup | None
    is_ring: bool  # whether `key_group` passes its keys round a ring, or else all-gathers them
    first_head: int
    total_heads: int
    dropout: Mask | None
    is_dropout_invariant: bool
    sinks: torch.Tensor | None  # a logit for each head of the queries
    softcap: float  # or 0 for none
    bias: ScoreBias | None

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if self.head_group is not None:
            return self._on_own_heads(q, k, v, self.head_group)
        has_options = self.sinks is not None or self.softcap or self.bias is not None
        if has_options or self.visibility.lengths is not None:  # no other path can apply them
            return self._by_tiles(q, k, v)
        if self.key_group is None and not self.is_dropout_invariant:
            if self._is_plain(q, k, v):
                return self._by_backend(q, k, v)
            packing = self.visibility.packing
            if packing is not None and self._is_one_flash_call(q, k, v, *packing):
                return self._by_flash(q, k, v, *packing)
        if self.dropout is not None and self._is_short(q, k, v):
            return self._by_mask(q, k, v, self.dropout)
        return self._by_tiles(q, k, v)

    def _on_own_heads(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup
    ) -> torch.Tensor:
        visibility = self.visibility
        query_cuts, key_cuts = (
            (None, None) if visibility.packing is None else (p.cuts for p in visibility.packing)
        )
        of_queries = HeadExchange(group, self.key_group, q, query_cuts)
        of_keys = of_queries
        if len(k) != len(q) or key_cuts is not query_cuts:
            of_keys = HeadExchange(group, self.key_group, k, key_cuts)
        (q,) = of_queries.scatter_heads(q)
        k, v = of_keys.scatter_heads(k, v)

        heads = q.shape[2]
        first = group.rank() * heads
        if visibility.hidden is not None and visibility.hidden.shape[1] > 1:
            visibility = replace(visibility, hidden=visibility.hidden.narrow(1, first, heads))
        attend = replace(
            self,
            visibility=visibility,
            head_group=None,
            first_head=self.first_head + first,
            # The other heads' sinks get a gradient of zero here, so the sum over ranks is right.
            sinks=None if self.sinks is None else self.sinks.narrow(0, first, heads),
            bias=None if self.bias is None else self.bias.of_heads(first, heads),
        )
        return of_queries.gather_heads(attend(q, k, v))

    def _is_plain(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
        """Whether this is plain full or causal attention, which the back end's kernel can run."""
        visibility = self.visibility
        if visibility.packing is not None or visibility.hidden is not None:
            return False
        if visibility.window != NO_WINDOW and (visibility.window != CAUSAL or len(q) != len(k)):
            return False
        is_fused = _torch_private.has_biased_attention(q, v) and not (q.is_cpu and self.dropout)
        if is_fused or q.is_meta:
            return True
        has_few_scores = len(q) * len(k) <= _FEW_SCORES
        if has_few_scores and not torch.compiler.is_compiling():
            log_once(_NO_FUSED_KERNEL)
        return has_few_scores

    def _by_backend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        is_causal = self.visibility.window == CAUSAL
        options = AttentionOptions(is_causal, self.scale, self._dropout_probability)
        with self._seeding_torch(q.device):
            return self.backend.attention(q, k, v, options)

    def _is_short(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
        """Whether a call with dropout is short and simple enough for `_by_mask`."""
        visibility = self.visibility
        length = len(q) * (1 if self.key_group is None else self.key_group.size())
        is_shifted = visibility.window == CAUSAL and visibility.bottom_right
        return (
            len(q) == len(k)
            and 0 < length**2 <= _FEW_SCORES
            and visibility.window in (NO_WINDOW, CAUSAL)
            and not (self.is_dropout_invariant or self.is_ring or is_shifted)
            and not visibility.cuts_each_document
            and not _torch_private.has_flash_attention(q, k, v)
        )

    def _by_mask(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: Mask
    ) -> torch.Tensor:
        """Causal or full self-attention by torch's function, with a mask in memory.

        That draws dropout from torch's generator by the shapes of its calls, so a change to those
        would change every seeded run.
        """
        if not torch.compiler.is_compiling():
            log_once(_MASK_IN_MEMORY)
        group = self.key_group
        ranks, rank = (1, 0) if group is None else (group.size(), group.rank())
        length = len(q) * ranks
        starts = [0]
        if group is not None:
            order = torch.cat([positions(length, ranks, one, q.device) for one in range(ranks)])
            both = gather_from_sequence_parallel_region(torch.cat([k, v], 3), group=group)
            k, v = both[order.argsort()].split([k.shape[3], v.shape[3]], 3)
            starts = [chunk * len(q) // 2 for chunk in (rank, 2 * ranks - 1 - rank)]
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        allowed = self.visibility.as_mask(length, q.device)

        results = []
        for start, queries in zip(starts, q.chunk(len(starts)), strict=True):
            stop = start + len(queries)
            keys = stop if self.visibility.window == CAUSAL else length
            mask = allowed[..., start:stop, :keys]
            query, key, value = (x.permute(1, 2, 0, 3) for x in (queries, k[:keys], v[:keys]))
            with (
                dropout.seeding_torch(q.device, self.first_head, start),
                _torch_private.cudnn_for_round_lengths(queries, k[:keys]),
            ):
                y = F.scaled_dot_product_attention(
                    query, key, value, mask, dropout.p, scale=self.scale
                )
            # cuDNN masks with a finite number, so a query that sees no key would attend to all.
            results.append(y.masked_fill(~mask.any(-1, keepdim=True), 0).permute(2, 0, 1, 3))
        return torch.cat(results)

    def _is_one_flash_call(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, queries: Packing, keys: Packing
    ) -> bool:
        """Whether one FlashAttention call can take the boundaries, unread by the host."""
        visibility = self.visibility
        # FlashAttention aligns a window with each document's last key.
        has_its_diagonal = (
            queries is keys or visibility.bottom_right or visibility.window == NO_WINDOW
        )
        return (
            has_its_diagonal
            and visibility.hidden is None
            and not (queries.has_gaps or keys.has_gaps)
            and self._dropout_probability < 1
            and _torch_private.has_flash_attention(q, k, v)
        )

    def _by_flash(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, queries: Packing, keys: Packing
    ) -> torch.Tensor:
        bounds_q = queries.bounds.to(q.device, torch.int32, non_blocking=True)
        bounds_k = keys.bounds.to(q.device, torch.int32, non_blocking=True)
        # The kernel launches blocks for this many rows of every document.
        longest = max(queries.longest(len(q)), keys.longest(len(k)))
        if queries.cuts_each:  # the tail is padding, which may hold anything, and gets zeros
            q = _zeroed_from(q, bounds_q[-2])
            k = _zeroed_from(k, bounds_k[-2])
            v = _zeroed_from(v, bounds_k[-2])
        if queries.max_seqlen is not None or keys.max_seqlen is not None:
            # The caller's bound need not cover the tail. So the tail is cut into one piece for each
            # document, and the bound is raised until those pieces fit.
            longest = max(longest, ceil_div(max(len(q), len(k)), len(bounds_q) - 2))
            bounds_q = _with_tail_in_pieces(bounds_q, longest)
            bounds_k = _with_tail_in_pieces(bounds_k, longest)
        call = _torch_private.Varlen(
            cu_seqlens_q=bounds_q,
            cu_seqlens_k=bounds_k,
            longest=longest,
            window=self.visibility.window,
            scale=self.scale,
            dropout=self._dropout_probability,
        )
        with self._seeding_torch(q.device):
            out, _ = _torch_private.flash_attention(q, k, v, call)
        return out

    def _by_tiles(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        visibility = self.visibility
        group = self.key_group
        ranks = 1 if group is None else group.size()
        documents = visibility.documents(len(q) * ranks, len(k) * ranks)
        dropout_key = None if self.dropout is None else self.dropout.as_tensor()
        needs_own_dropout = self.is_dropout_invariant or self._dropout_probability == 1
        may_use_flash = not (needs_own_dropout or self.softcap) and self.bias is None
        bias, is_bias_scaled, slopes = ScoreBias() if self.bias is None else self.bias
        settings = TiledSettings(
            window_left=visibility.window[0],
            window_right=visibility.window[1],
            is_ring=int(self.is_ring),
            cuts_each_document=int(visibility.cuts_each_document),
            uses_flash=int(may_use_flash and _torch_private.has_flash_attention(q, k, v)),
            first_head=self.first_head,
            total_heads=self.total_heads,
            is_bias_scaled=int(is_bias_scaled),
            is_bias_trained=int(bias is not None and bias.requires_grad),
            scale=self.scale,
            softcap=self.softcap,
            dropout=self._dropout_probability,
            group="" if group is None else group.group_name,
        )
        masks = documents, visibility.hidden, dropout_key, slopes, bias
        return TiledAttention.apply(q, k, v, self.sinks, settings, *masks)

    @property
    def _dropout_probability(self) -> float:
        return 0.0 if self.dropout is None else self.dropout.p

    def _seeding_torch(self, device: torch.device) -> AbstractContextManager[None]:
        if self.dropout is None:
            return nullcontext()
        return self.dropout.seeding_torch(device, self.first_head, 0)


def _zeroed_from(x: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    is_past = torch.arange(len(x), device=x.device) >= start
    return x.masked_fill(is_past[:, None, None, None], 0)


def _with_tail_in_pieces(bounds: torch.Tensor, size: int) -> torch.Tensor:
    """`bounds` with its last span cut into one piece for each other span. Some may be empty."""
    ends = bounds[-2] + size * torch.arange(1, len(bounds) - 1, device=bounds.device)
    return torch.cat([bounds[:-1], ends.minimum(bounds[-1]).to(bounds.dtype)])
