"""What this rank is waiting for.

Collectives come from torch's flight recorder, and roll calls from the rank's call log. Sends and
receives are counted here. A call that the recorder has not seen yet, such as NCCL's first on a
group, is found on the stack. A save in the background counts only while the program waits for it.
"""

import math
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .. import _torch_private
from .._groups import current, groups_of, role_table_of
from .._peers import CallLog, SharedCall
from .._torch_private import Operation, is_communication_error
from .._validation import listed, runs_of
from .connection import Intervals
from .messages import Runs, Status, Wait, transfer_key

# Of a group's own timeout, at which NCCL kills the process. The report must be out by then.
_SHARE_OF_TIMEOUT = 0.75
# What torch raises for a group that the main thread has destroyed just now.
_GROUP_DESTROYED = (KeyError, ValueError, RuntimeError)
_MOST_FRAMES = 20
_MOST_ROLES = 6
_HIDDEN_FRAMES = {"_call_impl", "_wrapped_call_impl", "decorate_context"}
_COMMUNICATION_MODULES = {
    f"torch.distributed.{name}" for name in ("distributed_c10d", "utils", "_functional_collectives")
}
_TRANSFERS = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}


class _PointToPoint(NamedTuple):
    """A send or a receive."""

    group_name: str
    channel: str
    operation: str
    peer: int | None  # a global rank, or any
    begun_at: float


class Observer:
    """Follows this rank's communications, and tells when one is overdue.

    Make it in the thread that trains, which afterwards calls only the `note_` methods.
    """

    def __init__(self, seconds: float, log: CallLog) -> None:
        self._seconds = seconds
        self._log = log
        self._main_thread = threading.get_ident()
        self._has_recorder = _torch_private.recorder_switched_off_by() is None
        self._transfers: Counter[str] = Counter()
        self._works: WeakKeyDictionary[dist.Work, _PointToPoint] = WeakKeyDictionary()
        self._blocked: dict[int, _PointToPoint] = {}  # by thread, each as begun when the wait was
        self._latest_transfer: _PointToPoint | None = None
        self._progress: object = None
        self._lags: dict[object, float] = {}  # since when a communicator has finished nothing
        self._least_limit = self._shortest_limit(_groups_by_name())  # of the groups' limits
        self.start_clocks()

    @property
    def pause(self) -> float:
        """The seconds until `has_new_stall` should be called again."""
        interval = Intervals(self._least_limit).poll
        left = self._next_read_at - time.monotonic()
        return left if 0 < left < interval else interval

    def start_clocks(self) -> None:
        """Measure the age of every wait from now, as after the process was suspended."""
        self._started_at = time.monotonic()
        self._moved_at = self._started_at  # when any communication last began or ended
        self._out_of_torch_at = self._started_at
        self._next_read_at = 0.0
        self._overdue: set[object] = set()

    def note_transfer(
        self,
        operation: str,
        group: dist.ProcessGroup,
        peer: int | None,
        tag: int,
        work: dist.Work | None,
    ) -> None:
        name = group.group_name
        if peer is not None and name:  # a group without a name is not torch.distributed's
            peer = dist.get_global_rank(group, peer)
        channel = f"{name}/{tag}" if tag else name
        transfer = _PointToPoint(name, channel, operation, peer, time.monotonic())
        self._transfers[transfer_key(channel, operation, peer)] += 1
        self._latest_transfer = transfer
        if work is not None:
            self._works[work] = transfer

    def note_waiting(self, work: dist.Work | None) -> None:
        """Count a transfer as a wait while a thread blocks on it: Gloo does not report its end."""
        thread = threading.get_ident()
        if work is None:
            self._blocked.pop(thread, None)
        elif transfer := self._works.get(work):
            self._latest_transfer = transfer._replace(begun_at=time.monotonic())
            self._blocked[thread] = self._latest_transfer

    def has_new_stall(self) -> bool:
        """Whether a wait has become overdue. Reading the recorder is slow, so it is rarely done."""
        try:
            return self._has_new_stall()
        except _GROUP_DESTROYED:
            return False

    def status(self, error: BaseException | None) -> Status:
        """This rank's `Status`. If `error` is a communication's, the latest counts as a wait."""
        if error is None:
            stack = self._stacks()
        else:  # its traceback begins in the watchdog's own block
            stack = _format_stack(traceback.extract_tb(error.__traceback__)[1:])
        try:
            groups = _groups_by_name()
            operations = _torch_private.recorded_operations()
            waits = self._waits(groups, operations)
            if not waits and is_communication_error(error):
                waits = self._latest(groups, operations)
        except _GROUP_DESTROYED:
            return Status([], {}, {}, stack)
        entered = {one.group_name: one.number for one in operations if not one.is_p2p}
        entered |= self._log.counts
        entered |= {one.channel: one.number for one in self._store_calls() if one.waiting_since}
        for wait in waits:
            entered[wait.channel] = max(entered.get(wait.channel, 0), wait.number or 0)
        return Status(waits, entered, dict(self._transfers), stack)

    def _has_new_stall(self) -> bool:
        now = time.monotonic()
        still_for = now - self._no_progress_since(now)
        if still_for < Intervals(self._least_limit).poll:
            return False
        groups = _groups_by_name()  # there may be new ones, or new timeouts
        shortest = self._least_limit = self._shortest_limit(groups)
        # It may have stood still for one polling interval before that was seen.
        if still_for + Intervals(shortest).poll < shortest or now < self._next_read_at:
            return False
        waits = self._waits(groups, _torch_private.recorded_operations())
        remaining = [self._limit_of(wait, groups) - wait.age for wait in waits]
        self._next_read_at = now + min([shortest, *(left for left in remaining if left > 0)])
        overdue = {
            (wait.channel, wait.number or self._latest_transfer)
            for wait in waits
            if wait.is_overdue
        }
        is_new = not overdue <= self._overdue
        self._overdue = set(overdue)
        return is_new

    def _no_progress_since(self, now: float) -> float:
        """The earliest time at which a wait may have begun, by the recorder's cheap summary."""
        progress = _torch_private.communication_progress()
        if (progress, self._latest_transfer) != self._progress:
            self._progress = progress, self._latest_transfer
            self._moved_at = now
        lagging = [(key, done) for key, (begun, done) in progress.items() if begun != done]
        self._lags = {lag: self._lags.get(lag, now) for lag in lagging}
        if self._moved_at == now or self._call_into_torch() is None:
            self._out_of_torch_at = now
        begun = [transfer.begun_at for transfer in self._blocked_transfers()]
        begun += [now - wait.age for wait in self._of_store_calls()]
        return min([self._moved_at, *self._lags.values(), *begun])

    def _waits(
        self, groups: dict[str, dist.ProcessGroup], operations: list[Operation]
    ) -> list[Wait]:
        found = [self._of_operation(one, groups) for one in operations if not one.is_finished]
        found += [self._of_transfer(one, groups) for one in self._blocked_transfers()]
        found += self._of_store_calls()
        found = found or self._of_stack(operations)
        oldest: dict[object, Wait] = {}
        for wait in found:
            age = min(wait.age, time.monotonic() - self._started_at)
            is_overdue = age >= self._limit_of(wait, groups)
            key = wait.channel if wait.number else (wait.channel, wait.operation, *wait.runs)
            oldest.setdefault(key, wait._replace(age=age, is_overdue=is_overdue))
        return list(oldest.values())

    def _latest(
        self, groups: dict[str, dist.ProcessGroup], operations: list[Operation]
    ) -> list[Wait]:
        transfer = self._latest_transfer
        age = operations[-1].age if operations else math.inf
        if transfer is not None and time.monotonic() - transfer.begun_at < age:
            return [self._of_transfer(transfer, groups)]
        return [self._of_operation(one, groups) for one in operations[-1:]]

    def _blocked_transfers(self) -> list[_PointToPoint]:
        """The transfers that training threads block on. Other threads may listen all job long."""
        blocked = dict(self._blocked)
        threads = self._training_frames() if blocked else ()
        return [blocked[thread] for thread in threads if thread in blocked]

    def _of_operation(self, operation: Operation, groups: dict[str, dist.ProcessGroup]) -> Wait:
        name = operation.group_name
        group = groups.get(name)
        wait = Wait(name, _place(group), operation.name, None, _members(group), operation.age)
        if operation.is_p2p:  # NCCL's, which may stand for a batch with several peers
            return wait._replace(operation=operation.name.partition(" ")[0])
        return wait._replace(number=operation.number, inputs=operation.inputs)

    def _of_transfer(self, transfer: _PointToPoint, groups: dict[str, dist.ProcessGroup]) -> Wait:
        age = time.monotonic() - transfer.begun_at
        peers = _runs([] if transfer.peer is None else [transfer.peer])
        place = _place(groups.get(transfer.group_name))
        return Wait(transfer.channel, place, transfer.operation, None, peers, age)

    def _of_store_calls(self) -> list[Wait]:
        found = []
        for call in self._store_calls():
            waiting, blocking = call.waiting_since, call.blocking_since
            if waiting and blocking:
                age = time.monotonic() - max(waiting, blocking)
                place = "at a roll call" if call.thread is None else "for the files"
                found.append(
                    Wait(call.channel, place, call.name, call.number, _runs(call.ranks), age)
                )
        return found

    def _store_calls(self) -> list[SharedCall]:
        return self._log.store_calls.copy()  # other threads change the list

    def _of_stack(self, operations: list[Operation]) -> list[Wait]:
        """The wait of a thread that is inside a call of torch's which the recorder lacks."""
        frame = self._call_into_torch()
        if frame is None or not self._has_recorder:  # without it, any progress would go unseen
            return []
        operation = frame.f_code.co_name
        age = time.monotonic() - max(self._moved_at, self._out_of_torch_at)
        arguments = frame.f_locals
        group = arguments.get("process_group")
        if "group" in arguments:
            group = dist.group.WORLD if arguments["group"] is None else arguments["group"]
        if not isinstance(group, dist.ProcessGroup):
            return [Wait("", "of torch.distributed", operation, None, [], age)]
        name = group.group_name
        if operation in _TRANSFERS:
            return [Wait(name, _place(group), operation, None, [], age)]
        numbers = [one.number for one in operations if one.group_name == name and not one.is_p2p]
        number = max(numbers, default=0) + 1
        return [Wait(name, _place(group), operation, number, _members(group), age)]

    def _call_into_torch(self) -> FrameType | None:
        for frame in self._training_frames().values():
            if frame.f_globals.get("__name__") in _COMMUNICATION_MODULES:
                return frame
        return None

    def _training_frames(self) -> dict[int, FrameType]:
        """The frames of the main thread, and of those that Python did not start, as autograd's."""
        started = {thread.ident for thread in threading.enumerate() if "Dummy" not in thread.name}
        frames = sys._current_frames()
        # With this very frame in it, it would be a cycle that keeps the others' tensors alive.
        del frames[threading.get_ident()]
        threads = [self._main_thread, *(thread for thread in frames if thread not in started)]
        return {thread: frames[thread] for thread in threads if thread in frames}

    def _stacks(self) -> str:
        frames = list(self._training_frames().values())
        working = {call.thread for call in self._store_calls() if call.blocking_since}
        frames += [frame for thread, frame in sys._current_frames().items() if thread in working]
        stacks = [_format_stack(traceback.extract_stack(frame)) for frame in frames]
        return "\nand in another thread at:\n".join(stacks)

    def _shortest_limit(self, groups: dict[str, dist.ProcessGroup]) -> float:
        return min(map(self._limit, groups.values()), default=self._seconds)

    def _limit(self, group: dist.ProcessGroup) -> float:
        timeout = _torch_private.timeout_of(group).total_seconds()
        return min(self._seconds, _SHARE_OF_TIMEOUT * timeout)

    def _limit_of(self, wait: Wait, groups: dict[str, dist.ProcessGroup]) -> float:
        group = groups.get(wait.channel.partition("/")[0])
        return self._seconds if group is None else self._limit(group)


def _groups_by_name() -> dict[str, dist.ProcessGroup]:
    return {group.group_name: group for group in _torch_private.live_groups()}


def _members(group: dist.ProcessGroup | None) -> Runs:
    return [] if group is None else _runs(dist.get_process_group_ranks(group))


def _runs(ranks: Iterable[int]) -> Runs:
    return [(run.start, run.stop, run.step) for run in runs_of(ranks)]


def _place(group: dist.ProcessGroup | None) -> str:
    """Name a group for a report by its roles, of which several may share one communicator."""
    if group is None:
        return "on a group that has been destroyed"
    if group is dist.group.WORLD:
        return "on the world group"
    context = current()
    # Of the roles' other names, users know only "amax".
    names = () if context is None else (*role_table_of(context).roles, "amax")
    roles = [name for name in names if groups_of(context).get(name) is group]
    first, *others = map(repr, roles or [group.group_desc])
    if first == "'undefined'":
        return f"on the program's own group {group.group_name}"
    also = f" (also {listed(others, _MOST_ROLES)})" if others else ""
    return f"on the {first} group{also}"


def _format_stack(stack: Iterable[traceback.FrameSummary]) -> str:
    frames = [
        frame
        for frame in stack
        if frame.name not in _HIDDEN_FRAMES and "_torch_private" not in frame.filename
    ]
    return "".join(traceback.format_list(frames[-_MOST_FRAMES:])).rstrip()
