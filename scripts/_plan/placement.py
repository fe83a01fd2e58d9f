"""Where a layout's ranks and groups lie on the nodes, for the tables, the picture and JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from parallel_state import Layout, LayoutError
from parallel_state._topology import Options, RoleTable
from parallel_state._validation import ceil_div

from .._terminal import axis_product, count

TRAFFIC = {
    "tp": "activations, in every layer",
    "cp": "keys and values, in every layer",
    "dp": "gradients, once a step",
    "pp": "activations, between stages",
    "ep": "tokens, in every expert layer",
    "etp": "activations, in every expert",
    "edp": "experts' gradients, once a step",
}


@dataclass(frozen=True)
class AxisPlacement:
    """How the groups along one axis lie on the nodes."""

    size: int
    stride: int  # how many ranks apart neighbouring members are
    groups: int
    crossing: int  # how many of the groups span several nodes
    most_nodes: int  # that one group touches


@dataclass(frozen=True)
class PlacementPlan:
    """A layout on nodes that launchers fill in rank order, and perhaps one rank of interest."""

    layout: Layout
    gpus_per_node: int
    rank: int | None

    def __post_init__(self) -> None:
        if self.rank is not None and self.rank >= self.layout.world_size:
            raise LayoutError(
                f"--rank {self.rank} is outside the layout. Use 0 to {self.layout.world_size - 1}."
            )

    @property
    def nodes(self) -> int:
        return ceil_div(self.layout.world_size, self.gpus_per_node)

    @property
    def title(self) -> str:
        layout = self.layout
        sizes = {axis: layout.size(axis) for axis in layout.order.split("-") if axis != "ep"}
        product = axis_product(sizes)
        ranks = count(layout.world_size, "rank") + (f" = {product}" if product else "")
        return f"{ranks}, on {count(self.nodes, 'node')} of {count(self.gpus_per_node, 'GPU')}"

    @property
    def notes(self) -> list[str]:
        layout = self.layout
        notes = (
            [f"Each pipeline stage holds {layout.vpp} chunks of the model."] if layout.vpp else []
        )
        if self.has_experts:
            notes.append(
                f"Expert layers cut each stage into ETP {layout.etp} x EP {layout.ep} x EDP "
                f"{layout.edp}."
            )
        return notes

    @property
    def has_experts(self) -> bool:
        return self.layout.ep > 1 or self.layout.etp != self.layout.tp

    @cached_property
    def axes(self) -> dict[str, AxisPlacement]:
        """The axes that are larger than 1."""
        names = ["tp", "cp", "dp", "pp", *(["etp", "ep", "edp"] if self.has_experts else [])]
        return {name: self._axis(name) for name in names if self.layout.size(name) > 1}

    @property
    def warnings(self) -> list[str]:
        found = []
        tensor_axes = ("tp",) if self.layout.etp == self.layout.tp else ("tp", "etp")
        for name in tensor_axes:
            if (axis := self.axes.get(name)) and axis.crossing:
                if axis.stride > 1 and self.gpus_per_node % axis.size == 0:
                    fix = "Put tp first in --order."
                else:
                    fix = (
                        f"Set --{name} to a divisor of {self.gpus_per_node}, unless NVLink joins "
                        "the nodes."
                    )
                found.append(
                    f"{name.upper()} crosses nodes in {axis.crossing:,} of "
                    f"{count(axis.groups, 'group')}, so every layer waits for the network. {fix}"
                )
        if self.nodes > 1 and (idle := -self.layout.world_size % self.gpus_per_node):
            found.append(f"The last node has {count(idle, 'idle GPU')}.")
        return found

    def ranks_on(self, node: int) -> range:
        return range(
            node * self.gpus_per_node, min((node + 1) * self.gpus_per_node, self.layout.world_size)
        )

    def nodes_of(self, ranks: Sequence[int]) -> set[int]:
        return {rank // self.gpus_per_node for rank in ranks}

    def groups_of(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The members of each group that `rank` gets by default, by the group's name."""
        table = RoleTable(
            self.layout, Options(create_gloo_process_groups=False), range(self.layout.world_size)
        )
        groups = {
            name: ranks for name, role in table.roles.items() if (ranks := table.own(role, rank))
        }
        return {**groups, "amax": groups[table.aliases["amax"]]}

    def as_json(self) -> dict[str, object]:
        layout = self.layout
        names = ("world_size", "tp", "cp", "dp", "pp", "vpp", "ep", "etp", "edp", "order")
        result = {
            **{name: getattr(layout, name) for name in names},
            "gpus_per_node": self.gpus_per_node,
            "nodes": self.nodes,
            "axes": {name: asdict(axis) for name, axis in self.axes.items()},
            "warnings": self.warnings,
        }
        if self.rank is not None:
            node, gpu = divmod(self.rank, self.gpus_per_node)
            coordinates = {axis: layout.index(self.rank, axis) for axis in TRAFFIC}
            result |= {"rank": self.rank, "node": node, "gpu": gpu, "coordinates": coordinates}
            result["groups"] = self.groups_of(self.rank)
        return result

    def _axis(self, name: str) -> AxisPlacement:
        spans = [len(self.nodes_of(ranks)) for ranks in self.layout.groups(name)]
        first = self.layout.ranks(0, name)
        return AxisPlacement(
            size=len(first),
            stride=first[1],
            groups=len(spans),
            crossing=sum(span > 1 for span in spans),
            most_nodes=max(spans),
        )
