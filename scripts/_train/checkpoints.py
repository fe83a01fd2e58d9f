"""The checkpoints of `train`: which one a run resumes from, and when it writes the next."""

import argparse
import math
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import layers
import parallel_state as ps
from layers._checkpoint import MANIFEST_NAME, as_path, check_destination, read_manifest
from parallel_state._errors import DamagedError, StorageError

from .._flags import flag_of
from .._gpt import Trainer
from .progress import warn

# A resumed run must have the saved values of these flags.
MODEL_FLAGS = ("layers", "hidden", "heads", "experts", "balance", "optimizer")
# A change to these gets a warning, since it makes another run.
RUN_FLAGS = ("seed", "batch", "seq_len", "window", "top_k", "lr", "dropout", "fp8")
_KEEP = 2

RunSettings = dict[str, object]  # by the name of a flag


class Diverged(ps.ParallelStateError):
    """The loss is not finite, so the model is not worth saving."""


class _SavedRun(NamedTuple):
    """What `train` stores in a checkpoint's `extra`. Without `settings`, it is not `train`'s."""

    step: int
    settings: RunSettings
    slurm_job: object

    @classmethod
    def of(cls, extra: object) -> "_SavedRun":
        match extra:
            case {"step": int(step), "train": dict(settings), **others}:
                # A checkpoint need not name the default optimiser.
                return cls(step, {"optimizer": "adamw", **settings}, others.get("slurm_job"))
        return cls(0, {}, None)


def check_folders(flags: argparse.Namespace) -> None:
    """Refuse a --save that cannot be written or a --load that cannot be resumed, with no ranks."""
    for name, needed in (("save_every", "save"), ("keep", "save_every")):
        if getattr(flags, name) is not None and getattr(flags, needed) is None:
            raise ps.ArgumentError(f"{flag_of(name)} needs {flag_of(needed)}. Pass that too.")
    if flags.save is not None:
        check_destination(as_path(flags.save))
    if (source := _folder_to_resume(flags)) is not None:
        saved, _ = _latest_in(source)
        _check_resume(flags, source, saved)


class RunCheckpoints:
    """Loads and saves one run's checkpoints. Every rank makes one, and calls its methods.

    Attributes:
        source: The folder that the run resumes from, if any.
    """

    def __init__(self, flags: argparse.Namespace, trainer: Trainer, settings: RunSettings) -> None:
        self._flags = flags
        self._trainer = trainer
        self._state = trainer.model, trainer.optimizers
        self._settings = settings
        self._series = None
        if flags.save_every is not None:
            self._series = layers.Checkpoints(flags.save, keep=flags.keep or _KEEP)
        self.source = _folder_to_resume(flags)
        self._saved_step: int | None = None

    def resume(self) -> tuple[int, list[str]]:
        """Load the `source`. Returns its step, or 0, and the warnings for the user."""
        if self.source is None:
            return 0, self._later_step_warnings(0)
        with warnings.catch_warnings(record=True) as caught:  # so that one rank shows them
            step, saved, _ = self._load(self.source)
        messages = [str(warning.message) for warning in caught]
        if saved.get("seed") != self._flags.seed:  # the flags win, and the load has set it
            ps.manual_seed(self._flags.seed)
        changes = [
            f"{flag_of(name)} was {saved.get(name)} and is {value}"
            for name, value in self._settings.items()
            if saved.get(name) != value
        ]
        if changes:
            messages.append(f"this is not the run that was saved: {'; '.join(changes)}.")
        return step, messages + self._later_step_warnings(step)

    def save_if_due(self, step: int) -> None:
        """Begin a save in the background, if --save-every asks for one after `step`."""
        if self._series is not None and step % self._flags.save_every == 0:
            # A second failure in a row ends the job, and should not wait for the next save.
            self._save_in_series(self._series, step, blocking=not self._last_save_succeeds())

    def save_last(self, step: int) -> None:
        """Save the run's last step, unless that has been done, and wait until it is stored."""
        if self._series is None:
            layers.save_checkpoint(self._flags.save, *self._state, extra=self._extra(step))
        elif not self._last_save_succeeds() or step != self._saved_step:
            self._save_in_series(self._series, step, blocking=True)

    def _last_save_succeeds(self) -> bool:
        """Wait for the background save. Its failure only warns, so the present state is saved."""
        try:
            if self._series is not None:
                self._series.wait()
        except StorageError as failure:
            warn(f"the save of step {self._saved_step} failed, so another begins. {failure}")
            return False
        return True

    def _save_in_series(self, series: layers.Checkpoints, step: int, *, blocking: bool) -> None:
        extra = self._extra(step)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* also holds step")  # `resume` has said so
            series.save(step, *self._state, extra=extra, blocking=blocking)
        self._saved_step = step

    def _later_step_warnings(self, done: int) -> list[str]:
        """A warning, if --save holds a later step than the one that this run resumes from."""
        folder = self._flags.save
        if folder is None or (self._series is not None and self.source == folder):
            return []
        with suppress(ps.ArgumentError):  # if it holds none
            saved, is_in_series = _latest_in(folder)
            if saved.step > done:
                outcome = "That stays the latest until this run gets there. Move it away."
                if self._series is None and not is_in_series:
                    outcome = "It will save over it. To keep it, stop now."
                return [
                    f"--save {folder} holds step {saved.step}, but this run starts at step "
                    f"{done + 1}. {outcome}"
                ]
        return []

    def _extra(self, step: int) -> dict[str, object]:
        """The `extra` to save. Raises for a diverged model, which must not replace a good one."""
        # The step's own loss is from before its update.
        if not math.isfinite(loss := self._trainer.loss_on_batch(step + 1)):
            raise Diverged(
                f"After step {step} the loss is {loss}, so the model was not saved, and "
                f"{self._flags.save} keeps what it held. Lower --lr."
            )
        return {"step": step, "train": self._settings, "slurm_job": os.environ.get("SLURM_JOB_ID")}

    def _load(self, folder: str) -> _SavedRun:
        _, is_in_series = _latest_in(folder)
        if is_in_series:
            series = layers.Checkpoints(folder)
            if self._series is not None and folder == self._flags.save:
                series = self._series  # it must know which steps are damaged
            loaded = series.load_latest(*self._state)
            saved = _SavedRun.of(loaded and loaded.extra)
        else:
            saved = _SavedRun.of(layers.load_checkpoint(folder, *self._state))
        _check_resume(self._flags, folder, saved)  # again, since another job may have replaced it
        return saved


def _folder_to_resume(flags: argparse.Namespace) -> str | None:
    """--load, or with --save-every the run's own saves, unless --load picks one of those."""
    if flags.save_every is None:
        return flags.load
    series = layers.Checkpoints(flags.save)
    if flags.load and _is_step_of(flags.load, series):
        return _saved_before_requeue(series) or flags.load
    has_saved = series.steps() or (series.folder / MANIFEST_NAME).exists()
    return flags.save if has_saved else flags.load


def _saved_before_requeue(series: layers.Checkpoints) -> str | None:
    """The last step that this Slurm job saved before it was requeued, if it was.

    The folder may hold later steps, from the run that --load went back from.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if job is None or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    for path in map(series.path, reversed(series.steps())):
        with suppress(DamagedError):
            if _SavedRun.of(read_manifest(path).extra).slurm_job == job:
                return str(path)
    return None


def _is_step_of(path: str, series: layers.Checkpoints) -> bool:
    folder = Path(path).resolve()
    return folder.parent == series.folder.resolve() and folder.name.startswith("step-")


def _latest_in(folder: str) -> tuple[_SavedRun, bool]:
    """The latest readable checkpoint in `folder`, and whether it is in a `step-` subfolder.

    The folder may be a checkpoint itself, hold a series of steps, or both.
    """
    series = layers.Checkpoints(folder)
    steps = series.steps() if os.path.isdir(folder) else []
    found: list[tuple[_SavedRun, bool]] = []
    failures = []
    for path in [*map(series.path, reversed(steps)), as_path(folder)]:
        is_in_series = path != as_path(folder)
        if found and is_in_series:  # an earlier step
            continue
        try:
            found.append((_SavedRun.of(read_manifest(path).extra), is_in_series))
        except DamagedError as error:
            failures.append(error)
    if not found:
        raise failures[0]
    return max(found, key=lambda pair: pair[0].step)


def _check_resume(flags: argparse.Namespace, folder: str, saved: _SavedRun) -> None:
    """Refuse a checkpoint that a run with these flags cannot resume from."""
    source = f"{'--load' if folder == flags.load else '--save'} {folder}"
    if not saved.settings:
        raise ps.ArgumentError(
            f"{source} was not saved by this command, so it has no step to go on from. Load it "
            "with layers.load_checkpoint()."
        )
    if others := [name for name in MODEL_FLAGS if saved.settings.get(name) != getattr(flags, name)]:
        theirs = _as_flags(others, saved.settings)
        ours = _as_flags(others, vars(flags))
        raise ps.ArgumentError(
            f"{source} holds a model of {theirs}, but this one has {ours}. Pass {theirs}."
        )
    if flags.steps < saved.step:
        raise ps.ArgumentError(
            f"--steps {flags.steps} is the last step's number, but {source} is already at step "
            f"{saved.step}. Pass a larger one."
        )


def _as_flags(names: list[str], settings: RunSettings) -> str:
    return " ".join(
        f"no {flag_of(name)}" if settings.get(name) is None else f"{flag_of(name)} {settings[name]}"
        for name in names
    )
