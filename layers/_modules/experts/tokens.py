"""Which of a call's tokens this rank routes, which are padding, and whose sequence each is in."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from parallel_state import ArgumentError

from ..._ops import (
    Cut,
    Packing,
    gather_from_sequence_parallel_region,
    is_among,
    positions,
    scatter_to_sequence_parallel_region,
)
from ..attention import Boundaries, ScoresShape
from ..config import LayerConfig


@dataclass
class RouterTokens:
    """The tokens of a `MoE`'s input: [sequence, batch, ..., hidden], or packed [tokens, hidden].

    Without sequence parallelism, tensor-parallel ranks have the same tokens. Each then routes a
    share, or the experts would count every token several times.
    """

    x: torch.Tensor
    config: LayerConfig
    sequence_parallel: bool
    padding_mask: torch.Tensor | None
    boundaries: Boundaries

    def __post_init__(self) -> None:
        x = self.x
        config = self.config
        self._shares = 1 if self.sequence_parallel else config.size
        self._extra_rows = -x.shape[:-1].numel() % self._shares  # they make the shares equal
        self._batch = x.shape[1] if x.dim() > 2 else 1
        self._is_packed = self.boundaries.cu_seqlens_q is not None and self._batch == 1
        splits = config.size if self.sequence_parallel else 1
        length = len(x) * splits * config.coordinates.sizes["cp"]
        # `Boundaries` is written for attention, so describe the input as self-attention's scores.
        self._scores = ScoresShape(self._batch, 1, length, length, x.device)

    def own_rows(self) -> torch.Tensor:
        """The tokens that this rank routes, as a matrix in which padding is set to zero."""
        rows = self.x.reshape(-1, self.x.shape[-1])
        if self._shares > 1:
            rows = F.pad(rows, (0, 0, 0, self._extra_rows))
            rows = scatter_to_sequence_parallel_region(rows, self.config.group())
        return rows if self.is_padding is None else rows.masked_fill(self.is_padding[:, None], 0)

    def all_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Gather each rank's results for its `own_rows` into results for the whole input."""
        if self._shares == 1:
            return rows
        group = self.config.group()
        rows = gather_from_sequence_parallel_region(rows, False, group)
        return rows[: len(rows) - self._extra_rows].clone() if self._extra_rows else rows

    @cached_property
    def is_padding(self) -> torch.Tensor | None:
        """Whether each of `own_rows` is padding, or None if there is no padding."""
        flags = self.input_padding
        if flags is None and not self._extra_rows:
            return None
        if flags is None:
            flags = self.x.new_zeros((1, 1), dtype=torch.bool)
        return self._own_share(flags, fill=1)

    @cached_property
    def input_padding(self) -> torch.Tensor | None:
        """Whether each token of the input is padding, as [sequence, batch or 1]; or None."""
        flags = self._given_padding()
        lengths = None if self._is_packed else self.boundaries.padding(self._scores, is_self=True)
        if flags is None and lengths is not None:
            flags = lengths[0].t()[self._positions]
        if self._packing is None or not self._packing.cuts_each:
            return flags
        in_gaps = self._packing.is_padding(self._positions)[:, None]
        return in_gaps if flags is None else flags | in_gaps

    def sequences(self) -> tuple[torch.Tensor, int]:
        """The sequence or document that each of `own_rows` is in, and how many there are."""
        batch = self._batch
        sample = torch.arange(batch, device=self.x.device)[None]
        if self._packing is None and self.x.dim() == 2 and len(self.x):
            raise ArgumentError(
                "The auxiliary loss balances each sequence, and [tokens, hidden] does not show "
                "where they end. Pass cu_seqlens, or [sequence, batch, hidden]."
            )
        if self._packing is None:
            return self._own_share(sample, fill=0), max(1, batch)
        document = self._packing.document_of(self._positions)[:, None]
        count = len(self._packing.stops) * batch
        return self._own_share(document * batch + sample, fill=0), max(1, count)

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Expand [sequence or 1, batch or 1] to one value for each token of the input."""
        leading = self.x.shape[:-1]
        shaped = values[:, 0] if len(leading) == 1 else values[(..., *[None] * (len(leading) - 2))]
        return shaped.expand(leading)

    @cached_property
    def _packing(self) -> Packing | None:
        if not len(self.x):  # an empty input's boundaries may be just [0]
            return None
        cp = self.config.coordinates.sizes["cp"]
        both = self.boundaries.packing(self._scores, is_packed=self._is_packed, cp=cp)
        return None if both is None else both[0]

    @cached_property
    def _positions(self) -> torch.Tensor:
        """The positions of the input's rows in the whole sequence."""
        coordinates = self.config.coordinates
        cuts = None if self._packing is None else self._packing.cuts
        cp = coordinates.sizes["cp"], coordinates.ranks["cp"]
        Cut(self._scores.queries, cp[0], cuts).require_of(self.x, f"MoE {self.config.name}")
        of_cp_rank = positions(self._scores.queries, *cp, self.x.device, cuts)
        start = self.config.rank * len(self.x) if self.sequence_parallel else 0
        return of_cp_rank[start : start + len(self.x)]

    def _given_padding(self) -> torch.Tensor | None:
        mask = self.padding_mask
        if mask is None:
            return None
        x = self.x
        batch = self._batch
        length = self._scores.queries
        if mask.dtype == torch.bool and mask.device == x.device:
            if mask.shape == x.shape[: min(2, x.dim() - 1)]:
                return mask.view(len(x), batch) if mask.dim() == 1 else mask
            if is_among(mask.shape, (batch, 1, 1, length), (1, 1, 1, length)):
                return mask[:, 0, 0].t()[self._positions]
        raise ArgumentError(
            f"padding_mask is {mask.dtype} of shape {tuple(mask.shape)} on {mask.device}. Pass "
            f"booleans on {x.device}, True for padding: one for each of this rank's tokens, "
            f"{tuple(x.shape[:-1][:2])}, or attention's mask of the whole sequence, "
            f"({batch}, 1, 1, {length})."
        )

    def _own_share(self, values: torch.Tensor, fill: int) -> torch.Tensor:
        """Expand [sequence or 1, batch or 1] to one value for each of `own_rows`."""
        flat = self.spread(values).flatten()
        if self._shares == 1:
            return flat
        filled = F.pad(flat, (0, self._extra_rows), value=fill)
        return filled.tensor_split(self._shares)[self.config.rank]
