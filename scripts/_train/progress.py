"""What rank 0 prints and logs while the job trains."""

import argparse
import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from parallel_state import Layout

from .._terminal import describe_layout

_LINES_WITHOUT_A_TERMINAL = 20


def describe_job(flags: argparse.Namespace, layout: Layout, launcher: str, device_type: str) -> str:
    sequence = ", sequence parallel" if flags.sequence_parallel and layout.tp > 1 else ""
    experts = ""
    if flags.experts is not None and layout.ep * layout.etp > 1:
        experts = f", experts on EP {layout.ep} x TP {layout.etp}"
    return f"{describe_layout(layout)}{sequence}{experts} ({launcher}, {device_type})"


def describe_model(flags: argparse.Namespace) -> str:
    text = f"GPT, {flags.layers} layers x {flags.hidden}"
    if flags.experts is None:
        return text
    return f"{text}, top {flags.top_k} of {flags.experts} experts, balance {flags.balance}"


class StepReporter:
    """Shows each step in a progress bar, or as lines where there is no terminal, and logs it."""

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
        """Report a step's loss, gradient norm, expert loads by layer, and any held-out loss."""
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
) -> Iterator[StepReporter]:
    """Open the progress bar and the log. `constants` go into every line of the log."""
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
        reporter = StepReporter(steps, flags.batch * flags.seq_len, bar, log, constants)
        yield reporter
    reporter.summarize()


def _or_null(value: float) -> float | None:
    """`value`, or None for a NaN or an infinity, which JSON lacks."""
    return value if math.isfinite(value) else None
