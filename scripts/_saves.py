"""The checkpoints of `train`: which one a run goes on from, and when it writes the next."""

import argparse
import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import layers
import parallel_state as ps
from layers._checkpoint import MANIFEST_NAME, as_path, check_destination, read_manifest
from parallel_state._errors import DamagedError, StorageError

from ._flags import flag_of
from ._trainer import Trainer

# A resume cannot change these.
MODEL_FLAGS = ("layers", "hidden", "heads", "experts", "balance", "optimizer")
# And these make it another run.
RUN_FLAGS = ("seed", "batch", "seq_len", "window", "top_k", "lr", "dropout", "fp8")
_KEEP = 2


class Diverged(ps.ParallelStateError):
    """The model is not worth saving."""


class _Found(NamedTuple):
    """A folder's latest checkpoint."""

    extra: Any
    is_in_series: bool

    @property
    def step(self) -> int:
        return _step_of(self.extra) or 0


def check_folders(flags: argparse.Namespace) -> None:
    """Refuse what these flags cannot save in or go on from. It needs no rank to be running."""
    for name, needed in (("save_every", "save"), ("keep", "save_every")):
        if getattr(flags, name) is not None and getattr(flags, needed) is None:
            raise ps.ArgumentError(f"{flag_of(name)} needs {flag_of(needed)}. Pass that too.")
    if flags.save is not None:
        check_destination(as_path(flags.save))
    if (source := _source(flags)) is not None:
        _check_resume(flags, source, _latest_in(source).extra)


class Saves:
    """Every rank makes one, and calls its methods.

    Args:
        warn: Shows a warning, once for the job.

    Attributes:
        source: The folder that the run goes on from, if any.
    """

    def __init__(
        self,
        flags: argparse.Namespace,
        trainer: Trainer,
        settings: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self._flags = flags
        self._trainer = trainer
        self._state = trainer.model, trainer.optimizers
        self._settings = settings
        self._warn = warn
        self._series = None
        if flags.save_every is not None:
            self._series = layers.Checkpoints(flags.save, keep=flags.keep or _KEEP)
        self.source = _source(flags)
        self._saved_step: int | None = None

    def resume(self) -> tuple[int, list[str]]:
        """Load the `source`. Returns its step, or 0, and what the user should be warned of."""
        step = 0
        cautions = []
        if self.source is not None:
            with warnings.catch_warnings(record=True) as caught:  # so that one rank shows them
                extra = self._load(self.source)
            cautions += [str(warning.message) for warning in caught]
            step = extra["step"]
            saved = _saved_settings(extra)
            if saved.get("seed") != self._flags.seed:  # the flags win, and the load has set it
                ps.manual_seed(self._flags.seed)
            if changes := _changes(saved, self._settings):
                cautions.append(f"this is not the run that was saved: {'; '.join(changes)}.")
        return step, cautions + self._cautions_of_later_step(step)

    def after(self, step: int) -> None:
        """Begin a save in the background, if one is due."""
        if self._series is not None and step % self._flags.save_every == 0:
            # A second failure in a row ends the job, and should not wait for the next save.
            self._save_in_series(self._series, step, blocking=not self._last_save_succeeds())

    def finish(self, step: int) -> None:
        """Return once that step is stored."""
        if self._series is None:
            layers.save_checkpoint(self._flags.save, *self._state, extra=self._extra(step))
        elif not self._last_save_succeeds() or step != self._saved_step:
            self._save_in_series(self._series, step, blocking=True)

    def _last_save_succeeds(self) -> bool:
        """Waits for it. Its failure is no reason to lose the present state too."""
        try:
            if self._series is not None:
                self._series.wait()
        except StorageError as failure:
            self._warn(f"the save of step {self._saved_step} failed, so another begins. {failure}")
            return False
        return True

    def _save_in_series(self, series: layers.Checkpoints, step: int, *, blocking: bool) -> None:
        extra = self._extra(step)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* also holds step")  # `resume` has said so
            series.save(step, *self._state, extra=extra, blocking=blocking)
        self._saved_step = step

    def _cautions_of_later_step(self, done: int) -> list[str]:
        folder = self._flags.save
        if folder is None or (self._series is not None and self.source == folder):
            return []
        with suppress(ps.ArgumentError):  # if it holds none
            if (found := _latest_in(folder)).step > done:
                outcome = "That stays the latest until this run gets there. Move it away."
                if self._series is None and not found.is_in_series:
                    outcome = "It will save over it. To keep it, stop now."
                return [
                    f"--save {folder} holds step {found.step}, but this run starts at step "
                    f"{done + 1}. {outcome}"
                ]
        return []

    def _extra(self, step: int) -> dict[str, Any]:
        """Refuses a model that would take a good checkpoint's place for nothing."""
        # The step's own loss is from before its update.
        if not math.isfinite(loss := self._trainer.loss_on_batch(step + 1)):
            raise Diverged(
                f"After step {step} the loss is {loss}, so the model was not saved, and "
                f"{self._flags.save} keeps what it held. Lower --lr."
            )
        return {"step": step, "train": self._settings, "slurm_job": os.environ.get("SLURM_JOB_ID")}

    def _load(self, folder: str) -> dict[str, Any]:
        if _latest_in(folder).is_in_series:
            series = layers.Checkpoints(folder)
            if self._series is not None and folder == self._flags.save:
                series = self._series  # it must know which steps are damaged
            loaded = series.load_latest(*self._state)
            extra = loaded and loaded.extra
        else:
            extra = layers.load_checkpoint(folder, *self._state)
        return _check_resume(self._flags, folder, extra)  # another job may have replaced it


def _source(flags: argparse.Namespace) -> str | None:
    """A job that is started again goes on from its own saves, unless --load picks one of them."""
    if flags.save_every is None:
        return flags.load
    series = layers.Checkpoints(flags.save)
    if flags.load and _is_step_of(flags.load, series):
        return _saved_before_requeue(series) or flags.load
    has_saved = series.steps() or (series.folder / MANIFEST_NAME).exists()
    return flags.save if has_saved else flags.load


def _saved_before_requeue(series: layers.Checkpoints) -> str | None:
    """The last step that this Slurm job saved. Later ones are of the run that it went back from."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None or os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    for path in map(series.path, reversed(series.steps())):
        with suppress(DamagedError):
            extra = read_manifest(path).extra
            if isinstance(extra, dict) and extra.get("slurm_job") == job:
                return str(path)
    return None


def _is_step_of(path: str, series: layers.Checkpoints) -> bool:
    folder = Path(path).resolve()
    return folder.parent == series.folder.resolve() and folder.name.startswith("step-")


def _latest_in(folder: str) -> _Found:
    """It may hold a checkpoint of its own, one for each of several steps, or both."""
    series = layers.Checkpoints(folder)
    steps = series.steps() if os.path.isdir(folder) else []
    found: list[_Found] = []
    failures = []
    for path in [*map(series.path, reversed(steps)), as_path(folder)]:
        is_in_series = path != as_path(folder)
        if found and is_in_series:  # an earlier step
            continue
        try:
            found.append(_Found(read_manifest(path).extra, is_in_series))
        except DamagedError as error:
            failures.append(error)
    if not found:
        raise failures[0]
    return max(found, key=lambda one: one.step)


def _step_of(extra: Any) -> int | None:
    """None unless this command saved it."""
    fields = extra if isinstance(extra, dict) else {}
    is_ours = isinstance(fields.get("step"), int) and isinstance(fields.get("train"), dict)
    return fields["step"] if is_ours else None


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [name for name in now if saved.get(name) != now[name]]
    return [f"{flag_of(name)} was {saved.get(name)} and is {now[name]}" for name in changed]


def _saved_settings(extra: dict[str, Any]) -> dict[str, Any]:
    return {"optimizer": "adamw", **extra["train"]}  # a checkpoint need not name the default


def _check_resume(flags: argparse.Namespace, folder: str, extra: Any) -> dict[str, Any]:
    """Refuse a checkpoint that these flags cannot go on from."""
    source = f"{'--load' if folder == flags.load else '--save'} {folder}"
    if (step := _step_of(extra)) is None:
        raise ps.ArgumentError(
            f"{source} was not saved by this command, so it has no step to go on from. Load it "
            "with layers.load_checkpoint()."
        )
    saved = _saved_settings(extra)
    if others := [name for name in MODEL_FLAGS if saved.get(name) != getattr(flags, name)]:
        theirs = _as_flags({name: saved.get(name) for name in others})
        ours = _as_flags({name: getattr(flags, name) for name in others})
        raise ps.ArgumentError(
            f"{source} holds a model of {theirs}, but this one has {ours}. Pass {theirs}."
        )
    if flags.steps < step:
        raise ps.ArgumentError(
            f"--steps {flags.steps} is the last step's number, but {source} is already at step "
            f"{step}. Pass a larger one."
        )
    return extra


def _as_flags(values: dict[str, Any]) -> str:
    return " ".join(
        f"no {flag_of(name)}" if value is None else f"{flag_of(name)} {value}"
        for name, value in values.items()
    )
