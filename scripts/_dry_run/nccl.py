"""Serving one rank's calls of NCCL, through the matcher.

An operation reads its input when it is called. Its result is written as late as CUDA allows: when
the host has waited for it, or when a stream that has waited for it next uses memory.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

from parallel_state._gpus import Gpu

from .._hardware import COMMUNICATOR_BYTES, GPUS_PER_HOST, PEER_BYTES, Link
from .._user_script import current_line
from . import stub
from .client import Client
from .collectives import (
    FROM_ROOT,
    REDUCTIONS,
    TO_ROOT,
    TRANSFERS,
    Collective,
    Communicator,
    note_absent_roots,
    size_of,
)
from .groups import Groups
from .messages import OutOfMemory, RankOperation
from .operators import is_computed
from .recording import NcclWork

# In the order of ncclDataType_t.
_DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)
_HEADER_BYTES = 2**16  # of a large message of bytes, whose start may say what the rest is
_SENDS_A_PART_TO_EACH = ("reduce_scatter", "all_to_all", "scatter")
_GETS_A_PART_FROM_EACH = ("all_gather", "all_to_all", "gather")


class _Posted(NamedTuple):
    """An operation in a batch that has not been launched."""

    collective: Collective
    operation: RankOperation
    communicator: int  # its address
    part_bytes: int


class _NcclBatch(threading.local):
    """What a thread has posted between `ncclGroupStart` and `ncclGroupEnd`, by stream."""

    def __init__(self) -> None:
        self.depth = 0
        self.posted: dict[int, list[_Posted]] = defaultdict(list)


class Nccl:
    """One rank's NCCL. A method that takes a `StubCall` is named as that call's `what`.

    Attributes:
        launches: This rank's launches so far, each with its number.
        most_buffer_bytes: The most that was allowed at once for the communicators' buffers.
        next_stage: The first rank that this one has sent to without receiving.
        on_next_stage: Called when that is known.
    """

    def __init__(self, client: Client, groups: Groups, gpu: Gpu) -> None:
        self.launches: list[tuple[int, NcclWork]] = []
        self.most_buffer_bytes = 0
        self.next_stage: int | None = None
        self.on_next_stage: Callable[[], None] = lambda: None
        self._link_between = cache(partial(Link.between, gpu))
        self._direct_peers: dict[int, set[int]] = defaultdict(set)  # by communicator
        self._client = client
        self._groups = groups
        self._communicators: dict[int, Communicator] = {}
        self._factors: list[float] = []  # of scaled sums, whose numbers follow NCCL's reductions
        self._batch = _NcclBatch()
        self._streams: dict[int, int] = {}  # the address of each launch's clock, by its number
        self._undelivered: dict[int, list[Collective]] = {}  # launches whose results are unwritten
        self._delivering = threading.Lock()

    def connect(self, call: stub.StubCall) -> None:
        self._communicators[call.communicator] = self._groups.being_connected()
        self._wait_for_members("connecting", self._communicators[call.communicator])
        self._allow_for(call.communicator, COMMUNICATOR_BYTES)

    def split(self, call: stub.StubCall) -> None:
        self._wait_for_members("splitting", self._communicators[call.communicator])
        if call.target:
            new = self._communicators[call.target] = self._groups.being_split_off()
            handle = stub.CommunicatorHandle.from_address(call.target)
            handle.size, handle.rank = len(new.members), new.members.index(self._client.rank)
            self._allow_for(call.target, COMMUNICATOR_BYTES)

    def scaled_sum(self, call: stub.StubCall) -> None:
        dtype = _DTYPES[call.dtype]
        factor = stub.memory_at(call.source, dtype.itemsize).view(dtype).item()
        if factor not in self._factors:
            self._factors.append(factor)
        number = len(REDUCTIONS) + self._factors.index(factor)
        ctypes.c_int.from_address(call.target).value = number

    def group_start(self, _call: stub.StubCall) -> None:
        self._batch.depth += 1

    def group_end(self, _call: stub.StubCall) -> None:
        self._batch.depth -= 1
        self._launch_batch()

    def post(self, call: stub.StubCall) -> None:
        collective = self._collective(call)
        self._connect_directly(call.communicator, collective)
        part_bytes = call.count * _DTYPES[call.dtype].itemsize
        posted = _Posted(collective, collective.operation(), call.communicator, part_bytes)
        self._batch.posted[ctypes.addressof(call.clock.contents)].append(posted)
        self._launch_batch()

    def wait_for(self, clock: stub.Clock) -> None:
        """Have the host wait for all that comes before `clock`."""
        self.deliver(clock)
        if unfinished := [one for one in clock.launches() if not self._client.is_finished(one)]:
            self._client.wait(unfinished)

    def deliver(self, clock: stub.Clock, buffers: list[torch.Tensor] | None = None) -> None:
        """Write the results that come before `clock`: all, or those that lie in `buffers`."""
        if not self._undelivered:
            return
        earlier = sorted(clock.launches() + stub.POLLED.launches())
        latest = {self._streams[number]: number for number in earlier}
        due = [
            number
            for number, collectives in list(self._undelivered.items())
            if number <= latest.get(self._streams[number], 0)
            and (buffers is None or any(_writes_to(one, buffers) for one in collectives))
        ]
        if not due:
            return
        with self._delivering:  # the matcher gives each result once, to whichever thread asks first
            results = self._client.wait(due)
            for number in filter(self._undelivered.__contains__, due):
                for position, collective in enumerate(self._undelivered[number]):
                    if not collective.was_overwritten():
                        collective.complete(results.get(number, {}).get(position, {}))
                del self._undelivered[number]
            stub.UNDELIVERED.value = min(self._undelivered, default=0)

    def _wait_for_members(self, purpose: str, communicator: Communicator) -> None:
        """Block the host until all members have come, as making a communicator does."""
        operation = Collective(self._client, communicator, purpose).operation()
        self._client.wait([self._client.launch([operation], on_nccl=True)])

    def _allow_for(self, communicator: int, size: int) -> None:
        """Take memory for a communicator's buffers. The stub frees it with the communicator."""
        if lacking := stub.LIBRARY_HANDLE.null_charge(communicator, size):
            owner = "NCCL, by the allowance for its buffers,"
            raise OutOfMemory.of(self._client.rank, current_line(), owner, size, lacking)
        handles = map(stub.CommunicatorHandle.from_address, self._communicators)
        self.most_buffer_bytes = max(self.most_buffer_bytes, sum(one.charged for one in handles))

    def _connect_directly(self, communicator: int, collective: Collective) -> None:
        """Allow for buffers of each peer on this host that an operation reaches with no ring."""
        rank = self._client.rank
        first = rank - rank % GPUS_PER_HOST
        peers = collective.direct_peers.intersection(range(first, first + GPUS_PER_HOST)) - {rank}
        if new := peers - self._direct_peers[communicator]:
            self._direct_peers[communicator] |= new
            self._allow_for(communicator, len(new) * PEER_BYTES)

    def _collective(self, call: stub.StubCall) -> Collective:
        kind, dtype = call.name.decode(), _DTYPES[call.dtype]
        communicator = self._communicators[call.communicator]
        members = len(communicator.members)
        has_peer = kind in (*FROM_ROOT, *TO_ROOT, *TRANSFERS)
        peer = communicator.members[call.peer] if has_peer else None

        sources = self._parts(call, call.source, members if kind in _SENDS_A_PART_TO_EACH else 1)
        targets = self._parts(call, call.target, members if kind in _GETS_A_PART_FROM_EACH else 1)
        # Waiting for results elsewhere too would block the host where CUDA does not.
        self.deliver(call.clock.contents, sources + targets)
        self._drop_results_in(targets)
        reduction = None
        if "reduce" in kind and call.reduction < len(REDUCTIONS):
            reduction = list(REDUCTIONS)[call.reduction]
        elif "reduce" in kind:
            reduction = "sum"
            sources = [x * self._factors[call.reduction - len(REDUCTIONS)] for x in sources]
        size = size_of(call.count, dtype)
        return Collective(self._client, communicator, kind, size, sources, targets, reduction, peer)

    def _parts(self, call: stub.StubCall, address: int | None, count: int) -> list[torch.Tensor]:
        """One of the call's buffers, as `count` CPU tensors, if its values are computed."""
        dtype = _DTYPES[call.dtype]
        part_bytes = call.count * dtype.itemsize
        if not is_computed(dtype, call.count):
            is_message = call.name.decode() in TRANSFERS and dtype == torch.uint8
            part_bytes = _HEADER_BYTES if is_message else 0
        if not address or not part_bytes:
            return []
        return list(stub.memory_at(address, part_bytes * count).view(dtype).chunk(count))

    def _drop_results_in(self, buffers: list[torch.Tensor]) -> None:
        """Forget the pending results in `buffers`: nothing waited for them, and they are reused."""
        for collectives in list(self._undelivered.values()):
            for collective in collectives:
                if _writes_to(collective, buffers):
                    collective.targets = ()

    def _launch_batch(self) -> None:
        while self._batch.posted and not self._batch.depth:
            stream, batch = self._batch.posted.popitem()
            after = stub.Clock.from_address(stream).launches()
            number = self._client.launch([one.operation for one in batch], after, on_nccl=True)
            self.launches.append((number, self._work_of(batch)))
            stub.LIBRARY_HANDLE.null_log_launch(stream, number)
            self._streams[number] = stream
            collectives = [posted.collective for posted in batch]
            _share_own_parts(collectives)
            note_absent_roots(collectives, self._client)
            for posted in batch:
                stub.LIBRARY_HANDLE.null_add_launch(stream, posted.communicator, number)
                posted.collective.begin(poison=bool(stub.COMPUTES_ALL))
            if any(collective.targets for collective in collectives):
                self._undelivered[number] = collectives
                stub.UNDELIVERED.value = min(self._undelivered, default=0)
            self._note_next_stage(collectives)

    def _note_next_stage(self, batch: list[Collective]) -> None:
        peers = {one.peer if one.kind == "send" else None for one in batch}
        if self.next_stage is None and len(peers) == 1 and None not in peers:
            (self.next_stage,) = peers
            self.on_next_stage()

    def _work_of(self, batch: list[_Posted]) -> NcclWork:
        """A batch's operations that go the same way over one kind of link take turns on it."""
        rank = self._client.rank
        loads: dict[tuple[bool, Link], float] = defaultdict(float)  # by whether it is a receive
        _, role, members = batch[0].collective.communicator
        sent = 0
        for collective, _, _, part_bytes in batch:
            kind = collective.kind
            size = _sent_bytes(kind, part_bytes, len(members), collective.peer == rank)
            sent += size
            if not (peers := collective.direct_peers):
                loads[False, self._link_between(members)] += size
            for peer in peers - {rank}:
                loads[kind == "recv", self._link_between((rank, peer))] += part_bytes
        return NcclWork(
            " and ".join(dict.fromkeys(one.collective.kind for one in batch)),
            f"{role} group of {len(members)}" if role == "unnamed" else role,
            batch[0].communicator,
            keys=tuple(one.operation.key for one in batch),
            sent_bytes=sent,
            seconds=max((link.seconds(load) for (_, link), load in loads.items()), default=0.0),
        )


def _share_own_parts(batch: list[Collective]) -> None:
    """Let this rank's own part stand for those of the ranks that do not run, across a batch.

    Torch may build a gather from broadcasts, or an all-to-all from sends, of which one is ours.
    """
    by_size = {one.size: one.own_part for one in batch if one.own_part}
    for one in batch:
        one.own_part = one.own_part or by_size.get(one.size)


def _writes_to(collective: Collective, buffers: list[torch.Tensor]) -> bool:
    """Whether its targets overlap `buffers`. A storage is just the memory that NCCL was given."""
    if not collective.targets:
        return False
    written = collective.targets[0].untyped_storage()
    return any(
        other.data_ptr() < written.data_ptr() + written.nbytes()
        and written.data_ptr() < other.data_ptr() + other.nbytes()
        for other in (x.untyped_storage() for x in buffers[:1] + buffers[-1:])
    )


def _sent_bytes(kind: str, part_bytes: int, members: int, is_peer: bool) -> int:
    """The bytes that a rank sends. `is_peer` is whether it is the root, or sends to itself."""
    if kind in TRANSFERS:
        return part_bytes if kind == "send" and not is_peer else 0
    if kind == "all_reduce":
        return 2 * part_bytes * (members - 1) // members
    if kind in ("broadcast", "reduce", "gather"):
        return part_bytes if members > 1 else 0
    return part_bytes * (members - 1) if kind != "scatter" or is_peer else 0
