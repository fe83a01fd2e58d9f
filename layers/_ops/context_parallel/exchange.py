"""How keys and values reach the queries: by an all-gather, round a ring, or by an all-to-all."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from ..collectives import Exchange, all_gather, exchange, reduce_scatter
from ..mappings import all_to_all
from .sequence import TokenRun, positions, runs_of

# Keys and values that this rank has for the moment, and the positions of their rows.
_Block = tuple[torch.Tensor, torch.Tensor, list[TokenRun]]


class KeyValueExchange:
    """Brings all keys and values to this rank, for one pass. This base class is for one rank."""

    def __init__(self, k: torch.Tensor, v: torch.Tensor) -> None:
        self._own = k, v
        self._gradients: Sequence[torch.Tensor] = ()

    def blocks(self, is_backward: bool) -> Iterator[_Block]:
        """Yield blocks that hold every key once. Every rank must iterate to the end."""
        k, v = self._own
        if is_backward:
            self._gradients = _zero_gradients(self._own)
        yield k, v, [TokenRun(row=0, position=0, length=len(k))]

    def gradients(self) -> Sequence[torch.Tensor]:
        """The buffers to which to add the gradients of the current block's keys and values."""
        return self._gradients

    def own_gradients(self) -> Sequence[torch.Tensor]:
        """The complete gradients of this rank's keys and values, after the last block."""
        return self.gradients()


class AllGather(KeyValueExchange):
    """All-gathers the keys and values in each pass, so that a layer saves only this rank's.

    Args:
        cuts: The boundaries of the pieces of the sequence that were each split over the ranks.
    """

    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup, cuts: list[int]
    ) -> None:
        super().__init__(k, v)
        self._group = group
        ranks = group.size()
        # For each gathered row, its position in the whole sequence.
        runs = [run for rank in range(ranks) for run in runs_of(cuts, ranks, rank)]
        spans = [torch.arange(run.length, device="cpu") + run.position for run in runs]
        places = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *spans])
        self._positions = places.to(k.device, non_blocking=True)

    def blocks(self, is_backward: bool) -> Iterator[_Block]:
        pending = [all_gather(x, self._group, overlap=True) for x in self._own]
        k, v = (self._in_order(pending.pop(0).wait()) for _ in self._own)
        if is_backward:
            self._gradients = _zero_gradients((k, v))
        yield k, v, [TokenRun(row=0, position=0, length=len(k))]

    def own_gradients(self) -> Sequence[torch.Tensor]:
        by_rank = (x.index_select(0, self._positions) for x in self._gradients)
        return [reduce_scatter(x, self._group).wait() for x in by_rank]

    def _in_order(self, gathered: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(gathered).index_copy_(0, self._positions, gathered)


class Ring(KeyValueExchange):
    """Passes keys and values round a ring. The next block travels while this one is used.

    In the backward pass, the sums of their gradients follow them round, and one more hop returns
    each to its owner. The sums travel while the first tile of the next block is computed.

    Args:
        cuts: The boundaries of the pieces of the sequence that were each split over the ranks.
    """

    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup, cuts: list[int]
    ) -> None:
        super().__init__(k, v)
        self._group = group
        self._cuts = cuts
        self._sizes = [k.shape[3], v.shape[3]]  # the two travel side by side, as one message
        self._sums = Exchange(k.new_empty(0))

    def blocks(self, is_backward: bool) -> Iterator[_Block]:
        ranks = self._group.size()
        held = torch.cat(self._own, 3).contiguous()
        if is_backward:
            self._sums = Exchange(_zero_gradients([held])[0])
        for step in range(ranks):
            owner = (self._group.rank() - step) % ranks
            hop = _hop(held, self._group) if step < ranks - 1 else None
            k, v = held.split(self._sizes, 3)
            yield k, v, runs_of(self._cuts, ranks, owner)
            if hop is not None:
                held = hop.wait()
            if is_backward:
                self._sums = _hop(self._sums.wait(), self._group)

    def gradients(self) -> Sequence[torch.Tensor]:
        return self._sums.wait().split(self._sizes, 3)

    def own_gradients(self) -> Sequence[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in self.gradients()]


def _hop(x: torch.Tensor, group: dist.ProcessGroup) -> Exchange:
    """Start to send `x` to the next rank, and to receive the previous rank's."""
    return exchange(x, torch.empty_like(x), group)


def _zero_gradients(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Zeroed gradient buffers in float32 or wider, so that rounding does not grow with ranks."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return [x.new_zeros(x.shape, dtype=wide) for x in tensors]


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
