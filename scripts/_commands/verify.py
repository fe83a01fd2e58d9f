"""Check that a layout computes what one process does: in your script, or in the reference GPT."""

import argparse
import os
import sys
from functools import partial

from parallel_state import ArgumentError
from parallel_state._launch import job_size

from .. import _flags
from .._processes import check_local_ranks
from .._shadowed_modules import PACKAGES, find_shadows
from .._user_script import NO_SAVES, Script, add_script_flags

_DROPOUT = 0.1  # so that masks are checked too
_STEPS = 3
_BYTES_OF_A_RANK = 2**27  # an estimate, beside what it shares with the others
_FOR_A_SCRIPT = ("world", "steps", "keep_dp", "allow_writes", "is_module", "script", "arguments")
_FOR_BOTH = ("tolerance", "timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    script = parser.add_argument_group(
        "your script",
        "Of the other flags, a script takes only --tolerance, and --timeout as the longest time "
        "without an optimiser step.",
    )
    _flags.add_count(script, "--world", "the ranks to run it on")
    script.add_argument(
        "--steps",
        type=_flags.bounded(int, 1),
        metavar="K",
        help=f"the optimiser steps to compare (default: {_STEPS})",
    )
    script.add_argument(
        "--keep-dp",
        action="store_true",
        help="compare with the same data-parallel replicas, if each has a batch of its own",
    )
    add_script_flags(script, is_optional=True)
    _flags.add_layout_flags(parser)
    group = _flags.add_model_flags(parser)
    parser.set_defaults(dropout=_DROPOUT)
    parser.epilog = (
        f"Here --dropout defaults to {_DROPOUT} and --dtype to fp32. Exits with 1 if anything "
        "differs."
    )
    group.add_argument(
        "--tolerance",
        type=_flags.bounded(float, 0),
        metavar="ERROR",
        help=(
            "the largest relative error to accept without FP8 (default: 0.0001 in fp32, 0.05 in "
            "bf16)"
        ),
    )


def run(flags: argparse.Namespace) -> int:
    # A flag of the other mode is refused. It shows by differing from its default.
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    for name, default in vars(parser.parse_args([])).items():
        if getattr(flags, name) == default or name in _FOR_BOTH:
            continue
        flag = "-m" if name == "is_module" else _flags.flag_of(name)
        if flags.script is None and name in _FOR_A_SCRIPT:
            raise ArgumentError(f"{flag} is for a script. Name one, or leave it out.")
        if flags.script is not None and name not in _FOR_A_SCRIPT:
            raise ArgumentError(
                f"{flag} is for the reference GPT, and {flags.script} chooses its own layout and "
                "model. Put the script's flags after its name."
            )
    return _run_reference_gpt(flags) if flags.script is None else _run_script(flags)


def _run_script(flags: argparse.Namespace) -> int:
    script = Script.of(flags)
    if flags.world is None:
        raise ArgumentError(f"Pass --world N before {flags.script}: the ranks to run it on.")
    if sys.platform != "linux":
        raise ArgumentError(f"Verifying a script needs Linux, and this is {sys.platform}.")
    if (job_size(os.environ) or 1) > 1:
        raise ArgumentError("With a script, verify starts its own ranks. Run it with no launcher.")
    check_local_ranks(flags.world, _BYTES_OF_A_RANK, "Use fewer.")
    if shadows := find_shadows(PACKAGES, [script.import_folder]):
        raise ArgumentError(shadows[0])
    if flags.allow_writes:
        os.environ.update(NO_SAVES)  # before the imports, since the library reads it then
    from .._verify import ScriptRun, verify_script

    steps = flags.steps or _STEPS
    run = ScriptRun(script, flags.world, steps, flags.timeout, flags.tolerance, flags.allow_writes)
    return verify_script(run, keep_dp=flags.keep_dp)


def _run_reference_gpt(flags: argparse.Namespace) -> int:
    from .._gpt import Text
    from .._job import launched_world_size, run_job
    from .._train import check_fit
    from .._verify import verify_reference_gpt

    layout = _flags.layout_of(flags, launched_world_size())
    check_fit(flags, layout)
    text = Text(flags.data, flags.seq_len, flags.seed)
    worker = partial(verify_reference_gpt, flags, text)
    return run_job(layout, worker, flags.timeout, _flags.cp_levels(flags))
