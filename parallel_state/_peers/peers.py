"""`Peers`: a set of ranks that agree, gather, and finish or fail together."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from .. import _torch_private
from .._encoding import as_bytes, from_json_bytes
from .._errors import AgreementError
from .._simulation import IS_SIMULATED
from .._topology import Options
from .._validation import name_ranks
from .._waits import waiting
from . import collectives, step_calls
from .call_log import world_log
from .mismatch_report import Variant, differences
from .outcome import Outcome, attempt
from .roll_call import Proposal, RollCall
from .store_transport import StoreTransport

_T = TypeVar("_T")
_R = TypeVar("_R")
_DEFAULT_TIMEOUT = Options().timeout

Settings = Mapping[str, object]  # by name; values are compared as text


def _no_answer(_results: object) -> Any:
    return None


@dataclass(frozen=True)
class Peers:
    """A set of ranks, each of which makes every call. With the defaults, this process alone.

    Values travel as JSON, so a tuple arrives as a list, and a dict's keys as strings.

    Attributes:
        members: Their global ranks, in the order of their group or layout.
        rank: This process's place among the members.
        scope: A name that no other set of ranks has in the store. With none, there are no roll
            calls, and step calls are not counted.
        timeout: How long they wait for each other.
        groups: Returns the process groups over which a collective runs, one after the other. It is
            asked each time, since a context's groups may be rebuilt.
    """

    members: Collection[int] = (0,)
    rank: int = 0
    scope: str = ""
    timeout: timedelta = _DEFAULT_TIMEOUT
    groups: Callable[[], Sequence[dist.ProcessGroup]] = tuple

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Peers:
        """The members of any group, or with None this process. It is cheap enough for each step."""
        if group is None:
            return cls()
        groups = [group] if group.size() > 1 else []
        if torch.compiler.is_compiling():
            return cls(range(group.size()), group.rank(), groups=lambda: groups)
        members = _torch_private.members_of(group)
        timeout = _torch_private.timeout_of(group)
        return cls(members, group.rank(), f"group {group.group_name}", timeout, lambda: groups)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_alone(self) -> bool:
        """Whether this rank can expect no other in the store."""
        if self.size <= 1 or not self.scope or not dist.is_initialized():
            return True
        return IS_SIMULATED or dist.get_backend() == "fake"  # the others may not exist

    def name(self, places: Collection[int]) -> str:
        """Name some members by their global ranks: `ranks 0-2`."""
        members = list(self.members)
        return name_ranks([members[place] for place in places])

    # Through the store, which can tell who is missing.

    def agree(
        self,
        call: str,
        settings: Settings | None = None,
        *,
        failure: Exception | None = None,
        timeout: timedelta | None = None,
        needs_store: bool = False,
    ) -> None:
        """Hold a roll call: wait until all have made `call` with equal settings, or raise on all.

        A dry run skips roll calls. Settings that it must still compare go through `all_gather` and
        `require_equal` instead.

        Args:
            failure: Why this rank cannot go on. It raises that, and the others are told.
            timeout: A `timeout_minutes` that the user gave for this call.
            needs_store: Fail if the store is lost. Otherwise ranks that have outlived rank 0 and
                its store skip the roll call, which is safe where collectives follow it.
        """
        if self.is_alone:
            if failure is not None:
                raise failure
            return
        roll_call = RollCall(world_log(), self.members, self.scope, call, is_routine=True)
        if timeout is not None:
            roll_call.timeout_argument = "timeout_minutes"
        proposal = Proposal({"the call": call, **_as_text(settings or {})}, failure=failure)
        try:
            with waiting("roll call"):
                roll_call.hold(proposal, timeout or self.timeout)
        except AgreementError as error:
            has_lost_store = isinstance(error.__cause__, dist.DistError)
            if needs_store or 0 in self.members or not has_lost_store:
                raise

    @contextmanager
    def agreeing(self, call: str, settings: Settings | None = None) -> Iterator[None]:
        """`agree` after the block, which holds this rank's own checks and may add to `settings`."""
        try:
            yield
        except Exception as failure:
            self.agree(call, settings, failure=failure)
            raise
        self.agree(call, settings)

    def step_call(self, call: str, *, agree_first: bool = False) -> AbstractContextManager[None]:
        """Surround a call of every step. It is counted, and sends nothing unless it is overdue.

        Args:
            agree_first: Hold a roll call before the first such call.
        """
        if torch.compiler.is_compiling() or self.is_alone:
            return nullcontext()
        log = world_log()
        if agree_first and log.count(self.scope, call) == 0:
            self.agree(call)
        counted = log.begin(call, self.members, self.scope, kind=call)
        return step_calls.monitored(log, counted, self.timeout, may_be_abandoned=agree_first)

    # Through collectives.

    def all_reduce(
        self, tensor: torch.Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM
    ) -> torch.Tensor:
        """`tensor` reduced over all members. It may be overwritten, and be on any device."""
        for group in self.groups():
            tensor = collectives.all_reduce(tensor, op, group)
        return tensor

    def any(self, is_true: bool) -> bool:
        """Whether it is true on any member."""
        return bool(self.all_reduce(torch.tensor(int(is_true), device="cpu")))

    def all_equal(self, text: str) -> bool:
        """Whether every member has the same `text`. Only a digest is sent."""
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "big")
        extremes = torch.tensor([digest, -digest], device="cpu")
        highest, negated_lowest = self.all_reduce(extremes, dist.ReduceOp.MAX).tolist()
        return highest == -negated_lowest

    def all_gather(self, value: _T) -> list[_T]:
        """Every member's `value`."""
        return cast(list[_T], self._gather(value, collectives.all_gather_text))

    def gather(self, value: _T) -> list[_T] | None:
        """Every member's `value` on the first member, and None on the others."""
        return self._gather(value, collectives.gather_text)

    def broadcast(self, value: _T) -> _T:
        """The first member's `value`. The others send zeros, so a sum delivers it."""
        text = json.dumps(value).encode() if self.rank == 0 else b""
        length = int(self.all_reduce(torch.tensor(len(text), device="cpu")))
        return from_json_bytes(self.all_reduce(as_bytes(text.ljust(length, b"\0"))))

    def require_equal(self, call: str, gathered: Sequence[Settings], advice: str) -> None:
        """Raise the error of `agree`, if the settings that came with a gather are not all equal."""
        pairs = zip(self.members, gathered, strict=False)  # a dry run gathers from fewer
        variants = [Variant(_as_text(settings), None, [rank]) for rank, settings in pairs]
        if lines := differences(variants, advice):
            raise AgreementError("\n".join([f"{call} failed.", *lines]))

    def run(
        self,
        work: Callable[[], _T],
        decide: Callable[[list[_T]], _R] = _no_answer,
        *,
        always: Callable[[], None] = lambda: None,
        transport: StoreTransport | None = None,
    ) -> _R:
        """Run `work` on every member, and `decide` on the first with their results.

        All get its answer. If either function raises anywhere, every member raises. Only the first
        handles all members' results, so the total cost is linear.

        Args:
            always: Called whatever happens, before any member learns the answer.
            transport: From `background_transport`. By default the groups' collectives.
        """
        with transport.in_use() if transport else nullcontext():
            try:
                if self.size == 1:
                    return decide([work()])
                outcome, cause = attempt(work)
                # In a dry run each rank decides for itself, since the first may not exist.
                gather = self.all_gather if IS_SIMULATED else (transport or self).gather
                if (gathered := gather(outcome)) is not None:
                    outcomes = [Outcome(*fields) for fields in gathered]
                    if failure := self._first_failure(outcomes):
                        outcome = failure
                    else:
                        outcome, cause = attempt(lambda: decide([one.value for one in outcomes]))
            finally:
                always()
            if not IS_SIMULATED:
                outcome = Outcome(*(transport or self).broadcast(outcome))
        return outcome.unwrap(cause)

    def background_transport(self, name: str, scope: str) -> StoreTransport | None:
        """A transport for one `run` on another thread, or None if this rank needs none."""
        if self.size == 1:
            return None
        return StoreTransport(name, scope, self.members, self.rank, self.timeout)

    def _gather(self, value: _T, collective: collectives.Gather) -> list[_T] | None:
        groups = self.groups()
        if len(groups) <= 1:
            text = json.dumps(value)
            texts = collective(text, groups[0]) if groups else [text]
            return None if texts is None else list(map(json.loads, texts))
        # The order of the groups' members need not be that of ours, so each value has its place.
        pairs = [(self.rank, value)]
        for group in groups:
            if (texts := collective(json.dumps(pairs), group)) is None:
                return None
            pairs = [pair for text in texts for pair in json.loads(text)]
        by_place = dict(pairs)
        return [by_place[place] for place in sorted(by_place)]

    def _first_failure(self, outcomes: list[Outcome]) -> Outcome | None:
        first = next((outcome for outcome in outcomes if outcome.error is not None), None)
        alike = [place for place, outcome in enumerate(outcomes) if outcome == first]
        if first is None or len(alike) == self.size:
            return first
        return first._replace(error=f"{first.error} (Seen on {self.name(alike)}.)")


def _as_text(settings: Settings) -> dict[str, str]:
    return {name: str(value) for name, value in settings.items()}
