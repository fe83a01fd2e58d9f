"""Copying many boxes between ranks, in one message for each peer and dtype."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel_state._peers import collective_device
from parallel_state._sharding import Box

_Views = dict[tuple[int, torch.dtype], list[torch.Tensor]]  # by peer and by dtype on the wire
_WIDEST = torch.complex128.itemsize  # a bucket holds at least one element


class _Bucket(NamedTuple):
    peer: int
    message: torch.Tensor
    views: list[torch.Tensor]


class BoxExchange:
    """Two ranks must list the boxes that go from one to the other in the same order.

    Args:
        group: None for this process alone.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group: Any = group
        self._rank = 0 if group is None else group.rank()
        self._sends: _Views = defaultdict(list)
        self._receives: _Views = defaultdict(list)

    def send(self, view: torch.Tensor, peer: int, dtype: torch.dtype) -> None:
        self._sends[peer, dtype].append(view)

    def receive(self, view: torch.Tensor, peer: int, dtype: torch.dtype) -> None:
        self._receives[peer, dtype].append(view)

    def run(self) -> None:
        """Returns when all that this rank receives is in place."""
        messages: dict[Any, torch.Tensor] = {}  # replicas all get the same one
        operations = []
        for (peer, dtype), views in self._sends.items():
            if peer != self._rank:
                contents = dtype, *map(_identity, views)
                if contents not in messages:
                    messages[contents], parts = self._buffer_for(views, dtype)
                    _copy(parts, views)
                operations.append(self._operation(dist.isend, messages[contents], peer))
        arrivals = []
        for (peer, dtype), views in self._receives.items():
            if peer == self._rank:
                _copy(views, self._sends[peer, dtype])
            else:
                message, parts = self._buffer_for(views, dtype)
                operations.append(self._operation(dist.irecv, message, peer))
                arrivals.append((views, parts))

        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        for views, parts in arrivals:
            _copy(views, parts)

    def run_in_buckets(self, bucket_bytes: int) -> None:
        """The same, with at most one bucket on its way out and one on its way in.

        In turn `n`, every rank sends to the one `n` further on, so none waits for a later turn.
        """
        for (peer, dtype), views in self._receives.items():
            if peer == self._rank:
                _copy(views, self._sends[peer, dtype])
        if self._group is None:
            return
        count = self._group.size()
        device = collective_device(self._group)
        sends = _by_turn(self._sends, self._rank, count, 1)
        receives = _by_turn(self._receives, self._rank, count, -1)
        # The same two serve all buckets: fresh memory costs more than the copy into it.
        outbox, inbox = (
            torch.empty(min(size, max(bucket_bytes, _WIDEST)), dtype=torch.uint8, device=device)
            for size in self.traffic()
        )
        for turn in sorted((sends.keys() | receives.keys()) - {0}):
            outgoing = _buckets(sends.get(turn, {}), outbox, bucket_bytes)
            incoming = _buckets(receives.get(turn, {}), inbox, bucket_bytes)
            for sent, received in zip_longest(outgoing, incoming):
                self._swap(sent, received)

    def broadcast(
        self, views: list[torch.Tensor], root: int, dtype: torch.dtype, bucket_elements: int
    ) -> None:
        """Copy the root's `views` into those of every other rank, one bucket at a time."""
        for blocks in _in_groups(views, bucket_elements):
            message, parts = self._buffer_for(blocks, dtype)
            if self._rank == root:
                _copy(parts, blocks)
            dist.broadcast(message.view(torch.uint8), group=self._group, group_src=root)
            if self._rank != root:
                _copy(blocks, parts)

    def _swap(self, sent: _Bucket | None, received: _Bucket | None) -> None:
        operations = []
        if sent is not None:
            _copy(_parts(sent.message, sent.views), sent.views)
            operations.append(self._operation(dist.isend, sent.message, sent.peer))
        if received is not None:
            operations.append(self._operation(dist.irecv, received.message, received.peer))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        if received is not None:
            _copy(received.views, _parts(received.message, received.views))

    def traffic(self) -> tuple[int, int]:
        """The bytes that go to other ranks, and those that come from them."""
        sent, received = (
            sum(
                view.numel() * dtype.itemsize
                for (peer, dtype), views in listed.items()
                for view in views
                if peer != self._rank
            )
            for listed in (self._sends, self._receives)
        )
        return sent, received

    def _buffer_for(
        self, views: list[torch.Tensor], dtype: torch.dtype
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A flat one, and its parts in the views' shapes."""
        size = sum(view.numel() for view in views)
        flat = torch.empty(size, dtype=dtype, device=collective_device(self._group))
        return flat, _parts(flat, views)

    def _operation(self, function: Any, message: torch.Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(function, message.view(torch.uint8), group=self._group, group_peer=peer)


def _identity(view: torch.Tensor) -> tuple[Any, ...]:
    """Equal for views that show the same values, which a transpose or a conjugate does not."""
    return view.data_ptr(), view.dtype, view.shape, view.stride(), view.is_conj(), view.is_neg()


def _by_turn(listed: _Views, rank: int, count: int, direction: int) -> dict[int, _Views]:
    turns: dict[int, _Views] = defaultdict(dict)
    for (peer, dtype), views in listed.items():
        turns[direction * (peer - rank) % count][peer, dtype] = views
    return turns


def _buckets(listed: _Views, room: torch.Tensor, bucket_bytes: int) -> Iterator[_Bucket]:
    """Both ends cut alike, since only shapes and the wire's dtypes count."""
    for (peer, dtype), views in listed.items():
        for blocks in _in_groups(views, max(1, bucket_bytes // dtype.itemsize)):
            size = sum(block.numel() for block in blocks) * dtype.itemsize
            yield _Bucket(peer, room[:size].view(dtype), blocks)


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


def _parts(flat: torch.Tensor, views: list[torch.Tensor]) -> list[torch.Tensor]:
    pairs = zip(flat.split([view.numel() for view in views]), views, strict=True)
    return [part.view(view.shape) for part, view in pairs]


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
