"""Train a small GPT on text, on any layout."""

from __future__ import annotations

import argparse
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from parallel_state import AgreementError, LayoutWarning

from .. import _flags

if TYPE_CHECKING:
    from .._data import Text
    from .._job import Job
    from .._report import Reporter
    from .._trainer import Trainer

_HIGHEST_RATE = 1e36  # AdamW's first step is ten times that, and must fit in a float32
_STOPPED = 128 + signal.SIGTERM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_layout_flags(parser)
    group = _flags.add_model_flags(parser)
    group.add_argument(
        "--steps",
        type=_flags.size,
        default=100,
        metavar="N",
        help="the last step's number (default: 100)",
    )
    group.add_argument(
        "--lr",
        type=_flags.bounded(float, 0, _HIGHEST_RATE),
        default=1.5e-3,
        metavar="RATE",
        help="the peak learning rate (default: 0.0015)",
    )
    group.add_argument(
        "--eval-every",
        type=_flags.size,
        metavar="N",
        help="hold out the end of the text, and report its loss every N steps",
    )
    group.add_argument("--log-file", metavar="FILE", help="write one JSON object a step")
    group = parser.add_argument_group("checkpoints")
    group.add_argument(
        "--save", metavar="DIR", help="write a checkpoint after the last step, or on SIGTERM"
    )
    group.add_argument(
        "--save-every",
        type=_flags.size,
        metavar="N",
        help="also save every N steps, in the background, and go on from the latest in --save",
    )
    group.add_argument(
        "--keep", type=_flags.size, metavar="N", help="how many of those to keep (default: 2)"
    )
    group.add_argument(
        "--load", metavar="DIR", help="go on from a checkpoint of any layout, up to step --steps"
    )


def run(flags: argparse.Namespace) -> int:
    from .._data import Text
    from .._job import launched_world_size, run_job
    from .._limits import check_fit
    from .._report import check_log_file
    from .._saves import check_folders

    layout = _flags.layout_of(flags, launched_world_size())
    check_fit(flags, layout)
    text = Text(flags.data, flags.seq_len, flags.seed, hold_out=flags.eval_every is not None)
    # Under a launcher, only the rank that writes it need have the folder.
    if launched_world_size() is None:
        check_log_file(flags.log_file, flags.data)
    check_folders(flags)
    return run_job(layout, partial(_train, flags, text), flags.timeout, _flags.cp_levels(flags))


def _train(flags: argparse.Namespace, text: Text, job: Job) -> int:
    from parallel_state._groups import peers_of

    from .._report import check_log_file, reporting
    from .._saves import MODEL_FLAGS, RUN_FLAGS, Saves
    from .._trainer import Trainer, dtype_of
    from .._watch import SigtermNote

    peers = peers_of(job.context)
    speaks = peers.rank == 0
    settings = {name: getattr(flags, name) for name in (*MODEL_FLAGS, *RUN_FLAGS)}
    settings |= {"dtype": dtype_of(flags, job.device), "data": text.fingerprint()}
    peers.agree("train", _what_ranks_share(flags, settings))
    trainer = Trainer(flags, text, job.context, job.device)
    saves = Saves(flags, trainer, settings, warn=_warn if speaks else lambda _: None)
    step, cautions = saves.resume()
    steps = range(step + 1, flags.steps + 1)

    with _layout_warnings_as_errors(), ExitStack() as stack:
        sigterm = None if flags.save is None else stack.enter_context(SigtermNote())
        with ExitStack() as while_reporting:
            reporter = None
            if speaks:
                check_log_file(flags.log_file, flags.data)
                _introduce(flags, text, job, trainer, saves.source, step)
                for caution in cautions:
                    _warn(caution)
                log = reporting(steps, flags, _constants(job, trainer))
                reporter = while_reporting.enter_context(log)
            for step in steps:
                _take_step(flags, trainer, step, reporter)
                if sigterm is not None and peers.any(sigterm.has_come):
                    break
                saves.after(step)
        if flags.save is not None:
            saves.finish(step)
            if speaks:
                reason = "Stopped by SIGTERM. " if step < flags.steps else ""
                print(f"{reason}Saved step {step} in {flags.save}.")
    return _STOPPED if step < flags.steps else 0


def _take_step(
    flags: argparse.Namespace, trainer: Trainer, step: int, reporter: Reporter | None
) -> None:
    from .._fp8_health import checking_casts

    with checking_casts(trainer.model, step, trainer.recipe is not None) as lossy_casts:
        loss, norm = trainer.train(step, flags.lr)
    evaluates = flags.eval_every and (step % flags.eval_every == 0 or step == flags.steps)
    held_out_loss = trainer.held_out_loss() if evaluates else None
    if reporter is not None:
        reporter.add(step, loss, norm, trainer.expert_loads(), held_out_loss)
        for warning in lossy_casts:
            _warn(warning)


def _what_ranks_share(flags: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    """Otherwise they would train different models. Each host may have paths of its own."""
    names = "steps", "sequence_parallel", "cp_comm", "eval_every", "save_every", "keep"
    shared = settings | {name: getattr(flags, name) for name in names}
    shared |= {name: getattr(flags, name) is not None for name in ("load", "save")}
    return {_flags.flag_of(name): value for name, value in shared.items()}


@contextmanager
def _layout_warnings_as_errors() -> Iterator[None]:
    """Nobody reads a job's warnings until its time is spent."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", LayoutWarning)
        try:
            yield
        except LayoutWarning as warning:
            raise AgreementError(str(warning)) from None


def _constants(job: Job, trainer: Trainer) -> dict[str, object]:
    return {
        "world_size": job.context.layout.world_size,
        "launcher": job.launcher,
        "local_parameters": trainer.local_parameters,
    }


def _introduce(
    flags: argparse.Namespace, text: Text, job: Job, trainer: Trainer, source: str | None, done: int
) -> None:
    from .._report import describe_job, describe_model, show_facts

    held = f"{trainer.local_parameters:,} parameters on rank 0"
    numbers = f"{trainer.dtype}, FP8 {flags.fp8}, dropout {flags.dropout:g}, seed {flags.seed}"
    batch = f"{flags.batch} x {flags.seq_len} tokens, in microbatches of {trainer.micro_batch}"
    held_out = f", and {len(text.held_out):,} held out" if flags.eval_every else ""
    facts = {
        "layout": describe_job(flags, job.context.layout, job.launcher, job.device.type),
        "model": f"{describe_model(flags)}; {held}",
        "numbers": numbers,
        "kernels": trainer.backend,
        "data": f"{text.name}, {len(text.data):,} bytes{held_out}",
        "batch": batch,
    }
    if source is not None:
        facts["resumed"] = f"{source}, after step {done}"
    show_facts(facts)


def _warn(text: str) -> None:
    print(f"parallel-state: warning: {text}", file=sys.stderr)
