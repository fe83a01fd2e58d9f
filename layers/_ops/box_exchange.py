"""Copying many boxes between ranks, packed into few messages."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import zip_longest

import torch
import torch.distributed as dist

from parallel_state._peers import collective_device
from parallel_state._sharding import Box
from parallel_state._waits import waiting

_Views = dict[torch.dtype, list[torch.Tensor]]  # by their dtype on the wire
_Message = tuple[int, torch.dtype, list[torch.Tensor]]  # a peer, a dtype, and the views in it
_WIDEST = torch.complex128.itemsize  # a bucket holds at least one element


class BoxExchange:
    """Collects the views that this rank sends and receives, and then copies them all.

    Two ranks must list the views that go from one to the other in the same order.

    Args:
        group: None for this process alone.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._rank = 0 if group is None else group.rank()
        self._device = None if group is None else collective_device(group)
        self._sends: dict[int, _Views] = defaultdict(dict)  # by peer
        self._receives: dict[int, _Views] = defaultdict(dict)

    def send(self, view: torch.Tensor, peer: int, dtype: torch.dtype) -> None:
        self._sends[peer].setdefault(dtype, []).append(view)

    def receive(self, view: torch.Tensor, peer: int, dtype: torch.dtype) -> None:
        self._receives[peer].setdefault(dtype, []).append(view)

    def run(self, bucket_bytes: int | None = None) -> None:
        """Copy the views, and return when all that this rank receives is in place.

        Args:
            bucket_bytes: The most that is on its way out at one time, and the most on its way in.
                With None, all travels in one batch, of a message for each peer and dtype.
        """
        for dtype, views in self._receives[self._rank].items():
            _copy(views, self._sends[self._rank][dtype])
        if self._group is None:
            return
        if bucket_bytes is None:
            self._run_batch(self._remote(self._sends), self._remote(self._receives))
            return
        # Two buffers serve all buckets: fresh memory costs more than the copy into it.
        most = max(bucket_bytes, _WIDEST)
        outbox, inbox = (self._allocate(min(size, most)) for size in self.traffic())
        size = self._group.size()
        # In turn `n`, every rank sends to the one `n` further on, so none waits for a later turn.
        for turn in range(1, size):
            outgoing = _buckets(self._sends, (self._rank + turn) % size, bucket_bytes)
            incoming = _buckets(self._receives, (self._rank - turn) % size, bucket_bytes)
            for sent, received in zip_longest(outgoing, incoming):
                self._run_batch(filter(None, [sent]), filter(None, [received]), outbox, inbox)

    def broadcast(
        self, views: list[torch.Tensor], root: int, dtype: torch.dtype, bucket_elements: int
    ) -> None:
        """Copy the root's `views` into those of every other rank, one bucket at a time."""
        for blocks in _in_groups(views, bucket_elements):
            message, parts = self._buffer_for(blocks, dtype)
            if self._rank == root:
                _copy(parts, blocks)
            with waiting("broadcast", self._group):
                dist.broadcast(message, group=self._group, group_src=root)
            if self._rank != root:
                _copy(blocks, parts)

    def traffic(self) -> tuple[int, int]:
        """The bytes that go to other ranks, and those that come from them."""
        sent, received = (
            sum(_bytes_on_wire(views, dtype) for _, dtype, views in self._remote(by_peer))
            for by_peer in (self._sends, self._receives)
        )
        return sent, received

    def _run_batch(
        self,
        sends: Iterable[_Message],
        receives: Iterable[_Message],
        outbox: torch.Tensor | None = None,
        inbox: torch.Tensor | None = None,
    ) -> None:
        """Pack, make one `batch_isend_irecv`, and unpack. A given buffer serves one message."""
        packed: dict[Hashable, torch.Tensor] = {}  # replicas all get the same message
        operations = []
        for peer, dtype, views in sends:
            contents = dtype, *map(_identity, views)
            if contents not in packed:
                packed[contents], parts = self._buffer_for(views, dtype, outbox)
                _copy(parts, views)
            message = packed[contents]
            operations.append(dist.P2POp(dist.isend, message, group=self._group, group_peer=peer))
        arrivals = []
        for peer, dtype, views in receives:
            message, parts = self._buffer_for(views, dtype, inbox)
            operations.append(dist.P2POp(dist.irecv, message, group=self._group, group_peer=peer))
            arrivals.append((views, parts))

        if operations:
            with waiting("send and recv", self._group):
                for work in dist.batch_isend_irecv(operations):
                    work.wait()
        for views, parts in arrivals:
            _copy(views, parts)

    def _remote(self, by_peer: dict[int, _Views]) -> Iterator[_Message]:
        """One message for each other rank and dtype."""
        for peer, by_dtype in by_peer.items():
            if peer != self._rank:
                yield from ((peer, dtype, views) for dtype, views in by_dtype.items())

    def _buffer_for(
        self, views: list[torch.Tensor], dtype: torch.dtype, reused: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The bytes of a message, and their parts in the shapes of `views`."""
        size = _bytes_on_wire(views, dtype)
        message = self._allocate(size) if reused is None else reused[:size]
        parts = message.view(dtype).split([view.numel() for view in views])
        return message, [part.view(view.shape) for part, view in zip(parts, views, strict=True)]

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _identity(view: torch.Tensor) -> Hashable:
    """A key that is equal for views of the same values, unlike for a transpose or a conjugate."""
    return view.data_ptr(), view.dtype, view.shape, view.stride(), view.is_conj(), view.is_neg()


def _bytes_on_wire(views: list[torch.Tensor], dtype: torch.dtype) -> int:
    return sum(view.numel() for view in views) * dtype.itemsize


def _buckets(by_peer: dict[int, _Views], peer: int, bucket_bytes: int) -> Iterator[_Message]:
    """Cut one peer's views into messages. Both ends cut alike, by shapes and the wire's dtypes."""
    for dtype, views in by_peer.get(peer, {}).items():
        for blocks in _in_groups(views, max(1, bucket_bytes // dtype.itemsize)):
            yield peer, dtype, blocks


def _in_groups(views: list[torch.Tensor], limit: int) -> Iterator[list[torch.Tensor]]:
    """Blocks of the views, with at most `limit` elements in each group."""
    group: list[torch.Tensor] = []
    size = 0
    for view in views:
        for block in Box.covering(view.shape).blocks(limit):
            if size + block.numel > limit:
                yield group
                group = []
                size = 0
            group.append(block.of(view))
            size += block.numel
    if size:
        yield group


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
