"""Context parallelism in which keys and values go round a ring, one rank's at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from .exchange import Exchange, Visit, zero_gradients
from .sequence import runs_of


class Ring(Exchange):
    """The next visit's keys travel while this one's are used.

    In the backward pass, the sums of their gradients follow them round, and one more hop takes each
    home. They travel while the first tile of the next visit is computed.

    Args:
        cuts: The boundaries of the pieces that were each cut over the ranks.
    """

    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup, cuts: list[int]
    ) -> None:
        super().__init__(k, v)
        self._group = group
        self._cuts = cuts
        self._arriving: _Hop | None = None

    def visits(self, is_backward: bool) -> Iterator[Visit]:
        ranks = self._group.size()
        held: Sequence[torch.Tensor] = self._own
        if is_backward:
            self._gradients = zero_gradients(held)
        for step in range(ranks):
            owner = (self._group.rank() - step) % ranks
            runs = runs_of(self._cuts, ranks, owner)
            hop = _Hop(held, self._group) if step < ranks - 1 else None
            yield Visit(held[0], held[1], runs)
            if hop is not None:
                held = hop.wait()
            if is_backward:
                self._arriving = _Hop(self.gradients(), self._group)

    def gradients(self) -> Sequence[torch.Tensor]:
        if self._arriving is not None:
            self._gradients = self._arriving.wait()
            self._arriving = None
        return self._gradients


class _Hop:
    """Tensors on their way to the next rank, and those of the previous rank on theirs."""

    def __init__(self, tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
        following = (group.rank() + 1) % group.size()
        previous = (group.rank() - 1) % group.size()
        self._sent = [x.contiguous() for x in tensors]
        self._received = [torch.empty_like(x) for x in self._sent]
        receives = [
            dist.P2POp(dist.irecv, x, group=group, group_peer=previous) for x in self._received
        ]
        sends = [dist.P2POp(dist.isend, x, group=group, group_peer=following) for x in self._sent]
        self._works = dist.batch_isend_irecv([*receives, *sends])

    def wait(self) -> list[torch.Tensor]:
        while self._works:
            self._works.pop().wait()
        self._sent.clear()
        return self._received
