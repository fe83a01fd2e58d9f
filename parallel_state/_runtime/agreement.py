"""The roll call before any group is built.

It runs through the store, not a collective, because only a store can tell who is absent. Each rank
stores its settings under their hash and signs in. The last to arrive, or the first to give up,
writes one verdict that every rank reads, a late one too.
"""

import hashlib
import json
import os
import socket
import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from .._checks import name_ranks
from .._errors import AgreementError

WARN_AFTER = timedelta(minutes=1)
# Enough to hear how the others differ, yet a prompt error.
_FAILED_RANK_WAITS = timedelta(seconds=10)
_HOST_LINGERS_SECONDS = 3.0
_MOST_VALUES = 6
_MOST_HOSTS = 12
_MOST_LOOK_UPS = 512
_FRESH = "parallel_state/fresh"


class _Arrival(NamedTuple):
    """What one rank has signed in with."""

    rank: int
    digest: str  # of its settings, which are stored under it
    numbers: dict[str, int]
    gpu: str | None


@dataclass(frozen=True)
class Proposal:
    """What one rank brings to the roll call."""

    settings: Mapping[str, str]  # must be equal on all ranks
    numbers: Mapping[str, int]  # may differ; every rank learns the largest of each
    failure: Exception | None = None  # why this rank cannot go on
    gpu: str | None = None  # no other rank may have the same


def adopt_store(store: dist.Store, rank: int) -> None:
    """Note that no earlier attempt of this job has used `store`, and on which host `rank` runs."""
    store.set(_FRESH, "1")
    store.set(f"parallel_state/0/hosts/{rank}", socket.gethostname())


class RollCall:
    """One meeting of some global ranks: `ranks`, or that many from 0.

    Calls on one `channel` pair up in order.
    """

    OUTCOME = "built no group"
    MAY_BE_LAST_ACT = False  # whether rank 0 may exit straight after a success
    timeout_argument = "distributed_timeout_minutes"

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: int | Sequence[int],
        purpose: str,
        channel: str = "",
    ) -> None:
        self.rank = rank
        self.purpose = purpose
        self.ranks = range(ranks) if isinstance(ranks, int) else ranks
        # The store may outlive both a world group and (under torchrun) the process. The nodes of
        # one job can differ in their count of restarts, so it is used only if nothing better keeps
        # attempts apart.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        if attempt != "0" and store.check([_FRESH]):
            attempt = "0"
        prefix = f"parallel_state/{attempt}"
        self._hosts = dist.PrefixStore(f"{prefix}/hosts", store)
        self._calls = dist.PrefixStore(prefix + channel, store)
        self.number = self._calls.add(f"calls/{rank}", 1)
        self.store: Any = dist.PrefixStore(str(self.number), self._calls)
        if self.number == 1:
            self._hosts.set(str(rank), socket.gethostname())

    def agree(self, proposal: Proposal, timeout: timedelta) -> dict[str, int]:
        """Return the largest of each of the proposals' numbers, or raise on every rank."""
        patience = min(timeout, _FAILED_RANK_WAITS) if proposal.failure else timeout
        try:
            verdict = self._meet(proposal, patience)
        except dist.DistError as error:
            raise proposal.failure or lost_store(self.purpose, self.rank) from error
        if proposal.failure and not verdict["differences"]:
            raise proposal.failure
        if problems := verdict["differences"] + verdict["others"]:
            raise AgreementError(
                "\n".join([f"{self.purpose} {self.OUTCOME}.", *problems])
            ) from proposal.failure
        return verdict["numbers"]

    def _meet(self, proposal: Proposal, patience: timedelta) -> dict[str, Any]:
        failure = proposal.failure and f"{type(proposal.failure).__name__}: {proposal.failure}"
        record = json.dumps([proposal.settings, failure], sort_keys=True)
        digest = hashlib.blake2b(record.encode(), digest_size=8).hexdigest()
        self.store.set(digest, record)
        arrival = _Arrival(self.rank, digest, dict(proposal.numbers), proposal.gpu)
        self.store.append("arrivals", json.dumps(arrival) + ",")
        is_last = self.store.add("count", 1) == len(self.ranks)
        if is_last:
            self._all_arrived()
        if is_last or not self._wait_and_warn(patience):
            self.store.compare_set("verdict", "", json.dumps(self._judge(patience)))
        verdict = json.loads(self.store.get("verdict"))
        if verdict["differences"] or verdict["others"] or self.MAY_BE_LAST_ACT:
            self._leave()
        return verdict

    def _all_arrived(self) -> None:
        """Runs on the last rank to arrive, while the others wait."""

    def _wait_and_warn(self, patience: timedelta) -> bool:
        if patience <= WARN_AFTER:
            return self._wait(patience)
        if self._wait(WARN_AFTER):
            return True
        if self.store.add("warnings", 1) == 1:  # one rank reads the long list for all
            missing = self._missing(self._arrivals())
            self.store.set("late", name_ranks(missing) if missing else "the verdict")
        warnings.warn(
            f"{self.purpose} is still waiting for {self.store.get('late').decode()} after "
            f"{WARN_AFTER.total_seconds():g} s. It gives up at "
            f"{round(patience.total_seconds(), 1):g} s.",
            RuntimeWarning,
            stacklevel=2,
        )
        return self._wait(patience - WARN_AFTER)

    def _wait(self, patience: timedelta) -> bool:
        try:
            # Zero means for ever.
            self.store.wait(["verdict"], max(patience, timedelta(milliseconds=1)))
        except RuntimeError:
            # Raises if that was a dead store rather than a timeout.
            return self.store.check(["verdict"])
        return True

    def _leave(self) -> None:
        """Rank 0 usually hosts the store, so it must live until the others read the verdict."""
        deadline = time.monotonic() + _HOST_LINGERS_SECONDS
        with suppress(dist.DistError):
            self.store.add("count", -1)
            while self.rank == 0 and self.store.add("count", 0) > 0 and time.monotonic() < deadline:
                time.sleep(0.002)

    def _arrivals(self) -> list[_Arrival]:
        text = self.store.get("arrivals").decode().rstrip(",")
        return [_Arrival(*fields) for fields in json.loads(f"[{text}]")]

    def _missing(self, arrivals: list[_Arrival]) -> set[int]:
        return set(self.ranks).difference(arrival.rank for arrival in arrivals)

    def _judge(self, waited: timedelta) -> dict[str, Any]:
        arrivals = self._arrivals()
        ranks_by_digest: dict[str, list[int]] = defaultdict(list)
        ranks_by_gpu: dict[str, list[int]] = defaultdict(list)
        numbers: dict[str, int] = {}
        for rank, digest, offered, gpu in arrivals:
            ranks_by_digest[digest].append(rank)
            if gpu is not None:
                ranks_by_gpu[gpu].append(rank)
            for name, value in offered.items():
                numbers[name] = max(value, numbers.get(name, value))

        camps = []
        failures = []
        for digest, ranks in ranks_by_digest.items():
            settings, failure = json.loads(self.store.get(digest))
            camps.append((settings, ranks))
            if failure:
                failures.append(f"On {name_ranks(ranks)}: {failure}")
        if differences := _differences(camps):
            # The largest camp is taken to be right, and of equal ones that with the lowest rank.
            usual = max(ranks_by_digest.values(), key=lambda ranks: (len(ranks), -min(ranks)))
            odd_ones = [rank for _, ranks in camps if ranks is not usual for rank in ranks]
            differences += self._whereabouts(odd_ones)
        others = failures[:_MOST_VALUES] + self._shared_gpus(ranks_by_gpu)
        if missing := self._missing(arrivals):
            others += self._absences(missing, waited)
        return {
            "differences": differences,
            "others": others,
            "numbers": numbers,
            "records": list(ranks_by_digest),
        }

    def _absences(self, missing: set[int], waited: timedelta) -> list[str]:
        return [
            f"After {round(waited.total_seconds(), 1):g} s, {name_ranks(missing)} of "
            f"{len(self.ranks)} had not arrived. Every rank must make this call: look for a crash "
            f"or another code path there, or raise {self.timeout_argument}.",
            *self._whereabouts(missing),
        ]

    def _shared_gpus(self, ranks_by_gpu: dict[str, list[int]]) -> list[str]:
        shared = sorted(
            (sorted(ranks), gpu) for gpu, ranks in ranks_by_gpu.items() if len(ranks) > 1
        )
        if not shared:
            return []
        return [
            "NCCL needs a GPU for each rank, but:",
            *(f"  {name_ranks(ranks)} share {gpu}" for ranks, gpu in shared[:_MOST_VALUES]),
            "Start at most one rank for each GPU of a host, and check CUDA_VISIBLE_DEVICES.",
        ]

    def _whereabouts(self, ranks: Collection[int]) -> list[str]:
        """A line that names the hosts of `ranks`, as far as earlier calls have recorded them."""
        by_host: dict[str, list[int]] = defaultdict(list)
        for rank in sorted(ranks)[:_MOST_LOOK_UPS]:
            if self._hosts.check([str(rank)]):
                by_host[self._hosts.get(str(rank)).decode()].append(rank)
        if not by_host:
            return []
        places = [f"{host} ({name_ranks(there)})" for host, there in by_host.items()]
        is_cut_short = len(places) > _MOST_HOSTS or len(ranks) > _MOST_LOOK_UPS
        more = " and more" if is_cut_short else ""
        return [f"Look at: {', '.join(places[:_MOST_HOSTS])}{more}."]


class Barrier(RollCall):
    """A roll call that a job may make at every step, or as its last act."""

    OUTCOME = "failed"
    MAY_BE_LAST_ACT = True

    def _all_arrived(self) -> None:
        """Every rank has left the previous call, so its keys can go."""
        previous = dist.PrefixStore(str(self.number - 1), self._calls)
        if previous.check(["verdict"]):
            records = json.loads(previous.get("verdict"))["records"]
            for key in (*records, "arrivals", "count", "verdict", "warnings", "late"):
                previous.delete_key(key)


def lost_store(purpose: str, rank: int) -> AgreementError:
    return AgreementError(
        f"{purpose}: rank {rank} lost the store while it waited for the other ranks. "
        "The process that hosts it (rank 0, or the launcher) has probably died: read its log."
    )


def _differences(camps: list[tuple[dict[str, str], list[int]]]) -> list[str]:
    """A line for each setting that has several values, the commonest value first."""
    lines = []
    # A rank that failed early lacks the settings that are derived from others; its failure says
    # why.
    for name in dict.fromkeys(name for settings, _ in camps for name in settings):
        holders: dict[str, list[int]] = defaultdict(list)
        for settings, ranks in camps:
            if name in settings:
                holders[settings[name]] += ranks
        if len(holders) > 1:
            values = sorted(holders.items(), key=lambda item: (-len(item[1]), min(item[1])))
            shown = [f"{value} on {name_ranks(ranks)}" for value, ranks in values[:_MOST_VALUES]]
            if len(values) > len(shown):
                shown.append(f"and {len(values) - len(shown)} more values")
            lines.append(f"  {name}: {'; '.join(shown)}")
    if not lines:
        return []
    return ["The ranks disagree:", *lines, "Pass the same settings on every rank."]
