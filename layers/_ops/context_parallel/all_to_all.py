"""Context parallelism in which ranks trade their parts of the sequence for a share of the heads."""

import math

import torch
import torch.distributed as dist

from ..mappings import all_to_all
from .sequence import positions


class HeadExchange:
    """Differentiable all-to-alls that split [sequence, batch, heads, size] by heads, and back.

    Args:
        group: Neighbours among the context-parallel ranks. Their tokens, put in order, are what
            one rank of `outer` would hold.
        outer: One rank of each such group, or None if `group` has the whole sequence.
        like: A tensor of this rank's tokens.
        cuts: The boundaries of the pieces that were each cut over the ranks, or None for one piece.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        outer: dist.ProcessGroup | None,
        like: torch.Tensor,
        cuts: torch.Tensor | None,
    ) -> None:
        self._group = group
        size = group.size()
        ranks = size if outer is None else size * outer.size()
        first = 0 if outer is None else size * outer.rank()
        by_rank = [
            positions(len(like) * ranks, ranks, first + member, like.device, cuts)
            for member in range(size)
        ]
        self._in_order = torch.cat(by_rank).argsort()
        self._by_rank = self._in_order.argsort()

    def scatter_heads(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """This rank's heads of the group's tokens. The tensors, equal in heads, travel as one."""
        size = self._group.size()
        heads = tensors[0].shape[2]
        joined = torch.cat(tensors, 3) if len(tensors) > 1 else tensors[0]
        # Where KV heads do not divide, the ranks that serve one head's queries each get a copy.
        if (copies := size // math.gcd(heads, size)) > 1:
            joined = joined.repeat_interleave(copies, 2)
        outgoing = joined.unflatten(2, (size, -1)).movedim(2, 0).flatten(0, 1)
        incoming = all_to_all(self._group, outgoing).index_select(0, self._in_order)
        return list(incoming.split([x.shape[3] for x in tensors], 3))

    def gather_heads(self, x: torch.Tensor) -> torch.Tensor:
        """The inverse of `scatter_heads`: all heads of this rank's tokens."""
        incoming = all_to_all(self._group, x.index_select(0, self._by_rank))
        size = self._group.size()
        return incoming.unflatten(0, (size, len(x) // size)).movedim(0, 2).flatten(2, 3)
