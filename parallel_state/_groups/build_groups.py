"""Building a rank's process groups: the calls of `torch.distributed.new_group`.

Torch names a group from a counter, and its members meet in the store under that name. That is why
every rank normally creates every group. Here each group has a number reserved for it, by its role
and its first rank. A rank sets the counter to that number, and so creates only its own groups.

Torch also hashes the number of groups that a rank holds into the name of any group that a user
makes with `use_local_synchronization`. One-rank filler groups keep that number equal on all ranks.
"""

import os
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist

from .. import _torch_private
from .._errors import StateError
from .._log import log_once
from .._peers import Peers, stop_step_monitor
from .device import device_arguments
from .group_plan import GroupPlan, GroupSpec
from .tuning import nccl_options

#: The names reserved for one context, for each rank of the world: one for each role and filler.
NAMES_PER_RANK = 256


def can_build_alone() -> bool:
    """Whether a rank may skip the groups that it is not in."""
    has_barriers = os.environ.get("TORCH_DIST_INIT_BARRIER", "0") == "1"  # after each new group
    return _torch_private.group_counter() is not None and not has_barriers


class GroupBuilder:
    """Creates the groups of a `plan` that do not exist yet.

    Attributes:
        groups: This rank's groups, in the order of their creation.
    """

    def __init__(self, plan: GroupPlan) -> None:
        self.plan = plan
        self.groups: dict[GroupSpec, dist.ProcessGroup] = {}
        self._created: set[GroupSpec] = set()  # also those of other ranks

    def build(
        self, first_name: int, most_held: int, next_name: int | None, timeout: timedelta
    ) -> None:
        """Create the missing groups, under the names from `first_name` on.

        Args:
            most_held: Filler groups are added until this rank holds that many.
            next_name: Torch's counter afterwards. By default it ends as it began.
        """
        self._timeout = timeout
        counter = _torch_private.group_counter()
        # Gloo connects at once, so a rank waits here for the members of its Gloo groups.
        on_gloo = (spec.ranks for spec in self.plan.own_specs().values() if _is_gloo(spec))
        awaited = sorted(set().union(*on_gloo))
        peers = Peers(awaited, scope=f"building {first_name}", timeout=timeout)
        try:
            with _torch_private.unbound_world() as device, peers.step_call("Building the groups"):
                self._device = device  # the one that the world group is bound to
                if can_build_alone():
                    self._create_own(first_name, most_held)
                else:
                    _set_next_name(first_name)
                    self._create_all()
                if self.plan.options._init_mpi_proc_group and dist.is_mpi_available():
                    # The last name of our range is the same on all ranks.
                    _set_next_name(first_name + NAMES_PER_RANK * dist.get_world_size() - 1)
                    self._create("mpi", GroupSpec(tuple(self.plan.table.members), "mpi", None))
                self._await_connections()
        finally:
            stop_step_monitor()
            if counter is not None:
                _set_next_name(counter if next_name is None else next_name)

    def _create_own(self, first_name: int, most_held: int) -> None:
        """Create this rank's groups alone, each under its reserved name."""
        slots = {name: slot for slot, name in enumerate(self.plan.table.roles)}
        wanted = [(slots[name], name, spec) for name, spec in self.plan.own_specs().items()]
        if wanted:
            fillers = _fillers(dist.get_rank(), most_held - self.plan.count())
            wanted += [(slot, "filler", spec) for slot, spec in enumerate(fillers, len(slots))]
        for slot, description, spec in wanted:
            if spec not in self.groups:
                name = first_name + slot * dist.get_world_size() + spec.ranks[0]
                _set_next_name(name)
                self._create(description, spec)
                if (given := self.groups[spec].group_name) != str(name):
                    raise StateError(
                        f"torch named a group {given!r} where {name} was reserved for it. "
                        "Set TORCH_DIST_INIT_BARRIER=1 to build groups by torch's public route."
                    )

    def _create_all(self) -> None:
        """Go through the groups of all ranks, in one order, as torch's public interface asks."""
        log_once(
            "Every rank creates every group, which is slow in a large job: TORCH_DIST_INIT_BARRIER "
            "is set, or this torch has no counter of group names."
        )
        table = self.plan.table
        descriptions: dict[GroupSpec, str] = {}
        for role in table.roles.values():
            for ranks in table.all(role):
                descriptions.setdefault(self.plan.spec(role, ranks), role.name)
        held = Counter(rank for spec in descriptions for rank in spec.ranks)
        most_held = max(held.values())
        for rank in table.members:
            descriptions |= dict.fromkeys(_fillers(rank, most_held - held[rank]), "filler")
        for spec, description in descriptions.items():
            self._create(description, spec)

    def _create(self, description: str, spec: GroupSpec) -> None:
        if spec in self._created:
            return
        self._created.add(spec)
        backend = spec.backend or dist.get_backend_config()
        group = dist.new_group(
            spec.ranks,
            timeout=self._timeout,
            backend=spec.backend,
            pg_options=nccl_options(dict(spec.tuning), self._timeout) if spec.tuning else None,
            group_desc=description,
            **device_arguments(backend, self._device or _torch_private.selected_gpu()),
        )
        if isinstance(group, dist.ProcessGroup):  # a rank outside the group gets a placeholder
            self.groups[spec] = group
            if self._device is not None and spec.backend is None:
                group.bound_device_id = self._device  # where its barriers run

    def _await_connections(self) -> None:
        """Wait for all Gloo peers, or a quick rank could destroy a group that one still joins."""
        largest_first = sorted(filter(_is_gloo, self.groups), key=lambda spec: -len(spec.ranks))
        reached = [{dist.get_rank()}]
        works = []
        on_cpu = dist.distributed_c10d.BarrierOptions()
        on_cpu.device = torch.device("cpu")
        for spec in largest_first:
            # The barrier of a larger group serves those within it, as a rule one for all.
            if not any(ranks.issuperset(spec.ranks) for ranks in reached):
                reached.append(set(spec.ranks))
                works.append(self.groups[spec].barrier(on_cpu))
        for work in works:
            work.wait()


def _set_next_name(name: int) -> None:
    if _torch_private.group_counter() is not None:
        _torch_private.set_group_counter(name)


def _is_gloo(spec: GroupSpec) -> bool:
    backend = spec.backend or dist.get_backend()
    return "gloo" in backend or (backend == "undefined" and "gloo" in dist.get_backend_config())


def _fillers(rank: int, count: int) -> list[GroupSpec]:
    return [GroupSpec((rank,), None, ("filler", index)) for index in range(count)]
