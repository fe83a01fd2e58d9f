"""What the calls of all attention kernels share: the scores' settings, and a tile's indices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from parallel_state.rng._internal import Mask

from .tiles import ALL_SAMPLES, Tile

Index = tuple[slice | torch.Tensor, ...]  # into [sequence, batch, ...]


class ScoreBias(NamedTuple):
    """What is added to the scores, by position in the whole sequence.

    Attributes:
        values: [batch or 1, heads or 1, queries or 1, keys].
        is_scaled: They are added before the scale and the cap, and not after.
        slopes: ALiBi's, as [batch or 1, heads]. Each multiplies minus a key's distance from the
            diagonal.
    """

    values: torch.Tensor | None = None
    is_scaled: bool = False
    slopes: torch.Tensor | None = None

    @property
    def is_zero(self) -> bool:
        return self.values is None and self.slopes is None

    def of_heads(self, first: int, count: int) -> "ScoreBias":
        values, slopes = (
            x if x is None or x.shape[1] == 1 else x.narrow(1, first, count)
            for x in (self.values, self.slopes)
        )
        return ScoreBias(values, self.is_scaled, slopes)


@dataclass(frozen=True)
class ScoreSettings:
    """The scale, cap, bias, mask and dropout of the scores, which one attention's tiles share."""

    scale: float
    softcap: float  # or 0 for none
    bias: ScoreBias
    grad_bias: torch.Tensor | None  # to which each backward call adds its term
    hidden: torch.Tensor | None  # [batch or 1, heads or 1, queries or 1, keys], by position
    dropout: Mask | None
    uses_flash: bool
    first_head: int
    whole_shape: tuple[int, int, int]  # of one sample's scores on all ranks: heads, queries, keys


class KernelCall(ABC):
    """One call of a kernel. The caller indexes its tensors with `queries` or with `keys`."""

    queries: Index
    keys: Index
    rows: slice  # from the first of its queries to the last

    @abstractmethod
    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and log-sum-exp of `(q, k, v)`. The latter is -inf if a row sees no key."""

    @abstractmethod
    def backward(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """This call's terms of the gradients of q, k and v, from `(grad, q, k, v, out, lse)`."""


class TileCall(KernelCall):
    def __init__(self, tile: Tile, scoring: ScoreSettings) -> None:
        self._tile = tile
        self._scoring = scoring
        self._samples = samples_slice(tile.sample)
        self.rows = tile.queries.rows
        self.queries = self.rows, self._samples
        self.keys = tile.keys.rows, self._samples

    def _hidden(self, device: torch.device) -> torch.Tensor | None:
        """The tile's mask as [batch or 1, heads or 1, queries or 1, keys], or None for no mask."""
        tile = self._tile
        hidden = None
        if tile.hides_earlier_keys or tile.hides_later_keys:
            band = torch.ones(1, 1, tile.height, tile.width, dtype=torch.bool, device=device)
            hidden = ~band.tril(min(tile.high, tile.width)).triu(max(tile.low, -tile.height))
        if tile.is_masked and (mask := self._scoring.hidden) is not None:
            mask = self._part_of(mask)
            hidden = mask if hidden is None else hidden | mask
        return hidden

    def _part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The tile's view of a tensor of [batch or 1, heads or 1, queries or 1, keys]."""
        samples = self._samples if whole.shape[0] > 1 else slice(None)
        rows = self._tile.queries.positions if whole.shape[2] > 1 else slice(None)
        return whole[samples, :, rows, self._tile.keys.positions]


def samples_slice(sample: int) -> slice:
    return slice(None) if sample == ALL_SAMPLES else slice(sample, sample + 1)
