"""The transport of `Peers.run` for a background thread, which must leave the groups to training."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from .._errors import AgreementError
from .._validation import name_ranks
from . import missing_ranks
from .call_log import SharedCall, world_log
from .outcome import Outcome
from .store import REQUESTS_PER_SECOND, Store, compress, decompress, poll, with_prefix

# A rank whose heartbeat has stopped for so many beats is dead. A call that holds the GIL stops it
# too, so the short limit applies only while the wait keeps a process from exiting.
_SILENT_BEATS = 120
_SILENT_BEATS_AT_EXIT = 10


class StoreTransport:
    """Carries the outcomes of one `Peers.run` through the store. It outlives groups and world.

    From construction until that call ends, a thread writes this rank's heartbeat to the store.

    Args:
        name: What the ranks are doing, for messages.
        scope: A name that no other call has had.

    Attributes:
        is_process_exiting: The process waits for nothing but this call.
    """

    def __init__(
        self, name: str, scope: str, members: Collection[int], rank: int, timeout: timedelta
    ) -> None:
        self.is_process_exiting = False
        self._members = list(members)
        self._rank = rank
        self._timeout = timeout.total_seconds()
        self._log = world_log()  # on the store's host, this keeps the server running
        self._call = SharedCall(name, self._members, scope, channel=scope, number=1)
        self._has_heard_all = False
        self._beat_seconds = 0.5 + len(members) / REQUESTS_PER_SECOND
        self._stop = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heartbeat.start()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surround the work and the exchange, on the background thread."""
        self._call.thread = threading.get_ident()
        try:
            with self._log.in_store(self._call):
                yield
        finally:
            self._stop_heartbeat()

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Surround the program's wait for that thread. Only then can the call count as a hang."""
        self._call.blocking_since = time.monotonic()
        try:
            yield
        finally:
            self._call.blocking_since = None

    def gather(self, outcome: Outcome) -> list[Outcome] | None:
        """Every rank's outcome on the first rank, and None on the others."""
        with self._explaining_lost_store():
            self._store = self._connect()
            self._call.waiting_since = time.monotonic()
            if self._rank != 0:
                self._stop_heartbeat()
                self._store.set(str(self._rank), compress(outcome))
                return None
            outcomes = [outcome]
            deadline = time.monotonic() + self._timeout
            for rank in range(1, len(self._members)):
                if failure := self._await(str(rank), rank, deadline):
                    outcomes.append(failure)
                    break
                outcomes.append(Outcome(*decompress(self._store.get(str(rank)))))
                self._store.delete_key(str(rank))
                self._store.delete_key(f"beats/{rank}")
            else:
                self._has_heard_all = True
        self._call.waiting_since = None
        return outcomes

    def broadcast(self, outcome: Outcome) -> Outcome:
        """The first rank's outcome."""
        if self._rank == 0:
            with suppress(RuntimeError):  # this rank knows the outcome, whatever the store does
                self._store.set("outcome", compress(outcome))
                self._stop_heartbeat()
                self._await_readers()
            return outcome
        with self._explaining_lost_store():
            deadline = time.monotonic() + 2 * self._timeout  # the first rank waits too
            if failure := self._await("outcome", 0, deadline):
                return failure
            outcome = Outcome(*decompress(self._store.get("outcome")))
        with suppress(RuntimeError):
            self._store.add("readers", 1)
        return outcome

    def _await(self, key: str, rank: int, deadline: float) -> Outcome | None:
        """Wait until `rank` has set `key`. Returns a failure if it is dead or late."""
        heard = None
        silent = 0  # beats are counted, as the clock runs on while the whole job is suspended
        while not self._within_a_beat(lambda: self._store.check([key])):
            beats = self._store.add(f"beats/{rank}", 0)
            silent = silent + 1 if beats == heard else 0
            heard = beats
            if self.is_process_exiting or not threading.main_thread().is_alive():
                self._store.set("exiting", "")  # the first rank may be waiting for a dead one
            limit = _SILENT_BEATS_AT_EXIT if self._store.check(["exiting"]) else _SILENT_BEATS
            awaited = [self._members[rank]]
            if silent >= limit:
                why = missing_ranks.fell_silent(awaited, {}, silent * self._beat_seconds)
            elif time.monotonic() > deadline:
                why = missing_ranks.took_too_long(awaited, self._timeout)
            else:
                continue
            return Outcome.of_error(AgreementError(f"In {self._call.name}, {why}."))
        return None

    def _await_readers(self) -> None:
        """Stay until the others have read the outcome, since the store may end with this rank."""
        others = len(self._members) - 1
        for _ in range(_SILENT_BEATS_AT_EXIT if self._has_heard_all else 1):
            if self._within_a_beat(lambda: self._store.add("readers", 0) == others):
                for key in ("outcome", "readers", "exiting", "beats/0"):
                    self._store.delete_key(key)
                return

    def _within_a_beat(self, is_true: Callable[[], bool]) -> bool:
        return poll(is_true, self._beat_seconds, pollers=len(self._members))

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the working thread will say that the store is lost
            store = None
            while not self._stop.wait(self._beat_seconds):
                store = store or self._connect()
                store.add(f"beats/{self._rank}", 1)

    def _stop_heartbeat(self) -> None:
        self._stop.set()
        # A thread that is in the store as Python ends aborts the process.
        self._heartbeat.join(self._beat_seconds)

    def _connect(self) -> Store:
        """A new client of the store, since a client serves one thread at a time."""
        return with_prefix(self._call.scope, self._log.store.clone())

    @contextmanager
    def _explaining_lost_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # a file store raises plain ones
            raise AgreementError(
                f"The outcome of {self._call.name} is not known: {name_ranks(self._members[:1])} "
                f"or the store does not answer ({error}). See if it died."
            ) from error
