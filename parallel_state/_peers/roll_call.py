"""The roll call, at which ranks find out whether all have come, and with equal settings.

It runs through the store, because a collective cannot tell which rank is missing. The manual calls
the roll call before a context's groups are built "the agreement".

When all is well, a rank makes three requests. It adds itself and a hash of its settings to one
counter, waits for the result, and publishes its record. The last rank to arrive writes the result:
the settings are equal if the sum of the hashes is its own hash times the number of ranks. Joining
the world takes a fourth request, to claim a GPU.

If the settings differ, or a rank has waited too long, every rank submits its settings in full. The
last to do so, or the first to give up, writes a conclusion that all read, a late rank too.
"""

import hashlib
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, NamedTuple

import torch.distributed as dist

from .._errors import AgreementError
from .._simulation import IS_SIMULATED
from . import mismatch_report, missing_ranks
from .call_log import CallLog, Conclusion
from .store import count_in, is_first, poll, wait_for_key, within

# Enough to hear how the other ranks differ, yet a prompt error.
_FAILED_RANK_WAITS = timedelta(seconds=10)
_HOST_STAYS_SECONDS = 3.0
_FIRST_LOOK_SECONDS = 1.0


@dataclass(frozen=True)
class Proposal:
    """What one rank brings to a roll call."""

    settings: Mapping[str, str]  # must be equal on all ranks
    numbers: Mapping[str, int] = field(default_factory=dict)  # all learn the largest of each
    failure: Exception | None = None  # why this rank cannot go on
    gpu: str | None = None  # no other rank may have the same
    seed: int = 0
    seed_from: int | None = None  # the rank whose seed all learn, among the numbers


class _Result(NamedTuple):
    """What the counter has shown."""

    state: Literal["equal", "unequal", "late"]
    digest: str = ""
    seed: int = 0


class _Submission(NamedTuple):
    """A rank's proposal in full, for when the counter's result is not "equal"."""

    rank: int
    digest: str  # of its settings and its failure, which are stored under it
    numbers: dict[str, int]
    gpu: str | None


class _PackedCounter:
    """The fields of the store's 63-bit counter: a count of ranks, a flag, and a sum of hashes."""

    def __init__(self, size: int) -> None:
        # There is room for every rank to look at a counter that is full, from an earlier world.
        bits = (2 * size).bit_length()
        self.closed = 1 << bits  # the flag, set by the first rank that has waited too long
        self._hashes = 1 << (62 - 2 * bits)

    def term(self, digest: str) -> int:
        """What a rank with that digest of its proposal adds."""
        return 1 + int(digest, 16) % self._hashes * 2 * self.closed

    def count(self, total: int) -> int:
        return total % self.closed


@dataclass
class RollCall:
    """One roll call of some global `ranks`. Those of one `scope` pair up in order.

    Attributes:
        name: The call that holds it, for messages.
        on_failure: Follows the name in the first line of an error.
        timeout_argument: The argument that a user would raise to wait longer.
        expected_hosts: The scheduler's hosts, which tell where a rank is that has no record yet.
        is_routine: A job may make this call at every step, or as its last act. Its keys are then
            deleted, and rank 0 keeps the store up until all have read the result. That takes a few
            more requests.
    """

    log: CallLog
    ranks: Collection[int]
    scope: str
    name: str
    on_failure: str = "failed"
    timeout_argument: str = "distributed_timeout_minutes"
    expected_hosts: Sequence[str] = ()
    is_routine: bool = False

    def __post_init__(self) -> None:
        self.call = self.log.begin(self.name, self.ranks, self.scope)
        self._store = self.log.store
        self._counter = _PackedCounter(len(self.ranks))
        self._begun_at = time.monotonic()
        self._patience = timedelta(0)

    def hold(self, proposal: Proposal, timeout: timedelta) -> dict[str, int]:
        """Return the largest of each of the proposals' numbers, or raise on every rank."""
        is_fake = dist.is_initialized() and dist.get_backend() == "fake"
        if IS_SIMULATED or is_fake:  # the other ranks may not exist
            if proposal.failure:
                raise proposal.failure
            return {**proposal.numbers, "seed": proposal.seed}
        limit = timeout + 12 * self._grace  # for a store whose host is frozen
        try:
            return within(limit.total_seconds(), lambda: self._hold(proposal, timeout))
        except TimeoutError as error:
            if error is proposal.failure:
                raise
            raise proposal.failure or missing_ranks.lost_store(self.name, self.log.rank) from None

    def _hold(self, proposal: Proposal, timeout: timedelta) -> dict[str, int]:
        self._patience = min(timeout, _FAILED_RANK_WAITS) if proposal.failure else timeout
        try:
            while (conclusion := self._check_in(proposal)) is None:
                self.call = self.log.begin(self.name, self.ranks, self.scope)
        except dist.DistError as error:
            raise proposal.failure or missing_ranks.lost_store(self.name, self.log.rank) from error
        if conclusion.lines or self.is_routine:
            self._leave(conclusion.arrived)
        if proposal.failure and not conclusion.differences:
            raise proposal.failure
        if conclusion.lines:
            heading = f"{self.name} {self.on_failure}."
            raise AgreementError("\n".join([heading, *conclusion.lines])) from proposal.failure
        return conclusion.numbers

    def _check_in(self, proposal: Proposal) -> Conclusion | None:
        """Take part in `self.call`. None says that an earlier world on this store has used it."""
        call = self.call
        call.waiting_since = call.blocking_since = self._begun_at
        with self.log.in_store(call):
            shares_gpu = proposal.gpu and not is_first(self._store, call.key(proposal.gpu))
            has_fault = proposal.failure is not None or bool(shares_gpu)
            digest = _digest(repr((proposal.settings, proposal.numbers, has_fault)))
            result = self._count_in(proposal, digest, has_fault)
            if result is None:
                return None
            if result.state != "equal":
                return self._compare_in_full(proposal, have_all_come=result.state == "unequal")
        if result.digest != digest:  # in a large world, the counter has few bits of each hash
            lines = [f"The settings of rank {self.log.rank} differ from the others'."]
            return Conclusion(self.name, lines, [], {}, arrived=1)
        numbers = {**proposal.numbers, "seed": result.seed}
        return Conclusion(self.name, [], [], numbers, len(self.ranks))

    def _count_in(self, proposal: Proposal, digest: str, has_fault: bool) -> _Result | None:
        has_the_seed = proposal.seed_from == self.log.rank
        if has_the_seed:
            self._publish("seed", proposal.seed)
        term = self._counter.term(digest)
        total = self._store.add(self.call.key("count"), term)
        place = self._counter.count(total)  # in the order of arrival, from 1
        is_closed = bool(total & self._counter.closed)
        if place > len(self.ranks) or (is_closed and not self._is_first_visit()):
            self._store.add(self.call.key("count"), -term)
            return None

        if is_closed or place < len(self.ranks):
            result = _Result("late") if is_closed else self._await_result(place) or self._close()
            if not has_the_seed:
                self.log.publish()
            return result

        if self.is_routine:  # every rank has left the previous call
            for name in ("count", "result", "left"):
                self._store.delete_key(f"{self.scope}/{self.call.number - 1}/{name}")
        result = _Result("unequal")
        if total == term * len(self.ranks) and not has_fault:
            is_own = has_the_seed or proposal.seed_from is None
            seed = proposal.seed if is_own else int(self._store.get(self.call.key("seed")))
            result = _Result("equal", digest, seed)
        self._publish("result", result)
        return result

    def _publish(self, name: str, value: object) -> None:
        """Write a key of this call, and in the same request this rank's record."""
        key, record = self.log.entry()
        self._store.multi_set([key, self.call.key(name)], [record, json.dumps(value)])

    def _is_first_visit(self) -> bool:
        return is_first(self._store, self.call.key(f"came/{self.log.rank}"))

    def _await_result(self, place: int) -> _Result | None:
        """Wait until it is time to warn. The first rank looks whether the others can still come."""
        limit = min(self._patience, missing_ranks.WARN_AFTER)
        if self.is_routine and place == 1:
            next_look = _FIRST_LOOK_SECONDS
            while not self._poll("result", min(next_look, limit.total_seconds()) - self._waited):
                if self._waited >= limit.total_seconds():
                    return None
                if self.log.is_any_rank_elsewhere(self.call):
                    self._patience = timedelta(seconds=self._waited)
                    return None
                next_look *= 1.5
        return self._read_result(limit)

    def _close(self) -> _Result:
        """Declare some ranks late, in such a way that one cannot then go on alone as the last."""
        if is_first(self._store, self.call.key("closers")):
            total = self._store.add(self.call.key("count"), self._counter.closed)
            if self._counter.count(total) < len(self.ranks):  # or else the last has just come
                self._store.set(self.call.key("result"), json.dumps(_Result("late")))
        return self._read_result(10 * self._grace) or _Result("late")

    def _read_result(self, patience: timedelta) -> _Result | None:
        text = wait_for_key(self._store, self.call.key("result"), patience)
        return None if text is None else _Result(*json.loads(text))

    def _compare_in_full(self, proposal: Proposal, *, have_all_come: bool) -> Conclusion:
        self._is_first_visit()  # so that a later world on this store knows the call for an old one
        failure = proposal.failure and f"{type(proposal.failure).__name__}: {proposal.failure}"
        text = json.dumps([proposal.settings, failure], sort_keys=True)
        numbers = dict(proposal.numbers)
        if proposal.seed_from == self.log.rank:
            numbers["seed"] = proposal.seed
        submission = _Submission(self.log.rank, _digest(text), numbers, proposal.gpu)
        self._store.set(self.call.key(submission.digest), text)
        self._store.append(self.call.key("submissions"), json.dumps(submission) + ",")

        if self._store.add(self.call.key("submitted"), 1) == len(self.ranks):
            conclusion = None
        elif have_all_come:
            conclusion = self.log.conclusion_of(self.call, 10 * self._grace)
        else:
            conclusion = self._await_late_ranks()
        return conclusion or self.log.conclude(self.call, self._conclusion())

    def _await_late_ranks(self) -> Conclusion | None:
        """The conclusion, if the missing ranks come in time, or another rank gives up on them."""
        # Meanwhile, all ranks that have come so far submit.
        if self._poll("conclusion", self._grace.total_seconds(), pollers=len(self.ranks)):
            return self.log.conclusion_of(self.call, self._grace)
        if self._patience > missing_ranks.WARN_AFTER:
            if conclusion := self._conclusion_by(missing_ranks.WARN_AFTER):
                return conclusion
            seconds = 10 * self._grace.total_seconds()
            if lines := self.log.shared_report(self.call, "warning", self._warning, seconds):
                warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=2)
        return self._conclusion_by(self._patience)

    def _conclusion_by(self, limit: timedelta) -> Conclusion | None:
        left = limit - timedelta(seconds=self._waited)
        return self.log.conclusion_of(self.call, left) if left > timedelta(0) else None

    def _warning(self) -> list[str]:
        missing = self._missing(self._submissions())
        records = self.log.read(missing)
        return missing_ranks.still_waiting(
            self.call, missing, records, self._waited, self._patience
        )

    def _submissions(self) -> list[_Submission]:
        text = self._store.get(self.call.key("submissions")).decode().rstrip(",")
        return [_Submission(*fields) for fields in json.loads(f"[{text}]")]

    def _missing(self, submissions: list[_Submission]) -> set[int]:
        return set(self.ranks).difference(submission.rank for submission in submissions)

    def _conclusion(self) -> Conclusion:
        """Compare all that has been submitted so far."""
        submissions = self._submissions()
        ranks_by_digest = defaultdict(list)
        largest: dict[str, int] = {}
        for submission in submissions:
            ranks_by_digest[submission.digest].append(submission.rank)
            for name, value in submission.numbers.items():
                largest[name] = max(value, largest.get(name, value))
        variants = []
        for digest, ranks in ranks_by_digest.items():
            settings, failure = json.loads(self._store.get(self.call.key(digest)))
            variants.append(mismatch_report.Variant(settings, failure, ranks))

        if differences := mismatch_report.differences(variants, mismatch_report.SAME_SETTINGS):
            minority = mismatch_report.minority(variants)
            differences += missing_ranks.hosts_of(minority, self.log.read(minority))
        gpus = {one.rank: one.gpu for one in submissions if one.gpu is not None}
        others = mismatch_report.failures(variants) + mismatch_report.shared_gpus(gpus)
        if missing := self._missing(submissions):
            others += missing_ranks.did_not_arrive(
                self.call, missing, self.log.read(missing), self._patience, self.timeout_argument
            )
            if self.expected_hosts:
                arrived = self.log.read(submission.rank for submission in submissions)
                others += missing_ranks.silent_hosts(self.expected_hosts, arrived)
        return Conclusion(self.name, differences, others, largest, len(submissions))

    def _leave(self, readers: int) -> None:
        """Rank 0 usually hosts the store, so it stays until the others have read the result."""
        seconds = _HOST_STAYS_SECONDS + self._grace.total_seconds() / 20
        with suppress(dist.DistError):
            count_in(self._store, self.call.key("left"), readers, 0 if self.log.rank else seconds)

    def _poll(self, name: str, seconds: float, pollers: int = 1) -> bool:
        """Whether a key of this call is set within `seconds`."""
        return poll(lambda: self._store.check([self.call.key(name)]), seconds, pollers=pollers)

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._begun_at

    @property
    def _grace(self) -> timedelta:
        """The time for ranks that have come to answer, when all use the store at once."""
        return timedelta(seconds=1, milliseconds=len(self.ranks))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
