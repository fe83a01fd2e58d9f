"""`Checkpoints`: a run's checkpoints, one for each saved step."""

import os
import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from parallel_state import ArgumentError
from parallel_state._errors import DamagedError
from parallel_state._validation import whole_number

from ..._index import Model, ModelIndex, Optimizers, as_chunks
from . import manifest
from .background import PendingSave, finish_pending_save
from .cleanup import delete, is_abandoned
from .load import agree_to_load, load_checkpoint
from .paths import as_path
from .save import SaveOperation

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


class Loaded(NamedTuple):
    """The checkpoint that `load_latest` found."""

    step: int
    extra: Any


class Checkpoints:
    """A folder with a checkpoint for each saved step, such as `step-00000100`.

    Example:
        checkpoints = layers.Checkpoints("runs/gpt", keep=2)
        latest = checkpoints.load_latest(model, optimizer)
        for step in range(latest.step + 1 if latest else 1, 1001):
            ...
            if step % 100 == 0:
                checkpoints.save(step, model, optimizer, blocking=False)
        checkpoints.wait()

    Args:
        folder: A folder that all ranks share. It need not exist.
        keep: Once a save is whole, earlier steps are deleted until this many are left, with it.
            None keeps all.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int | None = None) -> None:
        self.folder = as_path(folder).absolute()
        self.keep = None if keep is None else whole_number("keep", keep)
        self._damaged: set[int] = set()  # the steps that a load has found damaged

    def save(
        self,
        step: int,
        model: Model,
        optimizer: Optimizers | None = None,
        *,
        extra: Any = None,
        blocking: bool = True,
    ) -> PendingSave | None:
        """Save a checkpoint for `step`, as `save_checkpoint` does. Every rank calls it.

        Args:
            step: From 0. A later step that is already there stays the latest, with a warning.
            model, optimizer, extra, blocking: As for `save_checkpoint`.
        """
        step = whole_number("step", step, least=0)
        save = SaveOperation(
            self.path(step),
            model,
            optimizer,
            extra,
            settings={"step": step, "keep": self.keep},
            beforehand=partial(self._warnings_of_later_steps, step),
            afterwards=partial(self._delete_old_ones, step),
        )
        return save.run(blocking)

    def load_latest(
        self, model: Model, optimizer: Optimizers | None = None, *, random_state: bool | None = None
    ) -> Loaded | None:
        """Load the latest step that is whole, and return its `step` and `extra`.

        Every rank calls it. Later ones that are damaged or unfinished are named in a warning. It
        returns None if no save has finished, and raises if all that have are damaged. Another job,
        such as an evaluation, may call it while this one saves, and always gets a whole step.

        Args:
            model, optimizer, random_state: As for `load_checkpoint`.
        """
        model = as_chunks(model)
        peers = agree_to_load(ModelIndex(model), "load_latest()")
        loaded = None
        errors: dict[int, str] = {}
        while loaded is None:
            # Listed anew after each failure: another job may have replaced that step by a later.
            finished, abandoned = peers.run(lambda: None, lambda _: self._finished_and_abandoned())
            if not (untried := [step for step in finished if step not in errors]):
                break
            path = self.path(untried[-1])
            try:
                extra = load_checkpoint(path, model, optimizer, random_state=random_state)
                loaded = Loaded(untried[-1], extra)
            except DamagedError as error:
                errors[untried[-1]] = str(error)
        reasons = {step: error for step, error in errors.items() if step in finished}
        self._damaged.update(reasons)
        reasons |= {step: f"The save of step {step} never finished." for step in abandoned}
        later = [step for step in reasons if loaded is None or step > loaded.step]
        problems = [reasons[step] for step in sorted(later, reverse=True)]
        if finished and loaded is None:
            raise DamagedError(f"No checkpoint in {self.folder} is whole. {' '.join(problems)}")
        if problems:
            outcome = "Nothing was loaded" if loaded is None else f"Step {loaded.step} was loaded"
            warnings.warn(f"{outcome} from {self.folder}. {' '.join(problems)}", stacklevel=2)
        return loaded

    def wait(self) -> None:
        """Wait for any save of this process in the background, and raise its failure."""
        finish_pending_save()

    def steps(self) -> list[int]:
        """The steps whose saves have finished, ascending. It needs no other rank."""
        while True:
            begun = self._begun()
            finished = [step for step in begun if (self.path(step) / manifest.NAME).exists()]
            # If the list has changed, another job may have saved a step and deleted all of these.
            if finished or self._begun() == begun:
                return finished

    def path(self, step: int) -> Path:
        """The folder of one checkpoint, for `load_checkpoint`.

        Args:
            step: Its step.
        """
        return self.folder / f"step-{step:08d}"

    def _finished_and_abandoned(self) -> tuple[list[int], list[int]]:
        """The steps whose saves have finished, and those whose saves never will."""
        finished = self.steps()
        others = (step for step in self._begun() if step not in finished)
        return finished, [step for step in others if is_abandoned(self.path(step))]

    def _begun(self) -> list[int]:
        """The steps that have a folder, ascending."""
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise ArgumentError(
                f"{self.folder} cannot be read: {error.strerror}. Pass a folder."
            ) from error
        return sorted(int(match[1]) for match in map(_STEP.fullmatch, names) if match)

    def _warnings_of_later_steps(self, saved: int) -> list[str]:
        later = [step for step in self.steps() if step > saved and step not in self._damaged]
        if not later:
            return []
        return [
            f"{self.folder} also holds step {later[-1]}, which load_latest() will take instead "
            f"of step {saved}. Delete it, or save in another folder."
        ]

    def _delete_old_ones(self, saved: int) -> None:
        self._damaged.discard(saved)
        if self.keep is None:
            return
        whole = [step for step in self.steps() if step <= saved and step not in self._damaged]
        for step in self._begun():
            if step < saved and step not in whole[-self.keep :]:
                delete(self.path(step))
