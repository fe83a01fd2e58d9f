"""Dropout whose mask is that of one process, however the activations are split."""

import math
from collections.abc import Iterator

import torch
from torch import nn

from parallel_state import ArgumentError, ParallelContext
from parallel_state._validation import probability
from parallel_state.rng._internal import MaskSource

from .._backends import RowDropout, choose
from .._ops import Cut, checked_boundaries, positions
from .config import LayerConfig, LayerOptions


class ActivationDropout:
    """Dropout on [sequence, batch, hidden], fused with the residual add."""

    def __init__(
        self, argument: str, p: float, config: LayerConfig, sequence_parallel: bool
    ) -> None:
        self.masks = MaskSource(argument, p, config.name, config.coordinates)
        self.sequence_parallel = sequence_parallel
        self._config = config

    def __call__(
        self,
        x: torch.Tensor,
        training: bool,
        residual: torch.Tensor | None = None,
        cuts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Compute `residual + dropout(x)`. `cuts` are the boundaries that `cuts_of` returns."""
        if not training or not self.masks.p:
            return x if residual is None else residual + x
        own, length = self.positions_of(x, cuts)
        backend = choose(self._config.backend, x.device).backend
        return backend.dropout_add(x, residual, RowDropout(self.masks.draw(x.device), own, length))

    def positions_of(
        self, x: torch.Tensor, cuts: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, int]:
        """The positions of the rows of `x` in the whole sequence, and that sequence's length."""
        coordinates = self._config.coordinates
        held = x.shape[0]
        length = self.whole_length(x)
        of_cp_rank = positions(
            length, coordinates.sizes["cp"], coordinates.ranks["cp"], x.device, cuts
        )
        start = self._config.rank * held if self.sequence_parallel else 0
        return of_cp_rank.narrow(0, start, held), length

    def cuts_of(self, x: torch.Tensor, cu_seqlens_q: torch.Tensor | None) -> torch.Tensor | None:
        """The boundaries of the documents in `x`, if context parallelism cut them one by one."""
        cp = self._config.coordinates.sizes["cp"]
        if cu_seqlens_q is None or cp == 1:
            return None
        return checked_boundaries("cu_seqlens_q", cu_seqlens_q, self.whole_length(x), x.device, cp)

    def whole_length(self, x: torch.Tensor) -> int:
        ranks = self._config.size if self.sequence_parallel else 1
        return x.shape[0] * ranks * self._config.coordinates.sizes["cp"]


class Dropout(nn.Module):
    """Dropout that drops the elements that one process would.

    It takes [sequence, batch, ..., features], or packed [tokens, features] as one sample. Under
    context parallelism that is this rank's part of the sequence, as `split_sequence` gives it.
    Inside `rng.batch`, the mask does not depend on how the batch is split either. A recomputation
    repeats it.

    Example:
        dropout = layers.Dropout(0.1, name="layers.3.mlp.dropout", split_features=True)
        hidden = dropout(F.gelu(column_parallel(x)))

    Args:
        p: The probability that an element is dropped.
        name: Its path in the whole model, which keys its masks. By default it is numbered.
        sequence_parallel: Each tensor-parallel rank has its part of the sequence.
        split_features: Each tensor-parallel rank has its equal share of the last dimension.
        batch_first: The input is [batch, sequence, ..., features], or [batch, features].
        context: The `ParallelContext`; by default the current one.
        backend: As for `Linear`.
    """

    def __init__(
        self,
        p: float,
        *,
        name: str | None = None,
        sequence_parallel: bool = False,
        split_features: bool = False,
        batch_first: bool = False,
        context: ParallelContext | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if sequence_parallel and split_features:
            raise ArgumentError(
                "The tensor-parallel ranks split the sequence or the features, never both. Pass "
                "only one of sequence_parallel and split_features."
            )
        options: LayerOptions = {"name": name, "context": context, "backend": backend}
        self._config = LayerConfig.of(type(self), options)
        if sequence_parallel or split_features:
            self._config.log_if_one_process()
        self._dropout = ActivationDropout("p", p, self._config, sequence_parallel)
        self.split_features = split_features
        self.batch_first = batch_first

    @property
    def sequence_parallel(self) -> bool:
        """Whether each tensor-parallel rank has its part of the sequence. It can be set."""
        return self._dropout.sequence_parallel

    @sequence_parallel.setter
    def sequence_parallel(self, is_split: bool) -> None:
        self._dropout.sequence_parallel = is_split

    @property
    def p(self) -> float:
        """The probability that an element is dropped. It can be set."""
        return self._dropout.masks.p

    @p.setter
    def p(self, p: float) -> None:
        self._dropout.masks.p = probability("p", p)

    def forward(self, x: torch.Tensor, *, cu_seqlens_q: torch.Tensor | None = None) -> torch.Tensor:
        """Drop elements in training mode, and scale the others by `1 / (1 - p)`.

        Args:
            x: This rank's part of the activations.
            cu_seqlens_q: What `split_sequence` got, if it cut each document on its own.
        """
        self._check_input(x)
        if not self.training or not self.p or not x.numel():
            return x
        if not self.batch_first:
            return self._drop(x.unsqueeze(1) if x.dim() == 2 else x, cu_seqlens_q).reshape(x.shape)
        if x.dim() == 2:
            return self._drop_samples(x)
        return self._drop(x.transpose(0, 1), cu_seqlens_q).transpose(0, 1)

    def extra_repr(self) -> str:
        return f"p={self.p}, name={self._config.name!r}"

    def _drop(self, x: torch.Tensor, cu_seqlens_q: torch.Tensor | None) -> torch.Tensor:
        """Apply dropout to [sequence, batch, ..., features]."""
        cuts = self._dropout.cuts_of(x, cu_seqlens_q)
        cut = Cut(self._dropout.whole_length(x), self._config.coordinates.sizes["cp"], cuts)
        cut.require_of(x, f"Dropout {self._config.name}")
        if not self.split_features:
            return self._dropout(x.flatten(2), training=True, cuts=cuts).reshape(x.shape)
        # The fused kernel knows only whole rows.
        own, length = self._dropout.positions_of(x, cuts)
        columns, width = self._columns(x.shape[2:], x.device)
        samples = torch.arange(x.shape[1], device=x.device)
        mask = self._dropout.masks.draw(x.device)
        strides = width, length * width, 1
        return mask.apply(x.flatten(2), (own, samples, columns), strides, 1).reshape(x.shape)

    def _drop_samples(self, x: torch.Tensor) -> torch.Tensor:
        """Apply dropout to [batch, features], which has no sequence to split."""
        columns, width = self._columns(x.shape[1:], x.device)
        samples = torch.arange(x.shape[0], device=x.device)
        mask = self._dropout.masks.draw(x.device)
        return mask.apply(x, (samples, columns), strides=(width, 1), sample_dim=0)

    def _columns(self, shape: torch.Size, device: torch.device) -> tuple[torch.Tensor, int]:
        """The indices of this rank's features, of `shape`, among a token's; and their total."""
        ranks = self._config.size if self.split_features else 1
        rank = self._config.rank if self.split_features else 0
        width = math.prod(shape) * ranks
        by_rank = torch.arange(width, device=device).view(-1, ranks, shape[-1])
        return by_rank[:, rank].flatten(), width

    def _check_input(self, x: torch.Tensor) -> None:
        needed = 3 if self.batch_first and self.sequence_parallel else 2
        if x.dim() < needed:
            leading = "batch, sequence" if self.batch_first else "sequence, batch"
            raise ArgumentError(
                f"Dropout {self._config.name} got an input of shape {tuple(x.shape)}. "
                f"Pass [{leading}, features]."
            )
        self._config.coordinates.require_up_to_date("cp")
        if self.sequence_parallel or self.split_features:
            self._config.coordinates.require_up_to_date("tp")


def mask_sources(module: nn.Module) -> Iterator[MaskSource]:
    """The module's own sources of dropout masks, without its children's."""
    for value in vars(module).values():
        if isinstance(value, ActivationDropout):
            yield value.masks
        elif isinstance(value, MaskSource):
            yield value
