"""How the audit's digests and findings travel between the ranks of a context.

An optimiser's step is not a collective, so no rank may wait for another there. A rank posts its
digest to the store, and then reads those that its peers have posted. Of any two ranks the later one
sees both digests, so every comparison is made once all have stepped. A rank that finds a fault
posts that too. All raise it at their next step, or at their next call together.
"""

import json
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from .._allow import CHECKS, how_to_allow, is_allowed
from .._errors import AgreementError
from .attendance import attendance
from .deadline import within
from .participants import Participants

_FIRST_STEPS = 4
PERIOD = 251  # a prime, so that models or layers which take turns are all audited
_LOOKS = 4  # for findings, after an audit: a peer may be some steps behind
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.01


def is_audited(number: int) -> bool:
    """Whether that step or call is audited: 1, 2, 3, 4, 8, 16, ... 128, and then every 251st."""
    if number < PERIOD:
        return 0 < number <= _FIRST_STEPS or number.bit_count() == 1
    return number % PERIOD == 0


class Finding(NamedTuple):
    """A fault, and the name under which `allow` knows the check that found it."""

    check: str
    message: str

    def error(self) -> AgreementError:
        return AgreementError(f"{self.message} {how_to_allow(self.check)}")


class _Posted(NamedTuple):
    """A finding, and when it was made. Slower ranks must not raise it before its finder would."""

    check: str
    message: str
    step: int
    calls: int


class AuditChannel:
    """One rank's end of it. If the store is lost, comparisons are left out.

    Attributes:
        has_peers: False if the other ranks are not real, as in a dry run.
        calls: How many calls this rank has made that all ranks make, such as clipping or a save.
        counts: Numbers that all ranks assign in the same order: of calls by name, and of models.
    """

    def __init__(self, ranks: Participants) -> None:
        self.has_peers = not ranks.is_alone
        self.calls = 0
        self.counts: Counter[str] = Counter()
        self._size = len(ranks.ranks)
        self._errors_channel = f"{ranks.channel}:audit"
        self._attendance = attendance()
        self._prefix = f"{ranks.channel}/audit"
        self._own: dict[str, _Posted] = {}  # by check
        self._looks_left = 0

    def exchange(self, scope: str, digest: Any, peers: Iterable[int]) -> list[Any]:
        """Post this rank's `digest`, in place of its last. Returns those that `peers` have posted.

        Args:
            scope: What the digest describes. Only digests of one scope meet.
            peers: Global ranks.
        """
        self._looks_left = _LOOKS
        found = []
        with suppress(RuntimeError):  # a file store raises plain ones
            packed = zlib.compress(json.dumps(digest).encode(), 1)
            self._store.set(f"{self._prefix}/{scope}/{self._attendance.rank}", packed)
            for key in (f"{self._prefix}/{scope}/{peer}" for peer in peers):
                if self._store.check([key]):
                    found.append(json.loads(zlib.decompress(self._store.get(key))))
        return found

    def report(self, finding: Finding, step: int = 0) -> None:
        """Have all ranks raise `finding`, which this rank made at that step of its optimiser."""
        if is_allowed(finding.check) or finding.check in self._own:
            return
        self._own[finding.check] = posted = _Posted(*finding, step, self.calls)
        if not self.has_peers:
            self._raise(finding)
        with suppress(RuntimeError):
            self._store.compare_set(self._key(finding.check), "", json.dumps(posted))
            self._store.add(self._key("any"), 1)

    def before_step(self, step: int, calls_at_last_step: int) -> None:
        """Raise what was found at an earlier step, if the loop has no call that all ranks make."""
        if self._looks_left and self.calls == calls_at_last_step:
            self._looks_left -= 1
            self._raise_first(one for one in self._findings() if one.step < step)

    @contextmanager
    def step_call(self, name: str) -> Iterator[None]:
        """Surrounds a call of every step that ends in a collective of all ranks.

        It asks the store only after an audit, or where other ranks will have had one.
        """
        self.counts[name] += 1
        yield
        self.calls += 1
        if self._looks_left or is_audited(self.counts[name] - 1):
            self._looks_left = max(self._looks_left - 1, 0)
            self._raise_earlier()

    @contextmanager
    def meeting(self) -> Iterator[None]:
        """Surrounds a roll call of all ranks, after which no comparison is open."""
        self.calls += 1
        try:
            yield
        except AgreementError:
            with suppress(TimeoutError):  # the store may be frozen
                within(2 * _PATIENCE_SECONDS, self._raise_earlier)  # why a rank did not come
            raise
        self._looks_left = 0
        self._raise_earlier()

    def close(self) -> None:
        """Raise what the last audit found. Other ranks need not call this, so it waits briefly."""
        if not self.has_peers or not dist.is_initialized():
            return

        def settle() -> None:
            self._count_in(f"{self._prefix}/closed", waits=self._looks_left > 0)
            self._raise_first(self._findings())

        with suppress(TimeoutError):
            within(3 * _PATIENCE_SECONDS, settle)

    @property
    def _store(self) -> Any:
        return self._attendance.store

    def _key(self, name: str) -> str:
        """A program that catches the error and goes on has new findings under new keys."""
        return f"{self._prefix}/{self._attendance.counts.get(self._errors_channel, 0)}/{name}"

    def _findings(self) -> list[_Posted]:
        """The first of each check, those that are likelier to be the cause first."""
        with suppress(RuntimeError):
            if not (self.has_peers and self._store.check([self._key("any")])):
                return []
            keys = [key for check in CHECKS if self._store.check([key := self._key(check)])]
            return [_Posted(*json.loads(self._store.get(key))) for key in keys]
        return list(self._own.values())

    def _raise_earlier(self) -> None:
        self._raise_first(one for one in self._findings() if one.calls < self.calls)

    def _raise_first(self, findings: Iterable[_Posted]) -> None:
        for check, message, _, _ in findings:
            if not is_allowed(check):
                self._raise(Finding(check, message))

    def _raise(self, finding: Finding) -> None:
        readers = self._key("readers")
        self._own.clear()
        self._looks_left = 0
        # Ranks at a roll call see by this count that they wait in vain.
        self._attendance.begin("the audit's error", self._errors_channel)
        if self.has_peers:
            with suppress(RuntimeError):
                self._attendance.publish()
            self._count_in(readers, waits=self._attendance.rank == 0)  # it may host the store
        raise finding.error() from None

    def _count_in(self, key: str, *, waits: bool) -> None:
        """Add this rank to a count. If it `waits`, the others get a few seconds to do the same."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(RuntimeError):
            count = self._store.add(key, 1)
            while waits and count < self._size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS * (1 + self._size / 64))
                count = self._store.add(key, 0)
