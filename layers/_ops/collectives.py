"""Collectives along the first dimension, which can overlap with computation."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, _torch_private
from parallel_state._peers import collective_device
from parallel_state._waits import waiting


@dataclass
class AsyncResult:
    """A collective's result, which must not be read before `wait`."""

    result: torch.Tensor
    work: dist.Work | None = None

    def wait(self) -> torch.Tensor:
        if self.work is not None:
            with waiting("wait"):
                self.work.wait()
        return self.result


@dataclass
class Exchange:
    """A tensor that is arriving from another rank.

    Attributes:
        sent: What this rank sends meanwhile. Its memory must not be reused before `wait`.
    """

    received: torch.Tensor
    sent: torch.Tensor | None = None
    works: list[dist.Work] = field(default_factory=list)

    def wait(self) -> torch.Tensor:
        with waiting("send and recv"):
            while self.works:
                self.works.pop().wait()
        self.sent = None
        return self.received


def exchange(x: torch.Tensor, received: torch.Tensor, group: dist.ProcessGroup) -> Exchange:
    """Start to send `x` to the next rank, and to receive from the previous one.

    Every rank of the group calls it, with contiguous tensors of one shape.
    """
    ranks, rank = group.size(), group.rank()
    target, source = (rank + 1) % ranks, (rank - 1) % ranks
    sent, arriving = _as_sent(x), _as_sent(received)
    if _runs_on_nccl(x, group):
        # NCCL would also exchange an all-to-all's empty parts, and so wait for every rank.
        operations = [
            dist.P2POp(dist.isend, sent, group=group, group_peer=target),
            dist.P2POp(dist.irecv, arriving, group=group, group_peer=source),
        ]
        return Exchange(received, x, dist.batch_isend_irecv(operations))
    # Gloo runs an all-to-all in the background, and its flight recorder sees it, unlike a send.
    send_rows = [len(x) if peer == target else 0 for peer in range(ranks)]
    receive_rows = [len(x) if peer == source else 0 for peer in range(ranks)]
    work = dist.all_to_all_single(arriving, sent, receive_rows, send_rows, group, async_op=True)
    return Exchange(received, x, [work])


def all_to_all_with(
    peers: range, x: torch.Tensor, received: torch.Tensor, group: dist.ProcessGroup
) -> AsyncResult:
    """Start to send an equal part of `x` to each of `peers`, and to receive one from each.

    Every rank of the group calls it, with contiguous tensors, and is among its own peers' peers.
    On NCCL it is a batch of sends, which takes the host far less time than `batch_isend_irecv`.
    """
    rows = [x.shape[0] // len(peers) if rank in peers else 0 for rank in range(group.size())]
    work = dist.all_to_all_single(_as_sent(received), _as_sent(x), rows, rows, group, async_op=True)
    return AsyncResult(received, work)


def all_gather_from(
    peers: range, x: torch.Tensor, received: torch.Tensor, group: dist.ProcessGroup
) -> AsyncResult:
    """As `all_to_all_with`, but each of `peers` is sent the whole matrix `x`."""
    if not _runs_on_nccl(x, group):  # Gloo takes no list of unequal parts
        return all_to_all_with(peers, x.repeat(len(peers), 1), received, group)
    sent = _as_sent(x)
    nothing = sent[:0]
    parts = iter(_as_sent(received).split(x.shape[0]))
    inputs = [sent if rank in peers else nothing for rank in range(group.size())]
    outputs = [next(parts) if rank in peers else nothing for rank in range(group.size())]
    return AsyncResult(received, dist.all_to_all(outputs, inputs, group, async_op=True))


def all_reduce_(x: torch.Tensor, group: dist.ProcessGroup, overlap: bool = False) -> AsyncResult:
    """Sum the contiguous `x` over the ranks, in place."""
    with waiting("all_reduce", group):
        if _in_background(overlap):
            return AsyncResult(x, dist.all_reduce(x, group=group, async_op=True))
        dist.all_reduce(x, group=group)
    return AsyncResult(x)


def all_gather(x: torch.Tensor, group: dist.ProcessGroup, overlap: bool = False) -> AsyncResult:
    """Concatenate the ranks' tensors along the first dimension."""
    wire = _as_sent(x).contiguous()
    whole = wire.new_empty(x.shape[0] * group.size(), *x.shape[1:])
    with waiting("all_gather", group):
        work = _torch_private.all_gather(whole, wire, group, async_op=_in_background(overlap))
    return AsyncResult(whole if whole.dtype == x.dtype else whole.view(x.dtype), work)


def reduce_scatter(x: torch.Tensor, group: dist.ProcessGroup, overlap: bool = False) -> AsyncResult:
    """Sum `x` over the ranks, and keep this rank's part of the first dimension."""
    part = x.new_empty(part_size(x, 0, group.size()), *x.shape[1:])
    x = x.contiguous()
    with waiting("reduce_scatter", group):
        work = _torch_private.reduce_scatter(part, x, group, async_op=_in_background(overlap))
    return AsyncResult(part, work)


def own_part(x: torch.Tensor, group: dist.ProcessGroup, dim: int = 0) -> torch.Tensor:
    """A copy of this rank's part of `x`, so that the whole can be freed."""
    size = part_size(x, dim, group.size())
    return x.narrow(dim, group.rank() * size, size).clone(memory_format=torch.contiguous_format)


def part_size(x: torch.Tensor, dim: int, ranks: int) -> int:
    if x.shape[dim] % ranks:
        raise ArgumentError(
            f"Dimension {dim} of a tensor of shape {tuple(x.shape)} cannot be split evenly among "
            f"{ranks} ranks. Pad it to a multiple of {ranks}."
        )
    return x.shape[dim] // ranks


def _as_sent(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.uint8) if x.dtype.itemsize == 1 else x  # Gloo has no FP8 types


def _in_background(overlap: bool) -> bool:
    return overlap and not torch.compiler.is_compiling()  # the compiler places the waits itself


def _runs_on_nccl(x: torch.Tensor, group: dist.ProcessGroup) -> bool:
    """Whether `group` sends `x` by NCCL. It may use NCCL for CUDA tensors and Gloo for others."""
    return x.is_cuda and collective_device(group).type == "cuda"
