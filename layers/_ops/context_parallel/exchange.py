"""How keys and values reach the queries, and how their gradients get back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .sequence import TokenRun


class KeyValueBlock(NamedTuple):
    """Keys and values that this rank has for the moment, and the positions of their rows."""

    k: torch.Tensor
    v: torch.Tensor
    runs: list[TokenRun]


class KeyValueExchange:
    """Brings all keys and values to this rank, for one pass. This base class is for one rank."""

    def __init__(self, k: torch.Tensor, v: torch.Tensor) -> None:
        self._own = k, v
        self._gradients: Sequence[torch.Tensor] = ()

    def blocks(self, is_backward: bool) -> Iterator[KeyValueBlock]:
        """Yield blocks that hold every key once. Every rank must iterate to the end."""
        k, v = self._own
        if is_backward:
            self._gradients = zero_gradients(self._own)
        yield KeyValueBlock(k, v, [TokenRun(row=0, position=0, length=len(k))])

    def gradients(self) -> Sequence[torch.Tensor]:
        """The buffers to which to add the gradients of the current block's keys and values."""
        return self._gradients

    def own_gradients(self) -> Sequence[torch.Tensor]:
        """The complete gradients of this rank's keys and values, after the last block."""
        return self.gradients()


def zero_gradients(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Zeroed gradient buffers in float32 or wider, so that rounding does not grow with ranks."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return [x.new_zeros(x.shape, dtype=wide) for x in tensors]
