"""Train a small GPT on text, on any layout."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from parallel_state import AgreementError, ArgumentError, LayoutWarning

from .. import _flags

if TYPE_CHECKING:
    from .._data import Text
    from .._job import Job
    from .._trainer import Trainer

# A resume cannot change these.
_MODEL_FLAGS = ("layers", "hidden", "heads", "experts", "balance", "optimizer")
# And these make it another run.
_RUN_FLAGS = ("seed", "batch", "seq_len", "window", "top_k", "lr", "dropout", "fp8")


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
        type=_flags.bounded(float, 0),
        default=1.5e-3,
        metavar="RATE",
        help="the peak learning rate (default: 0.0015)",
    )
    group.add_argument("--log-file", metavar="FILE", help="write one JSON object a step")
    group = parser.add_argument_group("checkpoints")
    group.add_argument("--save", metavar="DIR", help="write a checkpoint after the last step")
    group.add_argument(
        "--load", metavar="DIR", help="go on from a checkpoint of any layout, up to step --steps"
    )


def run(flags: argparse.Namespace) -> int:
    from layers._state import as_path, check_destination, read_manifest

    from .._data import Text
    from .._job import launched_world_size, run_job
    from .._report import check_log_file
    from .._trainer import check_fit

    layout = _flags.layout_of(flags, launched_world_size())
    check_fit(flags, layout)
    text = Text(flags.data, flags.seq_len, flags.seed)
    # Under a launcher, only the rank that writes it need have the folder.
    if launched_world_size() is None:
        check_log_file(flags.log_file)
    if flags.load is not None:
        _check_resume(flags, read_manifest(as_path(flags.load)).extra)
    if flags.save is not None:
        check_destination(as_path(flags.save))
    return run_job(layout, partial(_train, flags, text), flags.timeout, _flags.cp_levels(flags))


def _train(flags: argparse.Namespace, text: Text, job: Job) -> int:
    import layers

    from .._fp8_health import checking_casts
    from .._report import check_log_file, reporting
    from .._trainer import Trainer, dtype_of

    speaks = job.context.rank == 0
    settings = {name: getattr(flags, name) for name in (*_MODEL_FLAGS, *_RUN_FLAGS)}
    settings |= {"dtype": dtype_of(flags, job.device), "data": text.fingerprint()}
    _require_one_run(flags, settings, job)
    trainer = Trainer(flags, text, job.context, job.device)
    done = 0
    changes: list[str] = []
    if flags.load is not None:
        done, changes = _resume(flags, trainer, settings)
    steps = range(done + 1, flags.steps + 1)

    with _layout_warnings_as_errors(), ExitStack() as stack:
        report = None
        if speaks:
            check_log_file(flags.log_file)
            _introduce(flags, text, job, trainer, done)
            if changes:
                _warn(f"this is not the run that was saved: {'; '.join(changes)}.")
            constants = {
                "world_size": job.context.layout.world_size,
                "launcher": job.launcher,
                "local_parameters": trainer.local_parameters,
            }
            tokens = flags.batch * flags.seq_len
            report = stack.enter_context(reporting(steps, tokens, flags.log_file, constants))
        uses_fp8 = trainer.recipe is not None
        for step in steps:
            with checking_casts(trainer.model, step, uses_fp8) as lossy_casts:
                loss, norm = trainer.train(step, flags.lr)
            if report is not None:
                report(step, loss, norm, trainer.expert_loads())
                for warning in lossy_casts:
                    _warn(warning)

    if flags.save is not None:
        extra = {"step": flags.steps, "train": settings}
        layers.save_checkpoint(flags.save, trainer.model, trainer.optimizers, extra=extra)
        if speaks:
            print(f"Saved step {flags.steps} in {flags.save}.")
    return 0


def _require_one_run(flags: argparse.Namespace, settings: dict[str, Any], job: Job) -> None:
    """Refuse ranks that would train different models. Each host may have paths of its own."""
    from parallel_state._runtime import ContextRanks

    shared = settings | {
        name: getattr(flags, name) for name in ("steps", "sequence_parallel", "cp_comm")
    }
    shared |= {name: getattr(flags, name) is not None for name in ("load", "save")}
    named = {_flag(name): value for name, value in shared.items()}
    ContextRanks(job.context).participants().meet("train", named)


@contextmanager
def _layout_warnings_as_errors() -> Iterator[None]:
    """Nobody reads a job's warnings until its time is spent."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", LayoutWarning)
        try:
            yield
        except LayoutWarning as warning:
            raise AgreementError(str(warning)) from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _as_flags(values: dict[str, Any]) -> str:
    pairs = values.items()
    return " ".join(
        f"no {_flag(n)}" if value is None else f"{_flag(n)} {value}" for n, value in pairs
    )


def _saved_settings(extra: Any) -> dict[str, Any]:
    return {"optimizer": "adamw", **extra["train"]}  # a checkpoint need not name the default


def _introduce(
    flags: argparse.Namespace, text: Text, job: Job, trainer: Trainer, done: int
) -> None:
    from .._report import describe_job, describe_model, show_facts

    held = f"{trainer.local_parameters:,} parameters on rank 0"
    numbers = f"{trainer.dtype}, FP8 {flags.fp8}, dropout {flags.dropout:g}, seed {flags.seed}"
    batch = f"{flags.batch} x {flags.seq_len} tokens, in microbatches of {trainer.micro_batch}"
    facts = {
        "layout": describe_job(flags, job.context.layout, job.launcher, job.device.type),
        "model": f"{describe_model(flags)}; {held}",
        "numbers": numbers,
        "kernels": trainer.backend,
        "data": f"{text.name}, {len(text.data):,} bytes",
        "batch": batch,
    }
    if flags.load is not None:
        facts["resumed"] = f"{flags.load}, after step {done}"
    show_facts(facts)


def _warn(text: str) -> None:
    print(f"parallel-state: warning: {text}", file=sys.stderr)


def _check_resume(flags: argparse.Namespace, extra: Any) -> None:
    """Refuse a checkpoint that these flags cannot go on from."""
    fields = extra if isinstance(extra, dict) else {}
    if not (isinstance(fields.get("step"), int) and isinstance(fields.get("train"), dict)):
        raise ArgumentError(
            f"--load {flags.load} was not saved by this command, so it has no step to go on from. "
            "Load it with layers.load_checkpoint()."
        )
    saved = _saved_settings(extra)
    if others := [name for name in _MODEL_FLAGS if saved.get(name) != getattr(flags, name)]:
        theirs = _as_flags({name: saved.get(name) for name in others})
        ours = _as_flags({name: getattr(flags, name) for name in others})
        raise ArgumentError(
            f"--load {flags.load} holds a model of {theirs}, but this one has {ours}. Pass "
            f"{theirs}."
        )
    if flags.steps < extra["step"]:
        raise ArgumentError(
            f"--steps {flags.steps} is the last step's number, but --load {flags.load} is already "
            f"at step {extra['step']}. Pass a larger one."
        )


def _resume(
    flags: argparse.Namespace, trainer: Trainer, settings: dict[str, Any]
) -> tuple[int, list[str]]:
    """Load the checkpoint.

    Returns its step, and the settings that differ from its own; the flags win.
    """
    import layers
    import parallel_state

    extra = layers.load_checkpoint(flags.load, trainer.model, trainer.optimizers)
    _check_resume(flags, extra)  # another job may have replaced it since it was first read
    saved = _saved_settings(extra)
    changed = [name for name in settings if saved.get(name) != settings[name]]
    if "seed" in changed:
        parallel_state.manual_seed(flags.seed)
    changes = [f"{_flag(name)} was {saved.get(name)} and is {settings[name]}" for name in changed]
    return extra["step"], changes
