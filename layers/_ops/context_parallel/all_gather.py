"""Context parallelism in which every rank gathers the whole sequence's keys and values."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from ..collectives import all_gather, reduce_scatter
from .exchange import KeyValueBlock, KeyValueExchange, zero_gradients
from .sequence import TokenRun, runs_of


class AllGather(KeyValueExchange):
    """All-gathers the keys and values in each pass, so that a layer saves only this rank's.

    Args:
        cuts: The boundaries of the pieces of the sequence that were each split over the ranks.
    """

    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, group: dist.ProcessGroup, cuts: list[int]
    ) -> None:
        super().__init__(k, v)
        self._group = group
        ranks = group.size()
        # For each gathered row, its position in the whole sequence.
        runs = [run for rank in range(ranks) for run in runs_of(cuts, ranks, rank)]
        spans = [torch.arange(run.length, device="cpu") + run.position for run in runs]
        places = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *spans])
        self._positions = places.to(k.device, non_blocking=True)

    def blocks(self, is_backward: bool) -> Iterator[KeyValueBlock]:
        pending = [all_gather(x, self._group, overlap=True) for x in self._own]
        k, v = (self._in_order(pending.pop(0).wait()) for _ in self._own)
        if is_backward:
            self._gradients = zero_gradients((k, v))
        yield KeyValueBlock(k, v, [TokenRun(row=0, position=0, length=len(k))])

    def own_gradients(self) -> Sequence[torch.Tensor]:
        by_rank = (x.index_select(0, self._positions) for x in self._gradients)
        return [reduce_scatter(x, self._group).wait() for x in by_rank]

    def _in_order(self, gathered: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(gathered).index_copy_(0, self._positions, gathered)
