"""Context parallelism in which keys and values go round a ring, one rank's at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from ..collectives import AsyncResult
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
        self._sizes = [k.shape[3], v.shape[3]]  # the two travel side by side, as one message
        self._sums = AsyncResult(k.new_empty(0))

    def visits(self, is_backward: bool) -> Iterator[Visit]:
        ranks = self._group.size()
        held = torch.cat(self._own, 3).contiguous()
        if is_backward:
            self._sums = AsyncResult(zero_gradients([held])[0])
        for step in range(ranks):
            owner = (self._group.rank() - step) % ranks
            hop = _hop(held, self._group) if step < ranks - 1 else None
            k, v = held.split(self._sizes, 3)
            yield Visit(k, v, runs_of(self._cuts, ranks, owner))
            if hop is not None:
                held = hop.wait()
            if is_backward:
                self._sums = _hop(self._arrived_sums(), self._group)

    def gradients(self) -> Sequence[torch.Tensor]:
        return self._arrived_sums().split(self._sizes, 3)

    def own_gradients(self) -> Sequence[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in self.gradients()]

    def _arrived_sums(self) -> torch.Tensor:
        self._sums = AsyncResult(self._sums.wait())  # which lets go of what was sent
        return self._sums.result


def _hop(x: torch.Tensor, group: dist.ProcessGroup) -> AsyncResult:
    """Send `x` to the next rank, and receive the previous rank's.

    It is an all-to-all whose other parts are empty. NCCL runs that as one send and one receive.
    Gloo runs it in the background, and its flight recorder sees it, unlike a send.
    """
    ranks = range(group.size())
    sent = [len(x) if rank == (group.rank() + 1) % len(ranks) else 0 for rank in ranks]
    received = [len(x) if rank == (group.rank() - 1) % len(ranks) else 0 for rank in ranks]
    result = torch.empty_like(x)
    work = dist.all_to_all_single(result, x, received, sent, group, async_op=True)
    return AsyncResult(result, work)
