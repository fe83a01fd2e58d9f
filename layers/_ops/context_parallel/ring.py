"""Context parallelism in which keys and values go round a ring, one rank's at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from parallel_state._peers import collective_device

from .exchange import KeyValueBlock, KeyValueExchange, zero_gradients
from .sequence import runs_of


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
        self._sums = _Hop(k.new_empty(0))

    def blocks(self, is_backward: bool) -> Iterator[KeyValueBlock]:
        ranks = self._group.size()
        held = torch.cat(self._own, 3).contiguous()
        if is_backward:
            self._sums = _Hop(zero_gradients([held])[0])
        for step in range(ranks):
            owner = (self._group.rank() - step) % ranks
            hop = _hop(held, self._group) if step < ranks - 1 else None
            k, v = held.split(self._sizes, 3)
            yield KeyValueBlock(k, v, runs_of(self._cuts, ranks, owner))
            if hop is not None:
                held = hop.wait()
            if is_backward:
                self._sums = _hop(self._sums.wait(), self._group)

    def gradients(self) -> Sequence[torch.Tensor]:
        return self._sums.wait().split(self._sizes, 3)

    def own_gradients(self) -> Sequence[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in self.gradients()]


@dataclass
class _Hop:
    """A tensor that is arriving from the previous rank.

    Attributes:
        sent: What goes to the next rank meanwhile. Its memory must not be reused before `wait`.
    """

    received: torch.Tensor
    sent: torch.Tensor | None = None
    works: list[dist.Work] = field(default_factory=list)

    def wait(self) -> torch.Tensor:
        while self.works:
            self.works.pop().wait()
        self.sent = None
        return self.received


def _hop(x: torch.Tensor, group: dist.ProcessGroup) -> _Hop:
    """Start to send `x` to the next rank, and to receive the previous rank's."""
    ranks = group.size()
    following = (group.rank() + 1) % ranks
    previous = (group.rank() - 1) % ranks
    received = torch.empty_like(x)
    if _runs_on_nccl(x, group):
        # NCCL would also exchange an all-to-all's empty parts, and so wait for every rank. All
        # ranks make every hop, as it requires of a group's first batch.
        operations = [
            dist.P2POp(dist.isend, x, group=group, group_peer=following),
            dist.P2POp(dist.irecv, received, group=group, group_peer=previous),
        ]
        return _Hop(received, x, dist.batch_isend_irecv(operations))
    # Gloo runs an all-to-all in the background, and its flight recorder sees it, unlike a send.
    send_rows = [len(x) if rank == following else 0 for rank in range(ranks)]
    receive_rows = [len(x) if rank == previous else 0 for rank in range(ranks)]
    work = dist.all_to_all_single(received, x, receive_rows, send_rows, group, async_op=True)
    return _Hop(received, x, [work])


def _runs_on_nccl(x: torch.Tensor, group: dist.ProcessGroup) -> bool:
    """Whether `group` sends `x` by NCCL. It may use NCCL for CUDA tensors and Gloo for others."""
    return x.is_cuda and collective_device(group).type == "cuda"
