"""Which keys each query may see, by position in the whole sequence."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from parallel_state import ArgumentError, StateError
from parallel_state._torch_private import is_capturing

from ..checks import require_all
from ..context_parallel import checked_boundaries
from .tiles import ALL_SAMPLES, Document

NO_WINDOW = (-1, -1)
CAUSAL = (-1, 0)


@dataclass
class Packing:
    """The boundaries of packed documents. The tokens past the last boundary count as one more."""

    bounds: torch.Tensor  # from 0 to the whole length
    stops: torch.Tensor  # where each document's padding begins
    has_gaps: bool  # whether any document but the last may have padding
    cuts_each: bool  # each document is split over the ranks on its own; the last is all padding
    max_seqlen: int | None = None  # the caller's bound on the documents' lengths, without padding

    @classmethod
    def of_documents(cls, cu_seqlens: torch.Tensor, length: int, device: torch.device) -> Packing:
        """The packing that our `cu_seqlens` argument describes."""
        bounds = checked_boundaries("cu_seqlens", cu_seqlens, length, device)
        return cls(bounds, bounds[1:], has_gaps=False, cuts_each=False)

    @classmethod
    def of_te(
        cls,
        argument: str,
        given: tuple[torch.Tensor, torch.Tensor | None],
        length: int,
        ranks: int,
        device: torch.device,
    ) -> Packing:
        """The packing in TE's `argument`. `given` is that tensor, and the padded one or None."""
        cu_seqlens, padded = given
        bounds = checked_boundaries(
            argument, cu_seqlens, length, device, ranks if padded is None else 1
        )
        sizes = bounds.diff()[:-1]
        if padded is not None:
            bounds = checked_boundaries(f"{argument}_padded", padded, length, device, ranks)
            if padded.shape != cu_seqlens.shape:
                raise ArgumentError(
                    f"{argument} has {len(cu_seqlens)} boundaries, and {argument}_padded has "
                    f"{len(padded)}. Pass the same documents in both."
                )
            sizes = sizes.to(bounds.device)
            rule = f"is more than its room in {argument}_padded."
            require_all(sizes <= bounds.diff()[:-1], sizes, f"length in {argument}", rule)
        starts = bounds[:-1]
        stops = starts + F.pad(sizes, (0, 1))  # the tail is all padding
        return cls(bounds, stops, has_gaps=padded is not None, cuts_each=True)

    def set_max_seqlen(self, argument: str, max_seqlen: int) -> None:
        """Check and keep the caller's `max_seqlen`. FlashAttention would skip tokens past it."""
        sizes = self.stops - self.bounds[:-1]
        # A value in the text would tie a compiled graph to it.
        named = argument if torch.compiler.is_compiling() else f"{argument}={max_seqlen}"
        rule = f"is more than {named}. Pass the longest document's length, or leave it out."
        require_all(sizes <= max_seqlen, sizes, "document length", rule)
        self.max_seqlen = max_seqlen

    def longest(self, length: int) -> int:
        """A bound on a document's length, without waiting for the GPU. `length` is the total."""
        if self.bounds.is_cpu and not torch.compiler.is_compiling():
            length = int(self.bounds.diff().max())
        return length if self.max_seqlen is None else min(length, self.max_seqlen)

    @property
    def cuts(self) -> torch.Tensor | None:
        """The boundaries at which context parallelism splits each piece on its own, or None."""
        return self.bounds if self.cuts_each else None

    def document_of(self, positions: torch.Tensor) -> torch.Tensor:
        bounds = self.bounds.to(positions.device, non_blocking=True)
        return torch.searchsorted(bounds, positions, right=True) - 1

    def is_padding(self, positions: torch.Tensor) -> torch.Tensor:
        stops = self.stops.to(positions.device, non_blocking=True)
        return positions >= stops[self.document_of(positions)]

    def places(self, positions: torch.Tensor) -> torch.Tensor:
        """How far into its document each position lies. Padding gets 0."""
        starts = self.bounds.to(positions.device, non_blocking=True)
        places = positions - starts[self.document_of(positions)]
        return places.masked_fill(self.is_padding(positions), 0) if self.cuts_each else places


@dataclass
class Visibility:
    """An attention mask: a query sees the keys in its document and window that are not hidden."""

    window: tuple[int, int]  # how many keys before and after the diagonal; -1 is no limit
    bottom_right: bool  # whether the diagonal ends at the last key, or else begins at the first
    packing: tuple[Packing, Packing] | None = None  # of the queries, and of the keys
    hidden: torch.Tensor | None = None  # [batch or 1, heads or 1, queries or 1, keys]
    padded_queries: torch.Tensor | None = None  # [batch or 1, queries]; they see nothing
    lengths: tuple[list[int], list[int]] | None = None  # each sample's queries and keys, if known

    @property
    def cuts_each_document(self) -> bool:
        return self.packing is not None and self.packing[0].cuts_each

    def as_mask(self, length: int, device: torch.device) -> torch.Tensor:
        """Which keys each query sees, in causal or full self-attention on `length` tokens."""
        allowed = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
        if self.window == CAUSAL:
            allowed = allowed.tril()
        if self.packing is not None:
            document = self.packing[0].document_of(torch.arange(length, device=device))
            allowed = allowed & (document[:, None] == document)
        return allowed if self.hidden is None else allowed & ~self.hidden

    def documents(self, queries: int, keys: int) -> torch.Tensor:
        """A table on the CPU with a `tiles.Document` in each row. The host may wait for a GPU."""
        hidden = self.hidden
        if self.lengths is not None:
            samples = enumerate(zip(*self.lengths, strict=True))
            rows = [
                Document(sample, 0, new, 0, total, diagonal=total - new, is_masked=0)
                for sample, (new, total) in samples
            ]
            return torch.tensor(rows, device="cpu")
        if self.packing is not None:
            table = self._packed_documents(*self.packing)
            _refuse_capture(table.device)
            return table.cpu()
        if hidden is not None and hidden.shape[1:3] == (1, 1) and keys > 0:
            # Lengths only spare work, unless each sample's diagonal depends on them.
            has_band = self.bottom_right and self.window != NO_WINDOW
            if (has_band and self.padded_queries is not None) or not _is_capturing(hidden.device):
                _refuse_capture(hidden.device)
                return self._padded_documents(hidden[:, 0, 0], queries).cpu()
        diagonal = keys - queries if self.bottom_right else 0
        whole = ALL_SAMPLES, 0, queries, 0, keys, diagonal, int(hidden is not None)
        return torch.tensor([whole], device="cpu")

    def _packed_documents(self, queries: Packing, keys: Packing) -> torch.Tensor:
        query_starts = queries.bounds[:-1]
        key_starts = keys.bounds[:-1].to(query_starts.device)
        key_stops = keys.stops.to(query_starts.device)
        columns = [
            torch.full_like(query_starts, ALL_SAMPLES),
            query_starts,
            queries.stops,
            key_starts,
            key_stops,
            key_stops - queries.stops if self.bottom_right else key_starts - query_starts,
            torch.full_like(query_starts, int(self.hidden is not None)),
        ]
        return torch.stack(columns, 1)

    def _padded_documents(self, hidden_keys: torch.Tensor, queries: int) -> torch.Tensor:
        """A document for each sample. It needs the mask only if that hides more than its ends."""
        if self.padded_queries is not None and len(hidden_keys) == 1:
            hidden_keys = hidden_keys.expand(len(self.padded_queries), -1)
        samples, keys = hidden_keys.shape
        key_starts, key_stops, key_count = _visible_span(hidden_keys)
        query_starts = torch.zeros_like(key_starts)
        query_stops = query_starts + queries
        diagonal = query_starts + (keys - queries if self.bottom_right else 0)
        if self.padded_queries is not None and queries > 0:
            query_starts, query_stops, _ = _visible_span(self.padded_queries.expand(samples, -1))
            if self.bottom_right:
                diagonal = key_stops - query_stops
        sample = torch.arange(samples, device=hidden_keys.device)
        columns = [
            sample if samples > 1 else sample + ALL_SAMPLES,
            query_starts,
            query_stops,
            key_starts,
            key_stops,
            diagonal,
            (key_count < key_stops - key_starts).long(),
        ]
        return torch.stack(columns, 1)


def _is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. False while compiling, as asking breaks the graph."""
    return not torch.compiler.is_compiling() and is_capturing(device)


def _refuse_capture(device: torch.device) -> None:
    if _is_capturing(device):
        raise StateError(
            "This attention reads the lengths of its sequences on the host, so a CUDA graph cannot "
            "capture it. Leave the layer out of the graph."
        )


def _visible_span(hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's first visible position, the position after its last, and how many are visible."""
    length = hidden.shape[1]
    position = torch.arange(length, device=hidden.device)
    starts = torch.where(hidden, length, position).amin(1)
    stops = torch.where(hidden, 0, position + 1).amax(1)
    return starts, stops, (~hidden).sum(1)
