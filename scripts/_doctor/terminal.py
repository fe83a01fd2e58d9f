"""The doctor's report, for a person."""

from collections import defaultdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from parallel_state import Layout

from .._plan import count
from .._report import describe_layout

_FP8 = {
    "native": "native for per-tensor recipes",
    "emulated": "emulated: FP8's rounding without its speed, which needs compute capability 8.9",
}
_STYLES = {"error": "bold red", "warning": "bold yellow"}


def show(report: dict[str, Any], layout: Layout) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(
        _two_columns(
            [(Text(label, "bold"), text) for label, text in _facts(report, layout) if text]
        )
    )
    if report["groups"]:
        console.print()
        console.print(_groups(report["groups"]))
    console.print()
    findings = report["findings"]
    if findings:
        console.print(
            _two_columns([(Text(f["level"], _STYLES[f["level"]]), f["message"]) for f in findings])
        )
        errors = sum(finding["level"] == "error" for finding in findings)
        console.print(
            f"\n{count(errors, 'error')}, {count(len(findings) - errors, 'warning')}.", style="bold"
        )
    else:
        console.print("No problem found.", style="bold green")
    if not report["groups"]:
        console.print(
            "To check groups too, run this under your launcher, or add a flag such as --tp 2."
        )


def _facts(report: dict[str, Any], layout: Layout) -> list[tuple[str, str]]:
    launch = report["launch"]
    versions = report["versions"]
    reasons = launch["reasons"]
    speeds = sorted(rank["gflops"] for rank in report["ranks"])
    speed = f"{speeds[0]:,.0f}" + (f" to {speeds[-1]:,.0f}" if len(speeds) > 1 else "")
    master = ""
    if launch["master_addr"]:
        master = (
            f"{launch['master_addr']}:{launch['master_port']} "
            f"(address: {reasons.get('master_addr')}; port: {reasons.get('master_port')})"
        )
    return [
        ("launcher", f"{launch['launcher']}: {reasons['launcher']}"),
        ("master", master),
        (
            "layout",
            f"{describe_layout(layout)}, on "
            f"{count(len({rank['host'] for rank in report['ranks']}), 'host')}",
        ),
        ("device", f"{report['device']}; GPUs visible: {report['visible_gpus'] or 'none'}"),
        ("speed", f"{speed} GFLOP/s in matrix products"),
        ("collectives", f"{launch['backend']}, on {launch['device']}"),
        ("layers", _backends(report["backends"])),
        ("kernels", _kernels(report["kernels"])),
        ("FP8", _FP8.get(report["fp8"], report["fp8"])),
        (
            "versions",
            ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        ),
        ("absent", ", ".join(name for name, version in versions.items() if not version)),
        (
            "environment",
            "\n".join(f"{name}={value}" for name, value in report["environment"].items()),
        ),
    ]


def _backends(backends: dict[str, dict[str, Any]]) -> str:
    if not backends:
        return "cannot be imported"
    chosen = backends["auto"]
    lines = [f"{chosen['name']}: {chosen['reason']}"]
    for name, found in backends.items():
        if name not in ("auto", chosen["name"]) and found["name"]:
            lines.append(f"backend={name!r} can serve too")
    return "\n".join(lines)


def _kernels(faults: dict[str, str | None]) -> str:
    passed = [name for name, fault in faults.items() if fault is None]
    failed = [name for name, fault in faults.items() if fault is not None]
    lists = {"agree with torch": passed, "FAILED": failed}
    return "\n".join(f"{verdict}: {', '.join(names)}" for verdict, names in lists.items() if names)


def _groups(groups: dict[str, dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("groups, by communicator", max_width=30)
    table.add_column("members", no_wrap=True)
    for header in ("size", "count", "latency", "GB/s", "slowest"):
        table.add_column(header, justify="right", no_wrap=True)
    sharing = defaultdict(list)
    for name, group in groups.items():
        sharing[group["communicator"]].append(name)
    for names in sharing.values():
        group = groups[names[0]]
        is_proved = all(groups[name]["proved"] for name in names)
        table.add_row(
            ", ".join(names),
            Text("proved", "green") if is_proved else Text("WRONG", "bold red"),
            f"{group['size']:,}",
            f"{group['count']:,}",
            f"{group['latency_us']:,.0f} us",
            f"{group['gb_per_s']:.2f}",
            f"{group['slowest_gb_per_s']:.2f}",
        )
    return table


def _two_columns(rows: list[tuple[Text, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, Text(text))
    return table
