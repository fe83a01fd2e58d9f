"""Building and destroying one context's communicators."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from . import _torch_private
from ._errors import StateError
from ._options import Options
from ._roles import Lane, Ranks, Role, RoleTable

#: Group names reserved for one context, per rank of the world: one for each role and each filler.
NAMES_PER_RANK = 256


def can_build_alone() -> bool:
    """Whether a rank may skip the groups that it is not in.

    Not when torch has every rank meet after each group, nor when the world group is bound to a device:
    NCCL then splits it, which every rank must join.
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


class Communicators:
    """The process groups of one rank in one context: planned first, so that ranks can compare plans."""

    def __init__(self, table: RoleTable, options: Options, rank: int | None) -> None:
        self.table, self.options, self.timeout = table, options, options.timeout
        self.members: dict[str, Ranks] = {}
        if rank is not None:
            owned = ((role, table.own(role, rank)) for role in table.roles.values())
            self.members = {role.name: ranks for role, ranks in owned if ranks}
        self.by_role: dict[str, dist.ProcessGroup] = {}
        self._built: dict[_Request, dist.ProcessGroup] = {}

    def count(self) -> int:
        """How many communicators this rank needs."""
        return len({request for _, request in self._own_requests()})

    def build(self, first_name: int, most_held: int) -> None:
        """Build this rank's groups, or leave none behind. Every rank of the world calls this.

        Torch names a group from a counter, and members meet in the store under that name. That is why every
        rank normally creates every group. Setting the counter to a number reserved for our own group, from
        `first_name` on, lets us skip the others.
        """
        has_counter = _torch_private.group_counter() is not None
        try:
            if can_build_alone():
                self._build_own(first_name, most_held)
            else:
                if has_counter:
                    _torch_private.set_group_counter(first_name)
                self._walk_through_all()
        except BaseException:
            self.destroy()
            raise
        finally:
            if has_counter:
                _torch_private.set_group_counter(first_name + NAMES_PER_RANK * dist.get_world_size())
        self.by_role = {role.name: self._built[request] for role, request in self._own_requests()}
        for alias, name in self.table.aliases.items():
            if name in self.by_role:
                self.by_role[alias] = self.by_role[name]

    def destroy(self) -> None:
        """Destroy exactly the groups that `build` made."""
        self.by_role = {}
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
        if not self.options.share_communicators:
            return _Request(ranks, backend, role.name)
        return _Request(ranks, backend, role.lane if len(ranks) > 1 else None)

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
            for request in (self._request(role, ranks) for ranks in self.table.all(role)):
                if request not in seen:
                    seen.add(request)
                    held.update(request.ranks)
                    self._create(role.name, request)
        most_held = max(held.values())
        for rank in self.table.members:
            for request in _fillers(rank, most_held - held[rank]):
                self._create("filler", request)

    def _create(self, description: str, request: _Request) -> None:
        group = dist.new_group(request.ranks, self.timeout, request.backend, group_desc=description)
        if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a placeholder
            self._built[request] = group


def _fillers(rank: int, count: int) -> list[_Request]:
    """One-rank groups that even out how many groups each rank holds.

    Torch hashes that number into the name of a `use_local_synchronization` group, so the user's own would
    deadlock between ranks that differ in it.
    """
    return [_Request((rank,), None, ("filler", index)) for index in range(count)]
