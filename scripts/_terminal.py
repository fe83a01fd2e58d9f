"""The tables and phrases that several commands print."""

from collections.abc import Collection, Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from parallel_state import Layout


def plain_console() -> Console:
    """A console that prints text as it is, since paths may look like rich's markup."""
    return Console(highlight=False, markup=False, emoji=False)


def table_of(*headers: str, right: Collection[str] = ()) -> Table:
    """An empty table. The columns named in `right` are aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    return table


def print_labelled(rows: Iterable[tuple[str | Text, str]]) -> None:
    """Print pairs of a label and a text in two columns."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, text)
    plain_console().print(table)


def axis_product(sizes: Mapping[str, int]) -> str:
    """The axes that are larger than 1, such as "TP 2 x PP 4"."""
    return " x ".join(f"{axis.upper()} {size}" for axis, size in sizes.items() if size > 1)


def describe_layout(layout: Layout) -> str:
    axes = axis_product({"tp": layout.tp, "cp": layout.cp, "dp": layout.dp, "pp": layout.pp})
    if not axes:
        return "1 rank"
    text = f"{layout.world_size} ranks = {axes}"
    return f"{text}, {layout.vpp} chunks a stage" if layout.vpp else text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_units(size: float) -> str:
    """A number of bytes, such as "1.50 GiB"."""
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def in_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
