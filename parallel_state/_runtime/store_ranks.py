"""Ranks that finish or fail together while another thread uses their groups."""

import json
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from .._errors import AgreementError
from .attendance import attendance
from .ranks import Outcome, Ranks, failure_of

_RANKS_PER_SECOND = 2000  # whose requests the store can serve beside those of the job
# A rank whose heartbeat has stopped for so many beats is dead. A call that holds Python's lock
# stops it too, so the short limit applies only while it keeps a process from exiting.
_SILENT_BEATS = 120
_SILENT_BEATS_AT_EXIT = 10


@dataclass(eq=False)
class BackgroundWork:
    """What the watchdog can see of a `StoreRanks`. Times are those of `time.monotonic`.

    Attributes:
        thread: The one that does this rank's part.
        waiting_since: When that began to wait for other ranks, if it does.
        awaited_since: When the program began to wait for that thread, if it does.
    """

    channel: str = ""
    purpose: str = ""
    members: Sequence[int] = ()
    thread: int | None = None
    waiting_since: float | None = None
    awaited_since: float | None = None
    is_process_exiting: bool = False

    @contextmanager
    def awaited(self) -> Iterator[None]:
        self.awaited_since = time.monotonic()
        try:
            yield
        finally:
            self.awaited_since = None


background_work: weakref.WeakValueDictionary[str, BackgroundWork] = weakref.WeakValueDictionary()


class StoreRanks(Ranks):
    """Serves for one `run_together`, which goes through the store. It outlives groups and world.

    From its making until the end of that call, a thread gives the store this rank's heartbeat.

    Args:
        channel: A name that no other call has had.
        purpose: What the ranks are doing, for messages.
    """

    def __init__(self, ranks: Ranks, channel: str, purpose: str) -> None:
        super().__init__(ranks.members, ranks.rank, ranks.timeout)
        self.work = background_work[channel] = BackgroundWork(channel, purpose, ranks.members)
        self._has_heard_all = False
        self._beat_seconds = 0.5 + self.count / _RANKS_PER_SECOND
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        if self.count > 1:
            self._origin = attendance().store  # on its host, this keeps the server running
            self._heart.start()

    def run_together(self, *args: Any, **kwargs: Any) -> Any:
        self.work.thread = threading.get_ident()
        try:
            return super().run_together(*args, **kwargs)
        finally:
            self.work.thread = None
            self._stop_heartbeat()

    def _collect(self, outcome: Outcome) -> list[Outcome] | None:
        self._store = self._reach(self._connect)
        self.work.waiting_since = time.monotonic()
        if self.rank != 0:
            self._stop_heartbeat()
            self._reach(self._store.set, str(self.rank), _packed(outcome))
            return None
        outcomes = [outcome]
        deadline = time.monotonic() + self.timeout.total_seconds()
        failure = None
        for rank in range(1, self.count):
            if failure is None:  # after that, the others get no more time
                failure = self._reach(self._await, str(rank), rank, deadline)
                outcomes.append(failure or self._reach(self._take, rank))
            else:
                outcomes.append({"value": None})
        self._has_heard_all = failure is None
        self.work.waiting_since = None
        return outcomes

    def _announce(self, outcome: Outcome) -> Outcome:
        if self.rank != 0:
            deadline = time.monotonic() + 2 * self.timeout.total_seconds()  # the first waits too
            if failure := self._reach(self._await, "outcome", 0, deadline):
                return failure
            outcome = _unpacked(self._reach(self._store.get, "outcome"))
            with suppress(RuntimeError):
                self._store.add("readers", 1)
            return outcome
        with suppress(RuntimeError):  # this rank knows the outcome, whatever the store does
            self._store.set("outcome", _packed(outcome))
            self._stop_heartbeat()
            self._await_readers()
        return outcome

    def _await(self, key: str, rank: int, deadline: float) -> Outcome | None:
        """Wait until `rank` has set `key`. Returns a failure if it is dead or late."""
        heard = None
        silent = 0  # beats are counted, as the clock runs on while the whole job is suspended
        while not self._within_a_beat(lambda: self._store.check([key])):
            beats = self._store.add(f"beats/{rank}", 0)
            silent = silent + 1 if beats == heard else 0
            heard = beats
            if self.work.is_process_exiting or not threading.main_thread().is_alive():
                self._store.set("exiting", "")  # rank 0 may be waiting for a dead rank
            limit = _SILENT_BEATS_AT_EXIT if self._store.check(["exiting"]) else _SILENT_BEATS
            if silent >= limit:
                why = (
                    f"gave no sign of life for {silent * self._beat_seconds:.0f} s. See if it died"
                )
            elif time.monotonic() > deadline:
                why = f"took more than {self.timeout.total_seconds():g} s. See if its disk hangs"
            else:
                continue
            return failure_of(AgreementError(f"In {self.work.purpose}, {self.name([rank])} {why}."))
        return None

    def _await_readers(self) -> None:
        """The store may end with this process. A rank that lives reads it at once."""
        for _ in range(_SILENT_BEATS_AT_EXIT if self._has_heard_all else 1):
            if self._within_a_beat(lambda: self._store.add("readers", 0) == self.count - 1):
                for key in ("outcome", "readers", "exiting", "beats/0"):
                    self._store.delete_key(key)
                return

    def _within_a_beat(self, is_true: Callable[[], bool]) -> bool:
        """It polls, since the store logs each wait that times out."""
        end = time.monotonic() + self._beat_seconds
        while not is_true():
            if time.monotonic() > end:
                return False
            time.sleep(0.01 + self.count / _RANKS_PER_SECOND)
        return True

    def _take(self, rank: int) -> Outcome:
        outcome = _unpacked(self._store.get(str(rank)))
        self._store.delete_key(str(rank))
        self._store.delete_key(f"beats/{rank}")
        return outcome

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the work's own thread will say that the store is lost
            store = None
            while not self._stop.wait(self._beat_seconds):
                store = store or self._connect()
                store.add(f"beats/{self.rank}", 1)

    def _stop_heartbeat(self) -> None:
        self._stop.set()
        if self._heart.is_alive():  # a thread that is in the store as Python ends aborts it
            self._heart.join(self._beat_seconds)

    def _connect(self) -> Any:
        """A client serves one thread at a time."""
        return dist.PrefixStore(self.work.channel, self._origin.clone())

    def _reach(self, request: Any, *arguments: Any) -> Any:
        try:
            return request(*arguments)
        except RuntimeError as error:  # a file store's are plain ones
            raise AgreementError(
                f"The outcome of {self.work.purpose} is not known: {self.name([0])} or the store "
                f"does not answer ({error}). See if it died."
            ) from error


def _packed(outcome: Outcome) -> bytes:
    return zlib.compress(json.dumps(outcome).encode(), 1)  # the store takes 8 MiB in a value


def _unpacked(data: bytes) -> Outcome:
    return json.loads(zlib.decompress(data))
