"""What one rank shows and logs while the job trains."""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from parallel_state import ArgumentError, Layout

_LINES_WITHOUT_A_TERMINAL = 20


def describe_layout(layout: Layout) -> str:
    sizes = {"TP": layout.tp, "CP": layout.cp, "DP": layout.dp, "PP": layout.pp}
    axes = " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
    if not axes:
        return "1 rank"
    text = f"{layout.world_size} ranks = {axes}"
    return f"{text}, {layout.vpp} chunks a stage" if layout.vpp else text


def describe_job(flags: argparse.Namespace, layout: Layout, launcher: str, device_type: str) -> str:
    sequence = ", sequence parallel" if flags.sequence_parallel and layout.tp > 1 else ""
    experts = ""
    if getattr(flags, "experts", None) is not None and layout.ep * layout.etp > 1:
        experts = f", experts on EP {layout.ep} x TP {layout.etp}"
    return f"{describe_layout(layout)}{sequence}{experts} ({launcher}, {device_type})"


def describe_model(flags: argparse.Namespace) -> str:
    text = f"GPT, {flags.layers} layers x {flags.hidden}"
    if flags.experts is None:
        return text
    return f"{text}, top {flags.top_k} of {flags.experts} experts, balance {flags.balance}"


def show_facts(facts: Mapping[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for label, text in facts.items():
        table.add_row(label, Text(text))
    Console().print(table)


def check_log_file(path: str | None) -> None:
    """Refuse a log file that cannot be written, without emptying it."""
    try:
        if path is not None:
            open(path, "a").close()
    except OSError as error:
        raise ArgumentError(
            f"--log-file {path} cannot be written: {error.strerror}. Choose another path."
        ) from error


@contextmanager
def reporting(
    steps: range, tokens_a_step: int, log_file: str | None, constants: Mapping[str, object]
) -> Iterator[Callable[[int, float, float, list[list[int]]], None]]:
    """Gives a function to call with each step's number, loss, gradient norm and experts' loads."""
    console = Console(highlight=False)
    losses = []
    started = time.perf_counter()
    columns = (
        BarColumn(24),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    with ExitStack() as stack:
        log = None
        if log_file:
            mode = "w" if steps.start == 1 else "a"  # a resumed run goes on with its log
            log = stack.enter_context(open(log_file, mode, buffering=1))
        bar = stack.enter_context(
            Progress(*columns, console=console, disable=not console.is_terminal)
        )
        task = bar.add_task("starting", total=steps.stop - 1, completed=steps.start - 1)

        def report(step: int, loss: float, norm: float, loads: list[list[int]]) -> None:
            losses.append(loss)
            speed = len(losses) * tokens_a_step / (time.perf_counter() - started)
            status = f"loss {loss:.4f}  {speed:,.0f} tokens/s"
            if loads:
                busiest = max(max(load) * len(load) / max(1, sum(load)) for load in loads)
                status += f"  expert load up to {busiest:.2f}x the mean"
            if not math.isfinite(norm):
                status += "  overflow: skipped"
            bar.update(task, completed=step, description=status)
            interval = max(1, len(steps) // _LINES_WITHOUT_A_TERMINAL)
            if not console.is_terminal and (step in (steps[0], steps[-1]) or step % interval == 0):
                width = len(str(steps[-1]))
                console.print(f"step {step:>{width}}/{steps[-1]}  {status}")
            if log is not None:
                figures: dict[str, object] = {"loss": _or_null(loss), "grad_norm": _or_null(norm)}
                if loads:
                    figures["expert_load"] = loads
                log.write(json.dumps({"step": step, **figures, **constants}) + "\n")

        yield report
    if losses:
        console.print(
            f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f} in "
            f"{time.perf_counter() - started:.1f} s."
        )


def _or_null(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
