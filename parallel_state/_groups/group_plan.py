"""Which communicators a rank needs for its roles. Nothing here communicates."""

import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import torch.distributed as dist

from .._topology import Lane, Options, Ranks, Role, RoleTable, Tuning
from .tuning import Tunings, check_environment, nccl_options, network_tuning


@dataclass(frozen=True)
class GroupSpec:
    """The description of one communicator. Roles whose specs are equal share it.

    Attributes:
        backend: None is the world's.
        shared_by: Tells apart communicators that are otherwise alike: a lane, or a single role.
    """

    ranks: Ranks
    backend: str | None
    shared_by: Hashable
    tuning: tuple[tuple[str, int | str], ...] = ()


class GroupPlan:
    """The communicators of one `rank` of a layout, or of None for a rank outside it.

    Attributes:
        members: The global ranks of each of this rank's roles.
    """

    def __init__(
        self, table: RoleTable, options: Options, rank: int | None, tunings: Tunings | None = None
    ) -> None:
        self.table = table
        self.options = options
        self.rank = rank
        self._tunings = tunings
        self.members = self._members_of(rank, table.roles.values())

    def add_roles(self, tunings: dict[str, Tuning]) -> None:
        """Take in the roles that the table has gained, with their NCCL options."""
        if self._tunings is not None:
            self._tunings.by_role |= tunings
        self.members = self._members_of(self.rank, self.table.roles.values())

    def own_specs(self) -> dict[str, GroupSpec]:
        """This rank's communicator for each of its roles, in the table's order."""
        return self._specs(self.members)

    def spec(self, role: Role, ranks: Ranks) -> GroupSpec:
        """The communicator for those `ranks` of a `role`."""
        by_lane = {Lane.GLOO: "gloo", Lane.PIPELINE: self.options._p2p_backend}
        backend = by_lane.get(role.lane, self.options._default_backend)
        if role.name == "pp":
            backend = self.options.pipeline_model_parallel_comm_backend or backend
        if dist.get_backend() in (backend, "fake"):
            backend = None
        own = self._tunings.of(role) if self._tunings else {}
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
        return GroupSpec(ranks, backend, shared_by, tuple(tuning.items()))

    def check_tunings(self, stacklevel: int) -> None:
        """Refuse NCCL options that cannot be set, and warn of those that do not apply."""
        unused = []
        for name, spec in self.own_specs().items():
            if spec.tuning:
                check_environment(name, dict(spec.tuning))
                nccl_options(dict(spec.tuning))
            elif self._tunings and self._tunings.of(self.table.roles[name]):
                unused.append(name)
        if unused and dist.get_rank() == self.table.members[0] and dist.get_backend() != "fake":
            message = (
                f"The NCCL options of {', '.join(unused)} have no effect: those groups do not run "
                "on NCCL."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)

    def count(self) -> int:
        """How many communicators this rank needs."""
        return len(set(self.own_specs().values()))

    def most_needed(self) -> int:
        """The largest `count` in this rank's pipeline, which as a rule is the largest of all."""
        rank = self.rank or 0
        members = self.members or self._members_of(rank, self.table.roles.values())
        by_stage = [role for role in self.table.roles.values() if role.lane is Lane.PIPELINE]

        def distinct(members: dict[str, Ranks]) -> set[GroupSpec]:
            specs = self._specs(members).values()
            # Stages have their one-rank groups in the same roles.
            return {replace(spec, ranks=()) if len(spec.ranks) == 1 else spec for spec in specs}

        names = {role.name for role in by_stage}
        common = distinct({name: ranks for name, ranks in members.items() if name not in names})
        stages = self.table.layout.ranks(rank, "pp")
        return max(len(common | distinct(self._members_of(stage, by_stage))) for stage in stages)

    def _members_of(self, rank: int | None, roles: Iterable[Role]) -> dict[str, Ranks]:
        if rank is None:
            return {}
        return {role.name: ranks for role in roles if (ranks := self.table.own(role, rank))}

    def _specs(self, members: dict[str, Ranks]) -> dict[str, GroupSpec]:
        return {name: self.spec(self.table.roles[name], ranks) for name, ranks in members.items()}
