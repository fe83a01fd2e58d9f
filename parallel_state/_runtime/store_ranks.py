"""Ranks that finish or fail together while another thread uses their groups."""

import json
import zlib
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from .._errors import AgreementError
from .attendance import attendance
from .ranks import Outcome, Ranks, failure_of


class StoreRanks(Ranks):
    """Serves for one `run_together`, which goes through the store. It outlives groups and world.

    Args:
        channel: A name that no other call has had.
        purpose: What the ranks are doing, for messages.
    """

    def __init__(self, ranks: Ranks, channel: str, purpose: str) -> None:
        super().__init__(ranks.members, ranks.rank, ranks.timeout)
        self._channel = channel
        self._purpose = purpose
        self._has_heard_all = False
        if self.count > 1:
            self._origin = attendance().store  # on its host, this keeps the server running

    def _collect(self, outcome: Outcome) -> list[Outcome] | None:
        # A client serves one thread at a time.
        self._store: Any = dist.PrefixStore(self._channel, self._reach(self._origin.clone))
        if self.rank != 0:
            self._reach(self._store.set, str(self.rank), _packed(outcome))
            return None
        keys = [str(rank) for rank in range(1, self.count)]
        with suppress(RuntimeError):
            self._store.wait(keys, self.timeout)
            self._has_heard_all = True
        return [outcome, *(self._reach(self._outcome_under, key) for key in keys)]

    def _announce(self, outcome: Outcome) -> Outcome:
        if self.rank != 0:
            self._reach(self._store.wait, ["outcome"], 2 * self.timeout)  # the first waits too
            outcome = _unpacked(self._reach(self._store.get, "outcome"))
            with suppress(RuntimeError):
                if self._store.add("readers", 1) == self.count - 1:
                    self._store.set("read", "by all")
            return outcome
        with suppress(RuntimeError):  # this rank knows the outcome, whatever the store does
            self._store.set("outcome", _packed(outcome))
            if self._has_heard_all:
                self._store.wait(["read"], self.timeout)  # the store may end with this process
                for key in ("outcome", "readers", "read"):
                    self._store.delete_key(key)
        return outcome

    def _outcome_under(self, key: str) -> Outcome:
        if not (self._has_heard_all or self._store.check([key])):
            seconds = self.timeout.total_seconds()
            late = f"A rank had not done its part of {self._purpose} {seconds:g} s after the first."
            return failure_of(AgreementError(f"{late} See if it died, or if its disk hangs."))
        outcome = _unpacked(self._store.get(key))
        self._store.delete_key(key)
        return outcome

    def _reach(self, request: Any, *arguments: Any) -> Any:
        try:
            return request(*arguments)
        except RuntimeError as error:  # a file store's are plain ones
            raise AgreementError(
                f"The outcome of {self._purpose} is not known: {self.name([0])} or the store does "
                f"not answer ({error}). See if it died."
            ) from error


def _packed(outcome: Outcome) -> bytes:
    return zlib.compress(json.dumps(outcome).encode(), 1)  # the store takes 8 MiB in a value


def _unpacked(data: bytes) -> Outcome:
    return json.loads(zlib.decompress(data))
