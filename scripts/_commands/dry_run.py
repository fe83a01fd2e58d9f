"""Run a GPU job's script with no GPU, and say whether it would hang or run out of memory."""

import argparse
import os

from parallel_state import ArgumentError

from .. import _flags
from .._dry_run import VALUES, DryRunOptions, check_ranks, start
from .._hardware import GPUS_PER_HOST, add_gpu_flags, gpu_of
from .._user_script import Script, add_script_flags

_MOST_RANKS = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if the job hangs, its ranks disagree, or one is full or fails."
    parser.add_argument(
        "--world",
        type=_flags.bounded(int, 1, _MOST_RANKS),
        required=True,
        metavar="N",
        help=f"the job's number of ranks, at {GPUS_PER_HOST} to a host",
    )
    parser.add_argument(
        "--ranks",
        type=_ranks,
        metavar="0,8",
        help="the ranks to run (default: a whole pipeline, and a neighbour on each other axis)",
    )
    add_gpu_flags(parser)
    _flags.add_count(parser, "--steps", "stop after so many optimiser steps", 2)
    parser.add_argument(
        "--values",
        choices=VALUES,
        default="small",
        help="which results to compute, on the CPU (default: those of small tensors)",
    )
    _flags.add_timeout_flag(parser, 120.0, "call it a hang if no rank computes for so long")
    parser.add_argument("--json", metavar="FILE", help="also write the report there")
    parser.add_argument("--trace", metavar="FILE", help="write the modelled step, for Perfetto")
    add_script_flags(parser)


def run(flags: argparse.Namespace) -> int:
    ranks = _given_ranks(flags)
    script = Script.of(flags)
    if flags.trace is not None and flags.values == "none":
        raise ArgumentError(
            "--trace needs the sizes of the kernels' tensors, which --values none does not look "
            "at. Leave out one of the two."
        )
    _check_outputs(flags)
    options = DryRunOptions(
        script,
        flags.world,
        ranks,
        gpu_of(flags.gpu, flags.memory),
        flags.steps,
        flags.values,
        flags.timeout,
        flags.allow_writes,
        flags.json,
        flags.trace,
    )
    start(options)


def _ranks(text: str) -> list[int]:
    return sorted({int(_flags.bounded(int, 0)(rank)) for rank in text.split(",")})


def _given_ranks(flags: argparse.Namespace) -> list[int]:
    """The ranks that the flags decide on, or an empty list if the dry run is to choose them."""
    runs_all = flags.values == "all" or flags.world <= GPUS_PER_HOST
    ranks = flags.ranks or range(flags.world if runs_all else 0)
    if ranks and ranks[-1] >= flags.world:
        raise ArgumentError(
            f"--ranks has rank {ranks[-1]}, but --world {flags.world} has ranks 0 to "
            f"{flags.world - 1}. Leave it out, or raise --world."
        )
    if flags.values == "all" and len(ranks) < flags.world:
        raise ArgumentError(
            f"--values all needs the values of all {flags.world} ranks, but --ranks runs only "
            f"{len(ranks)}. Leave out one of the two."
        )
    check_ranks(ranks)
    return list(ranks)


def _check_outputs(flags: argparse.Namespace) -> None:
    """Refuse a file that cannot be written now, and not after the run."""
    owners = {os.path.realpath(flags.script): "the script"}
    for flag, path in (("--json", flags.json), ("--trace", flags.trace)):
        if path is None:
            continue
        if (owner := owners.setdefault(os.path.realpath(path), flag)) != flag:
            role = owner if owner == "the script" else f"the file of {owner}"
            raise ArgumentError(f"{flag} {path} is {role}. Name another file.")
        is_new = not os.path.lexists(path)
        try:
            open(path, "a").close()
        except OSError as error:
            raise ArgumentError(
                f"{flag} {path} cannot be written: {error.strerror}. Choose another path."
            ) from error
        if is_new:
            os.remove(path)
