"""The roll call, at which ranks find out whether all have come, and with equal settings.

It runs through the store, not a collective, because only a store can tell who is absent.

When all is well, a rank makes three requests. It adds itself and a hash of its settings to one
tally, waits for the outcome, and leaves its record. The last to arrive writes the outcome: the
settings are equal if the sum of the hashes is its own times the number of ranks. Only joining the
world takes a fourth, to claim a GPU.

If they are not, or a rank tires of waiting, the outcome is an inquiry. Each rank then hands in its
settings. The last to do so, or the first to give up, writes a verdict that every rank reads, a late
one too.
"""

import hashlib
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._checks import name_ranks
from .._errors import AgreementError
from .._simulation import IS_SIMULATED
from . import verdict as wording
from .attendance import Attendance, Meeting, hosts_of, last_calls_of
from .deadline import within
from .verdict import Arrival, Camp, Verdict

WARN_AFTER = timedelta(minutes=1)
# Enough to hear how the others differ, yet a prompt error.
_FAILED_RANK_WAITS = timedelta(seconds=10)
_HOST_LINGERS_SECONDS = 3.0
_FIRST_LOOK_SECONDS = 1.0
_LOOKS = 20

_Outcome = dict[str, Any]  # a "digest" and a "seed", or why there is an "inquiry"
_TROUBLE: _Outcome = {"inquiry": "all have come, but something is wrong"}
_DELAY: _Outcome = {"inquiry": "some have not come yet"}


@dataclass(frozen=True)
class Proposal:
    """What one rank brings to the roll call."""

    settings: Mapping[str, str]  # must be equal on all ranks
    numbers: Mapping[str, int]  # all learn the largest of each; if they differ, by an inquiry
    failure: Exception | None = None  # why this rank cannot go on
    gpu: str | None = None  # no other rank may have the same
    seed: int = 0
    seed_from: int | None = None  # the rank whose seed all learn, among the numbers


class _Tally:
    """The fields of the store's 63-bit counter: a count, a flag, and a sum of hashes."""

    def __init__(self, size: int) -> None:
        # There is room for every rank to look at a tally that is full, from an earlier world.
        bits = (2 * size).bit_length()
        self.closed = 1 << bits  # the flag, which the first rank to tire raises
        self._hashes = 1 << (62 - 2 * bits)

    def term(self, digest: str) -> int:
        """What a rank adds."""
        return 1 + int(digest, 16) % self._hashes * 2 * self.closed

    def count(self, total: int) -> int:
        return total % self.closed


class RollCall:
    """One meeting of some global ranks: `ranks`, or that many from 0.

    Calls on one `channel` pair up in order.
    """

    OUTCOME = "built no group"
    MAY_BE_LAST_ACT = False  # whether rank 0 may exit straight after a success
    timeout_argument = "distributed_timeout_minutes"

    def __init__(
        self, attendance: Attendance, ranks: int | Collection[int], purpose: str, channel: str = ""
    ) -> None:
        self.attendance = attendance
        self.store = attendance.store
        self.rank = attendance.rank
        self.ranks = range(ranks) if isinstance(ranks, int) else ranks
        self.purpose = purpose
        self.channel = channel or f"world of {len(self.ranks)}"
        self.number = attendance.begin(purpose, self.channel)
        self._tally = _Tally(len(self.ranks))
        self._place = 0  # in the order of arrival, from 1
        self._begun_at = time.monotonic()
        self._patience = timedelta(0)

    def hold(self, proposal: Proposal, timeout: timedelta) -> dict[str, int]:
        """`agree`, which would wait for ever for a store whose host is frozen."""
        if IS_SIMULATED:
            if proposal.failure:
                raise proposal.failure
            return {**proposal.numbers, "seed": proposal.seed}
        limit = timeout + 12 * self._grace
        try:
            return within(limit.total_seconds(), lambda: self.agree(proposal, timeout))
        except TimeoutError as error:
            if error is proposal.failure:
                raise
            raise proposal.failure or lost_store(self.purpose, self.rank) from None

    def agree(self, proposal: Proposal, timeout: timedelta) -> dict[str, int]:
        """Return the largest of each of the proposals' numbers, or raise on every rank."""
        self._patience = min(timeout, _FAILED_RANK_WAITS) if proposal.failure else timeout
        self.attendance.meeting = Meeting(self.purpose, self.channel, self.ranks, self._begun_at)
        try:
            verdict = self._meet(proposal)
        except dist.DistError as error:
            raise proposal.failure or lost_store(self.purpose, self.rank) from error
        finally:
            self.attendance.meeting = None
        if verdict.lines or self.MAY_BE_LAST_ACT:
            self._leave(verdict.arrived)
        if proposal.failure and not verdict.differences:
            raise proposal.failure
        if verdict.lines:
            raise AgreementError(
                "\n".join([f"{self.purpose} {self.OUTCOME}.", *verdict.lines])
            ) from proposal.failure
        return verdict.numbers

    def _key(self, name: str) -> str:
        return f"{self.channel}/{self.number}/{name}"

    def _meet(self, proposal: Proposal) -> Verdict:
        shares_gpu = proposal.gpu is not None and self.store.add(self._key(proposal.gpu), 1) > 1
        is_troubled = proposal.failure is not None or shares_gpu
        digest = _digest(repr((proposal.settings, proposal.numbers, is_troubled)))
        term = self._tally.term(digest)
        if proposal.seed_from == self.rank:
            self._publish("seed", proposal.seed)
        total = self.store.add(self._key("count"), term)
        self._place = self._tally.count(total)

        is_closed = bool(total & self._tally.closed)
        if self._place > len(self.ranks) or (is_closed and self._has_come_before()):
            # It was the meeting of an earlier world, on the same store.
            self.store.add(self._key("count"), -term)
            self.number = self.attendance.begin(self.purpose, self.channel)
            return self._meet(proposal)

        if is_closed or self._place < len(self.ranks):
            outcome = _DELAY if is_closed else self._wait() or self._close()
            if proposal.seed_from != self.rank:
                self.attendance.publish()
        else:
            self._all_arrived()
            outcome = _TROUBLE
            if total == term * len(self.ranks) and not is_troubled:
                outcome = {"digest": digest, "seed": self._seed(proposal)}
            self._publish("outcome", outcome)

        if "inquiry" in outcome:
            return self._inquire(proposal, have_all_come=outcome == _TROUBLE)
        if outcome["digest"] != digest:  # in a large world, the tally has few bits of each hash
            lines = [f"The settings of rank {self.rank} differ from the others'."]
            return Verdict(self.purpose, lines, [], {}, arrived=1)
        numbers = {**proposal.numbers, "seed": outcome["seed"]}
        return Verdict(self.purpose, [], [], numbers, len(self.ranks))

    def _publish(self, name: str, value: object) -> None:
        """Write a key of this meeting, and in the same request this rank's record."""
        key, record = self.attendance.entry()
        self.store.multi_set([key, self._key(name)], [record, json.dumps(value)])

    def _seed(self, proposal: Proposal) -> int:
        if proposal.seed_from in (None, self.rank):
            return proposal.seed
        return int(self.store.get(self._key("seed")))

    def _has_come_before(self) -> bool:
        return self.store.add(self._key(f"came/{self.rank}"), 1) > 1

    def _all_arrived(self) -> None:
        """Runs on the last rank to arrive, while the others wait."""

    def _wait(self) -> _Outcome | None:
        return self._read("outcome", min(self._patience, WARN_AFTER))

    def _close(self) -> _Outcome:
        """Call an inquiry, in such a way that a late rank cannot go on alone as the last."""
        if self.store.add(self._key("closers"), 1) == 1:
            arrived = self._tally.count(self.store.add(self._key("count"), self._tally.closed))
            if arrived < len(self.ranks):  # otherwise the last has just come, and it writes
                self.store.set(self._key("outcome"), json.dumps(_DELAY))
        return self._read("outcome", 10 * self._grace) or _DELAY

    def _inquire(self, proposal: Proposal, *, have_all_come: bool) -> Verdict:
        self._has_come_before()
        failure = proposal.failure and f"{type(proposal.failure).__name__}: {proposal.failure}"
        brought = json.dumps([proposal.settings, failure], sort_keys=True)
        numbers = dict(proposal.numbers)
        if proposal.seed_from == self.rank:
            numbers["seed"] = proposal.seed
        arrival = Arrival(self.rank, _digest(brought), numbers, proposal.gpu)
        self.store.set(self._key(arrival.digest), brought)
        self.store.append(self._key("arrivals"), json.dumps(arrival) + ",")

        fields = None
        if self.store.add(self._key("signed"), 1) < len(self.ranks):
            fields = (
                self._read("verdict", 10 * self._grace) if have_all_come else self._await_late()
            )
        if fields is None:
            text = self.store.compare_set(self._key("verdict"), "", json.dumps(self._judge()))
            fields = json.loads(text)
        return Verdict(*fields)

    def _await_late(self) -> Any:
        """The verdict, if the ranks that are missing come in time, or another gives up on them."""
        for _ in range(_LOOKS):  # meanwhile, all who have come so far sign in
            if self.store.check([self._key("verdict")]):
                return self._read("verdict", self._grace)
            time.sleep(self._grace.total_seconds() / _LOOKS)
        if self._patience > WARN_AFTER:
            self._warn()
        left = self._patience - timedelta(seconds=time.monotonic() - self._begun_at)
        return self._read("verdict", left) if left > timedelta(0) else None

    def _warn(self) -> None:
        if self.store.add(self._key("warnings"), 1) == 1:  # one rank reads the long list for all
            missing = self._missing(self._arrivals())
            seen = last_calls_of(missing, self.attendance.read(missing))
            late = name_ranks(missing) if missing else "the verdict"
            self.store.set(self._key("late"), json.dumps([late, *seen]))
        late, *seen = self._read("late", 10 * self._grace) or ["the other ranks"]
        waiting = (
            f"{self.purpose} is still waiting for {late} after {WARN_AFTER.total_seconds():g} s. "
            f"It gives up at {round(self._patience.total_seconds(), 1):g} s."
        )
        warnings.warn(" ".join([waiting, *seen]), RuntimeWarning, stacklevel=2)

    def _arrivals(self) -> list[Arrival]:
        text = self.store.get(self._key("arrivals")).decode().rstrip(",")
        return [Arrival(*fields) for fields in json.loads(f"[{text}]")]

    def _missing(self, arrivals: list[Arrival]) -> set[int]:
        return set(self.ranks).difference(arrival.rank for arrival in arrivals)

    def _judge(self) -> Verdict:
        arrivals = self._arrivals()
        ranks_by_digest = defaultdict(list)
        for arrival in arrivals:
            ranks_by_digest[arrival.digest].append(arrival.rank)
        camps = []
        for digest, ranks in ranks_by_digest.items():
            settings, failure = json.loads(self.store.get(self._key(digest)))
            camps.append(Camp(settings, failure, ranks))

        if differences := wording.differences(camps):
            odd_ones = wording.odd_ones(camps)
            differences += hosts_of(odd_ones, self.attendance.read(odd_ones))
        others = wording.failures(camps) + wording.shared_gpus(arrivals)
        if missing := self._missing(arrivals):
            others += self._absences(missing)
        numbers = wording.largest_numbers(arrivals)
        return Verdict(self.purpose, differences, others, numbers, len(arrivals))

    def _absences(self, missing: set[int]) -> list[str]:
        waited = self._patience.total_seconds()
        records = self.attendance.read(missing)
        return [
            f"After {round(waited, 1):g} s, {name_ranks(missing)} of {len(self.ranks)} had not "
            "arrived. Every rank must make this call: look for a crash or another code path "
            f"there, or raise {self.timeout_argument}.",
            *hosts_of(missing, records),
            *last_calls_of(missing, records),
        ]

    def _leave(self, readers: int) -> None:
        """Rank 0 usually hosts the store, so it must live until the others have read the result."""
        deadline = time.monotonic() + _HOST_LINGERS_SECONDS + self._grace.total_seconds() / _LOOKS
        with suppress(dist.DistError):
            left = self.store.add(self._key("left"), 1)
            while self.rank == 0 and left < readers and time.monotonic() < deadline:
                time.sleep(0.002)
                left = self.store.add(self._key("left"), 0)

    @property
    def _grace(self) -> timedelta:
        """For ranks that have come to answer, when all use the store at once."""
        return timedelta(seconds=1, milliseconds=len(self.ranks))

    def _read(self, name: str, patience: timedelta) -> Any:
        """The JSON under a key of this meeting, or None if it is not written in time."""
        key = self._key(name)
        usual = self.store.timeout
        self.store.set_timeout(max(patience, timedelta(milliseconds=1)))  # zero means for ever
        try:
            return json.loads(self.store.get(key))
        except RuntimeError:
            # This raises if that was a dead store, and not a timeout.
            return json.loads(self.store.get(key)) if self.store.check([key]) else None
        finally:
            self.store.set_timeout(usual)


class Barrier(RollCall):
    """A roll call that a job may make at every step, or as its last act."""

    OUTCOME = "failed"
    MAY_BE_LAST_ACT = True

    def _all_arrived(self) -> None:
        """Every rank has left the previous call, so its keys can go."""
        for name in ("count", "outcome", "left"):
            self.store.delete_key(f"{self.channel}/{self.number - 1}/{name}")

    def _wait(self) -> _Outcome | None:
        """The first rank to arrive also looks, now and then, whether the others can still come."""
        if self._place > 1:
            return super()._wait()
        next_look = _FIRST_LOOK_SECONDS
        while not self.store.check([self._key("outcome")]):
            waited = time.monotonic() - self._begun_at
            if waited >= min(self._patience, WARN_AFTER).total_seconds():
                return None
            if waited >= next_look:
                next_look *= 1.5
                if self._is_hopeless():
                    self._patience = timedelta(seconds=waited)
                    return None
            time.sleep(min(0.0002 + waited / 20, 0.05))
        return super()._wait()

    def _is_hopeless(self) -> bool:
        """Whether a rank is in a step's call that this one has not made, and so waits for it."""
        own = self.attendance.counts
        return any(
            channel.startswith(f"{self.channel}:") and count > own.get(channel, 0)
            for record in self.attendance.read(self.ranks).values()
            for channel, count in record.counts.items()
        )


def abandoned_meeting(attendance: Attendance, channel: str) -> Verdict | None:
    """The verdict of this rank's next meeting on `channel`, if the others have given up on it."""
    key = f"{channel}/{attendance.counts.get(channel, 0) + 1}/verdict"
    if not attendance.store.check([key]):
        return None
    return Verdict(*json.loads(attendance.store.get(key)))


def lost_store(purpose: str, rank: int) -> AgreementError:
    return AgreementError(
        f"{purpose}: rank {rank} lost the store while it waited for the other ranks. "
        "The process that hosts it (rank 0, or the launcher) has probably died or is frozen: "
        "read its log."
    )


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
