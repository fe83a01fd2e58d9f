"""The process of a dry run, in which the stub is preloaded: it forks the ranks, and reports."""

import json
import os
import sys
from collections import Counter
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from .._processes import Child, ChildDied, child_processes, sigterm_as_interrupt, temporary_folder
from .._user_script import free_port, torchrun_variables
from .device import NullGpu
from .launch import DryRunOptions
from .matcher import JobFailed, Matcher
from .report import DryRunReport, RankReport

_GPUS_PER_HOST = 8  # as in null_gpu.c


def main() -> int:
    options = DryRunOptions.from_json(sys.argv[1])
    try:
        with sigterm_as_interrupt():
            report = _run(options)
    except KeyboardInterrupt:
        print("parallel-state: interrupted; every rank has been stopped.", file=sys.stderr)
        return 130
    print(f"\n{report}")
    if options.json_descriptor is not None:
        with open(options.json_descriptor, "w") as file:
            json.dump(report.as_json(), file, indent=2)
            if os.path.isfile(options.json_descriptor):
                file.truncate()
    return 1 if report.problems else 0


def _run(options: DryRunOptions) -> DryRunReport:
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
    return DryRunReport(options, problems, sorted(reports, key=lambda report: report.rank))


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
    return _report_of(gpu, rank)


def _report_of(gpu: NullGpu, rank: int) -> RankReport:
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
