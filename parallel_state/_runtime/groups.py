"""Building and destroying one context's communicators."""

import os
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import StateError
from .._topology import Lane, Options, Ranks, Role, RoleTable, Tuning
from .tuning import UCC_ENVIRONMENT, Tunings, check_environment, nccl_options, network_tuning

#: Group names reserved for one context, per rank of the world: one for each role and each filler.
NAMES_PER_RANK = 256
# A rebuild must not meet its old addresses in the store. It adds this to each name, which no
# counter will reach.
_NAMES_PER_REBUILD = 10**24


def can_build_alone() -> bool:
    """Whether a rank may skip the groups that it is not in.

    Not when torch has every rank meet after each group, nor when the world group is bound to a
    device: NCCL then splits it, which every rank must join.
    """
    world = dist.group.WORLD
    return (
        _torch_private.group_counter() is not None
        and os.environ.get("TORCH_DIST_INIT_BARRIER", "0") != "1"
        and getattr(world, "bound_device_id", None) is None
    )


@dataclass(frozen=True)
class _Request:
    """One communicator. Roles whose requests are equal share it."""

    ranks: Ranks
    backend: str | None
    shared_by: Hashable
    tuning: tuple[tuple[str, int | str], ...] = ()


class Communicators:
    """One rank's process groups in one context. Ranks compare their plans before they build."""

    def __init__(
        self,
        table: RoleTable,
        options: Options,
        rank: int | None,
        tunings: Tunings | None = None,
    ) -> None:
        self.table = table
        self.options = options
        self.timeout = options.timeout
        self._tunings = tunings
        self.members: dict[str, Ranks] = {}
        if rank is not None:
            for role in table.roles.values():
                if ranks := table.own(role, rank):
                    self.members[role.name] = ranks
        self.by_role: dict[str, dist.ProcessGroup] = {}
        self._built: dict[_Request, dist.ProcessGroup] = {}
        self._suspended: list[Any] | None = None
        self._environment: list[str] = []  # the variables that we have set
        self.first_name = 0  # of the group names that are reserved for this context
        self._most_held = 0  # the most communicators that any rank needs
        self._rebuilds = 0

    def borrow(self, group: dist.ProcessGroup) -> None:
        """Serve every role of a one-rank layout with `group`. Its owner destroys it."""
        self.by_role = dict.fromkeys([*self.table.roles, *self.table.aliases], group)

    def check_tunings(self) -> None:
        """Refuse NCCL options that cannot be set, and warn of those that do not apply."""
        unused = []
        for role, request in self._own_requests():
            if request.tuning:
                check_environment(role.name, dict(request.tuning))
                nccl_options(dict(request.tuning))
            elif self._own_tuning(role):
                unused.append(role.name)
        if unused and dist.get_rank() == self.table.members[0] and dist.get_backend() != "fake":
            message = (
                f"The NCCL options of {', '.join(unused)} have no effect: those groups do not run "
                "on NCCL."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def count(self) -> int:
        """How many communicators this rank needs."""
        return len({request for _, request in self._own_requests()})

    def build(self, first_name: int, most_held: int) -> None:
        """Build this rank's groups, or leave none behind. Every rank of the world calls this.

        Torch names a group from a counter, and members meet in the store under that name. That is
        why every rank normally creates every group. Setting the counter to a number reserved for
        our own group, from `first_name` on, lets us skip the others.
        """
        self.first_name = first_name
        self._most_held = most_held
        self._build(first_name, first_name + NAMES_PER_RANK * dist.get_world_size())

    def can_suspend(self) -> bool:
        """Whether `release` can keep the handles.

        Gloo's groups hold no GPU memory, and may stay beside NCCL's.
        """
        on_gpus = [
            group
            for group in self._built.values()
            if dist.get_backend(group) not in ("gloo", "mpi")
        ]
        return bool(on_gpus) and all(_torch_private.suspendable_backend(group) for group in on_gpus)

    def release(self) -> None:
        """Free the communicators' memory. Every member calls this."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if not self.can_suspend():
            self.destroy()
            return
        self.by_role = {}
        self._suspended = []
        # Suspending is a collective. All members hold their groups in the order of the roles.
        for backend in filter(None, map(_torch_private.suspendable_backend, self._built.values())):
            if _is_connected(backend):
                backend.suspend()
                self._suspended.append(backend)

    def restore(self) -> bool:
        """Undo `release`, and say whether the groups are the same objects as before."""
        if self._suspended is None:
            self._rebuilds += 1
            first_name = self.first_name + self._rebuilds * _NAMES_PER_REBUILD
            self._build(first_name, next_name=_torch_private.group_counter() or 0)
            return False
        for backend in self._suspended:
            backend.resume()
        self._suspended = None
        self._publish()
        return True

    def _build(self, first_name: int, next_name: int) -> None:
        has_counter = _torch_private.group_counter() is not None
        if self.options.pipeline_model_parallel_comm_backend == "ucc":
            # UCC reads these at its first send, so they must stay for as long as the group does.
            self._environment = [name for name in UCC_ENVIRONMENT if name not in os.environ]
            os.environ.update({name: UCC_ENVIRONMENT[name] for name in self._environment})
        try:
            if can_build_alone():
                self._build_own(first_name, self._most_held)
            else:
                if has_counter:
                    _torch_private.set_group_counter(first_name)
                self._walk_through_all()
            if self.options._init_mpi_proc_group and dist.is_mpi_available():
                if has_counter:  # the last name of our range, which is the same on all ranks
                    _torch_private.set_group_counter(
                        first_name + NAMES_PER_RANK * dist.get_world_size() - 1
                    )
                self._create("mpi", _Request(tuple(self.table.members), "mpi", None))
        except BaseException:
            self.destroy()
            raise
        finally:
            if has_counter:
                _torch_private.set_group_counter(next_name)
        self._publish()

    def _publish(self) -> None:
        self.by_role = {role.name: self._built[request] for role, request in self._own_requests()}
        for alias, name in self.table.aliases.items():
            if name in self.by_role:
                self.by_role[alias] = self.by_role[name]

    def destroy(self) -> None:
        """Destroy exactly the groups that `build` made."""
        self.by_role = {}
        self._suspended = None
        while self._environment:
            os.environ.pop(self._environment.pop(), None)
        while self._built:
            _, group = self._built.popitem()
            with suppress(ValueError):  # the user has destroyed it already, or the whole world
                dist.destroy_process_group(group)
        _torch_private.forget_device_meshes()

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for group in self._built.values():
            group.set_timeout(timeout)

    def _request(self, role: Role, ranks: Ranks) -> _Request:
        by_lane = {Lane.GLOO: "gloo", Lane.PIPELINE: self.options._p2p_backend}
        backend = by_lane.get(role.lane, self.options._default_backend)
        if role.name == "pp":
            backend = self.options.pipeline_model_parallel_comm_backend or backend
        if dist.get_backend() in (backend, "fake"):
            backend = None
        own = self._own_tuning(role)
        tuning = {}
        if self._tunings and "nccl" in (backend or dist.get_backend_config()):
            tuning = {**network_tuning(ranks, self._tunings.block), **own}
        shared_by: Hashable
        if own or not self.options.share_communicators:
            shared_by = role.name
        elif len(ranks) > 1:
            shared_by = role.lane
        else:
            shared_by = None  # alone, a rank cannot pair up the wrong collectives
        return _Request(ranks, backend, shared_by, tuple(tuning.items()))

    def _own_tuning(self, role: Role) -> Tuning:
        return self._tunings.of(role) if self._tunings else {}

    def _own_requests(self) -> Iterator[tuple[Role, _Request]]:
        for name, ranks in self.members.items():
            yield self.table.roles[name], self._request(self.table.roles[name], ranks)

    def _build_own(self, first_name: int, most_held: int) -> None:
        slots = {name: slot for slot, name in enumerate(self.table.roles)}
        wanted = [(slots[role.name], role.name, request) for role, request in self._own_requests()]
        if wanted:
            fillers = enumerate(_fillers(dist.get_rank(), most_held - self.count()), len(slots))
            wanted += [(slot, "filler", request) for slot, request in fillers]
        for slot, description, request in wanted:
            if request not in self._built:
                name = first_name + slot * dist.get_world_size() + request.ranks[0]
                _torch_private.set_group_counter(name)
                self._create(description, request)
                if (given := self._built[request].group_name) != str(name):
                    raise StateError(
                        f"torch named a group {given!r} where {name} was reserved for it. "
                        "Set TORCH_DIST_INIT_BARRIER=1 to build groups by torch's public route."
                    )

    def _walk_through_all(self) -> None:
        seen: set[_Request] = set()
        held: Counter[int] = Counter()
        for role in self.table.roles.values():
            for ranks in self.table.all(role):
                request = self._request(role, ranks)
                if request not in seen:
                    seen.add(request)
                    held.update(request.ranks)
                    self._create(role.name, request)
        most_held = max(held.values())
        for rank in self.table.members:
            for request in _fillers(rank, most_held - held[rank]):
                self._create("filler", request)

    def _create(self, description: str, request: _Request) -> None:
        options = None
        if request.tuning:
            options = nccl_options(dict(request.tuning), self.timeout)
        group = dist.new_group(
            request.ranks,
            timeout=self.timeout,
            backend=request.backend,
            pg_options=options,
            group_desc=description,
        )
        if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a placeholder
            self._built[request] = group


def _is_connected(backend: Any) -> bool:
    """NCCL makes a communicator at the group's first collective.

    Before that there is nothing to suspend.
    """
    try:
        backend.memory_stats()
    except RuntimeError:
        return False
    return True


def _fillers(rank: int, count: int) -> list[_Request]:
    """One-rank groups that even out how many groups each rank holds.

    Torch hashes that number into the name of a `use_local_synchronization` group, so the user's own
    would deadlock between ranks that differ in it.
    """
    return [_Request((rank,), None, ("filler", index)) for index in range(count)]
