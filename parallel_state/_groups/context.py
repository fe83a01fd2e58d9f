"""`ParallelContext`: one rank's place in a layout, with the process groups that serve it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._errors import ArgumentError, NotInitializedError, ParallelStateError, StateError
from .._launch import mpi
from .._peers import AuditChannel, Peers, Settings
from .._topology import BUILT_BY, PLAIN_ROLES, Layout, Options, RoleTable, Tuning, minutes
from .._validation import one_of, suggest
from .accessor_tables import AccessorTables
from .build_groups import can_build_alone
from .communicators import Communicators
from .group_plan import GroupPlan
from .mesh import build_mesh

if TYPE_CHECKING:
    from ..compat._userbuffers import Userbuffers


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
        global_rank: This process's rank in the world.
    """

    def __init__(self, communicators: Communicators, rank: int, seed: int | None) -> None:
        self.layout = communicators.plan.table.layout
        self.rank = rank
        self._communicators = communicators
        self._table = communicators.plan.table
        self.global_rank = self._table.members[rank]
        self._seed = seed  # the first rank's torch.initial_seed(); None offline
        self._is_destroyed = False
        self._is_released = False
        self._mpi_communicators: dict[str, Any] = {}
        self._userbuffers: Userbuffers | None = None
        self._audit: AuditChannel | None = None

        self._reported = AccessorTables(groups=communicators.by_role)
        self._read_members()
        self._reported.sizes.update({role: self.size(role) for role in self.roles})
        self._reported.ranks.update(self._places)
        if self.layout.vpp is not None:
            self._reported.sizes["vpp"] = self.layout.vpp
            self._reported.ranks["vpp"] = 0
        if (split := communicators.plan.options.pipeline_model_parallel_split_rank) is not None:
            self._reported.ranks["split"] = split

    @classmethod
    def offline(cls, layout: Layout, rank: int) -> ParallelContext:
        """A context with ranks and shards but no processes, for checkpoint converters.

        Layers that are built under it hold that rank's shards, which `layers.load_checkpoint` and
        `layers.load_full_state_dict` fill. Before initialisation, Megatron's setters, such as
        `set_tensor_model_parallel_rank`, shard new layers in the same way.

        Args:
            layout: Any layout, whatever the size of the world.
            rank: The rank of it to stand in for.
        """
        table = RoleTable(layout, Options(), range(layout.world_size))
        return cls(Communicators(GroupPlan(table, Options(), rank)), rank, seed=None)

    @property
    def is_offline(self) -> bool:
        """Whether it was made by `offline`, and so has no processes."""
        return self._seed is None

    @property
    def is_destroyed(self) -> bool:
        """Whether `destroy` has been called."""
        return self._is_destroyed

    @property
    def roles(self) -> Collection[str]:
        """The names of the groups of which this rank is a member."""
        return self._members.keys()

    def members(self, role: str | None = None) -> Sequence[int]:
        """The global ranks of one of this rank's groups, whatever Megatron's setters have said.

        It needs no process group, so it also answers offline and after `release`.

        Args:
            role: The group's name, as for `group`. By default all ranks of the context.
        """
        if role is None:
            return self._table.members
        if role not in self._members:
            raise self._missing_group(role)
        return self._members[role]

    def size(self, role: str | None = None) -> int:
        """The number of ranks in one of this rank's groups.

        Args:
            role: As for `members`.
        """
        return len(self.members(role))

    def group(self, name: str) -> dist.ProcessGroup:
        """This rank's process group of that name.

        Most names join the axes along which the members differ. By the traffic that they carry:

        - The layers': `tp`, `cp`, `tp_cp`, `tp_pp`, `ep`, `etp`, `etp_ep`, `etp_ep_pp`, `gtp` and
          `egtp`. `mp` and `etp_ep_egtp_pp` add the GTP axis. On request, `hcp_N` for each level,
          and `dynamic_N` (or `hybrid_N`) and `tp_dynamic_N` for each size.
        - Gradients: `dp`, `dp_cp`, `edp`, `intra_dp_cp` and `intra_edp`, each also with `_no_gtp`,
          and `optimizer_instance`. With several instances, `inter_dp_cp` and `inter_edp`.
        - The pipeline's: `pp`, `embedding` and `position_embedding`.
        - Amaxes: `amax` (also called `tp_dp_cp`), `tp_dp`, `amax_tp` and `amax_tp_cp`.
        - CPU tensors: `dp_gloo`, `dp_cp_gloo`, `edp_gloo`, `intra_dp_cp_gloo` and `intra_edp_gloo`.
        - All-gathers, on request: `dp_cp_all_gather`, `param_all_gather` and
          `expert_param_all_gather`.

        Groups of one kind that have the same ranks share a communicator, as do groups of a single
        rank. A group with NCCL options of its own never shares.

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
        from ..compat._megatron_collection import collection_of

        self.group("tp")  # says why, if there are no groups
        return collection_of(
            self._communicators.by_role, self.layout, self._communicators.plan.options
        )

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
        self._agree(f"barrier({name!r})", timeout=timeout)

    def release(self) -> None:
        """Free the memory of this context's communicators until `restore`.

        Every rank of the context calls this, and calling it again does nothing. Sizes, ranks and
        `barrier` stay available. Asking for a group is an error, and a group that was fetched
        earlier must not be used.

        From NCCL 2.29.7 the communicators are suspended in place, except the two-rank ones that
        torch makes for a pipeline's sends. Otherwise the groups are destroyed. The world group,
        userbuffers and MPI communicators are not freed.
        """
        self._require_processes("release()")
        if self._is_released:
            return
        in_place = self._communicators.can_suspend()
        if not (in_place or self._can_build_more):
            raise StateError(
                "release() would destroy groups that this context's ranks cannot rebuild without "
                "the rest of the world, because TORCH_DIST_INIT_BARRIER is set. Call destroy(), "
                "and later create_context() on every rank."
            )
        self._agree("release()", {"can suspend in place": in_place})
        self._is_released = True
        self._communicators.release()

    def restore(self) -> bool:
        """Bring the groups back after `release`, with the same timeout and options.

        Every rank of the context calls this. Our layers find the restored groups by themselves.

        Returns:
            Whether the old group objects are still valid. If not, make again whatever holds one,
            such as DDP, FSDP2, device meshes and pipeline stages.
        """
        self._require_processes("restore()")
        if not self._is_released:
            return True
        self._agree("restore()")
        in_place = self._communicators.restore()
        self._is_released = False
        return in_place

    def mpi_communicator(self, name: str) -> Any:
        """An mpi4py communicator with the members and the order of the group `name`.

        Every member calls this, and `destroy` frees the result. If MPI has not been started yet,
        the first call starts it, so every other rank of the world must then call this too. The job
        must come from mpirun, or from srun with `--mpi=pmix` or `--mpi=pmi2`.

        Args:
            name: As for `group`.
        """
        call = f"mpi_communicator({name!r})"
        self._require_processes(call)
        if name not in self._members:
            raise self._why_no_group(name)
        name = self._table.resolve(name)
        if name not in self._mpi_communicators:
            world = mpi.world(
                call, self.global_rank, dist.get_world_size(), self._communicators.timeout
            )
            self._agree(f"mpi_communicator({name!r})", role=name)
            self._mpi_communicators[name] = mpi.subset(world, self._members[name])
        return self._mpi_communicators[name]

    def initialize_userbuffers(self, shape: Sequence[int], **options: Any) -> None:
        """Set up Transformer Engine's userbuffers on the TP groups, for your own TE modules.

        Userbuffers let those modules overlap their collectives with their products, through the
        `ub_overlap_*` flags. Our layers overlap without them. Every rank calls this with the same
        arguments, before it builds the modules.

        TE takes consecutive ranks of the whole world for its TP groups. So any other order, a
        context on a subset of the ranks, and TP 1 are refused.

        Example:
            context.initialize_userbuffers((seq_len * micro_batch, hidden), use_fp8=True)

        Args:
            shape: (sequence length x microbatch size, hidden size), before TP divides either.
            options: Keywords of TE's `initialize_ub`, such as `quantization_modes`, `dtype` and
                `ub_cfgs`.
        """
        from ..compat._userbuffers import Userbuffers

        call = "initialize_userbuffers()"
        self._require_processes(call)
        try:
            if self._userbuffers is not None:
                raise StateError(
                    "This context has userbuffers already. Call destroy_userbuffers() first."
                )
            buffers = Userbuffers(self._table, shape, options)
        except ParallelStateError as failure:
            self._agree(call, failure=failure)
            raise
        self._agree(call, buffers.arguments)
        buffers.create()
        self._userbuffers = buffers

    def destroy_userbuffers(self) -> None:
        """Free any userbuffers and the groups that TE made for them. `destroy` calls this too."""
        buffers = self._userbuffers
        self._userbuffers = None
        if buffers is not None:
            buffers.destroy()

    def destroy(self) -> None:
        """Destroy this context's groups and no others. Calling it again does nothing.

        If `release` has suspended them in place, every rank of the context must call this: they are
        resumed first, or NCCL would leak them.

        Raises:
            AgreementError: The audit found a fault in the last steps. The groups are gone even so.
        """
        if not self._is_destroyed:
            self._is_destroyed = True
            self._reported.clear()
            self.destroy_userbuffers()
            self._communicators.destroy()
            while self._mpi_communicators:
                self._mpi_communicators.popitem()[1].free()  # does nothing once MPI has ended
            if self._audit is not None:
                audit, self._audit = self._audit, None
                audit.close()

    def __deepcopy__(self, memo: object) -> ParallelContext:
        return self  # a copy of a model stays on the same groups

    def __repr__(self) -> str:
        status = ""
        if self._is_destroyed:
            status = ", destroyed"
        elif self.is_offline:
            status = ", offline"
        elif self._is_released:
            status = ", released"
        return f"ParallelContext({self.layout}, rank={self.rank}{status})"

    @property
    def _can_build_more(self) -> bool:
        """Whether this context's ranks can make a group without the rest of the world."""
        return can_build_alone() or self.layout.world_size == dist.get_world_size()

    def _read_members(self) -> None:
        """Take the members of this rank's groups from the plan, under their names and aliases."""
        by_role = self._communicators.plan.members
        self._members = by_role | {
            alias: by_role[role] for alias, role in self._table.aliases.items()
        }
        self._places = {
            role: ranks.index(self.global_rank) for role, ranks in self._members.items()
        }
        self._reported.members.update(self._members)

    def _add_param_all_gather(self, *, with_experts: bool, tunings: dict[str, Tuning]) -> None:
        """Build the groups of `create_separate_param_all_gather_groups`, if they are missing."""
        call = "create_all_gather_groups()"
        self.group("tp")  # says why, if there are no groups
        if not self._can_build_more:
            raise StateError(
                f"{call} needs the whole world, because TORCH_DIST_INIT_BARRIER is set. Pass "
                "create_separate_param_all_gather_groups=True when you make the context."
            )
        self._agree(call, {"for_expert_parallelism": with_experts, "nccl_comm_cfgs": tunings})
        self._table.add_param_all_gather(with_experts=with_experts)
        self._communicators.build_added_roles(tunings)
        self._read_members()

    def _require_processes(self, call: str) -> None:
        if self._is_destroyed or self.is_offline or not dist.is_initialized():
            raise NotInitializedError(
                f"{call} needs a live context in a live world, and this is {self!r}. "
                "Make one with initialize_model_parallel() or create_context()."
            )

    def _agree(
        self,
        call: str,
        settings: Settings | None = None,
        *,
        role: str | None = None,
        timeout: timedelta | None = None,
        failure: Exception | None = None,
    ) -> None:
        """Hold a roll call of all ranks, or of the group `role`. It needs no process group."""
        self._require_processes(call)
        self._peers(role).agree(call, settings, timeout=timeout, failure=failure, needs_store=True)

    def _peers(self, role: str | None = None) -> Peers:
        """All ranks of this context, or those of this rank's group `role`."""
        members = self.members(role)
        scope = f"context {self._communicators.first_name}"
        if len(members) < self.layout.world_size:
            scope += f" {role} {members[0]}"
        # With a collective over the stage and one over the pipeline, no group needs all ranks.
        roles = ("tp_dp_cp", "pp") if role is None else (role,)
        place = self.rank if role is None else self._places[role]
        groups = partial(self._groups_with_others, roles)
        return Peers(members, place, scope, self._communicators.timeout, groups)

    def _groups_with_others(self, roles: Sequence[str]) -> list[dist.ProcessGroup]:
        return [self.group(role) for role in roles if self.size(role) > 1]

    def _why_no_group(self, name: str) -> Exception:
        if self._is_destroyed:
            reason = (
                "its context was destroyed. Call initialize_model_parallel() again, "
                "and rebuild the layers that were made under the old context."
            )
        elif self.is_offline:
            reason = (
                "this context is offline, so it has ranks and shards but no processes. "
                "Use initialize_model_parallel() or create_context() to communicate."
            )
        elif self._is_released and name in self._members:
            reason = (
                "its context has been released. Call restore() on every rank of the context first."
            )
        else:
            reason = None
        return self._missing_group(name, reason)

    def _missing_group(self, name: str, reason: str | None = None) -> Exception:
        """The error for a group that this rank lacks. By default it says why it is no member."""
        known = [*self._table.roles, *self._table.aliases]
        if name not in known and name not in BUILT_BY:
            return ArgumentError(f"There is no group called {name!r}. {suggest(name, known)}")
        if reason is None and name not in known:
            reason = f"it was not built for this layout. Initialize with {BUILT_BY[name]}."
        elif reason is None:
            reason = (
                f"it was not built for rank {self.global_rank}, which is not a member. "
                f"Test is_rank_in_{name}_group() first, or pass check_initialized=False."
            )
        return NotInitializedError(f"The {name!r} group is not initialized: {reason}")
