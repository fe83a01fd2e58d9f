"""A plan as a picture of every node and GPU.

Small worlds get a label on each GPU, large ones only colours.
"""

import colorsys
import textwrap
from collections.abc import Callable, Iterator
from html import escape

from parallel_state._validation import ceil_div, ranges

from .placement import PlacementPlan

_WIDTH = 1280
_MARGIN = 24
_GUTTER = 76
_LABELLED_UP_TO = 256
_KEY = "Each cell is a GPU, and each block a node."
_INK = "#1f2328"
_FAINT = "#59636e"
_UNRELATED = "#e6e9ed"
_WARNING = "#9a6700"
# Okabe and Ito's colours, which people with any common colour blindness tell apart.
_AXIS_COLOURS = {
    "tp": "#56b4e9",
    "cp": "#f0e442",
    "dp": "#009e73",
    "pp": "#e69f00",
    "ep": "#cc79a7",
}

_Legend = list[tuple[str, str]]


class _Grid:
    """The nodes in rows from `top` down, and in each node a cell for each GPU, in pixels."""

    def __init__(self, plan: PlacementPlan, colour: Callable[[int], str], top: int) -> None:
        self._plan = plan
        self._colour = colour
        world_size = plan.layout.world_size
        self._labelled = world_size <= _LABELLED_UP_TO
        gpus = min(plan.gpus_per_node, world_size)
        self._columns = min(gpus, 8 if self._labelled or gpus > 8 else 4)  # of GPUs in a node
        if self._labelled:
            self._corner = _MARGIN, top + 48
            self._cell = 64, 26 + 12 * len(_labelled_axes(plan))
            border = 4
            gap = 20, 28
        else:
            self._corner = _MARGIN + _GUTTER, top + 32
            self._cell = (16, 16) if world_size <= 2048 else (7, 7)
            border = 0
            gap = 5, 5
        rows = ceil_div(gpus, self._columns)
        self._node = self._columns * self._cell[0] + 2 * border, rows * self._cell[1] + 2 * border
        self._pitch = self._node[0] + gap[0], self._node[1] + gap[1]
        most_in_a_row = (_WIDTH - 2 * self._corner[0]) // self._pitch[0]
        self._per_row = 2 ** (most_in_a_row.bit_length() - 1)  # the largest power of 2
        bottom = self._corner[1] + ceil_div(plan.nodes, self._per_row) * self._pitch[1]
        self.picture_height = bottom + (0 if self._labelled else _MARGIN)

    def draw_node(self, node: int) -> Iterator[str]:
        plan = self._plan
        row, column = divmod(node, self._per_row)
        x = self._corner[0] + column * self._pitch[0]
        y = self._corner[1] + row * self._pitch[1]
        width, height = self._cell
        ranks = plan.ranks_on(node)
        yield f"<g><title>node {node}: ranks {ranges(ranks)}</title>"
        if self._labelled:
            yield _text(x, y - 6, f"node {node}", 12, _FAINT)
            yield _box(x, y, *self._node, "none", 'rx="5" stroke="#8c959f"')
            x = x + 4
            y = y + 4
        elif column == 0 and (self._pitch[1] >= 14 or row % 2 == 0):  # low rows lack the room
            last = min(node + self._per_row, plan.nodes) - 1
            baseline = y + self._node[1] // 2 + 4
            right = x + self._per_row * self._pitch[0] + 4
            yield _text(x - 8, baseline, f"node {node}", 11, _FAINT, anchor="end")
            yield _text(right, baseline, f"ranks {ranks[0]}-{plan.ranks_on(last)[-1]}", 11, _FAINT)
        gap = 2 if self._labelled else 1
        for gpu, rank in enumerate(ranks):
            left = x + gpu % self._columns * width
            top = y + gpu // self._columns * height
            yield _box(left + 1, top + 1, width - gap, height - gap, self._colour(rank))
            if self._labelled:
                ink = "#fff" if rank == plan.rank else _INK
                middle = left + width // 2
                yield _text(middle, top + 18, str(rank), 14, ink, anchor="middle", weight="bold")
                for line, axis in enumerate(_labelled_axes(plan)):
                    label = f"{axis.upper()} {plan.layout.index(rank, axis)}"
                    yield _text(middle, top + 32 + 12 * line, label, 10, ink, anchor="middle")
        yield "</g>"


def draw(plan: PlacementPlan) -> str:
    colour, legend, key = _by_stage(plan) if plan.rank is None else _by_group(plan, plan.rank)
    parts = [_text(_MARGIN, 38, plan.title, 20, weight="bold")]
    y = 44
    captions = [(line, _FAINT) for line in (*plan.notes, key)]
    captions += [(f"Warning: {warning}", _WARNING) for warning in plan.warnings]
    for caption, ink in captions:
        for line in textwrap.wrap(caption, 150):
            y += 19
            parts.append(_text(_MARGIN, y, line, 13, ink))
    x = _MARGIN
    y = y + 14
    for fill, label in legend:
        if x + 8 * len(label) + 20 > _WIDTH - _MARGIN:
            x = _MARGIN
            y = y + 22
        parts += [_box(x, y, 14, 14, fill), _text(x + 19, y + 12, label, 12)]
        x += 7 * len(label) + 36
    grid = _Grid(plan, colour, top=y)
    for node in range(plan.nodes):
        parts += grid.draw_node(node)
    height = grid.picture_height
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif">',
            f"<title>{escape(plan.title)}</title>",
            _box(0, 0, _WIDTH, height, "#fff"),
            *parts,
            "</svg>\n",
        ]
    )


def _by_stage(plan: PlacementPlan) -> tuple[Callable[[int], str], _Legend, str]:
    layout = plan.layout
    shades = [
        [_shade(stage, lightness) for lightness in (0.83, 0.68)] for stage in range(layout.pp)
    ]
    legend = []
    if 1 < layout.pp <= 64:
        legend = [(dark, f"stage {stage}") for stage, (_, dark) in enumerate(shades)]
    key = f"{_KEY} Hues are pipeline stages; light and dark alternate with the DP index."
    return lambda rank: shades[layout.index(rank, "pp")][layout.index(rank, "dp") % 2], legend, key


def _by_group(plan: PlacementPlan, chosen: int) -> tuple[Callable[[int], str], _Legend, str]:
    fills = {}
    legend = [(_INK, f"rank {chosen}")]
    for axis in _labelled_axes(plan):
        members = plan.layout.ranks(chosen, axis)
        fills.update(dict.fromkeys(members, _AXIS_COLOURS[axis]))
        legend.append((_AXIS_COLOURS[axis], f"its {axis.upper()} group: {len(members):,} ranks"))
    fills[chosen] = _INK
    overlap = " EP is drawn over the groups that it overlaps." if "ep" in plan.axes else ""
    return lambda rank: fills.get(rank, _UNRELATED), legend, _KEY + overlap


def _labelled_axes(plan: PlacementPlan) -> list[str]:
    return [axis for axis in _AXIS_COLOURS if axis in plan.axes]


def _shade(stage: int, lightness: float) -> str:
    hue = (0.58 + stage * 0.381966) % 1  # steps of the golden angle keep neighbours far apart
    channels = colorsys.hls_to_rgb(hue, lightness, 0.6)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _box(x: int, y: int, width: int, height: int, fill: str, extra: str = "") -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}" {extra}/>'


def _text(
    x: int,
    y: int,
    words: str,
    size: int,
    fill: str = _INK,
    anchor: str = "start",
    weight: str = "normal",
) -> str:
    style = f'font-size="{size}" fill="{fill}" text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
