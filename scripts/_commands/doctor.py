"""Check this installation and, in a job, every rank and group."""

from __future__ import annotations

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from .. import _flags

if TYPE_CHECKING:
    from .._job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_layout_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--strict", action="store_true", help="exit with status 1 after a warning too"
    )
    parser.add_argument(
        "--timeout",
        type=_flags.bounded(float, 0.1),
        default=120.0,
        metavar="SECONDS",
        help="longest wait for another rank (default: 120)",
    )


def run(flags: argparse.Namespace) -> int:
    from .._job import launched_world_size, run_job

    return run_job(
        _flags.layout_of(flags, launched_world_size()), partial(_examine, flags), flags.timeout
    )


def _examine(flags: argparse.Namespace, job: Job) -> int:
    from .._doctor import examination, findings, terminal

    records = examination.examine(job)
    if records is None:
        return 0  # the job's status is the highest of any rank
    report = findings.report(records, job.context.layout, strict=flags.strict)
    if flags.json:
        print(json.dumps(report))
    else:
        terminal.show(report, job.context.layout)
    return 0 if report["ok"] else 1
