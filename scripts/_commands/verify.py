"""Check that a layout computes what one process does, on this machine or in this job."""

from __future__ import annotations

import argparse
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import _flags

if TYPE_CHECKING:
    from .._data import Text
    from .._job import Job

_DROPOUT = 0.1  # so that masks are checked too


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    from .._data import Text
    from .._job import launched_world_size, run_job
    from .._limits import check_fit

    layout = _flags.layout_of(flags, launched_world_size())
    check_fit(flags, layout)
    text = Text(flags.data, flags.seq_len, flags.seed)
    return run_job(layout, partial(_verify, flags, text), flags.timeout, _flags.cp_levels(flags))


def _verify(flags: argparse.Namespace, text: Text, job: Job) -> int:
    from parallel_state import AgreementError, LayoutWarning

    from .._report import describe_job, describe_model, show_facts

    warnings.simplefilter("ignore", LayoutWarning)  # the verdict says more than the audit
    layout = job.context.layout
    speaks = job.context.rank == 0
    # In fp32 unless asked, even on a GPU: bf16's rounding would hide small faults.
    exact = argparse.Namespace(**{**vars(flags), "fp8": "off", "dtype": flags.dtype or "fp32"})
    if speaks:
        show_facts(
            {
                "layout": describe_job(flags, layout, job.launcher, job.device.type),
                "model": f"{describe_model(flags)}; {flags.batch} x {flags.seq_len} tokens",
                "numbers": (
                    f"{exact.dtype}, FP8 {flags.fp8}, dropout {flags.dropout:g}, seed {flags.seed}"
                ),
            }
        )
    checks = {"": exact}
    # FP8 matches only loosely, so the layout must first match closely without it.
    if flags.fp8 != "off":
        in_fp8 = argparse.Namespace(**{**vars(exact), "fp8": flags.fp8, "tolerance": None})
        checks = {"Without FP8:\n": exact, f"With FP8 {flags.fp8}:\n": in_fp8}
    for heading, settings in checks.items():
        try:
            verdict = _check(settings, text, job)
            status = 0
        except AgreementError as error:
            verdict = str(error)
            status = 1
        if speaks:
            print(f"\n{heading}{verdict}", flush=True)
        if status:
            return status
    if layout.world_size == 1:
        print("\nThat layout is one process too. Name another, such as --tp 2 --pp 2.")
    return 0


def _check(flags: argparse.Namespace, text: Text, job: Job) -> str:
    import layers
    import parallel_state as ps

    from .._trainer import Trainer

    trainers: list[Trainer] = []

    def build() -> Any:
        trainer = Trainer(flags, text, ps.current() or job.context, job.device)
        trainers.append(trainer)
        # At the first scales of 1, most gradients would round to zero.
        if trainer.manager is not None:
            trainer.compute_gradients(0)
            trainer.manager.update()
            trainer.zero_grad()
        return trainer.model

    return layers.verify(
        build,
        lambda _: trainers[-1].compute_gradients(1),
        tolerance=flags.tolerance,
        optimizer=lambda _: trainers[-1].optimizers,
    )
