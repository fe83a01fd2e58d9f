"""Finding ranks that enter groups in different orders.

NCCL asks all ranks to launch collectives in one order, also across communicators. Otherwise a job
hangs whenever the two kernels cannot run side by side, or one of them has to connect first.
"""

from collections import defaultdict, deque

from .messages import JobFailed, RankOperation


class LaunchOrder:
    """Each rank's collectives in the order of its host, until all their ranks have reached them."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[RankOperation]] = defaultdict(deque)

    def add(self, rank: int, operation: RankOperation) -> None:
        """Raises `JobFailed` if no order of all collectives agrees with each rank's own."""
        self._queues[rank].append(operation)
        if len(self._queues[rank]) > 1:
            return
        changed = {rank}
        while changed:
            rank = changed.pop()
            if not self._queues[rank]:
                continue
            if self._awaited_by(rank):
                self._refuse_cycle([rank], {rank})
                continue
            for party in self._queues[rank][0].parties:
                self._queues[party].popleft()
                changed.add(party)

    def _awaited_by(self, rank: int) -> list[int]:
        """The ranks of this rank's first collective for which it is not the first."""
        first = self._queues[rank][0]
        queues = ((party, self._queues[party]) for party in first.parties)
        return [party for party, queue in queues if not queue or queue[0].key != first.key]

    def _refuse_cycle(self, path: list[int], seen: set[int]) -> None:
        for other in self._awaited_by(path[-1]):
            if other == path[0]:
                raise JobFailed(self._describe(path))
            if other not in seen and self._queues[other]:
                seen.add(other)
                self._refuse_cycle([*path, other], seen)

    def _describe(self, cycle: list[int]) -> str:
        firsts = ((rank, self._queues[rank][0]) for rank in sorted(cycle))
        lines = [
            f"  Rank {rank} first calls {one.signature} on {one.group}, at {one.source_line}."
            for rank, one in firsts
        ]
        return "\n".join(["Hang: these ranks enter their groups in different orders.", *lines])
