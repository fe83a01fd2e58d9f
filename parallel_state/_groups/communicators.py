"""The life of one context's process groups: built, released, restored and destroyed."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch_private
from .._launch import raise_open_files_limit
from .._peers import stop_step_monitor
from .._topology import Tuning
from .build_groups import NAMES_PER_RANK, GroupBuilder
from .group_plan import GroupPlan
from .tuning import UCC_ENVIRONMENT

# A rebuild must not meet its old addresses in the store. It adds this to each name, which no
# counter will reach.
_NAMES_PER_REBUILD = 10**24


class Communicators:
    """One rank's process groups in one context.

    Attributes:
        by_role: The group of each role and alias. It is empty while the groups cannot be used, and
            is changed in place, since the accessors hold it.
        first_name: The first of the group names that are reserved for this context.
    """

    def __init__(self, plan: GroupPlan) -> None:
        self.plan = plan
        self.timeout = plan.options.timeout
        self.by_role: dict[str, dist.ProcessGroup] = {}
        self.first_name = 0
        self._builder = GroupBuilder(plan)
        self._suspended: list[Any] | None = None  # NCCL's back ends
        self._environment: list[str] = []  # the variables that we have set
        self._most_held = 0  # the most communicators that any rank needs
        self._rebuilds = 0

    def borrow(self, group: dist.ProcessGroup) -> None:
        """Serve every role of a one-rank layout with `group`. Its owner destroys it."""
        table = self.plan.table
        self.by_role.update(dict.fromkeys([*table.roles, *table.aliases], group))

    def build(self, first_name: int, most_held: int, *, with_all_ranks: bool) -> None:
        """Build this rank's groups, or leave none behind.

        Args:
            with_all_ranks: Every rank of the world calls this. If not, torch's counter of group
                names must end as it began, to stay equal on all ranks.
        """
        self.first_name = first_name
        self._most_held = most_held
        next_name = first_name + NAMES_PER_RANK * dist.get_world_size()
        self._build(first_name, next_name if with_all_ranks else None)

    def build_added_roles(self, tunings: dict[str, Tuning]) -> None:
        """Build the roles that the table has gained, with those options. All members call this."""
        held = self.plan.count()
        self.plan.add_roles(tunings)
        self._most_held += self.plan.count() - held
        self._build_again()

    def can_suspend(self) -> bool:
        """Whether `release` can keep the group objects. Gloo's hold no GPU memory, and may stay."""
        groups = self._builder.groups.values()
        on_gpus = [group for group in groups if dist.get_backend(group) not in ("gloo", "mpi")]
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
        for group in self._builder.groups.values():
            if (backend := _torch_private.suspendable_backend(group)) and _is_connected(backend):
                backend.suspend()
                self._suspended.append(backend)

    def restore(self) -> bool:
        """Undo `release`, and say whether the groups are the same objects as before."""
        if self._suspended is None:
            self._build_again()
            return False
        self._resume()
        self._assign_roles()
        return True

    def destroy(self) -> None:
        """Destroy exactly the groups that were built here."""
        self.by_role.clear()
        stop_step_monitor()
        if dist.is_initialized():
            self._resume()  # NCCL leaks a communicator that is destroyed while suspended
        while self._environment:
            os.environ.pop(self._environment.pop(), None)
        groups, self._builder = self._builder.groups, GroupBuilder(self.plan)
        while groups:
            with suppress(ValueError):  # the user has destroyed it already, or the whole world
                dist.destroy_process_group(groups.popitem()[1])
        _torch_private.forget_device_meshes()

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        for group in self._builder.groups.values():
            group.set_timeout(timeout)

    def _resume(self) -> None:
        backends = self._suspended or []
        self._suspended = None
        for backend in backends:
            backend.resume()

    def _build_again(self) -> None:
        self._rebuilds += 1
        self._build(self.first_name + self._rebuilds * _NAMES_PER_REBUILD, next_name=None)

    def _build(self, first_name: int, next_name: int | None) -> None:
        raise_open_files_limit()  # the program may have started torch.distributed itself
        if self.plan.options.pipeline_model_parallel_comm_backend == "ucc":
            # UCC reads these at its first send, so they must stay for as long as the group does.
            unset = {name: v for name, v in UCC_ENVIRONMENT.items() if name not in os.environ}
            self._environment += unset
            os.environ.update(unset)
        try:
            self._builder.build(first_name, self._most_held, next_name, self.timeout)
        except BaseException:
            self.destroy()
            raise
        self._assign_roles()

    def _assign_roles(self) -> None:
        for role, spec in self.plan.own_specs().items():
            self.by_role[role] = self._builder.groups[spec]
        for alias, role in self.plan.table.aliases.items():
            if role in self.by_role:
                self.by_role[alias] = self.by_role[role]


def _is_connected(backend: Any) -> bool:
    """Whether NCCL has a communicator to suspend. It makes one at the group's first collective."""
    try:
        backend.memory_stats()
    except RuntimeError:
        return False
    return True
