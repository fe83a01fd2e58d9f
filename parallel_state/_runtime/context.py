"""One rank's place in a layout, with the groups that belong to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._checks import one_of, suggest
from .._errors import ArgumentError, NotInitializedError, ParallelStateError, StateError
from .._launch import mpi
from .._topology import BUILT_BY, PLAIN_ROLES, Layout, Options, RoleTable, Tuning, minutes
from .audit_channel import AuditChannel
from .groups import Communicators, can_build_alone
from .megatron_collection import collection_of
from .mesh import build_hybrid_mesh, build_mesh
from .participants import Participants
from .userbuffers import Userbuffers


class ParallelContext:
    """A layout, this process's rank in it, and the process groups that serve it.

    Made by `initialize_model_parallel`, `create_context` or `ParallelContext.offline`.

    Example:
        context = initialize_model_parallel(tensor_model_parallel_size=2)
        torch.distributed.all_reduce(x, group=context.group("tp"))

    Attributes:
        layout: Its `Layout`.
        rank: This process's rank in the layout. On a subset of the world, that is not its
            global rank.
    """

    def __init__(self, communicators: Communicators, rank: int, seed: int | None) -> None:
        self.layout = communicators.table.layout
        self.rank = rank
        self._communicators = communicators
        self._table = communicators.table
        self._global_rank = self._table.members[rank]
        self._seed = seed  # rank 0's torch.initial_seed(); None offline
        self._destroyed = False
        self._released = False
        self._mpi_communicators: dict[str, Any] = {}
        self._userbuffers: Userbuffers | None = None
        self._buffers: dict[str, Any] = {}
        self._audit: AuditChannel | None = None

        self._members = self._members_by_name()
        # What the accessors answer. Megatron's setters overwrite entries, and `destroy` removes
        # them all.
        self._sizes, self._ranks = self._true_position()
        self._live_members = dict(self._members)

    @classmethod
    def offline(cls, layout: Layout, rank: int) -> ParallelContext:
        """A context with ranks and shards but no processes, for checkpoint converters.

        Args:
            layout: Any layout, whatever the size of the world.
            rank: The rank of it to stand in for.
        """
        table = RoleTable(layout, Options(), range(layout.world_size))
        return cls(Communicators(table, Options(), rank), rank, seed=None)

    def group(self, name: str) -> dist.ProcessGroup:
        """This rank's process group of that name.

        Args:
            name: Such as "tp", "dp_cp", "pp", "embedding" or "amax".

        Raises:
            NotInitializedError: This rank does not have it. The message says why.
        """
        group = self._communicators.by_role.get(name)
        if group is None:
            raise self._why_no_group(name)
        return group

    def device_mesh(self, *dimensions: str, device_type: str | None = None) -> DeviceMesh:
        """A mesh for DTensor and FSDP2 that reuses our groups.

        Args:
            dimensions: Names of groups over different axes, such as ("dp_cp", "tp") or
                ("edp", "ep", "etp"). By default ("pp", "dp", "cp", "tp").
            device_type: By default "cuda" under NCCL, and otherwise "cpu".
        """
        names = dimensions or ("pp", "dp", "cp", "tp")
        for name in names:
            one_of("dimension", name, PLAIN_ROLES)
        groups = {name: self.group(name) for name in names}
        return build_mesh(self._table, self.rank, groups, device_type)

    def process_group_collection(self) -> Any:
        """This context's groups, as the installed megatron-core's `ProcessGroupCollection`.

        A Megatron model that is given it needs neither our stand-in nor Megatron's own initializer,
        so one job can hold models of several layouts.

        Example:
            model = GPTModel(config, spec, ..., pg_collection=context.process_group_collection())
        """
        self.group("tp")  # says why, if there are no groups
        return collection_of(self._communicators.by_role, self.layout, self._communicators.options)

    def barrier(self, name: str, *, timeout_minutes: float | None = None) -> None:
        """Wait until every rank of this context is at the barrier called `name`.

        Ranks that stay away, or wait at another barrier, are named with their hosts in an
        `AgreementError`. It runs through the store, so it does not wait for the GPU, and it works
        while the groups are released.

        Args:
            name: Any text that is the same on all ranks.
            timeout_minutes: By default, the context's `distributed_timeout_minutes`.
        """
        timeout = None if timeout_minutes is None else minutes("timeout_minutes", timeout_minutes)
        self._meet(f"barrier({name!r})", timeout=timeout)

    def release(self) -> None:
        """Free the memory of this context's communicators until `restore`.

        Every rank of the context calls this. Sizes and ranks stay available, and asking for a group
        is an error. Calling it again does nothing.
        """
        self._require_processes("release()")
        if self._released:
            return
        in_place = self._communicators.can_suspend()
        if not (in_place or self._can_build_more):
            raise StateError(
                "release() would destroy groups that this context's ranks cannot rebuild without "
                "the rest of the world, because TORCH_DIST_INIT_BARRIER is set. Call destroy(), "
                "and later create_context() on every rank."
            )
        self._meet("release()", {"can suspend in place": in_place})
        self._released = True
        self._communicators.release()

    def restore(self) -> bool:
        """Bring the groups back after `release`, with the same timeout and options.

        Every rank of the context calls this. Our layers find the restored groups by themselves.

        Returns:
            Whether the old group objects are still valid. If not, make again whatever holds one,
            such as DDP, FSDP2, device meshes and pipeline stages.
        """
        self._require_processes("restore()")
        if not self._released:
            return True
        self._meet("restore()")
        in_place = self._communicators.restore()
        self._released = False
        return in_place

    def mpi_communicator(self, name: str) -> Any:
        """An mpi4py communicator with the members and the order of the group `name`.

        `destroy` frees it. Every member must ask. If MPI has not been started yet, so must every
        other rank of the world.

        Args:
            name: As for `group`.
        """
        purpose = f"mpi_communicator({name!r})"
        self._require_processes(purpose)
        if name not in self._members:
            raise self._why_no_group(name)
        name = self._table.resolve(name)
        if name not in self._mpi_communicators:
            world = mpi.world(
                purpose, self._global_rank, dist.get_world_size(), self._communicators.timeout
            )
            self._meet(f"mpi_communicator({name!r})", group=name)
            self._mpi_communicators[name] = mpi.subset(world, self._members[name])
        return self._mpi_communicators[name]

    def initialize_userbuffers(self, shape: Sequence[int], **options: Any) -> None:
        """Set up Transformer Engine's userbuffers on the TP groups, for your own TE modules.

        Every rank calls this.

        Args:
            shape: (sequence length x microbatch size, hidden size), before TP divides either.
            options: Keywords of TE's `initialize_ub`, such as `quantization_modes`, `dtype` and
                `ub_cfgs`.
        """
        purpose = "initialize_userbuffers()"
        self._require_processes(purpose)
        try:
            if self._userbuffers is not None:
                raise StateError(
                    "This context has userbuffers already. Call destroy_userbuffers() first."
                )
            buffers = Userbuffers(self._table, shape, options)
        except ParallelStateError as failure:
            self._meet(purpose, failure=failure)
            raise
        self._meet(purpose, buffers.arguments)
        buffers.create()
        self._userbuffers = buffers

    def destroy_userbuffers(self) -> None:
        """Free this context's userbuffers, if it has any, and the groups that TE made for them."""
        buffers = self._userbuffers
        self._userbuffers = None
        if buffers is not None:
            buffers.destroy()

    def destroy(self) -> None:
        """Destroy this context's groups and no others. Calling it again does nothing.

        If `release` has suspended them in place, every rank of the context must call this.

        Raises:
            AgreementError: The audit found a fault in the last steps. The groups are gone even so.
        """
        if not self._destroyed:
            self._destroyed = True
            for table in (self._sizes, self._ranks, self._live_members, self._buffers):
                table.clear()
            self.destroy_userbuffers()
            self._communicators.destroy()
            while self._mpi_communicators:
                self._mpi_communicators.popitem()[1].free()  # does nothing once MPI has ended
            if self._audit is not None:
                audit, self._audit = self._audit, None
                audit.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelContext:
        return self  # a copy of a model stays on the same groups

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only an offline context can be pickled. One of an earlier release has fewer groups."""
        today = ParallelContext.offline(state["layout"], state["rank"])
        vars(self).update(vars(today))
        self._sizes.update(state["_sizes"])  # what the setters said
        self._ranks.update(state["_ranks"])
        if state["_destroyed"]:
            self.destroy()

    def __repr__(self) -> str:
        status = ""
        if self._destroyed:
            status = ", destroyed"
        elif self._offline:
            status = ", offline"
        elif self._released:
            status = ", released"
        return f"ParallelContext({self.layout}, rank={self.rank}{status})"

    @property
    def _offline(self) -> bool:
        return self._seed is None

    @property
    def _can_build_more(self) -> bool:
        """Whether its ranks can make a group without the rest of the world."""
        return can_build_alone() or self.layout.world_size == dist.get_world_size()

    def _hybrid_mesh(self, name: str, device_type: str | None) -> DeviceMesh:
        """Over "dp_cp" or "edp", with one row for each of Megatron's optimiser instances."""
        across, within = self.group(f"inter_{name}"), self.group(f"intra_{name}")
        return build_hybrid_mesh(name, self._members[name], across, within, device_type)

    def _members_by_name(self) -> dict[str, tuple[int, ...]]:
        members = self._communicators.members
        return members | {alias: members[name] for alias, name in self._table.aliases.items()}

    def _add_param_all_gather(self, *, with_experts: bool, tunings: dict[str, Tuning]) -> None:
        """Build the groups of `create_separate_param_all_gather_groups`, if they are missing."""
        purpose = "create_all_gather_groups()"
        self.group("tp")  # says why, if there are no groups
        if not self._can_build_more:
            raise StateError(
                f"{purpose} needs the whole world, because TORCH_DIST_INIT_BARRIER is set. Pass "
                "create_separate_param_all_gather_groups=True when you make the context."
            )
        self._meet(purpose, {"for_expert_parallelism": with_experts, "nccl_comm_cfgs": tunings})
        self._table.add_param_all_gather(with_experts=with_experts)
        self._communicators.build_added_roles(tunings)
        self._members.update(self._members_by_name())
        self._live_members.update(self._members)

    def _require_processes(self, purpose: str) -> None:
        if self._destroyed or self._offline or not dist.is_initialized():
            raise NotInitializedError(
                f"{purpose} needs a live context in a live world, and this is {self!r}. "
                "Make one with initialize_model_parallel() or create_context()."
            )

    def _meet(
        self,
        purpose: str,
        settings: Mapping[str, object] | None = None,
        *,
        group: str | None = None,
        timeout: timedelta | None = None,
        failure: Exception | None = None,
    ) -> None:
        """Wait until all ranks, or all of `group`, have come for `purpose` with equal settings."""
        self._require_processes(purpose)
        participants = replace(self._participants(group), need_store=True)
        participants.meet(purpose, settings, timeout=timeout, failure=failure)

    def _participants(self, group: str | None = None) -> Participants:
        """All ranks of this context, or those of its `group`."""
        channel = f"context {self._communicators.first_name}"
        ranks = self._table.members
        if group is not None and len(self._members[group]) < len(ranks):
            ranks = self._members[group]
            channel += f" {group} {ranks[0]}"
        return Participants(channel, ranks, self._communicators.timeout)

    def _audit_channel(self) -> AuditChannel | None:
        """None unless this is one of several ranks, and its groups are there."""
        has_groups = bool(self._communicators.by_role) and dist.is_initialized()
        if self._destroyed or self._released or not has_groups or self.layout.world_size == 1:
            return None
        self._audit = self._audit or AuditChannel(self._participants())
        return self._audit

    def _true_position(self) -> tuple[dict[str, int], dict[str, int]]:
        """Each group's size, and this rank's place in it, whatever the setters have said."""
        sizes = {name: len(members) for name, members in self._members.items()}
        ranks = {name: members.index(self._global_rank) for name, members in self._members.items()}
        if self.layout.vpp is not None:
            sizes["vpp"] = self.layout.vpp
            ranks["vpp"] = 0
        if (split := self._communicators.options.pipeline_model_parallel_split_rank) is not None:
            ranks["split"] = split
        return sizes, ranks

    def _why_no_group(self, name: str) -> Exception:
        known = [*self._table.roles, *self._table.aliases]
        if name not in known and name not in BUILT_BY:
            return ArgumentError(f"There is no group called {name!r}. {suggest(name, known)}")
        if self._destroyed:
            reason = (
                "its context was destroyed. Call initialize_model_parallel() again, "
                "and rebuild the layers that were made under the old context."
            )
        elif self._offline:
            reason = (
                "this context is offline, so it has ranks and shards but no processes. "
                "Use initialize_model_parallel() or create_context() to communicate."
            )
        elif self._released and name in self._members:
            reason = (
                "its context has been released. Call restore() on every rank of the context first."
            )
        elif name not in known:
            reason = f"it was not built for this layout. Initialize with {BUILT_BY[name]}."
        else:
            reason = (
                f"it was not built for rank {self._global_rank}, which is not a member. "
                f"Test is_rank_in_{name}_group() first, or pass check_initialized=False."
            )
        return NotInitializedError(f"The {name!r} group is not initialized: {reason}")
