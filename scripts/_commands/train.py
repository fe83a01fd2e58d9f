"""Train a small GPT on text, on any layout."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from .. import _flags

if TYPE_CHECKING:
    from .._data import Text
    from .._job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_layout_flags(parser)
    group = _flags.add_model_flags(parser)
    group.add_argument(
        "--steps", type=_flags.size, default=100, metavar="N", help="the last step's number (default: 100)"
    )
    group.add_argument(
        "--lr",
        type=_flags.bounded(float, 0),
        default=3e-3,
        metavar="RATE",
        help="the peak learning rate (default: 0.003)",
    )
    group.add_argument("--log-file", metavar="FILE", help="write one JSON object a step")


def run(flags: argparse.Namespace) -> int:
    from .._data import Text
    from .._job import launched_world_size, run_job
    from .._report import check_log_file
    from .._trainer import check_fit

    layout = _flags.layout_of(flags, launched_world_size())
    check_fit(flags, layout)
    text = Text(flags.data, flags.seq_len, flags.seed)
    if launched_world_size() is None:  # under a launcher, only the rank that writes it need have the folder
        check_log_file(flags.log_file)
    return run_job(layout, partial(_train, flags, text), flags.timeout)


def _train(flags: argparse.Namespace, text: Text, job: Job) -> int:
    from parallel_state._dtensor import local

    from .._report import check_log_file, describe_layout, reporting, show_facts
    from .._trainer import Trainer

    layout, speaks = job.context.layout, job.context.rank == 0
    trainer = Trainer(flags, text, job.context, job.device)
    steps = range(1, flags.steps + 1)
    held = sum(local(parameter).numel() for parameter in trainer.parameters)
    if speaks:
        check_log_file(flags.log_file)
        sequence = ", sequence parallel" if flags.sequence_parallel and layout.tp > 1 else ""
        show_facts(
            {
                "layout": f"{describe_layout(layout)}{sequence} ({job.launcher}, {job.device.type})",
                "model": f"GPT, {flags.layers} layers x {flags.hidden}; {held:,} parameters on rank 0",
                "numbers": f"{trainer.dtype}, FP8 {flags.fp8}, dropout {flags.dropout:g}, seed {flags.seed}",
                "data": f"{text.name}, {len(text.data):,} bytes",
                "batch": f"{flags.batch} x {flags.seq_len} tokens, in microbatches of {trainer.micro_batch}",
            }
        )
    constants = {"world_size": layout.world_size, "launcher": job.launcher, "local_parameters": held}
    with (
        reporting(steps, flags.batch * flags.seq_len, flags.log_file, constants) if speaks else nullcontext() as report
    ):
        for step in steps:
            loss, norm = trainer.train(step, flags.lr)
            if report is not None:
                report(step, loss, norm)
    return 0
