"""Train a small GPT on text, on any layout."""

import argparse
from functools import partial

from .. import _flags

_HIGHEST_RATE = 1e36  # AdamW's first step is ten times that, and must fit in a float32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_layout_flags(parser)
    group = _flags.add_model_flags(parser)
    _flags.add_count(group, "--steps", "the last step's number", 100)
    group.add_argument(
        "--lr",
        type=_flags.bounded(float, 0, _HIGHEST_RATE),
        default=1.5e-3,
        metavar="RATE",
        help="the peak learning rate (default: 0.0015)",
    )
    _flags.add_count(
        group, "--eval-every", "hold out the end of the text, and report its loss every N steps"
    )
    group.add_argument("--log-file", metavar="FILE", help="write one JSON object a step")
    group = parser.add_argument_group("checkpoints")
    group.add_argument(
        "--save", metavar="DIR", help="write a checkpoint after the last step, or on SIGTERM"
    )
    _flags.add_count(
        group,
        "--save-every",
        "also save every N steps, in the background, and go on from the latest in --save",
    )
    _flags.add_count(group, "--keep", "how many of those to keep (default: 2)")
    group.add_argument(
        "--load", metavar="DIR", help="go on from a checkpoint of any layout, up to step --steps"
    )


def run(flags: argparse.Namespace) -> int:
    from .._gpt import Text
    from .._job import launched_world_size, run_job
    from .._train import check_fit, check_folders, check_log_file, train

    layout = _flags.layout_of(flags, launched_world_size())
    check_fit(flags, layout)
    text = Text(flags.data, flags.seq_len, flags.seed, hold_out=flags.eval_every is not None)
    # Under a launcher, only the rank that writes it need have the folder.
    if launched_world_size() is None:
        check_log_file(flags.log_file, flags.data)
    check_folders(flags)
    return run_job(layout, partial(train, flags, text), flags.timeout, _flags.cp_levels(flags))
