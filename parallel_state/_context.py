"""One rank's place in a layout, with the groups that belong to it."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._errors import ArgumentError, NotInitializedError
from ._groups import Communicators
from ._layout import Layout
from ._mesh import build_mesh
from ._options import Options
from ._roles import BUILT_BY, PLAIN_ROLES, RoleTable
from ._text import one_of, suggest


class ParallelContext:
    """A layout, this process's rank in it, and the process groups that serve it.

    Made by `initialize_model_parallel`, `create_context` or `ParallelContext.offline`.
    """

    def __init__(self, communicators: Communicators, rank: int, seed: int | None) -> None:
        self.layout = communicators.table.layout
        self.rank = rank  #: the rank in the layout; not the global rank if the context is on a subset
        self._communicators = communicators
        self._table = communicators.table
        self._global_rank = self._table.members[rank]
        self._seed = seed  # rank 0's torch.initial_seed(); None offline
        self._destroyed = False
        self._buffers: dict[str, Any] = {}

        self._members = dict(communicators.members)
        self._members.update({alias: self._members[name] for alias, name in self._table.aliases.items()})
        # What the accessors answer. Megatron's setters overwrite entries, and `destroy` removes them all.
        self._sizes, self._ranks = self._true_position()

    @classmethod
    def offline(cls, layout: Layout, rank: int) -> ParallelContext:
        """A context with ranks and shards but no processes, for checkpoint converters."""
        table = RoleTable(layout, Options(), range(layout.world_size))
        return cls(Communicators(table, Options(), rank), rank, None)

    def group(self, name: str) -> dist.ProcessGroup:
        """The process group called `name`, such as "tp", "dp_cp", "pp", "embedding" or "amax"."""
        group = self._communicators.by_role.get(name)
        if group is None:
            raise self._why_no_group(name)
        return group

    def device_mesh(self, *dimensions: str, device_type: str | None = None) -> DeviceMesh:
        """A mesh for DTensor and FSDP2 that reuses our groups.

        The default dimensions are ("pp", "dp", "cp", "tp"). Any groups over different axes will do, such as
        ("dp_cp", "tp") or ("edp", "ep", "etp").
        """
        names = [one_of("dimension", name, PLAIN_ROLES) for name in dimensions or ("pp", "dp", "cp", "tp")]
        return build_mesh(self._table, self.rank, {name: self.group(name) for name in names}, device_type)

    def destroy(self) -> None:
        """Destroy this context's groups and no others. Calling it again does nothing."""
        if not self._destroyed:
            self._destroyed = True
            for table in (self._sizes, self._ranks, self._buffers):
                table.clear()
            self._communicators.destroy()

    def __deepcopy__(self, memo: dict[int, Any]) -> ParallelContext:
        return self  # a copy of a model stays on the same groups

    def __repr__(self) -> str:
        status = ", destroyed" if self._destroyed else ", offline" if self._offline else ""
        return f"ParallelContext({self.layout}, rank={self.rank}{status})"

    @property
    def _offline(self) -> bool:
        return self._seed is None

    def _true_position(self) -> tuple[dict[str, int], dict[str, int]]:
        sizes = {name: len(ranks) for name, ranks in self._members.items()}
        ranks = {name: ranks.index(self._global_rank) for name, ranks in self._members.items()}
        if self.layout.vpp is not None:
            sizes["vpp"], ranks["vpp"] = self.layout.vpp, 0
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
        elif name not in known:
            reason = f"it was not built for this layout. Initialize with {BUILT_BY[name]}."
        else:
            reason = (
                f"it was not built for rank {self._global_rank}, which is not a member. "
                f"Test is_rank_in_{name}_group() first, or pass check_initialized=False."
            )
        return NotInitializedError(f"The {name!r} group is not initialized: {reason}")
