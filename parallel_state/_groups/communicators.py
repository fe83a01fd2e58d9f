"""Building and destroying one context's communicators."""

import os
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import StateError
from .._launch import raise_open_files_limit
from .._peers import Peers, stop_step_monitor
from .._topology import Lane, Options, Ranks, Role, RoleTable, Tuning
from .device import device_arguments
from .tuning import UCC_ENVIRONMENT, Tunings, check_environment, nccl_options, network_tuning

#: Group names reserved for one context, per rank of the world: one for each role and each filler.
NAMES_PER_RANK = 256
# A rebuild must not meet its old addresses in the store. It adds this to each name, which no
# counter will reach.
_NAMES_PER_REBUILD = 10**24


def can_build_alone() -> bool:
    """Whether a rank may skip the groups that it is not in."""
    has_barriers = os.environ.get("TORCH_DIST_INIT_BARRIER", "0") == "1"  # after each new group
    return _torch_private.group_counter() is not None and not has_barriers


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
        self._rank = rank
        self.members = {} if rank is None else self._members_of(rank, table.roles.values())
        self.by_role: dict[str, dist.ProcessGroup] = {}
        self._built: dict[_Request, dist.ProcessGroup] = {}
        self._walked: set[_Request] = set()  # all ranks' requests, if this one went through them
        self._device: torch.device | None = None  # the one that the world group is bound to
        self._suspended: list[Any] | None = None
        self._environment: list[str] = []  # the variables that we have set
        self.first_name = 0  # of the group names that are reserved for this context
        self._most_held = 0  # the most communicators that any rank needs
        self._rebuilds = 0

    def borrow(self, group: dist.ProcessGroup) -> None:
        """Serve every role of a one-rank layout with `group`. Its owner destroys it."""
        self.by_role.update(dict.fromkeys([*self.table.roles, *self.table.aliases], group))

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

    def most_needed(self) -> int:
        """The largest `count` in this rank's pipeline, which as a rule is the largest of all."""
        rank = self._rank or 0
        members = self.members or self._members_of(rank, self.table.roles.values())
        by_stage = [role for role in self.table.roles.values() if role.lane is Lane.PIPELINE]

        def kinds(members: dict[str, Ranks]) -> set[_Request]:
            requests = (self._request(self.table.roles[name], members[name]) for name in members)
            # Stages have their one-rank groups in the same roles.
            return {replace(one, ranks=()) if len(one.ranks) == 1 else one for one in requests}

        names = {role.name for role in by_stage}
        common = kinds({name: ranks for name, ranks in members.items() if name not in names})
        stages = self.table.layout.ranks(rank, "pp")
        return max(len(common | kinds(self._members_of(stage, by_stage))) for stage in stages)

    def build(self, first_name: int, most_held: int, *, with_all_ranks: bool = True) -> None:
        """Build this rank's groups, or leave none behind.

        Torch names a group from a counter, and members meet in the store under that name. That is
        why every rank normally creates every group. Setting the counter to a number reserved for
        our own group, from `first_name` on, lets us skip the others.

        Args:
            with_all_ranks: Every rank of the world calls this. If not, the counter must end as it
                began, to stay equal on all of them.
        """
        self.first_name = first_name
        self._most_held = most_held
        next_name = first_name + NAMES_PER_RANK * dist.get_world_size()
        self._build(first_name, next_name if with_all_ranks else None)

    def build_added_roles(self, tunings: dict[str, Tuning]) -> None:
        """Build the roles that the table has gained, with those options. All members do."""
        if self._rank is None or self._tunings is None:
            return
        self._tunings.by_role |= tunings
        held = self.count()
        self.members = self._members_of(self._rank, self.table.roles.values())
        self._most_held += self.count() - held
        self._build_again()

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
        self.by_role.clear()
        self._suspended = []
        # Suspending is a collective. All members hold their groups in the order of the roles.
        for backend in filter(None, map(_torch_private.suspendable_backend, self._built.values())):
            if _is_connected(backend):
                backend.suspend()
                self._suspended.append(backend)

    def restore(self) -> bool:
        """Undo `release`, and say whether the groups are the same objects as before."""
        if self._suspended is None:
            self._build_again()
            return False
        self._resume()
        self._publish()
        return True

    def _resume(self) -> None:
        backends = self._suspended or []
        self._suspended = None
        for backend in backends:
            backend.resume()

    def _build_again(self) -> None:
        self._rebuilds += 1
        self._build(self.first_name + self._rebuilds * _NAMES_PER_REBUILD, next_name=None)

    def _build(self, first_name: int, next_name: int | None) -> None:
        """Make the groups that are missing, and then set torch's counter to `next_name` or back."""
        raise_open_files_limit()  # the program may have started torch.distributed itself
        counter = _torch_private.group_counter()
        if self.options.pipeline_model_parallel_comm_backend == "ucc":
            # UCC reads these at its first send, so they must stay for as long as the group does.
            unset = {name: v for name, v in UCC_ENVIRONMENT.items() if name not in os.environ}
            self._environment += unset
            os.environ.update(unset)
        try:
            with (
                _torch_private.unbound_world() as device,
                self._connecting(first_name).step_call("Building the groups"),
            ):
                self._device = device
                self._create_all(first_name)
                self._await_connections()
        except BaseException:
            self.destroy()
            raise
        finally:
            stop_step_monitor()
            if counter is not None:
                _torch_private.set_group_counter(counter if next_name is None else next_name)
        self._publish()

    def _create_all(self, first_name: int) -> None:
        has_counter = _torch_private.group_counter() is not None
        if can_build_alone():
            self._build_own(first_name, self._most_held)
        else:
            if has_counter:
                _torch_private.set_group_counter(first_name)
            self._walk_through_all()
        if self.options._init_mpi_proc_group and dist.is_mpi_available():
            of_mpi = _Request(tuple(self.table.members), "mpi", None)
            if has_counter:  # the last name of our range, which is the same on all ranks
                last_name = first_name + NAMES_PER_RANK * dist.get_world_size() - 1
                _torch_private.set_group_counter(last_name)
            if of_mpi not in self._built:
                self._create("mpi", of_mpi)

    def _connecting(self, first_name: int) -> Peers:
        """The ranks that this one waits for while it builds: Gloo connects at once."""
        on_gloo = (request.ranks for _, request in self._own_requests() if _is_gloo(request))
        return Peers(
            sorted(set().union(*on_gloo)), scope=f"building {first_name}", timeout=self.timeout
        )

    def _await_connections(self) -> None:
        """Otherwise a quick rank could destroy a group that a slow one is still joining."""
        on_gloo = sorted(filter(_is_gloo, self._built), key=lambda request: -len(request.ranks))
        reached = [{dist.get_rank()}]
        works = []
        on_cpu = dist.distributed_c10d.BarrierOptions()
        on_cpu.device = torch.device("cpu")
        for request in on_gloo:
            # A larger group does for those within it, as a rule one for all.
            if not any(ranks.issuperset(request.ranks) for ranks in reached):
                reached.append(set(request.ranks))
                works.append(self._built[request].barrier(on_cpu))
        for work in works:
            work.wait()

    def _publish(self) -> None:
        self.by_role.update({role.name: self._built[one] for role, one in self._own_requests()})
        for alias, name in self.table.aliases.items():
            if name in self.by_role:
                self.by_role[alias] = self.by_role[name]

    def destroy(self) -> None:
        """Destroy exactly the groups that `build` made."""
        self.by_role.clear()
        self._walked = set()
        stop_step_monitor()
        if dist.is_initialized():
            self._resume()  # NCCL leaks a communicator that is destroyed while suspended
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

    def _members_of(self, rank: int, roles: Iterable[Role]) -> dict[str, Ranks]:
        return {role.name: ranks for role in roles if (ranks := self.table.own(role, rank))}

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
                    self._create_once(role.name, request)
        most_held = max(held.values())
        for rank in self.table.members:
            for request in _fillers(rank, most_held - held[rank]):
                self._create_once("filler", request)

    def _create_once(self, description: str, request: _Request) -> None:
        if request not in self._walked:
            self._walked.add(request)
            self._create(description, request)

    def _create(self, description: str, request: _Request) -> None:
        options = None
        if request.tuning:
            options = nccl_options(dict(request.tuning), self.timeout)
        backend = request.backend or dist.get_backend_config()
        group = dist.new_group(
            request.ranks,
            timeout=self.timeout,
            backend=request.backend,
            pg_options=options,
            group_desc=description,
            **device_arguments(backend, self._device or _torch_private.selected_gpu()),
        )
        if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a placeholder
            self._built[request] = group
            if self._device is not None and request.backend is None:
                group.bound_device_id = self._device  # where its barriers run


def _is_gloo(request: _Request) -> bool:
    backend = request.backend or dist.get_backend()
    return "gloo" in backend or (backend == "undefined" and "gloo" in dist.get_backend_config())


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
