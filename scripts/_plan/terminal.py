"""A plan as tables, which fit one screen at any size."""

from itertools import groupby

from rich.table import Table
from rich.text import Text

from parallel_state._validation import ranges

from .._terminal import count, plain_console, table_of
from .placement import TRAFFIC, PlacementPlan

_ALL_NODES_UP_TO = 16
_EACH_RANK_UP_TO = 8
_STAGE_COLOURS = ("cyan", "green", "magenta", "blue")
_GROUPS = ("tp", "cp", "dp", "pp", "dp_cp", "tp_pp", "embedding", "amax")


def show(plan: PlacementPlan, svg_path: str | None) -> None:
    console = plain_console()
    console.print(plan.title, style="bold")
    for note in plan.notes:
        console.print(note)
    console.print()
    console.print(_node_map(plan))
    if plan.axes:
        console.print()
        console.print(_axes(plan))
    if plan.rank is not None:
        node, gpu = divmod(plan.rank, plan.gpus_per_node)
        console.print(f"\nRank {plan.rank} is GPU {gpu} of node {node}.", style="bold")
        console.print(_groups(plan, plan.rank))
    for warning in plan.warnings:
        console.print(Text.assemble("\n", ("warning: ", "bold yellow"), warning))
    if svg_path:
        console.print(f"\nWrote {svg_path}.")


def _node_map(plan: PlacementPlan) -> Table:
    layout = plan.layout
    bracketed = (
        "tp" in plan.axes and plan.axes["tp"].stride == 1 and plan.gpus_per_node <= _EACH_RANK_UP_TO
    )
    axes = [a for a in plan.axes if a not in ("etp", "edp") and not (a == "tp" and bracketed)]
    labels = tuple(axis.upper() for axis in axes)
    table = table_of(
        "node",
        "ranks, with [ ] around each TP group" if bracketed else "ranks",
        *labels,
        right=("node", *labels),
    )
    previous = -1
    for node in _shown_nodes(plan):
        if node - previous > 1:
            table.add_row(":", count(node - previous - 1, "more node"), style="dim")
        ranks = plan.ranks_on(node)
        cells = Text(ranges(ranks))
        if plan.gpus_per_node <= _EACH_RANK_UP_TO:
            cells = _cells(plan, ranks, bracketed)
        table.add_row(
            str(node),
            cells,
            *(ranges({layout.index(rank, axis) for rank in ranks}) for axis in axes),
        )
        previous = node
    return table


def _shown_nodes(plan: PlacementPlan) -> list[int]:
    """The nodes to list: the first and last, those where an axis first changes, and --rank's."""
    if plan.nodes <= _ALL_NODES_UP_TO:
        return list(range(plan.nodes))
    turns = [axis.stride // plan.gpus_per_node for axis in plan.axes.values()]
    nodes = {0, 1, 2, 3, plan.nodes - 1, *turns, *(max(node - 1, 0) for node in turns)}
    if plan.rank is not None:
        nodes.add(plan.rank // plan.gpus_per_node)
    return sorted(nodes | {node + 1 for node in nodes if node + 2 in nodes})  # never a gap of one


def _cells(plan: PlacementPlan, ranks: range, bracketed: bool) -> Text:
    layout = plan.layout
    text = Text()
    width = len(str(layout.world_size - 1))
    for _, together in groupby(ranks, lambda rank: rank // layout.tp if bracketed else 0):
        members = list(together)
        if bracketed:
            text.append("[" if members[0] % layout.tp == 0 else " ", "dim")
        for rank in members:
            colour = _STAGE_COLOURS[layout.index(rank, "pp") % len(_STAGE_COLOURS)]
            text.append(
                f"{rank:>{width}}", f"bold reverse {colour}" if rank == plan.rank else colour
            )
            if rank != members[-1]:
                text.append(" ")
        if bracketed and (members[-1] + 1) % layout.tp == 0:
            text.append("]", "dim")
    return text


def _axes(plan: PlacementPlan) -> Table:
    table = table_of(
        "axis", "size", "stride", "a group lies on", "and carries", right=("size", "stride")
    )
    for name, axis in plan.axes.items():
        style = "yellow" if name in ("tp", "etp") and axis.crossing else ""
        up_to = "up to " if 0 < axis.crossing < axis.groups else ""
        span = Text(up_to + count(axis.most_nodes, "node"), style)
        table.add_row(name.upper(), f"{axis.size:,}", f"{axis.stride:,}", span, TRAFFIC[name])
    return table


def _groups(plan: PlacementPlan, rank: int) -> Table:
    groups = plan.groups_of(rank)
    table = table_of("group", "index", "size", "nodes", "members", right=("index", "size", "nodes"))
    for name in (*_GROUPS, *(("etp", "ep", "edp") if plan.has_experts else ())):
        if ranks := groups.get(name):
            table.add_row(
                name,
                str(ranks.index(rank)),
                f"{len(ranks):,}",
                f"{len(plan.nodes_of(ranks)):,}",
                _members(ranks),
            )
    return table


def _members(ranks: tuple[int, ...]) -> str:
    runs = ranges(ranks).split(", ")
    return ", ".join(runs) if len(runs) <= 4 else f"{', '.join(runs[:3])}, ..., {ranks[-1]}"
