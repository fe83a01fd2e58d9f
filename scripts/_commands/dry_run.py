"""Run a GPU job's script with no GPU, and say whether it would hang."""

import argparse
import os

from parallel_state import ArgumentError

from .. import _flags
from .._dry_run import VALUES, DryRunOptions, start
from .._processes import check_local_ranks
from .._user_script import Script, add_script_flags

_MOST_RANKS = 2**20
_BYTES_OF_A_RANK = 2**28  # an estimate, beside what it shares with the others


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if the job hangs, its ranks disagree or one of them fails."
    parser.add_argument(
        "--world",
        type=_flags.bounded(int, 1, _MOST_RANKS),
        required=True,
        metavar="N",
        help="the job's number of ranks, at 8 to a host",
    )
    parser.add_argument(
        "--ranks", type=_ranks, metavar="0,8", help="the ranks to run (default: all)"
    )
    parser.add_argument(
        "--values",
        choices=VALUES,
        default="small",
        help="which results to compute, on the CPU (default: those of small tensors)",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the report there")
    add_script_flags(parser)


def run(flags: argparse.Namespace) -> int:
    ranks = flags.ranks or range(flags.world)
    if ranks[-1] >= flags.world:
        raise ArgumentError(
            f"--ranks has rank {ranks[-1]}, but --world {flags.world} has ranks 0 to "
            f"{flags.world - 1}. Leave it out, or raise --world."
        )
    if flags.values == "all" and len(ranks) < flags.world:
        raise ArgumentError(
            f"--values all needs the values of all {flags.world} ranks, but --ranks runs only "
            f"{len(ranks)}. Leave out one of the two."
        )
    check_local_ranks(len(ranks), _BYTES_OF_A_RANK, "Choose some with --ranks.")
    script = Script.of(flags)
    descriptor = None if flags.json is None else _open_report(flags.json, flags.script)
    options = DryRunOptions(flags.world, list(ranks), flags.values, script, descriptor)
    start(options, allow_writes=flags.allow_writes)


def _ranks(text: str) -> list[int]:
    return sorted({int(_flags.bounded(int, 0)(rank)) for rank in text.split(",")})


def _open_report(path: str, script: str) -> int:
    """Open the file of --json, which the job's process could not do inside its sandbox."""
    if os.path.realpath(path) == os.path.realpath(script):
        raise ArgumentError(f"--json {path} is the script. Name another file.")
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except OSError as error:
        raise ArgumentError(
            f"--json {path} cannot be written: {error.strerror}. Choose another path."
        ) from error
