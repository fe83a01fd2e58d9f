"""Several ranks as one: their collectives, and steps that they finish or fail together."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._checks import name_ranks
from .._errors import AgreementError, ArgumentError, DamagedError, ParallelStateError, StorageError
from .._simulation import IS_SIMULATED
from .._topology import Options
from .collectives import (
    all_gather_json,
    all_reduce_anywhere,
    as_bytes,
    from_json_bytes,
    gather_json,
)
from .context import ParallelContext
from .participants import Participants

# An error crosses to other ranks as its place in this list, which has subclasses first.
_ERROR_TYPES = (StorageError, DamagedError, ArgumentError, AgreementError, ParallelStateError)
_DEFAULT_TIMEOUT = Options().timeout

Outcome = dict[str, Any]  # a "value", or an "error" and its "type"


class Ranks(ABC):
    """Every one of them makes each call. Values are JSON.

    Attributes:
        members: Their global ranks. All other ranks here are places in this list.
    """

    def __init__(self, members: Sequence[int], rank: int, timeout: timedelta) -> None:
        self.members = members
        self.rank = rank
        self.count = len(members)
        self.timeout = timeout

    def name(self, ranks: list[int]) -> str:
        """Those ranks, as torch and the launcher number them: `ranks 0-2`."""
        return name_ranks([self.members[rank] for rank in ranks])

    def run_together(
        self,
        work: Callable[[], Any],
        decide: Callable[[list[Any]], Any] = lambda _: None,
        always: Callable[[], None] = lambda: None,
    ) -> Any:
        """Run `work` on every rank, and `decide` on rank 0 with their results. All get its answer.

        If either function raises anywhere, every rank raises. Only rank 0 handles all ranks'
        results, so the total cost is linear. Whatever happens, it calls `always` before it answers.
        """
        try:
            if self.count == 1:
                return decide([work()])
            outcome, cause = _attempt(work)
            outcomes = self._collect(outcome)
            if outcomes is not None:
                if any("error" in theirs for theirs in outcomes):
                    outcome = self._first_failure(outcomes)
                else:
                    outcome, cause = _attempt(lambda: decide([one["value"] for one in outcomes]))
        finally:
            always()
        outcome = self._announce(outcome)
        if "value" in outcome:
            return outcome["value"]
        if isinstance(cause, ParallelStateError):  # it would only say the same again
            cause = None
        raise _ERROR_TYPES[outcome["type"]](outcome["error"]) from cause

    @abstractmethod
    def _collect(self, outcome: Outcome) -> list[Outcome] | None:
        """Every rank's on rank 0, and None on the others."""

    @abstractmethod
    def _announce(self, outcome: Outcome) -> Outcome:
        """Rank 0's."""

    def _first_failure(self, outcomes: list[Outcome]) -> Outcome:
        first = next(outcome for outcome in outcomes if "error" in outcome)
        alike = [rank for rank, outcome in enumerate(outcomes) if outcome == first]
        if len(alike) == self.count:
            return first
        return {**first, "error": f"{first['error']} (Seen on {self.name(alike)}.)"}


class _CollectiveRanks(Ranks):
    """Their collectives run over each of some groups in turn."""

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        gathered = [(self.rank, value)]
        for group in self._groups():
            gathered = _flattened(all_gather_json(gathered, group))
        return _in_rank_order(gathered)

    def gather(self, value: Any) -> list[Any] | None:
        """Every rank's `value` on rank 0, and None on the others."""
        gathered = [(self.rank, value)]
        for group in self._groups():
            parts = gather_json(gathered, group)
            if parts is None:  # only the stages' first ranks go on, and they share a pipeline
                return None
            gathered = _flattened(parts)
        return _in_rank_order(gathered)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's `value`. The others send zeros, so a sum delivers it."""
        text = json.dumps(value).encode() if self.rank == 0 else b""
        length = int(self.all_reduce(torch.tensor(len(text), device="cpu")))
        return from_json_bytes(self.all_reduce(as_bytes(text.ljust(length, b"\0"))))

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """`tensor` reduced over all ranks. May overwrite it."""
        for group in self._groups():
            tensor = all_reduce_anywhere(tensor, op, group)
        return tensor

    def any(self, is_true: bool) -> bool:
        """Whether it is true on any rank."""
        return bool(self.all_reduce(torch.tensor(int(is_true), device="cpu")))

    def _collect(self, outcome: Outcome) -> list[Outcome] | None:
        # In a dry run each rank decides for itself, as those that would pass it on may not exist.
        return self.all_gather(outcome) if IS_SIMULATED else self.gather(outcome)

    def _announce(self, outcome: Outcome) -> Outcome:
        return outcome if IS_SIMULATED else self.broadcast(outcome)

    @abstractmethod
    def _groups(self) -> list[dist.ProcessGroup]:
        """Those that have other ranks than this one."""


class GroupRanks(_CollectiveRanks):
    """The members of any `group`; with None, this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self._participants = Participants.of(group)
        if group is None:
            super().__init__([0], 0, _DEFAULT_TIMEOUT)
        else:
            members = list(self._participants.ranks)
            super().__init__(members, group.rank(), self._participants.timeout)

    def participants(self) -> Participants:
        return self._participants

    def _groups(self) -> list[dist.ProcessGroup]:
        return [] if self.group is None or self.count == 1 else [self.group]


class ContextRanks(_CollectiveRanks):
    """The ranks of `context`, in the layout's order; with None, this process alone.

    A collective runs over the stage and then over the pipeline, so that no group of all ranks is
    needed.
    """

    def __init__(self, context: ParallelContext | None) -> None:
        self.context = context
        if context is None:
            super().__init__([0], 0, _DEFAULT_TIMEOUT)
        else:
            super().__init__(context._table.members, context.rank, context._communicators.timeout)

    def participants(self, group: str | None = None) -> Participants:
        """All of them, or those of this rank's `group`, for a call that each must make."""
        context = self.context
        if context is None or not context._communicators.by_role:  # asking for a group says why
            return Participants()
        return context._participants(group)

    @contextmanager
    def settling_meeting(
        self, purpose: str, settings: Mapping[str, object] | None = None
    ) -> Iterator[None]:
        """A `Participants.meeting` of all, at which they also raise what the audit has found."""
        channel = None if self.context is None else self.context._audit_channel()
        settling = nullcontext() if channel is None else channel.meeting()
        with settling, self.participants().meeting(purpose, settings):
            yield

    def sum_in_stage(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` summed over the ranks of this pipeline stage. May overwrite it."""
        for group in self._groups(["tp_dp_cp"]):
            tensor = all_reduce_anywhere(tensor, dist.ReduceOp.SUM, group)
        return tensor

    def _groups(self, names: Sequence[str] = ("tp_dp_cp", "pp")) -> list[dist.ProcessGroup]:
        context = self.context
        if context is None:
            return []
        return [context.group(name) for name in names if len(context._members[name]) > 1]


def ranks_that_differ(values: list[Any]) -> list[int]:
    """Of all ranks' `values`, the ranks that do not have rank 0's."""
    return [rank for rank, value in enumerate(values) if value != values[0]]


def failure_of(error: Exception) -> Outcome:
    if not isinstance(error, ParallelStateError):
        error = ParallelStateError(f"{type(error).__name__}: {error}")
    place = next(place for place, kind in enumerate(_ERROR_TYPES) if isinstance(error, kind))
    return {"error": str(error), "type": place}


def _attempt(function: Callable[[], Any]) -> tuple[Outcome, Exception | None]:
    try:
        return {"value": function()}, None
    except Exception as error:  # whatever it is, the other ranks must not wait for this one
        return failure_of(error), error


def _flattened(parts: list[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(parts))


def _in_rank_order(pairs: list[tuple[int, Any]]) -> list[Any]:
    by_rank = dict(pairs)
    return [by_rank[rank] for rank in sorted(by_rank)]
