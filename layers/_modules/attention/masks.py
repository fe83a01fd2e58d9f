"""Turning TE's mask types, masks, windows and `cu_seqlens` into a `Visibility`."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch

from parallel_state import ArgumentError
from parallel_state._torch_private import works_in_place
from parallel_state._validation import whole_number

from ..._ops import Packing, Visibility, checked_boundaries, is_among, require_all
from .value_checks import refuse_if

MASK_TYPES = (
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "no_mask",
    "padding",
    "arbitrary",
)

AttentionMask = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None
MaxSeqlen = int | torch.Tensor | None


class ScoresShape(NamedTuple):
    """The shape of a call's attention scores, for this rank's heads and the whole sequence."""

    batch: int
    heads: int
    queries: int
    keys: int
    device: torch.device


@dataclass
class Boundaries:
    """A call's `cu_seqlens` arguments: the boundaries of packed documents, or samples' lengths."""

    cu_seqlens: torch.Tensor | None = None
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_kv: torch.Tensor | None = None
    cu_seqlens_q_padded: torch.Tensor | None = None
    cu_seqlens_kv_padded: torch.Tensor | None = None

    def packing(
        self, scores: ScoresShape, *, is_packed: bool, cp: int
    ) -> tuple[Packing, Packing] | None:
        """The documents of the queries and of the keys, if several share a sequence.

        Args:
            is_packed: Whether the format is "thd". Otherwise TE's boundaries are of padded samples.
        """
        _, _, queries, keys, device = scores
        self._require_one_kind()
        is_one_list = self.cu_seqlens is not None or (is_packed and self.cu_seqlens_kv is None)
        if is_one_list and queries != keys:
            raise _needs_both_lists(f"{queries} queries and {keys} keys")
        if self.cu_seqlens is not None:
            packing = Packing.of_documents(self.cu_seqlens, queries, device)
            return packing, packing
        if not is_packed:
            return None
        if self.cu_seqlens_q is None:
            raise ArgumentError(
                "Packed tokens need the boundaries of their documents. Pass cu_seqlens or "
                "cu_seqlens_q, or an input with a batch dimension."
            )
        of_queries = self.cu_seqlens_q, self.cu_seqlens_q_padded
        packing = Packing.of_te("cu_seqlens_q", of_queries, queries, cp, device)
        of_keys = self.cu_seqlens_kv, self.cu_seqlens_kv_padded
        is_same = of_keys[0] is of_queries[0] and of_keys[1] is of_queries[1]
        if of_keys[0] is None or (is_same and queries == keys):
            return packing, packing
        of_kv = Packing.of_te("cu_seqlens_kv", (of_keys[0], of_keys[1]), keys, cp, device)
        if len(of_kv.bounds) != len(packing.bounds):
            raise ArgumentError(
                f"cu_seqlens_q has {len(self.cu_seqlens_q)} boundaries, and cu_seqlens_kv has "
                f"{len(of_keys[0])}. Give each document of queries one of keys."
            )
        return packing, of_kv

    def padding(
        self, scores: ScoresShape, *, is_self: bool
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The queries' and the keys' padding masks, from TE's `cu_seqlens` of unpacked samples."""
        if self.cu_seqlens_q is None:
            return None
        batch, _, queries, keys, device = scores
        of_queries = length_mask("cu_seqlens_q", self.cu_seqlens_q, batch, queries, device)
        if self.cu_seqlens_kv is not None:
            of_keys = length_mask("cu_seqlens_kv", self.cu_seqlens_kv, batch, keys, device)
            return of_queries, of_keys
        if is_self and queries == keys:
            return of_queries, of_queries
        return of_queries, of_queries.new_zeros(1, keys)

    def _require_one_kind(self) -> None:
        others = self.cu_seqlens_kv, self.cu_seqlens_q_padded, self.cu_seqlens_kv_padded
        if self.cu_seqlens is not None and self.cu_seqlens_q is not None:
            raise ArgumentError(
                "cu_seqlens and cu_seqlens_q mean different cuts under context parallelism. Pass "
                "only one."
            )
        if self.cu_seqlens_q is None and any(other is not None for other in others):
            raise ArgumentError(
                "cu_seqlens_kv and the padded boundaries go with cu_seqlens_q. Pass that too."
            )


def _needs_both_lists(what: str) -> ArgumentError:
    return ArgumentError(
        f"One list of boundaries cannot serve {what}. Pass cu_seqlens_q and cu_seqlens_kv."
    )


@dataclass
class Masking:
    """The arguments of an attention call that decide which keys each query sees."""

    mask_type: str
    window_size: tuple[int, int] | None
    bottom_right_diagonal: bool | None
    attention_mask: AttentionMask
    boundaries: Boundaries
    max_seqlens: tuple[MaxSeqlen, MaxSeqlen]  # of the queries, and of the keys

    def visibility(
        self, scores: ScoresShape, *, is_packed: bool, is_self: bool, cp: int
    ) -> Visibility:
        visibility = self.window()
        visibility.packing = self.boundaries.packing(scores, is_packed=is_packed, cp=cp)
        # Past our own `cu_seqlens` lies one more document, which the caller's bound may not cover.
        if visibility.packing is not None and visibility.packing[0].cuts_each:
            _apply_max_seqlen(visibility.packing[0], "max_seqlen_q", self.max_seqlens[0])
            _apply_max_seqlen(visibility.packing[1], "max_seqlen_kv", self.max_seqlens[1])
        boundaries = self.boundaries
        lacks_keys = boundaries.cu_seqlens_q is not None and boundaries.cu_seqlens_kv is None
        if is_packed and lacks_keys and not is_self:
            raise _needs_both_lists("cross-attention")
        self._apply_mask(visibility, scores, is_self)
        lengths = None if is_packed else boundaries.padding(scores, is_self=is_self)
        if lengths is not None:
            visibility.padded_queries = _either(visibility.padded_queries, lengths[0])
            visibility.hidden = _either(visibility.hidden, lengths[1][:, None, None])
        needs_one = self.mask_type == "arbitrary" or "padding" in self.mask_type
        if needs_one and visibility.hidden is None and visibility.packing is None:
            raise ArgumentError(
                f"The mask type {self.mask_type!r} needs attention_mask or cu_seqlens. Pass one."
            )
        return visibility

    def _apply_mask(self, visibility: Visibility, scores: ScoresShape, is_self: bool) -> None:
        mask = self.attention_mask
        if isinstance(mask, tuple | list):
            if len(mask) != 2 or not all(isinstance(part, torch.Tensor) for part in mask):
                raise ArgumentError(
                    f"attention_mask holds {[type(part).__name__ for part in mask]}. Pass one "
                    "tensor, or a pair of them: the queries' padding and the keys'."
                )
            one_row = scores._replace(heads=1, queries=1)
            of_queries = _checked_mask(mask[0], one_row._replace(keys=scores.queries))
            visibility.hidden = _checked_mask(mask[1], one_row)
            visibility.padded_queries = of_queries[:, 0, 0]
        elif mask is not None:
            mask = with_four_dimensions(mask, self.mask_type, scores.batch)
            hidden = visibility.hidden = _checked_mask(mask, scores)
            is_padding = "padding" in self.mask_type and hidden.shape[1:3] == (1, 1)
            if is_padding and is_self and scores.queries == scores.keys:
                visibility.padded_queries = hidden[:, 0, 0]

    def window(self) -> Visibility:
        """The `Visibility` of the mask type and the window alone."""
        left, right = check_window("window_size", self.window_size) or (-1, -1)
        if "causal" in self.mask_type:
            return Visibility((left, 0), self.mask_type.endswith("bottom_right"))
        if (left, right) == (-1, 0):
            warnings.warn(
                f"window_size=(-1, 0) is ignored under the mask type {self.mask_type!r}, as in "
                "Transformer Engine. For causal attention, pass a causal mask type.",
                stacklevel=1,
            )
            right = -1
        is_bottom_right = self.bottom_right_diagonal is None or self.bottom_right_diagonal
        return Visibility((left, right), is_bottom_right)


def _apply_max_seqlen(packing: Packing, argument: str, given: MaxSeqlen) -> None:
    if isinstance(given, torch.Tensor):
        if not given.is_cpu or torch.compiler.is_compiling():
            return  # reading it would wait for the GPU, or break the graph
        given = int(given)
    if given is None:
        return
    # Checking a symbolic size in a graph would fix its value.
    is_symbolic = torch.compiler.is_compiling()
    packing.set_max_seqlen(argument, given if is_symbolic else whole_number(argument, given, 0))


def _either(first: torch.Tensor | None, second: torch.Tensor) -> torch.Tensor:
    return second if first is None else first | second


def check_window(argument: str, window: object) -> tuple[int, int] | None:
    if window is None or window is False:
        return None
    sides = window if isinstance(window, tuple | list) else ()
    if len(sides) != 2 or not all(type(side) is int and side >= -1 for side in sides):
        raise ArgumentError(
            f"{argument}={window!r} is not valid. Pass how many keys before a query and how many "
            "after it are visible, with -1 for all: (4095, 0) is a causal window of 4096."
        )
    return sides[0], sides[1]


def with_four_dimensions(mask: torch.Tensor, mask_type: str, batch: int) -> torch.Tensor:
    """View a 2-D mask as a 4-D one, if the mask type or its shape says what its rows are."""
    if mask.dim() != 2:
        return mask
    if "padding" in mask_type:
        return mask[:, None, None]
    has_query_rows = mask_type == "arbitrary" or not is_among(len(mask), 1, batch)
    return mask[None, None] if has_query_rows else mask


@works_in_place  # a recomputation need not run it as the first run did
def refuse_inverted_mask(visibility: Visibility, *, may_wait: bool) -> None:
    """Refuse a causal call's mask if true means visible in it, as in torch and transformers.

    Such a mask is false for every later key. In each sample it is true for two neighbours, both as
    their own keys and the first as the second's.
    """
    hidden = visibility.hidden
    if hidden is None or visibility.window[1] != 0 or hidden.shape[2] == 1 or not hidden.numel():
        return
    offset = hidden.shape[3] - hidden.shape[2] if visibility.bottom_right else 0
    aligned = hidden[..., max(-offset, 0) :, max(offset, 0) :]
    own = aligned.diagonal(0, 2, 3)
    previous = aligned[..., 1:, :].diagonal(0, 2, 3)[..., : own.shape[2] - 1]
    hides_the_past = (own[..., :-1] & own[..., 1:] & previous).any(2).all()
    refuse_if(
        hides_the_past & ~aligned.triu(1).any(),
        "attention_mask hides the diagonal and the past of causal attention, and shows the future. "
        "Here True means hidden, and in transformers it means visible. Pass ~mask. If it is meant, "
        "make it True for all later keys too.",
        may_wait=may_wait,
    )


def _checked_mask(mask: torch.Tensor, scores: ScoresShape) -> torch.Tensor:
    """Check `mask`, and view it as [batch or 1, heads or 1, queries or 1, keys]."""
    batch, heads, queries, keys, device = scores
    if mask.dim() == 2 and mask.shape[0] == batch == queries > 1:
        raise ArgumentError(
            f"attention_mask has shape {tuple(mask.shape)}, which could be [batch, keys] or "
            "[queries, keys]. Pass mask[:, None, None] for the first, or mask[None, None]."
        )
    full = mask[:, None, None] if mask.dim() == 2 else mask
    fits = (
        full.dim() == 4
        and is_among(full.shape[0], 1, batch)
        and is_among(full.shape[1], 1, heads)
        and is_among(full.shape[2], 1, queries)
        and full.shape[3] == keys
    )
    if mask.dtype != torch.bool or mask.device != device or not fits:
        raise ArgumentError(
            f"attention_mask is {mask.dtype} of shape {tuple(mask.shape)} on {mask.device}. Pass "
            f"booleans on {device}, True where a key is hidden, of shape ({batch}, 1, 1, {keys}) "
            f"or ({batch}, 1, {queries}, {keys}): the whole sequence, also under context "
            "parallelism."
        )
    return full


def length_mask(
    argument: str, cu_seqlens: torch.Tensor, batch: int, length: int, device: torch.device
) -> torch.Tensor:
    """A mask of [batch, length] that is true past the end of each sample in `cu_seqlens`."""
    bounds = checked_boundaries(argument, cu_seqlens, batch * length, device)
    sizes = bounds.diff()[:-1]
    if len(sizes) != batch:
        raise ArgumentError(
            f"{argument} describes {len(sizes)} sequences, but the batch has {batch}. For "
            'documents that lie end to end, pass tokens without a batch dimension ("thd").'
        )
    require_all(sizes <= length, sizes, f"length in {argument}", f"is more than {length}.")
    sizes = sizes.to(device, non_blocking=True)
    return torch.arange(length, device=device) >= sizes[:, None]
