"""How the audit's digests and findings travel between the ranks of a context.

An optimiser's step is not a collective, so no rank may wait for another there. A rank posts its
digest to the store, in place of its last, and then reads those that its peers have posted. Of two
ranks that keep in step, the later one so sees both digests. A rank that finds a fault posts that.

At each of the next few steps, or calls that all ranks make, the first rank to come looks for
findings and posts what it saw. All follow that, so either all raise there or none does.
"""

import atexit
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from .._allow import CHECKS, how_to_allow, is_allowed
from .._errors import AgreementError
from .._launch import fail_at_exit
from .call_log import world_log
from .peers import Peers
from .store import compress, count_in, decompress, within

_FIRST_STEPS = 4
PERIOD = 251  # a prime, so that models or layers which take turns are all audited
_STEPS_OPEN = 3  # after an audit, in which ranks look for findings: a peer may be behind
_PATIENCE_SECONDS = 3.0
_ERRORS = "audit"  # the kind of call under which a raised finding is counted


def is_audited(number: int) -> bool:
    """Whether that step or call is audited: 1, 2, 3, 4, 8, 16, ... 128, and then every 251st."""
    if number < PERIOD:
        return number > 0 and (number <= _FIRST_STEPS or number.bit_count() == 1)
    return number % PERIOD == 0


class Finding(NamedTuple):
    """A fault, and the name under which `allow` knows the check that found it."""

    check: str
    message: str

    def error(self) -> AgreementError:
        return AgreementError(f"{self.message} {how_to_allow(self.check)}")


class AuditChannel:
    """One rank's access to the digests and findings of a context.

    Attributes:
        has_peers: False if the other ranks are not real, as in a dry run, or the store is lost.
            This rank then raises its findings at once.
        calls: How many calls this rank has made that all ranks make, such as clipping or a save.
        calls_by_name: The same count for each kind of step call.
        ordinals: Counters with which the audit numbers what all ranks meet in the same order.
    """

    def __init__(self, peers: Peers) -> None:
        self.has_peers = not peers.is_alone
        self.calls = 0
        self.calls_by_name: Counter[str] = Counter()
        self.ordinals: Counter[str] = Counter()
        self._peers = peers
        self._prefix = f"{peers.scope}/audit"
        self._log = world_log()
        self._digest_keys: set[str] = set()
        self._own: dict[str, Finding] = {}  # by check, until one is raised
        self._is_open = False  # an audit was so recent that peers may yet report on it

    def exchange(self, scope: str, digest: object, peers: Iterable[int]) -> list[Any]:
        """Post this rank's `digest`, in place of its last. Returns those that `peers` have posted.

        Args:
            scope: What the digest describes. Only digests of one scope meet.
            peers: Global ranks.
        """
        found = []
        own, *keys = (f"{self._prefix}/{scope}/{rank}" for rank in (self._log.rank, *peers))
        self._digest_keys.add(own)
        with self._unless_lost():
            self._log.store.set(own, compress(digest))
            found = [self._log.store.get(key) for key in keys if self._log.store.check([key])]
        return list(map(decompress, found))

    def report(self, finding: Finding) -> None:
        """Have all ranks raise `finding`."""
        if is_allowed(finding.check) or finding.check in self._own:
            return
        if not self._own:
            atexit.register(self._report_at_exit)
        self._own[finding.check] = finding
        if self.has_peers:
            with self._unless_lost():
                self._log.store.compare_set(self._key(finding.check), "", finding.message)
                self._log.store.add(self._key("any"), 1)
        if not self.has_peers:
            self._raise(finding)

    def before_step(self, step: int, point: str, calls_at_last_step: int) -> None:
        """Raise what the last audit found, if the loop has no call that all ranks make.

        Args:
            point: Names this moment of the program, alike on the ranks that wait for each other.
        """
        follows_audit = any(is_audited(step - back) for back in range(1, _STEPS_OPEN + 1))
        self._is_open = follows_audit or is_audited(step)
        if self._is_open and self.calls == calls_at_last_step:
            # At the audited step itself, this only tells a peer that is ahead not to raise yet.
            self._settle(point, looks=follows_audit)

    @contextmanager
    def step_call(self, name: str) -> Iterator[None]:
        """Surround a call of every step. It asks the store for findings only after an audit."""
        self.calls_by_name[name] += 1
        number = self.calls_by_name[name]
        with self._explaining_absences():
            yield
        self.calls += 1
        # A stage with no optimiser goes by its calls.
        if self._is_open or any(is_audited(number - back) for back in range(_STEPS_OPEN + 1)):
            self._settle(str(self.calls))

    @contextmanager
    def roll_call(self) -> Iterator[None]:
        """Surround a roll call of all ranks, after which every comparison has been made."""
        self.calls += 1
        with self._explaining_absences():
            yield
        self._settle(str(self.calls))
        self._is_open = False

    def close(self) -> None:
        """Raise what the last audit found. Other ranks need not call this, so it waits briefly."""
        self.has_peers &= dist.is_initialized()
        with suppress(TimeoutError):  # the store may be frozen
            within(3 * _PATIENCE_SECONDS, self._close)

    def _close(self) -> None:
        if self._count_in(f"{self._prefix}/closed", waits=self._is_open):
            with self._unless_lost():
                for key in self._digest_keys:
                    self._log.store.delete_key(key)
        self._raise_if_found()

    @contextmanager
    def _unless_lost(self) -> Iterator[None]:
        """Go on alone if the store is lost: rank 0 may have finished, and taken it along."""
        try:
            yield
        except RuntimeError:  # a file store raises plain ones
            self.has_peers = False

    @contextmanager
    def _explaining_absences(self) -> Iterator[None]:
        """Raise a finding in place of the error of a missing rank, which may have raised it."""
        try:
            yield
        except AgreementError:
            with suppress(TimeoutError):
                within(2 * _PATIENCE_SECONDS, self._raise_if_found)
            raise

    def _key(self, name: str) -> str:
        """A key that changes with each raised finding, since a program may catch it and go on."""
        return f"{self._prefix}/{self._log.count(self._peers.scope, _ERRORS)}/{name}"

    def _first_finding(self) -> Finding | None:
        """The finding, of those not allowed, that is likeliest to be the cause of the others."""
        checks = [check for check in CHECKS if not is_allowed(check)]
        if self.has_peers:
            with self._unless_lost():
                for check in checks if self._log.store.check([self._key("any")]) else ():
                    if self._log.store.check([self._key(check)]):
                        return Finding(check, self._log.store.get(self._key(check)).decode())
        return next((self._own[check] for check in checks if check in self._own), None)

    def _settle(self, point: str, *, looks: bool = True) -> None:
        """Raise what the first rank at this `point` of the program has seen."""
        seen = self._first_finding() if looks else None
        if self.has_peers:
            with self._unless_lost():
                key = self._key(f"at {point}")
                fields = json.loads(self._log.store.compare_set(key, "", json.dumps(seen)))
                seen = fields and Finding(*fields)
        if seen is not None:
            self._raise(seen)

    def _raise_if_found(self) -> None:
        if (finding := self._first_finding()) is not None:
            self._raise(finding)

    def _raise(self, finding: Finding) -> None:
        readers = self._key("readers")
        self._own.clear()
        atexit.unregister(self._report_at_exit)
        # Ranks at a roll call see by this count that they wait in vain.
        self._log.begin("the audit's error", self._peers.members, self._peers.scope, kind=_ERRORS)
        if self.has_peers:
            with self._unless_lost():
                self._log.publish()
        self._count_in(readers, waits=self._log.rank == 0)  # it may host the store
        raise finding.error() from None

    def _count_in(self, key: str, *, waits: bool) -> bool:
        """Add this rank to a counter, and say whether all are in it. It `waits` a few seconds."""
        if self.has_peers:
            with self._unless_lost():
                seconds = _PATIENCE_SECONDS if waits else 0
                return count_in(
                    self._log.store, key, self._peers.size, seconds, pollers=self._peers.size
                )
        return False

    def _report_at_exit(self) -> None:
        """Print a finding of the program's last step, which no call has raised, and fail."""
        self.has_peers = False
        if (finding := self._first_finding()) is not None:
            print(f"parallel-state: {finding.error()}", file=sys.stderr)
            fail_at_exit()
