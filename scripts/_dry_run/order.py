"""Finding ranks that enter groups in different orders.

NCCL asks all ranks to launch collectives in one order, also across communicators. Otherwise a job
hangs whenever the two kernels cannot run side by side, or one of them has to connect first.
"""

from collections import defaultdict, deque

from .messages import RankOperation


class LaunchOrder:
    """Each rank's collectives in the order of its host, until all their ranks have reached them."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[RankOperation]] = defaultdict(deque)

    def add(self, rank: int, operation: RankOperation) -> dict[int, RankOperation]:
        """If no order of all collectives suits each rank's own, returns those that conflict."""
        self._queues[rank].append(operation)
        changed = {rank} if len(self._queues[rank]) == 1 else set()
        while changed:
            rank = changed.pop()
            if not self._queues[rank]:
                continue
            if not self._awaited_by(rank):
                for party in self._queues[rank][0].parties:
                    self._queues[party].popleft()
                    changed.add(party)
            elif cycle := self._cycle_from([rank], {rank}):
                return {one: self._queues[one][0] for one in sorted(cycle)}
        return {}

    def _awaited_by(self, rank: int) -> list[int]:
        """The ranks of this rank's first collective for which it is not the first."""
        first = self._queues[rank][0]
        queues = ((party, self._queues[party]) for party in first.parties)
        return [party for party, queue in queues if not queue or queue[0].key != first.key]

    def _cycle_from(self, path: list[int], seen: set[int]) -> list[int]:
        """A longer `path` of ranks that each wait for the next, and the last for the first."""
        for other in self._awaited_by(path[-1]):
            if other == path[0]:
                return path
            if other not in seen and self._queues[other]:
                seen.add(other)
                if cycle := self._cycle_from([*path, other], seen):
                    return cycle
        return []
