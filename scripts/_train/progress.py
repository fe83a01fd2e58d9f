"""What rank 0 prints and logs while the job trains."""

import argparse
import json
import math
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict

import torch.distributed as dist
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fp8._monitor import CastReport
from layers._training import StepReport
from parallel_state._peers import Peers

from .._job import Job
from .._terminal import count, describe_layout

_LINES_WITHOUT_A_TERMINAL = 20
# The default run stays below a tenth of the first limit, and a sixth of the second.
_CAST_LIMITS = {"saturated": 0.01, "underflowed": 0.1}
_CONSEQUENCES = {
    "saturated": (
        "were clipped to FP8's range. Lower --lr, or use --fp8 current, whose scales never lag"
    ),
    "underflowed": (
        "were rounded to zero. Use --fp8 block or mxfp8, which scale small groups of values"
    ),
}


def describe_run(flags: argparse.Namespace, job: Job, dtype: str) -> dict[str, str]:
    """The first rows of the header of `train` and of `verify`, by their labels."""
    layout = job.context.layout
    ranks = describe_layout(layout)
    model = f"GPT, {flags.layers} layers x {flags.hidden}"
    if flags.sequence_parallel and layout.tp > 1:
        ranks += ", sequence parallel"
    if flags.experts is not None:
        model += f", top {flags.top_k} of {flags.experts} experts, balance {flags.balance}"
        if layout.ep * layout.etp > 1:
            ranks += f", experts on EP {layout.ep} x TP {layout.etp}"
    return {
        "layout": f"{ranks} ({job.launcher}, {job.device.type})",
        "model": model,
        "numbers": f"{dtype}, FP8 {flags.fp8}, dropout {flags.dropout:g}, seed {flags.seed}",
    }


def warn(text: str) -> None:
    """Show a warning that every rank has, once for the job."""
    if dist.get_rank() == 0:
        print(f"parallel-state: warning: {text}", file=sys.stderr)


def warn_of_lossy_casts(report: CastReport, step: int) -> None:
    """Warn if any rank's FP8 casts have lost too much. Every rank must call it."""
    readings = [
        (f"the {operand} of {layer} on rank {dist.get_rank()}", reading)
        for layer, operands in report.items()
        for operand, reading in operands.items()
    ]
    for kind, limit in _CAST_LIMITS.items():
        shares = [(getattr(reading, kind), place) for place, reading in readings]
        own_worst = max(shares, default=(0.0, ""))
        share, place = max(Peers.of(dist.group.WORLD).all_gather(own_worst))
        if share > limit:
            warn(f"at step {step}, {share:.1%} of the values in {place} {_CONSEQUENCES[kind]}.")


class StepReporter:
    """Shows each step in a progress bar, or as lines where there is no terminal, and logs it.

    Args:
        constants: What goes into every line of the log.
        stack: It closes the bar and the log.
    """

    def __init__(
        self,
        steps: range,
        flags: argparse.Namespace,
        constants: Mapping[str, object],
        stack: ExitStack,
    ) -> None:
        self._steps = steps
        self._speed: StepReport | None = None
        self._constants = constants
        self._log = None
        if flags.log_file:
            mode = "w" if steps.start == 1 else "a"  # a resumed run goes on with its log
            self._log = stack.enter_context(open(flags.log_file, mode, buffering=1))  # noqa: SIM115
        console = Console(highlight=False)
        columns = (
            BarColumn(24),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        stack.enter_context(self._bar)
        self._task = self._bar.add_task("starting", total=steps.stop - 1, completed=steps.start - 1)
        self._losses: list[float] = []
        self._started = time.perf_counter()

    def add(
        self,
        step: int,
        loss: float,
        norm: float,
        loads: list[list[int]],
        held_out: float | None,
        speed: StepReport | None,
    ) -> None:
        """Report a step's loss, gradient norm and expert loads by layer, and what else is new."""
        self._losses.append(loss)
        status = f"loss {loss:.4f}"
        figures: dict[str, object] = {"loss": _or_null(loss), "grad_norm": _or_null(norm)}
        if speed is not None:
            self._speed = speed
            figures["meter"] = asdict(speed)
        if self._speed is not None:
            status += f"  {self._speed.tokens_per_second:,.0f} tokens/s"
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
        if self._speed is not None:
            steps = count(self._speed.steps, "step")
            self._bar.console.print(f"In the last {steps}: {self._speed}.", soft_wrap=True)

    def _gets_a_line(self, step: int) -> bool:
        steps = self._steps
        interval = max(1, len(steps) // _LINES_WITHOUT_A_TERMINAL)
        is_due = step in (steps[0], steps[-1]) or step % interval == 0
        return is_due and not self._bar.console.is_terminal


def _or_null(value: float) -> float | None:
    """`value`, or None for a NaN or an infinity, which JSON lacks."""
    return value if math.isfinite(value) else None
