"""What one rank shows and logs while the job trains."""

import argparse
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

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


def check_log_file(path: str | None, data: str | None) -> None:
    """Refuse a log file that cannot be written, or is the `data`, without emptying it."""
    with suppress(OSError):
        if path and data and os.path.isfile(data) and os.path.samefile(path, data):
            raise ArgumentError(
                f"--log-file {path} is the file of --data, which it would empty. Choose another "
                "path."
            )
    try:
        if path is not None:
            open(path, "a").close()
    except OSError as error:
        raise ArgumentError(
            f"--log-file {path} cannot be written: {error.strerror}. Choose another path."
        ) from error


class Reporter:
    """Shows each step, and logs it."""

    def __init__(
        self,
        steps: range,
        tokens_a_step: int,
        bar: Progress,
        log: IO[str] | None,
        constants: Mapping[str, object],
    ) -> None:
        self._steps = steps
        self._tokens_a_step = tokens_a_step
        self._bar = bar
        self._task = bar.add_task("starting", total=steps.stop - 1, completed=steps.start - 1)
        self._log = log
        self._constants = constants
        self._losses: list[float] = []
        self._started = time.perf_counter()

    def add(
        self, step: int, loss: float, norm: float, loads: list[list[int]], held_out: float | None
    ) -> None:
        """Its loss and gradient norm, each layer's experts' loads, and any held-out loss."""
        self._losses.append(loss)
        speed = len(self._losses) * self._tokens_a_step / (time.perf_counter() - self._started)
        status = f"loss {loss:.4f}  {speed:,.0f} tokens/s"
        figures: dict[str, object] = {"loss": _or_null(loss), "grad_norm": _or_null(norm)}
        if loads:
            busiest = max(max(load) * len(load) / max(1, sum(load)) for load in loads)
            status += f"  expert load up to {busiest:.2f}x the mean"
            figures["expert_load"] = loads
        if not math.isfinite(norm):
            status += "  overflow: skipped"
        self._bar.update(self._task, completed=step, description=status)
        if held_out is not None:
            status += f"  held-out loss {held_out:.4f}"
            figures["eval_loss"] = _or_null(held_out)
        if held_out is not None or self._gets_a_line(step):
            last = self._steps[-1]
            self._bar.console.print(f"step {step:>{len(str(last))}}/{last}  {status}")
        if self._log is not None:
            self._log.write(json.dumps({"step": step, **figures, **self._constants}) + "\n")

    def summarize(self) -> None:
        if self._losses:
            self._bar.console.print(
                f"The loss went from {self._losses[0]:.4f} to {self._losses[-1]:.4f} in "
                f"{time.perf_counter() - self._started:.1f} s."
            )

    def _gets_a_line(self, step: int) -> bool:
        steps = self._steps
        interval = max(1, len(steps) // _LINES_WITHOUT_A_TERMINAL)
        is_due = step in (steps[0], steps[-1]) or step % interval == 0
        return is_due and not self._bar.console.is_terminal


@contextmanager
def reporting(
    steps: range, flags: argparse.Namespace, constants: Mapping[str, object]
) -> Iterator[Reporter]:
    """`constants` go into every line of the log."""
    console = Console(highlight=False)
    columns = (
        BarColumn(24),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    with ExitStack() as stack:
        log = None
        if flags.log_file:
            mode = "w" if steps.start == 1 else "a"  # a resumed run goes on with its log
            log = stack.enter_context(open(flags.log_file, mode, buffering=1))
        bar = stack.enter_context(
            Progress(*columns, console=console, disable=not console.is_terminal)
        )
        reporter = Reporter(steps, flags.batch * flags.seq_len, bar, log, constants)
        yield reporter
    reporter.summarize()


def _or_null(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
