"""The text that says who waits for whom, worked out from the ranks' statuses."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .._peers import missing_ranks
from .._validation import listed, name_ranks
from .messages import HangReport, Status, Wait, transfer_key

_MOST_STALLS = 8
_MOST_STACKS = 4
_BLOCKED_SECONDS = 0.5  # a rank that has waited for less is only passing through
_COUNTERPARTS = {"send": "recv", "recv": "send"}


def died(ranks: Collection[int], hosts: Mapping[int, str]) -> HangReport:
    return HangReport("died", missing_ranks.died(ranks, hosts))


def fell_silent(ranks: Collection[int], hosts: Mapping[int, str], seconds: float) -> HangReport:
    return HangReport("silent", missing_ranks.fell_silent(ranks, hosts, seconds))


def describe_one_rank(rank: int, hosts: Mapping[int, str], status: Status) -> str:
    """The waits and the stack of one rank, for a report that it makes without the others."""
    me = missing_ranks.on_hosts([rank], hosts)
    lines = [
        f"{me} has waited {wait.age:.0f} s in {wait.operation} {wait.place}{_among(wait)}."
        for wait in status.waits[:_MOST_STALLS]
    ]
    return "\n".join([*lines, f"{me} is at:", status.stack])


@dataclass
class _Stall:
    """One communication, with all the ranks that wait in it."""

    waits: dict[int, Wait] = field(default_factory=dict)  # by rank
    absent: set[int] = field(default_factory=set)

    @property
    def oldest(self) -> Wait:
        return max(self.waits.values(), key=lambda wait: wait.age)


class Diagnosis:
    """Who waits for whom. A rank that has sent no status counts as having entered nothing.

    Attributes:
        waits: An identity for each rank's wait, which tells this hang from a later one.
        overdue: The identities of the waits that are past their limit.
    """

    def __init__(self, statuses: Mapping[int, Status], hosts: Mapping[int, str]) -> None:
        self._statuses = statuses
        self._hosts = hosts
        self._stalls = self._find_stalls()
        self.waits: set[object] = set()
        self.overdue: set[object] = set()
        self._blocked: set[int] = set()
        for stall in self._stalls:
            for rank, wait in stall.waits.items():
                identity = rank, wait.channel, wait.number or sum(statuses[rank].transfers.values())
                self.waits.add(identity)
                if wait.is_overdue:
                    self.overdue.add(identity)
                if wait.is_overdue or wait.age >= _BLOCKED_SECONDS:
                    self._blocked.add(rank)

    def lines(self, culprits: Collection[int] = ()) -> list[str]:
        """The communications that hold up the rest, and the stacks of the ranks that they lack.

        Args:
            culprits: Ranks that are known to be at fault.
        """
        if culprits:
            causes = [stall for stall in self._stalls if stall.absent.intersection(culprits)]
        else:
            causes = self._causes()
        lines = [self._describe(stall) for stall in causes[:_MOST_STALLS]]
        if len(causes) > _MOST_STALLS:
            lines.append(f"There are {len(causes) - _MOST_STALLS} more like these.")

        named = _union(stall.waits for stall in causes)
        others = self._blocked.difference(named, culprits)
        if others:
            lines.append(f"Behind them, {name_ranks(others)} also {_verb(others, 'wait')}.")
        at_fault = set(culprits) or _union(stall.absent for stall in causes)
        if not culprits and at_fault and at_fault <= named:
            lines.append("They wait for each other: make these calls in one order on all ranks.")
        return lines + self._stacks(at_fault or named.union(*(one.oldest.ranks for one in causes)))

    def _find_stalls(self) -> list[_Stall]:
        stalls: dict[object, _Stall] = defaultdict(_Stall)
        for rank, status in sorted(self._statuses.items()):
            for wait in status.waits:
                if wait.number is None:
                    stall = stalls[rank, wait.channel, wait.operation, str(wait.runs)]
                    stall.absent = {peer for peer in wait.ranks if self._lags(peer, rank, wait)}
                else:
                    stall = stalls[wait.channel, wait.number]
                    if not stall.waits:
                        stall.absent = {one for one in wait.ranks if not self._entered(one, wait)}
                stall.waits[rank] = wait
        for stall in stalls.values():
            self._discount_queued(stall)
        return sorted(stalls.values(), key=lambda stall: -stall.oldest.age)

    def _discount_queued(self, stall: _Stall) -> None:
        """Count a rank as absent if its collective is queued behind another, as on a GPU."""
        if stall.absent or stall.oldest.number is None:
            return
        firsts = {rank: self._statuses[rank].waits[0] for rank in stall.waits}
        stall.absent = {rank for rank, wait in stall.waits.items() if wait is not firsts[rank]}
        if in_front := {rank: stall.waits[rank] for rank in stall.waits.keys() - stall.absent}:
            stall.waits = in_front

    def _entered(self, rank: int, wait: Wait) -> bool:
        status = self._statuses.get(rank)
        return status is not None and status.entered.get(wait.channel, 0) >= (wait.number or 0)

    def _lags(self, peer: int, rank: int, wait: Wait) -> bool:
        """Whether `peer` has not begun its side of every such transfer of `rank`."""
        mine = self._statuses[rank].transfers
        theirs = self._statuses[peer].transfers if peer in self._statuses else {}
        for operation, counterpart in _COUNTERPARTS.items():
            if wait.operation == counterpart:  # any other name is that of a batch of both kinds
                continue
            answers = (transfer_key(wait.channel, counterpart, one) for one in (rank, None))
            answered = sum(theirs.get(key, 0) for key in answers)
            if mine.get(transfer_key(wait.channel, operation, peer), 0) > answered:
                return True
        return False

    def _causes(self) -> list[_Stall]:
        """The stalls that lack a rank which waits for nobody, or else those that form a cycle."""
        stalls = [stall for stall in self._stalls if self._blocked.intersection(stall.waits)]
        if roots := [stall for stall in stalls if not stall.absent or stall.absent - self._blocked]:
            return roots
        while True:
            wanted = _union(stall.absent for stall in stalls)
            in_cycle = [stall for stall in stalls if wanted.intersection(stall.waits)]
            if len(in_cycle) in (0, len(stalls)):
                return stalls
            stalls = in_cycle

    def _describe(self, stall: _Stall) -> str:
        wait = stall.oldest
        waiting = f"{name_ranks(stall.waits)} {_verb(stall.waits, 'have')} waited {wait.age:.0f} s"
        text = f"{waiting} in {wait.operation} {wait.place}{_among(wait)}"
        if stall.absent:
            absent = f"{self._name(stall.absent)} {_verb(stall.absent, 'have')}"
            what = "it" if wait.number else f"the {_COUNTERPARTS.get(wait.operation, 'other side')}"
            return f"{text}; {absent} not entered {what}."
        callers = defaultdict(list)
        for rank, theirs in stall.waits.items():
            callers[f"{theirs.operation}({theirs.inputs})"].append(rank)
        if len(callers) > 1:
            calls = [f"{call} on {self._name(ranks)}" for call, ranks in callers.items()]
            return f"{text}; they made different calls: {listed(calls, _MOST_STALLS)}."
        if wait.number:
            return f"{text}; all have entered it, so suspect the network or a device."
        return f"{text}; the other side has begun it too." if wait.runs else f"{text}."

    def _stacks(self, ranks: Collection[int]) -> list[str]:
        """The lines with the stacks of `ranks`. Ranks at the same place share one stack."""
        by_stack = defaultdict(list)
        for rank in sorted(self._statuses.keys() & ranks):
            by_stack[self._statuses[rank].stack].append(rank)
        lines = []
        for stack, alike in list(by_stack.items())[:_MOST_STACKS]:
            lines += [f"{self._name(alike)} {_verb(alike, 'are')} at:", stack]
        if rest := _union(list(by_stack.values())[_MOST_STACKS:]):
            lines.append(f"The stacks of {name_ranks(rest)} are left out.")
        return lines

    def _name(self, ranks: Collection[int]) -> str:
        return missing_ranks.on_hosts(ranks, self._hosts)


def _among(wait: Wait) -> str:
    if wait.number is None:
        return f" with {name_ranks(wait.ranks)}" if len(wait.ranks) == 1 else ""
    return f" of {name_ranks(wait.ranks)}" if wait.runs else ""


def _verb(ranks: Collection[int], plural: str) -> str:
    return plural if len(ranks) > 1 else {"have": "has", "are": "is", "wait": "waits"}[plural]


def _union(sets: Iterable[Iterable[int]]) -> set[int]:
    return set().union(*sets)
