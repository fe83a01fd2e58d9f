"""The process of a dry run, in which the stub is preloaded: it forks the ranks, and reports."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from parallel_state._validation import name_ranks

from .._processes import Child, ChildDied, child_processes, sigterm_as_interrupt, temporary_folder
from .._user_script import Script, free_port, torchrun_variables
from .device import NullGpu
from .launch import DryRunOptions
from .matcher import JobFailed, Matcher

_GPUS_PER_HOST = 8  # as in null_gpu.c
_MOST_PROBLEMS = 6
_MOST_RANKS = 8
_MOST_LINES = 3
_VALUES = {
    "none": "No values were computed",
    "small": "The values of small tensors were computed, and the others guessed",
    "all": "All values were computed on the CPU",
}


@dataclass(frozen=True)
class RankReport:
    """The memory, traffic and waits of a rank that has reached the script's end.

    Attributes:
        host_waits: How often each source line has made the host wait for the device.
    """

    rank: int
    peak_allocated: int
    peak_reserved: int
    sent_bytes: int
    host_waits: dict[str, int]


def main() -> int:
    fields = json.loads(sys.argv[1])
    options = DryRunOptions(**fields | {"script": Script(*fields["script"])})
    try:
        with sigterm_as_interrupt():
            reports, problems = _run(options)
    except KeyboardInterrupt:
        print("parallel-state: interrupted; every rank has been stopped.", file=sys.stderr)
        return 130
    lines = _failure_lines(options, problems) if problems else _success_lines(options, reports)
    print("", *lines, sep="\n")
    if options.json_descriptor is not None:
        found = {
            "world": options.world,
            "values": options.values,
            "problems": problems,
            "ranks": [asdict(report) for report in reports],
        }
        with open(options.json_descriptor, "w") as file:
            json.dump(found, file, indent=2)
            if os.path.isfile(options.json_descriptor):
                file.truncate()
    return 1 if problems else 0


def _run(options: DryRunOptions) -> tuple[list[RankReport], list[str]]:
    """Run the ranks. Returns the reports of those that have ended, and the job's problems."""
    gpu = NullGpu(options.values)
    reports: list[RankReport] = []
    problems: list[str] = []
    with temporary_folder("dry-run-") as folder, closing(Matcher(folder, options.ranks)) as matcher:
        work = partial(_rank_main, gpu, options, free_port(), folder)
        try:
            with child_processes(options.ranks, work) as children:
                running = {child.connection: child for child in children}
                while running:
                    for connection in matcher.wait(list(running)):
                        reports.append(_outcome(running.pop(connection)))
                        matcher.rank_has_ended(reports[-1].rank)
        except JobFailed as failure:
            problems = list(failure.args)
    return sorted(reports, key=lambda report: report.rank), problems


def _outcome(child: Child) -> RankReport:
    try:
        outcome = child.receive()
    except ChildDied as cause:
        outcome = f"{cause}."
    if not isinstance(outcome, RankReport):
        raise JobFailed(f"Rank {child.rank} {outcome}")
    return outcome


def _rank_main(
    gpu: NullGpu, options: DryRunOptions, port: int, folder: Path, rank: int, _parent: Connection
) -> RankReport | str:
    """Run the script as one rank. Returns its report, or the text of its failure."""
    os.environ.update(torchrun_variables(rank, options.world, port, _GPUS_PER_HOST))
    gpu.join(folder, rank, options.world, frozenset(options.ranks))
    if failure := options.script.run():
        return failure
    gpu.finish()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    waits: Counter[str] = Counter()
    for line, count in gpu.host_waits.items():
        waits[str(line)] += count
    return RankReport(
        rank,
        peak_allocated=max(map(torch.cuda.max_memory_allocated, devices), default=0),
        peak_reserved=max(map(torch.cuda.max_memory_reserved, devices), default=0),
        sent_bytes=gpu.sent_bytes,
        host_waits=dict(waits.most_common()),
    )


def _failure_lines(options: DryRunOptions, problems: list[str]) -> Iterator[str]:
    yield f"The dry run of {name_ranks(options.ranks)} of {options.world} has failed."
    yield from problems[:_MOST_PROBLEMS]
    if (more := len(problems) - _MOST_PROBLEMS) > 0:
        yield f"There are {more} more, which --json lists."
    if options.values != "all" and "Traceback" in problems[0]:
        yield f"{_VALUES[options.values]}, which may be the cause. See --values."


def _success_lines(options: DryRunOptions, reports: list[RankReport]) -> Iterator[str]:
    ran = f"{name_ranks(options.ranks)} of {options.world}"
    yield f"No hang and no mismatch on {ran}. {_VALUES[options.values]}."
    if len(options.ranks) < options.world:
        yield "The other ranks were taken to be on time, and to hold the same values."
    for report in reports[:_MOST_RANKS]:
        yield (
            f"Rank {report.rank}: at most {_in_units(report.peak_allocated)} allocated and "
            f"{_in_units(report.peak_reserved)} reserved, "
            f"{_in_units(report.sent_bytes)} sent through NCCL, "
            f"{sum(report.host_waits.values()):,} waits for the device"
        )
    for line, count in Counter(reports[0].host_waits).most_common(_MOST_LINES):
        yield f"  rank {reports[0].rank} waited {count:,} x at {line}"


def _in_units(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
