"""Pairing up the ranks' operations by NCCL's rules, and finding hangs and mismatches.

A launch starts when those before it, on its stream and on its communicator, have finished. It
finishes when all its operations have met their peers'. No send is buffered, which is stricter than
NCCL may be for small ones. A rank that does not run is never late.
"""

import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from parallel_state._validation import name_ranks

from . import messages
from .messages import Incoming, JobFailed, Launch, LaunchWait, OperationKey, RankOperation
from .order import LaunchOrder

# How long a silence must last to be a hang, while a rank has another thread that may yet launch.
_SILENCE_SECONDS = 30.0

_Source = TypeVar("_Source", bound=Connection | int)


class Standstill(JobFailed):
    """Every rank that runs waits for another."""


@dataclass
class _LaunchState:
    """A launch that has not finished, or whose results have not been asked for."""

    launch: Launch
    earlier: int  # how many of the launches before it have not finished
    incoming: dict[int, Incoming] = field(default_factory=dict)  # by the index of an operation
    followers: list["_LaunchState"] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return len(self.incoming) == len(self.launch.operations)


class _Arrival(NamedTuple):
    """An operation that has started, by its launch and its position there."""

    state: _LaunchState
    position: int
    rank: int
    operation: RankOperation


class Matcher:
    """Matches the ranks' operations, through a socket in `folder`, while its owner calls `wait`."""

    def __init__(self, folder: Path, ranks: Collection[int]) -> None:
        self._running = set(ranks)
        self._paused: set[int] = set()
        self._order = LaunchOrder()
        self._heard_at = time.monotonic()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / messages.SOCKET))
        self._listener.listen(socket.SOMAXCONN)
        self._connections: list[Connection] = []
        self._flags = {}
        for rank in ranks:
            self._flags[rank] = (folder / messages.FINISHED_FLAGS.format(rank=rank)).open("wb")
            self._flags[rank].truncate(messages.MOST_LAUNCHES)  # it takes no room until written
        self._launches: dict[tuple[int, int], _LaunchState] = {}
        self._latest = dict.fromkeys(ranks, 0)  # the number of each rank's last launch
        self._arrivals: dict[OperationKey, list[_Arrival]] = defaultdict(list)
        self._waits: dict[Connection, LaunchWait] = {}

    def close(self) -> None:
        self._listener.close()
        for connection in self._connections:
            connection.close()
        for file in self._flags.values():
            file.close()

    def rank_has_ended(self, rank: int, *, is_paused: bool = False) -> None:
        self._running.discard(rank)
        if is_paused:
            self._paused.add(rank)

    def rank_goes_on(self, rank: int) -> None:
        self._running.add(rank)
        self._paused.discard(rank)

    def wait(self, others: Sequence[_Source], timeout: float | None = None) -> list[_Source]:
        """`multiprocessing.connection.wait` for `others`, which serves the ranks meanwhile.

        Raises:
            JobFailed: The ranks can never finish.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            standstill = self._heard_at + self._silence_limit()
            left = min(deadline, standstill) - time.monotonic()
            sources = [*others, self._listener, *self._connections]
            ready: list[Any] = wait(sources, None if left == math.inf else max(0.0, left))
            if not ready and standstill <= time.monotonic():
                raise Standstill(*self.hangs())
            for source in ready:
                if source is self._listener:
                    self._connections.append(Connection(self._listener.accept()[0].detach()))
                elif source not in others:
                    self._receive(source)
            theirs = [source for source in ready if source in others]
            if theirs or deadline <= time.monotonic():
                return theirs

    def unmatched(self) -> dict[OperationKey, tuple[Launch, RankOperation]]:
        """The operations that lack a peer, each with its launch. No rank may be at work."""
        while ready := [one for one in self._connections if one.poll()]:
            self._receive(ready[0])
        firsts = (arrivals[0] for arrivals in self._arrivals.values())
        return {one.operation.key: (one.state.launch, one.operation) for one in firsts}

    def hangs(self) -> list[str]:
        """For each operation that lacks a peer: where it began, and where the peer is."""
        places = self._first_arrivals()
        hangs = []
        explained = set()  # the operations that an earlier hang has named as a peer's place
        for key, arrivals in self._arrivals.items():
            if key in explained:
                continue
            operation = arrivals[0].operation
            here = sorted({arrival.rank for arrival in arrivals})
            late = sorted(set(operation.parties) - set(here)) or here
            by_place = defaultdict(list)
            for rank in late:
                by_place[self._place_of(rank, places.get(rank))].append(rank)
            explained |= {places[rank].operation.key for rank in late if rank in places}
            lines = [
                f"Hang: {operation.signature} on {operation.group}, which {name_ranks(here)} began "
                f"at {operation.source_line}, waits for {name_ranks(late)}.",
                *(f"  On {name_ranks(ranks)}, {place}." for place, ranks in by_place.items()),
            ]
            hangs.append("\n".join(lines))
        return hangs

    def _first_arrivals(self) -> dict[int, _Arrival]:
        """Each rank's earliest operation that has started, and lacks a peer."""
        arrivals = (one for some in self._arrivals.values() for one in some)
        latest_first = sorted(arrivals, key=lambda one: -one.state.launch.number)
        return {one.rank: one for one in latest_first}

    def _describe_order(self, conflict: dict[int, RankOperation]) -> str:
        lines = ["Hang: these ranks enter their groups in different orders."]
        places = self._first_arrivals()
        look_alike = len({one.group for one in conflict.values()}) < len(conflict)
        for rank, operation in conflict.items():
            name = f" Its group_name is {operation.key[0].communicator!r}." * look_alike
            lines.append(f"  Rank {rank} starts with {operation}.{name}")
            if rank in places and (earlier := places[rank].operation).key[0].is_for_sends:
                lines.append(f"    It also waits in {earlier}.")
        return "\n".join(lines)

    def _place_of(self, rank: int, arrival: _Arrival | None) -> str:
        if arrival is not None:
            return f"the program waits in {arrival.operation}"
        if rank in self._paused:
            return "the last step has ended without it"
        return "the host waits" if rank in self._running else "the program has ended"

    def _silence_limit(self) -> float:
        """The seconds of silence that prove a hang. They are infinite while a rank is at work."""
        if not self._running or not self._running <= {one.rank for one in self._waits.values()}:
            return math.inf
        held_up = {one.rank for one in self._waits.values() if one.holds_up_rank}
        return 0.0 if self._running <= held_up else _SILENCE_SECONDS

    def _receive(self, connection: Connection) -> None:
        self._heard_at = time.monotonic()
        try:
            message = connection.recv()
        except (EOFError, OSError):
            self._connections.remove(connection)
            self._waits.pop(connection, None)
            connection.close()
            return
        if isinstance(message, JobFailed):
            raise message
        if isinstance(message, Launch):
            self._add(message)
        else:
            self._waits[connection] = message
        self._answer_waits()

    def _add(self, launch: Launch) -> None:
        self._latest[launch.rank] = launch.number
        for operation in launch.operations:
            is_ordered = launch.keeps_order and not operation.key[0].is_for_sends
            if is_ordered and (conflict := self._order.add(launch.rank, operation)):
                raise JobFailed(self._describe_order(conflict))
        earlier = self._unfinished(launch.rank, launch.after)
        state = self._launches[launch.rank, launch.number] = _LaunchState(launch, len(earlier))
        for one in earlier:
            one.followers.append(state)
        startable = [] if earlier else [state]
        while startable:
            for finished in self._start(startable.pop()):
                for follower in finished.followers:
                    follower.earlier -= 1
                    if not follower.earlier:
                        startable.append(follower)

    def _start(self, state: _LaunchState) -> list[_LaunchState]:
        """Start a launch's operations. Returns all ranks' launches that finish as a result."""
        finished = []
        for position, operation in enumerate(state.launch.operations):
            arrivals = self._arrivals[operation.key]
            arrivals.append(_Arrival(state, position, state.launch.rank, operation))
            if operation.signature != arrivals[0].operation.signature:
                raise JobFailed(_mismatch(arrivals[0], arrivals[-1]))
            if len(arrivals) < len(operation.parties):
                continue
            del self._arrivals[operation.key]
            for arrival in arrivals:
                arrival.state.incoming[arrival.position] = {
                    other.rank: other.operation.outgoing[arrival.rank]
                    for other in arrivals
                    if arrival.rank in other.operation.outgoing
                }
                if arrival.state.is_finished:
                    self._finish(arrival.state)
                    finished.append(arrival.state)
        return finished

    def _finish(self, state: _LaunchState) -> None:
        rank, number = state.launch.rank, state.launch.number
        os.pwrite(self._flags[rank].fileno(), b"\1", number)
        if not any(state.incoming.values()):
            del self._launches[rank, number]

    def _unfinished(self, rank: int, numbers: list[int]) -> list[_LaunchState]:
        known = (self._launches.get((rank, number)) for number in numbers)
        return [state for state in known if state and not state.is_finished]

    def _answer_waits(self) -> None:
        for connection, (rank, numbers, _) in list(self._waits.items()):
            # A wait has a connection of its own, on which it can overtake its launches.
            if max(numbers) <= self._latest[rank] and not self._unfinished(rank, numbers):
                del self._waits[connection]
                found = {number: self._launches.pop((rank, number), None) for number in numbers}
                connection.send({number: one.incoming for number, one in found.items() if one})


def _mismatch(*arrivals: _Arrival) -> str:
    first, second = (
        f"rank {one.rank} calls {one.operation.signature} at {one.operation.source_line}"
        for one in sorted(arrivals, key=lambda one: one.rank)
    )
    return f"Mismatch on {arrivals[0].operation.group}: {first}, but {second}."
