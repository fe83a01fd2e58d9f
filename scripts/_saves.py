"""The checkpoints of `train`: which one a run goes on from, and when it writes the next."""

import argparse
import math
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import layers
import parallel_state as ps
from layers._state import as_path, check_destination, read_manifest
from parallel_state._errors import DamagedError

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

    Attributes:
        source: The folder that the run goes on from, if any.
    """

    def __init__(
        self, flags: argparse.Namespace, trainer: Trainer, settings: dict[str, Any]
    ) -> None:
        self._flags = flags
        self._trainer = trainer
        self._state = trainer.model, trainer.optimizers
        self._settings = settings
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
            if changes := self._changes_since(extra):
                cautions.append(f"this is not the run that was saved: {'; '.join(changes)}.")
        goes_on_there = self._series is not None and self.source == self._flags.save
        if self._flags.save and not goes_on_there and (later := _step_in(self._flags.save)) > step:
            cautions.append(
                f"--save {self._flags.save} holds step {later}, but this run starts at step "
                f"{step + 1}, and will save over it. To keep it, stop now."
            )
        return step, cautions

    def after(self, step: int) -> None:
        """Begin a save in the background, if one is due."""
        if self._series is not None and step % self._flags.save_every == 0:
            self._series.save(step, *self._state, extra=self._extra(step), blocking=False)
            self._saved_step = step

    def finish(self, step: int) -> None:
        """Return once that step is stored."""
        if self._series is None:
            layers.save_checkpoint(self._flags.save, *self._state, extra=self._extra(step))
        elif step != self._saved_step:
            self._series.save(step, *self._state, extra=self._extra(step))
        else:
            self._series.wait()

    def _extra(self, step: int) -> dict[str, Any]:
        """Refuses a model that would take a good checkpoint's place for nothing."""
        # The step's own loss is from before its update.
        if not math.isfinite(loss := self._trainer.loss_on_batch(step + 1)):
            if self._series is not None:
                self._series.wait()
            raise Diverged(
                f"After step {step} the loss is {loss}, so the model was not saved, and "
                f"{self._flags.save} keeps what it held. Lower --lr."
            )
        return {"step": step, "train": self._settings}

    def _load(self, folder: str) -> dict[str, Any]:
        if _latest_in(folder).is_in_series:
            is_own = self._series is not None and _is_within(self._flags.save, folder)
            series = self._series if self._series and is_own else layers.Checkpoints(folder)
            loaded = series.load_latest(*self._state)
            extra = loaded and loaded.extra
        else:
            extra = layers.load_checkpoint(folder, *self._state)
        return _check_resume(self._flags, folder, extra)  # another job may have replaced it

    def _changes_since(self, extra: dict[str, Any]) -> list[str]:
        """The flags win."""
        saved = _saved_settings(extra)
        now = self._settings
        changed = [name for name in now if saved.get(name) != now[name]]
        if "seed" in changed:
            ps.manual_seed(self._flags.seed)
        return [f"{flag_of(name)} was {saved.get(name)} and is {now[name]}" for name in changed]


def _source(flags: argparse.Namespace) -> str | None:
    """A job that is started again goes on from its own saves, unless --load picks one of them."""
    if flags.save_every is None or (flags.load and _is_within(flags.load, flags.save)):
        return flags.load
    has_saved = layers.Checkpoints(flags.save).steps() or _step_in(flags.save)
    return flags.save if has_saved else flags.load


def _latest_in(folder: str) -> _Found:
    """It may hold a checkpoint of its own, one for each of several steps, or both."""
    series = layers.Checkpoints(folder)
    steps = series.steps() if os.path.isdir(folder) else []
    found = []
    failures = []
    for path in [*map(series.path, reversed(steps)), as_path(folder)]:
        try:
            found.append(_Found(read_manifest(path).extra, path != as_path(folder)))
        except DamagedError as error:
            failures.append(error)
    if not found:
        raise failures[0]
    return max(found, key=lambda one: _step_of(one.extra) or 0)


def _step_in(folder: str) -> int:
    with suppress(ps.ArgumentError):
        return _step_of(_latest_in(folder).extra) or 0
    return 0


def _step_of(extra: Any) -> int | None:
    """None unless this command saved it."""
    fields = extra if isinstance(extra, dict) else {}
    is_ours = isinstance(fields.get("step"), int) and isinstance(fields.get("train"), dict)
    return fields["step"] if is_ours else None


def _is_within(path: str, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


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
