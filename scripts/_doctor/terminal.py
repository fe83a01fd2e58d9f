"""The doctor's report as tables."""

from collections import defaultdict

from rich.table import Table
from rich.text import Text

from parallel_state import LaunchInfo, Layout

from .._terminal import count, describe_layout, plain_console, print_labelled, table_of
from .records import BackendAvailability, DoctorReport, RoleSummary

_FP8 = {
    "native": "native for per-tensor recipes",
    "emulated": "emulated: FP8's rounding without its speed, which needs compute capability 8.9",
}
_STYLES = {"error": "bold red", "warning": "bold yellow"}


def show(report: DoctorReport, layout: Layout) -> None:
    console = plain_console()
    print_labelled((label, text) for label, text in _facts(report, layout) if text)
    if report["groups"]:
        console.print()
        console.print(_groups(report["groups"]))
    console.print()
    findings = report["findings"]
    if findings:
        print_labelled((Text(f["level"], _STYLES[f["level"]]), f["message"]) for f in findings)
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


def _facts(report: DoctorReport, layout: Layout) -> list[tuple[str, str]]:
    launch = LaunchInfo(**report["launch"])
    hosts = {rank["host"] for rank in report["ranks"]}
    speeds = sorted(rank["gflops"] for rank in report["ranks"])
    speed = f"{speeds[0]:,.0f}" + (f" to {speeds[-1]:,.0f}" if len(speeds) > 1 else "")
    installed = [f"{name} {version}" for name, version in report["versions"].items() if version]
    absent = [name for name, version in report["versions"].items() if not version]
    variables = [f"{name}={value}" for name, value in report["environment"].items()]
    master = ""
    if launch.master_addr:
        master = (
            f"{launch.master_addr}:{launch.master_port} (address: "
            f"{launch.reasons.get('master_addr')}; port: {launch.reasons.get('master_port')})"
        )
    return [
        ("launcher", f"{launch.launcher}: {launch.reasons['launcher']}"),
        ("master", master),
        ("layout", f"{describe_layout(layout)}, on {count(len(hosts), 'host')}"),
        ("device", f"{report['device']}; GPUs visible: {report['visible_gpus'] or 'none'}"),
        ("speed", f"{speed} GFLOP/s in matrix products"),
        ("collectives", f"{launch.backend}, on {launch.device}"),
        ("layers", _backends(report["backends"])),
        ("kernels", _kernels(report["kernels"])),
        ("FP8", _FP8.get(report["fp8"], report["fp8"])),
        ("versions", ", ".join(installed)),
        ("absent", ", ".join(absent)),
        ("environment", "\n".join(variables)),
    ]


def _backends(backends: dict[str, BackendAvailability]) -> str:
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
    return "\n".join(f"{result}: {', '.join(names)}" for result, names in lists.items() if names)


def _groups(groups: dict[str, RoleSummary]) -> Table:
    table = table_of()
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
