"""One rank's part in `train`: resume, take the steps, report them and save."""

import argparse
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import fp8
import layers
from parallel_state import AgreementError, LayoutWarning, stop_requested
from parallel_state._groups import peers_of

from .._flags import flag_of
from .._gpt import Text, Trainer, dtype_of
from .._job import Job
from .._terminal import print_labelled
from .checkpoints import MODEL_FLAGS, RUN_FLAGS, RunCheckpoints, RunSettings
from .flag_checks import check_log_file
from .progress import StepReporter, describe_run, warn, warn_of_lossy_casts

_STOPPED = 128 + signal.SIGTERM
# Delayed scaling needs its first steps to find the scales, and a monitored step is slow.
_EARLY_MONITORED_STEPS = (4, 8, 16, 32, 64)
_MONITOR_EVERY = 100
_METER_EVERY = 10


def train(flags: argparse.Namespace, text: Text, job: Job) -> int:
    """Train up to step --steps, or until SIGTERM. Returns this rank's exit status."""
    peers = peers_of(job.context)
    is_rank_0 = peers.rank == 0
    settings = {name: getattr(flags, name) for name in (*MODEL_FLAGS, *RUN_FLAGS)}
    settings |= {"dtype": dtype_of(flags, job.device), "data": text.fingerprint()}
    peers.agree("train", _settings_to_agree_on(flags, settings))
    trainer = Trainer(flags, text, job.context, job.device)
    checkpoints = RunCheckpoints(flags, trainer, settings)
    step, resume_warnings = checkpoints.resume()
    steps = range(step + 1, flags.steps + 1)
    meter = layers.StepMeter(trainer.model)

    def should_stop() -> bool:
        return flags.save is not None and stop_requested()

    should_stop()  # so that a signal in the first step does not cost that step
    with _layout_warnings_as_errors():
        with ExitStack() as while_reporting:
            reporter = None
            if is_rank_0:
                check_log_file(flags.log_file, flags.data)
                _print_header(flags, text, job, trainer, checkpoints.source, step)
                for warning in resume_warnings:
                    warn(warning)
                constants = {
                    "world_size": job.context.layout.world_size,
                    "launcher": job.launcher,
                    "local_parameters": trainer.local_parameters,
                }
                reporter = StepReporter(steps, flags, constants, while_reporting)
            for step in steps:
                _take_step(flags, trainer, step, steps, meter, reporter)
                if should_stop():
                    break
                checkpoints.save_if_due(step)
        if reporter is not None:
            reporter.summarize()
        if flags.save is not None:
            checkpoints.save_last(step)
            if is_rank_0:
                reason = "Stopped by SIGTERM. " if step < flags.steps else ""
                print(f"{reason}Saved step {step} in {flags.save}.")
    return _STOPPED if step < flags.steps else 0


def _take_step(
    flags: argparse.Namespace,
    trainer: Trainer,
    step: int,
    steps: range,
    meter: layers.StepMeter,
    reporter: StepReporter | None,
) -> None:
    is_due = step in _EARLY_MONITORED_STEPS or step % _MONITOR_EVERY == 0
    with (
        fp8.monitor(trainer.model) if is_due and flags.fp8 != "off" else nullcontext() as monitor,
        meter.step(flags.batch * flags.seq_len),
    ):
        loss, norm = trainer.train(step, flags.lr)
    # The first step stands alone, since it compiles and connects.
    speed = meter.report() if step in (steps[0], steps[-1]) or step % _METER_EVERY == 0 else None
    evaluates = flags.eval_every and (step % flags.eval_every == 0 or step == flags.steps)
    held_out_loss = trainer.held_out_loss() if evaluates else None
    if reporter is not None:
        reporter.add(step, loss, norm, trainer.expert_loads(), held_out_loss, speed)
    if monitor is not None:
        warn_of_lossy_casts(monitor.report(), step)


def _settings_to_agree_on(flags: argparse.Namespace, settings: RunSettings) -> RunSettings:
    """The flags that all ranks must share to train one model. Paths may differ between hosts."""
    names = (
        "steps",
        "sequence_parallel",
        "tp_comm_overlap",
        "cp_comm",
        "eval_every",
        "save_every",
        "keep",
    )
    shared = settings | {name: getattr(flags, name) for name in names}
    shared |= {name: getattr(flags, name) is not None for name in ("load", "save")}
    return {flag_of(name): value for name, value in shared.items()}


@contextmanager
def _layout_warnings_as_errors() -> Iterator[None]:
    """Raise each `LayoutWarning`, since nobody reads a job's warnings until its time is spent."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", LayoutWarning)
        try:
            yield
        except LayoutWarning as warning:
            raise AgreementError(str(warning)) from None


def _print_header(
    flags: argparse.Namespace, text: Text, job: Job, trainer: Trainer, source: str | None, done: int
) -> None:
    held_out = f", and {len(text.held_out):,} held out" if flags.eval_every else ""
    batch = f"{flags.batch} x {flags.seq_len} tokens, in microbatches of {trainer.micro_batch}"
    facts = describe_run(flags, job, trainer.dtype)
    facts["model"] += f"; {trainer.local_parameters:,} parameters on rank 0"
    facts["kernels"] = trainer.backend
    facts["data"] = f"{text.name}, {len(text.data):,} bytes{held_out}"
    facts["batch"] = batch
    if source is not None:
        facts["resumed"] = f"{source}, after step {done}"
    print_labelled(facts.items())
