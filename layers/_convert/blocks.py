"""Blocks, such as attention or an MLP: one collective for the input, and one for the output.

A model calls its column-parallel layers one by one, and each would sum its input's gradient over
the ranks. A `Block` lets those with the same input share one sum. Under sequence parallelism it
also gathers the sequence, since attention reads its input's shape before any product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parallel_state import LayoutError, StateError, _torch_private
from parallel_state._groups import Coordinates
from parallel_state._recomputation import replayable

from .._ops import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
    shared_input,
)
from .operations import Forward, one_operation, with_input, with_output


class _SharedInput(NamedTuple):
    given: torch.Tensor
    writes: int  # how often it had been changed in place
    for_columns: torch.Tensor


class _RowOutput(NamedTuple):
    row: str
    y: torch.Tensor
    writes: int


class Block:
    """The state of one call of a module that has column-parallel layers inside.

    Attributes:
        has_split_features: A column-parallel layer has run, and no row-parallel one since.
    """

    def __init__(self) -> None:
        self.has_split_features = False
        self._is_running = False
        self._shared: _SharedInput | None = None

    def forward(self, _module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return forward(*args, **kwargs)

    def input_for_columns(
        self, x: torch.Tensor, group: dist.ProcessGroup, label: str
    ) -> torch.Tensor:
        """`x`, with a gradient that is summed over the ranks once for all layers that ask."""
        shared = self._shared
        if shared is not None and shared.given is x and shared.writes == _writes_to(x):
            return shared.for_columns
        shared_input(x, group, "activations", f"The input of {label}")
        for_columns = copy_to_tensor_model_parallel_region(x, group)
        if self._is_running and torch.is_grad_enabled():
            self._shared = _SharedInput(x, _writes_to(x), for_columns)
        return for_columns

    def scatters(self, row: str) -> bool:
        """Whether the row-parallel layer of that name is to reduce-scatter its output."""
        return False

    def note_output(self, row: str, y: torch.Tensor) -> None:
        """Record the output of a row-parallel layer."""
        self.has_split_features = False

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._is_running = True
        self.has_split_features = False  # a recomputation may have stopped halfway
        try:
            yield
        finally:
            self._is_running = self.has_split_features = False
            self._shared = None


class SequenceSplit:
    """Splits [batch, sequence, ...] among the tensor-parallel ranks, padded if need be."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates = coordinates
        self.ranks = coordinates.sizes["tp"]
        self._padding = 0  # in the latest forward pass
        self._has_padded = False

    def note_length(self, x: torch.Tensor) -> torch.Tensor:
        """Record the true length from the first layer's input, and return that."""
        if x.dim() < 3:
            raise LayoutError(
                f"The first layer got an input of shape {tuple(x.shape)}. Sequence parallelism "
                "needs [batch, sequence, features]."
            )
        self._padding = -x.shape[1] % self.ranks
        self._has_padded = self._has_padded or self._padding > 0  # torch 2.11 cannot compile |=
        return x

    @_torch_private.never_compiled
    def _padding_of_this_pass(self) -> int:
        """A recomputation gets its first run's, though other sequences have passed since."""
        padding, _ = replayable(self, lambda: self._padding, matters=self._has_padded)
        return padding

    def scatter(self, x: torch.Tensor) -> torch.Tensor:
        return scatter_sequence(x, self.coordinates)

    def gather(self, x: torch.Tensor, *, sums_gradient: bool) -> torch.Tensor:
        parts = gather_from_sequence_parallel_region(x, sums_gradient, self.coordinates.group("tp"))
        if x.dim() == 2:
            return parts
        padded = parts.unflatten(0, (self.ranks, len(x))).transpose(0, 1).flatten(1, 2)
        padding = self._padding_of_this_pass()
        return padded[:, :-padding].contiguous() if padding else padded


@one_operation
def scatter_sequence(x: torch.Tensor, coordinates: Coordinates) -> torch.Tensor:
    ordered = by_rank(x, coordinates.sizes["tp"])
    return scatter_to_sequence_parallel_region(ordered, coordinates.group("tp"))


def by_rank(x: torch.Tensor, ranks: int) -> torch.Tensor:
    """Reorder [batch, sequence, ...] so that each rank's tokens are its part of dimension 0.

    A matrix of tokens is in that order already.
    """
    if x.dim() == 2:
        return x
    if extra := -x.shape[1] % ranks:
        x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, extra))
    return x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)


class GatheredBlock(Block):
    """A block that takes and returns this rank's tokens, and runs on the whole sequence.

    Its last row-parallel layer can reduce-scatter only if nothing else follows it. The first call
    shows whether that is so. Until then, and otherwise, the output is all-reduced and then split.
    """

    def __init__(self, name: str, sequence: SequenceSplit) -> None:
        super().__init__()
        self._name = name
        self._sequence = sequence
        self._last_rows: dict[bool, str] = {}  # by `training`, since dropout may follow
        self._scattering_row: str | None = None  # the one that is to, in this call
        self._scattered_row: str | None = None  # the one that has
        self._latest: _RowOutput | None = None
        self._tokens = torch.Size()  # the leading dimensions of the gathered input

    def forward(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._scattering_row = self._last_rows.get(module.training)
        try:
            with self._running():
                args, kwargs = with_input(self._gather, args, kwargs)
                output = forward(*args, **kwargs)
                return with_output(partial(self._scatter, module.training), output)
        finally:
            self._latest = self._scattering_row = self._scattered_row = None

    @_torch_private.never_compiled
    def scatters(self, row: str) -> bool:
        """A recomputation, of the block or of a part of it, does as its first run did."""
        scatters, _ = replayable((self, row), lambda: row == self._scattering_row, matters=False)
        if scatters and self._is_running:
            self._scattered_row = row
        return scatters

    def note_output(self, row: str, y: torch.Tensor) -> None:
        super().note_output(row, y)
        self._latest = _RowOutput(row, y, _writes_to(y)) if self._is_running else None

    def _gather(self, x: torch.Tensor) -> torch.Tensor:
        sequence = self._sequence
        for_columns = sequence.gather(x, sums_gradient=True)
        whole = _CountedOnce.apply(for_columns, sequence.coordinates.ranks["tp"])
        self._shared = _SharedInput(whole, _writes_to(whole), for_columns)
        self._tokens = whole.shape[: min(2, whole.dim() - 1)]
        return whole

    def _scatter(self, training: bool, y: torch.Tensor) -> torch.Tensor:
        latest = self._latest
        row = latest.row if latest and latest.y is y and latest.writes == _writes_to(y) else None
        if self._scattered_row is not None:
            if row != self._scattered_row:
                raise StateError(
                    f"{self._name} used to return the output of {self._scattered_row}, but now "
                    "returns something else. Convert it with sequence_parallel=False."
                )
            return y
        if y.shape[: len(self._tokens)] != self._tokens:
            raise LayoutError(
                f"{self._name} took {tuple(self._tokens)} tokens, but returned the shape "
                f"{tuple(y.shape)}, which cannot be split alike. Pass sequence_parallel=False."
            )
        if row is not None:
            self._last_rows[training] = row
        return self._sequence.scatter(y)


class _CountedOnce(torch.autograd.Function):
    """An identity that passes its gradient on from the first rank alone.

    A gathered input's gradient is summed over the ranks, as the columns need. Whatever else uses
    that input, such as a router, has the whole gradient on every rank.
    """

    @staticmethod
    def forward(ctx: _torch_private.AutogradContext, x: torch.Tensor, rank: int) -> torch.Tensor:
        ctx.rank = rank
        return x.detach()

    @staticmethod
    def backward(
        ctx: _torch_private.AutogradContext, grad: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        return grad if ctx.rank == 0 else torch.zeros_like(grad), None


def _writes_to(x: torch.Tensor) -> int:
    return 0 if torch.compiler.is_compiling() else _torch_private.writes_to(x)
