"""Check this installation and, in a job, every rank and group."""

import argparse
from functools import partial

from .. import _flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_layout_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--strict", action="store_true", help="exit with status 1 after a warning too"
    )
    _flags.add_timeout_flag(parser, default=120.0)


def run(flags: argparse.Namespace) -> int:
    from .._doctor import examine
    from .._job import launched_world_size, run_job

    layout = _flags.layout_of(flags, launched_world_size())
    return run_job(layout, partial(examine, flags), flags.timeout)
