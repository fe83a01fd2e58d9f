"""How keys and values reach the queries, and their gradients get back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .sequence import Run


class Visit(NamedTuple):
    """Keys and values that this rank has for the moment, and the positions of their rows."""

    k: torch.Tensor
    v: torch.Tensor
    runs: list[Run]


class Exchange:
    """One pass over all keys. This is the case of one rank, which has them already."""

    def __init__(self, k: torch.Tensor, v: torch.Tensor) -> None:
        self._own = k, v
        self._gradients: Sequence[torch.Tensor] = ()

    def visits(self, is_backward: bool) -> Iterator[Visit]:
        """Every key of the sequence, once. Every rank must take all the visits."""
        k, v = self._own
        if is_backward:
            self._gradients = zero_gradients(self._own)
        yield Visit(k, v, [Run(row=0, position=0, length=len(k))])

    def gradients(self) -> Sequence[torch.Tensor]:
        """The sums to which to add the gradients of this visit's keys and values."""
        return self._gradients

    def own_gradients(self) -> Sequence[torch.Tensor]:
        """After the last visit: those of this rank's keys and values, from all ranks' queries."""
        return self.gradients()


def zero_gradients(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In float32 or wider, so that rounding does not grow with the number of ranks."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return [x.new_zeros(x.shape, dtype=wide) for x in tensors]
