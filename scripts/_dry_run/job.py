"""The process of a dry run, in which the stub is preloaded. It makes the runs, and the report.

Each run has a sandbox of its own. Beside the main one, there may be one of rank 0 alone to choose
the ranks, and one with more memory to find out how much is lacking.
"""

import json
import sys
import time
from dataclasses import replace
from functools import partial

from parallel_state import ArgumentError
from parallel_state._gpus import Gpu
from parallel_state._validation import name_ranks

from .._processes import RankFailed, memory_bytes, sigterm_as_interrupt, temporary_folder
from .._terminal import count
from .._user_script import Script, run_isolated
from .build import cache_folder
from .choice import choose_ranks
from .device import NullGpu
from .launch import BYTES_OF_A_RANK, DryRunOptions, check_ranks
from .recording import RunResult
from .report import DryRunReport
from .saves import shrink_saves
from .supervisor import supervise

_MOST_CHOSEN_RANKS = 64
_PROBE_TIMEOUT = 10.0  # alone, rank 0 may wait in vain for the others' files
_AMPLE_MEMORY = 16  # times the GPU's
_PROGRESS_SECONDS = 2.0, 20.0  # the least and the most between two lines
_LONG_SECONDS = 120.0  # for a first step


def main() -> int:
    fields = json.loads(sys.argv[1])
    fields |= {"script": Script(*fields["script"]), "gpu": Gpu(*fields["gpu"])}
    try:
        with sigterm_as_interrupt():
            report = _DryRun(DryRunOptions(**fields)).run()
            print("", *report.lines(), sep="\n")
            report.write_files()
    except KeyboardInterrupt:
        print("parallel-state: interrupted; every rank has been stopped.", file=sys.stderr)
        return 130
    except (ArgumentError, RankFailed) as error:
        print(f"parallel-state: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    return 1 if report.problems else 0


class _Progress:
    """Lines for standard error, which the script's own output may come between."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._started = self._said_at = time.monotonic()
        self._step = 0

    def say(self, text: str) -> None:
        self._said_at = time.monotonic()
        print(f"[dry-run, {self._said_at - self._started:.0f} s] {text}", file=sys.stderr)

    def show(self, steps_taken: list[int | None]) -> None:
        """Say where the slowest ranks are, if that is news or it has been quiet for long."""
        steps = [0 if taken is None else taken + 1 for taken in steps_taken]
        step = min(steps)
        shortest, longest = _PROGRESS_SECONDS
        if time.monotonic() - self._said_at > (longest if step == self._step else shortest):
            is_long = step == self._step == 1 and self._said_at - self._started > _LONG_SECONDS
            advice = " A script with no optimiser runs to its end." * is_long
            self._step = step
            place = f"Step {step}" if 0 < step <= self._last_step else "End" if step else "Set-up"
            self.say(f"{place}: {steps.count(step)} of {count(len(steps), 'rank')}.{advice}")


class _DryRun:
    def __init__(self, options: DryRunOptions) -> None:
        self._options = options
        self._progress = _Progress(options.steps)
        self._gpu = NullGpu(options.values)
        self._gpu.pose_as(options.gpu)
        if options.is_simulated:
            shrink_saves()

    def run(self) -> DryRunReport:
        options = self._options
        ranks = options.ranks or self._choose_ranks()
        self._progress.say(f"Running {name_ranks(ranks)} of {options.world:,}.")
        result = self._run(options, ranks)
        if result.is_out_of_memory:
            self._progress.say("Out of memory. Running again with more, to see how much it lacks.")
            self._gpu.pose_as(options.gpu, overcommit=_AMPLE_MEMORY)
            ample = self._run(options, ranks, is_silent=True)
            further = [] if ample.is_out_of_memory else ample.problems
            result = ample._replace(problems=result.problems + further, is_out_of_memory=True)
        return DryRunReport(options, result)

    def _choose_ranks(self) -> list[int]:
        self._progress.say("Running rank 0 alone, to find its groups.")
        options = replace(self._options, timeout=min(self._options.timeout, _PROBE_TIMEOUT))
        recordings = self._run(options, [0], is_silent=True, is_probe=True).recordings
        facts = ((one.groups, one.next_stage, one.absent_roots) for one in recordings)
        groups, next_stage, roots = next(facts, ([], None, []))
        most = min(_MOST_CHOSEN_RANKS, memory_bytes() // (2 * BYTES_OF_A_RANK))
        ranks = choose_ranks(groups, next_stage, roots, options.world, most)
        check_ranks(ranks)
        return ranks

    def _run(
        self,
        options: DryRunOptions,
        ranks: list[int],
        *,
        is_silent: bool = False,
        is_probe: bool = False,
    ) -> RunResult:
        with temporary_folder("dry-run-") as folder:
            return run_isolated(
                partial(supervise, self._gpu, options, ranks, folder, is_probe),
                writable=None if options.allow_writes else cache_folder(),
                is_silent=is_silent,
                on_message=self._progress.show,
            )
