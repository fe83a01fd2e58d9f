"""Data-parallel replicas whose steps have different numbers of microbatches.

DDP communicates once a step, and so does FSDP2 while it keeps its units gathered, so to them the
number is of no concern. That leaves FSDP2 when it frees its units, and experts.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parallel_state import AgreementError, ParallelContext, _torch_private
from parallel_state._allow import how_to_allow, is_allowed
from parallel_state._groups import peers_of
from parallel_state._peers import Peers
from parallel_state._sharding import is_expert

from ..._index import ModelIndex
from .schedule import Pass

_COUNTS = "_pipelines_by_microbatches"  # an attribute of a model's first chunk

_COUNT_HAS_CHANGED = (
    "Another replica has changed its number of microbatches, but this one has had only one "
    "Pipeline, so it no longer asked. Whenever one rank makes a new Pipeline, make one on all."
)


def pipeline_counts(chunk: nn.Module) -> Counter[int]:
    """How many pipelines have been made on a model, by their number of microbatches."""
    return vars(_torch_private.unwrapped(chunk)).setdefault(_COUNTS, Counter())


def require_one_count_in_replica(context: ParallelContext, microbatches: int) -> None:
    """Refuse different numbers of microbatches within this replica. No other takes part."""
    groups = [group for role in ("tp_cp", "pp") for group in peers_of(context, role).groups()]
    replica = Peers(rank=context.rank, groups=lambda: groups)
    if not replica.all_equal(str(microbatches)):
        ranks, counts = zip(*replica.all_gather((dist.get_rank(), microbatches)), strict=True)
        raise AgreementError(
            f"Ranks {list(ranks)} have {list(counts)} microbatches, but they are parts of one "
            "replica. Give each of them all of that replica's inputs."
        )


def do_experts_span_replicas(context: ParallelContext) -> bool:
    return not set(context.members("etp_ep")) <= set(context.members("tp_cp"))


def require_one_count_for_experts(index: ModelIndex, microbatches: int, call: str) -> None:
    """Refuse different numbers of microbatches on ranks that share experts. All ranks call this."""
    context = index.context
    if context is None or not do_experts_span_replicas(context):
        return
    has_experts = any(is_expert(entry.spec) for entry in index.parameters)
    with index.peers().agreeing(call):
        by_rank = index.peers("etp_ep").all_gather((microbatches, has_experts))
        counts, holders = zip(*by_rank, strict=True)
        if any(holders) and len(set(counts)) > 1 and not is_allowed("settings"):
            raise AgreementError(
                f"Ranks {list(context.members('etp_ep'))} have {list(counts)} microbatches, but "
                "they send tokens to each other's experts in every pass. Give them the same "
                f"number, if need be with microbatches of padding. {how_to_allow('settings')}"
            )


class IdlePasses:
    """Repeats FSDP2's collectives on a replica that has fewer microbatches than others.

    The first all-gather of a call tells each rank the others' counts. After its own last
    microbatch, a rank repeats that one's all-gathers, and its reductions with zeros. It runs no
    layer, so no statistics or random state move. HSDP's instances gather apart, so they all-reduce
    only in their last pass.

    Reading the counts makes the host wait for that first all-gather, by then with a whole forward
    pass queued behind it. A model's only pipeline is spared even that, once the counts were equal.
    """

    def __init__(self, chunk: nn.Module, microbatches: int) -> None:
        self._chunk = chunk
        self._count = microbatches
        self._counts_seen: set[int] = set()
        self._groups: list[Any] = []
        self._collectives: list[Callable[[], None]] = []  # of the latest microbatch
        self._has_gathered = False
        self._counts: torch.Tensor | None = None  # each rank's bits, on their way to the host
        self._arrival: torch.Event | None = None

    @contextmanager
    def call(self, units: list[Any], *, trains: bool) -> Iterator[None]:
        """Surround this rank's own passes through the FSDP2 `units`, then run the idle passes."""
        self._groups = _torch_private.groups_with_headers(units)
        self._has_gathered = False
        self._counts = self._arrival = None
        try:
            for group in self._groups:
                group.begin_call(self, self._count)
            yield
            collectives = list(self._collectives)
            for left in reversed(range(self._count_idle_passes())):
                self._all_reduce_if(left == 0)
                for collective in collectives:
                    collective()
                for unit in units if trains else ():
                    _torch_private.end_backward_pass(unit)
        finally:
            for group in self._groups:
                group.observer = None
            self._all_reduce_if(True)
            self._groups = []

    def before(self, own: Pass) -> None:
        if own.is_forward:
            self._collectives.clear()
        elif self._groups:
            is_last = own.microbatch == self._count - 1
            self._all_reduce_if(is_last and self._count_idle_passes() == 0)

    def launched(self, repeat: Callable[[], None]) -> None:
        """Record how to `repeat` a collective that an FSDP2 unit has started."""
        self._collectives.append(repeat)

    def gathered(self, counts: torch.Tensor) -> None:
        """Take each rank's count from a unit's all-gather: rows of bits, with the lowest first."""
        if self._has_gathered:
            return
        self._has_gathered = True
        is_steady = len(self._counts_seen) == 1 and pipeline_counts(self._chunk).total() == 1
        if is_steady and not counts.is_cpu:
            _torch_private.assert_on_device((counts == counts[0]).all(), _COUNT_HAS_CHANGED)
            return
        self._counts = counts.long().to("cpu", non_blocking=True)
        if not counts.is_cpu:
            self._arrival = torch.accelerator.current_stream(counts.device).record_event()

    def _count_idle_passes(self) -> int:
        """How many more microbatches than this rank the busiest replica has in this call."""
        if self._counts is None:
            return 0
        if self._arrival is not None:
            self._arrival.synchronize()
            self._arrival = None
        counts = (self._counts << torch.arange(self._counts.shape[1], device="cpu")).sum(1).tolist()
        self._counts_seen.update(counts)
        return max(counts) - self._count

    def _all_reduce_if(self, is_last: bool) -> None:
        for group in self._groups:
            group.all_reduce_grads = is_last
