"""The roll call before any group is built.

It runs through the store, not a collective, because only a store can tell who is absent. Each rank stores
its settings under their hash and signs in. The last to arrive, or the first to give up, writes one verdict
that every rank reads, a late one too.
"""

import hashlib
import json
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ._errors import AgreementError
from ._text import name_ranks

WARN_AFTER = timedelta(minutes=1)
_FAILED_RANK_WAITS = timedelta(seconds=10)  # enough to hear how the others differ, yet a prompt error
_HOST_LINGERS_SECONDS = 3.0
_MOST_VALUES = 6


@dataclass(frozen=True)
class Ballot:
    """What one rank brings to the roll call."""

    settings: Mapping[str, str]  # must be equal on all ranks
    numbers: Mapping[str, int]  # may differ; every rank learns the largest of each
    failure: Exception | None = None  # why this rank cannot go on


class RollCall:
    """One meeting of all ranks of the world."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, purpose: str) -> None:
        self.rank, self.world_size, self.purpose = rank, world_size, purpose
        # Counted in the store, which may outlive both a world group and (under torchrun) the process.
        prefix = f"parallel_state/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self.number = store.add(f"{prefix}/calls/{rank}", 1)
        self.store: Any = dist.PrefixStore(f"{prefix}/{self.number}", store)

    def agree(self, ballot: Ballot, timeout: timedelta) -> dict[str, int]:
        """Return the largest of each of the ballots' numbers, or raise on every rank."""
        try:
            verdict = self._meet(ballot, min(timeout, _FAILED_RANK_WAITS) if ballot.failure else timeout)
        except dist.DistError as error:
            raise ballot.failure or AgreementError(
                f"{self.purpose}: rank {self.rank} lost the store while it waited for the other ranks. "
                "The process that hosts it (rank 0, or the launcher) has probably died: read its log."
            ) from error
        if ballot.failure and not verdict["differences"]:
            raise ballot.failure
        if problems := verdict["differences"] + verdict["others"]:
            raise AgreementError("\n".join([f"{self.purpose} built no group.", *problems])) from ballot.failure
        return verdict["numbers"]

    def _meet(self, ballot: Ballot, patience: timedelta) -> dict[str, Any]:
        failure = ballot.failure and f"{type(ballot.failure).__name__}: {ballot.failure}"
        record = json.dumps([ballot.settings, failure], sort_keys=True)
        digest = hashlib.blake2b(record.encode(), digest_size=8).hexdigest()
        self.store.set(digest, record)
        self.store.append("arrivals", json.dumps([self.rank, digest, ballot.numbers]) + ",")
        is_last = self.store.add("count", 1) == self.world_size
        if is_last or not self._wait_and_warn(patience):
            self.store.compare_set("verdict", "", json.dumps(self._judge(patience)))
        verdict = json.loads(self.store.get("verdict"))
        if verdict["differences"] or verdict["others"]:
            self._leave()
        return verdict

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
            f"{WARN_AFTER.total_seconds():g} s. It gives up at {patience.total_seconds():g} s.",
            RuntimeWarning,
            stacklevel=2,
        )
        return self._wait(patience - WARN_AFTER)

    def _wait(self, patience: timedelta) -> bool:
        try:
            self.store.wait(["verdict"], max(patience, timedelta(milliseconds=1)))  # zero means for ever
        except RuntimeError:
            return self.store.check(["verdict"])  # raises if that was a dead store rather than a timeout
        return True

    def _leave(self) -> None:
        """Rank 0 usually hosts the store, so it must not die of the verdict before the others have read it."""
        self.store.add("count", -1)
        deadline = time.monotonic() + _HOST_LINGERS_SECONDS
        while self.rank == 0 and self.store.add("count", 0) > 0 and time.monotonic() < deadline:
            time.sleep(0.005)

    def _arrivals(self) -> list[tuple[int, str, dict[str, int]]]:
        return json.loads(f"[{self.store.get('arrivals').decode().rstrip(',')}]")

    def _missing(self, arrivals: list[tuple[int, str, dict[str, int]]]) -> set[int]:
        return set(range(self.world_size)).difference(rank for rank, _, _ in arrivals)

    def _judge(self, waited: timedelta) -> dict[str, Any]:
        arrivals = self._arrivals()
        ranks_by_digest: dict[str, list[int]] = defaultdict(list)
        numbers: dict[str, int] = {}
        for rank, digest, offered in arrivals:
            ranks_by_digest[digest].append(rank)
            for name, value in offered.items():
                numbers[name] = max(value, numbers.get(name, value))

        camps, failures = [], []
        for digest, ranks in ranks_by_digest.items():
            settings, failure = json.loads(self.store.get(digest))
            camps.append((settings, ranks))
            if failure:
                failures.append(f"On {name_ranks(ranks)}: {failure}")
        others = failures[:_MOST_VALUES]
        if missing := self._missing(arrivals):
            others.append(
                f"After {waited.total_seconds():g} s, {name_ranks(missing)} of {self.world_size} had not "
                "arrived. Every rank must make this call: look for a crash or another code path there, "
                "or raise distributed_timeout_minutes."
            )
        return {"differences": _differences(camps), "others": others, "numbers": numbers}


def _differences(camps: list[tuple[dict[str, str], list[int]]]) -> list[str]:
    """A line for each setting that has several values, the commonest value first."""
    lines = []
    # A rank that failed early lacks the settings that are derived from others; its failure says why.
    for name in dict.fromkeys(name for settings, _ in camps for name in settings):
        holders: dict[str, list[int]] = defaultdict(list)
        for settings, ranks in camps:
            if name in settings:
                holders[settings[name]] += ranks
        if len(holders) > 1:
            values = sorted(holders.items(), key=lambda item: (-len(item[1]), min(item[1])))
            shown = [f"{value} on {name_ranks(ranks)}" for value, ranks in values[:_MOST_VALUES]]
            rest = f"; and {len(values) - len(shown)} more values" if len(values) > len(shown) else ""
            lines.append(f"  {name}: {'; '.join(shown)}{rest}")
    return ["The ranks disagree:", *lines, "Pass the same settings on every rank."] if lines else []
