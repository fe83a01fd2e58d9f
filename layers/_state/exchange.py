"""Copying many boxes between ranks, in one message for each peer and dtype."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist

from parallel_state._runtime import collective_device
from parallel_state._sharding import Box

_Views = dict[tuple[int, torch.dtype], list[torch.Tensor]]  # by peer and by dtype on the wire


class Exchange:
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
                contents = dtype, *((view.data_ptr(), view.shape) for view in views)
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
        count = 1 if self._group is None else self._group.size()
        for (peer, dtype), views in self._receives.items():
            if peer == self._rank:
                _copy(views, self._sends[peer, dtype])
        sends = _by_turn(self._sends, self._rank, count, 1)
        receives = _by_turn(self._receives, self._rank, count, -1)
        for turn in sorted((sends.keys() | receives.keys()) - {0}):
            both = (_buckets(views.get(turn, {}), bucket_bytes) for views in (sends, receives))
            for outgoing, incoming in zip_longest(*both):
                bucket = Exchange(self._group)
                bucket._sends = outgoing or {}
                bucket._receives = incoming or {}
                bucket.run()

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
        sizes = [view.numel() for view in views]
        flat = torch.empty(sum(sizes), dtype=dtype, device=collective_device(self._group))
        pairs = zip(flat.split(sizes), views, strict=True)
        return flat, [part.view(view.shape) for part, view in pairs]

    def _operation(self, function: Any, message: torch.Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(function, message.view(torch.uint8), group=self._group, group_peer=peer)


def _by_turn(listed: _Views, rank: int, count: int, direction: int) -> dict[int, _Views]:
    turns: dict[int, _Views] = defaultdict(dict)
    for (peer, dtype), views in listed.items():
        turns[direction * (peer - rank) % count][peer, dtype] = views
    return turns


def _buckets(listed: _Views, bucket_bytes: int) -> Iterator[_Views]:
    """Both ends cut alike, since only shapes and the wire's dtypes count."""
    bucket: _Views = defaultdict(list)
    size = 0
    for (peer, dtype), views in listed.items():
        for view in views:
            for block in Box.covering(view.shape).blocks(bucket_bytes // dtype.itemsize):
                if bucket and size + block.numel * dtype.itemsize > bucket_bytes:
                    yield bucket
                    bucket = defaultdict(list)
                    size = 0
                bucket[peer, dtype].append(block.of(view))
                size += block.numel * dtype.itemsize
    if bucket:
        yield bucket


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
