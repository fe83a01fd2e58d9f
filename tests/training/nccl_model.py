"""Recording a rank's passes and transfers, and replaying all ranks' under NCCL's rules.

A batch starts once the rank's stream reaches it and its previous batch has ended. The n-th send to
a peer pairs with that peer's n-th receive from the sender, and neither ends before both have
started. A batch ends when all its operations have.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


class _RecordedWork:
    def __init__(self, work, events, batch):
        self._work, self._events, self._batch = work, events, batch

    def wait(self):
        self._events.append(("wait", self._batch))
        return self._work.wait()


@contextmanager
def recording_transfers(events):
    """Append ("batch", its operations) and ("wait", a batch's number) to `events`."""
    start_batch = dist.batch_isend_irecv

    def record(operations):
        number = sum(kind == "batch" for kind, _ in events)
        described = [(op.op is dist.isend, op.group_peer, op.tensor.nbytes) for op in operations]
        events.append(("batch", described))
        return [_RecordedWork(work, events, number) for work in start_batch(operations)]

    with mock.patch.object(dist, "batch_isend_irecv", record):
        yield


def replay(events_by_rank, time_to_send=lambda size: 0):
    """When the last rank ends, if each ("compute", time) takes that long. A deadlock fails."""
    started = {}  # the time and the size of each operation
    ranks = [
        _run(rank, events, started, time_to_send) for rank, events in enumerate(events_by_rank)
    ]
    ends = []
    while ranks:
        progress = len(started), len(ends)
        for rank in list(ranks):
            if (end := next(rank)) is not None:
                ends.append(end)
                ranks.remove(rank)
        assert progress != (len(started), len(ends)), "deadlock"
    return max(ends)


def _run(rank, events, started, time_to_send):
    """Yields None while it waits for a peer, and at last the time at which it ends."""
    now = 0
    batch_ends = []
    counts = Counter()
    for kind, value in events:
        if kind == "compute":
            now += value
        elif kind == "wait":
            now = max(now, batch_ends[value])
        elif kind == "batch":
            start = end = max([now, *batch_ends[-1:]])
            pairs = []
            for is_send, peer, size in value:
                counts[is_send, peer] += 1
                started[rank, peer, is_send, counts[is_send, peer]] = start, size
                pairs.append(((peer, rank, not is_send, counts[is_send, peer]), size))
            for other, size in pairs:
                while other not in started:
                    yield None
                peers_start, peers_size = started[other]
                assert peers_size == size
                end = max(end, max(start, peers_start) + time_to_send(size))
            batch_ends.append(end)
    yield max([now, *batch_ends[-1:]])
