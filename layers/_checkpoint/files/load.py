"""Loading: all ranks check everything, and then each reads the boxes that overlap its shards."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._peers import Peers
from parallel_state._validation import one_of

from ..._index import Model, ModelIndex, Optimizers
from ..catalog import Restore, left_over
from ..full_state import some_of
from ..objects import EXTRA
from ..serialization import deserialize
from .background import finish_pending_save
from .commit import as_path, locked
from .manifest import File, read_manifest
from .tensor_files import Reader, check_file


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizers | None = None,
    *,
    random_state: bool | None = None,
) -> Any:
    """Restore what `save_checkpoint` stored, under any layout, and return this rank's `extra`.

    Every rank of the model's context calls this, and reads only what it holds. A model of an
    offline context loads alone. If a file is missing or damaged, or the checkpoint does not fit,
    every rank raises and nothing has changed.

    Example:
        step = layers.load_checkpoint("runs/gpt", model, optimizer)["step"]

    Args:
        path: The folder that it was saved in.
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        optimizer: One, or a list. It may be new, and takes the saved learning rate and other
            settings too. None loads the model alone.
        random_state: Whether to restore the process's random state. By default only with an
            optimiser, so that loading a reference model does not change the run's dropout.
    """
    index = ModelIndex(model)
    peers = meet_to_load(index, "load_checkpoint()")
    with ExitStack() as stack:

        def lock(_paths: list[str]) -> None:
            stack.enter_context(locked(Path(path), to_write=False, timeout=peers.timeout))

        peers.run(lambda: str(as_path(path)), lock)
        load = _Load(Path(path), index, peers)
        agreed = peers.run(lambda: load.prepare(optimizer, random_state), load.compare)
        peers.run(lambda: load.check_files(with_optimizer=agreed["reads_optimizer"]))
        peers.run(lambda: load.finish(agreed["generators_alike"]))
    load.restore.warn(stacklevel=3)
    return load.extra()


def meet_to_load(index: ModelIndex, purpose: str) -> Peers:
    """The ranks that load together, once they have all come and none is still saving."""
    peers = index.loading_peers()
    with peers.agreeing(purpose):
        finish_pending_save()
    return peers


class _Load:
    """One rank's part in a load."""

    def __init__(self, path: Path, index: ModelIndex, peers: Peers) -> None:
        self._path = path
        self._index = index
        self._peers = peers

    def prepare(self, optimizer: Optimizers | None, random_state: bool | None) -> dict[str, Any]:
        """Work out the reads, and change nothing. Returns what the ranks must compare."""
        if one_of("random_state", random_state, (None, True, False)) is None:
            random_state = optimizer is not None
        self.manifest = manifest = read_manifest(self._path)
        catalog = manifest.catalog
        optimizers_files = (self._path / manifest.folder).glob("optimizer/*")
        if optimizer is None and not any(optimizers_files):  # deleted, and the masters with them
            catalog = replace(catalog, optimizer=None)
        self.restore = Restore(self._index, optimizer, catalog, self._misfit)
        generators = self.restore.want_random_state() if random_state else None
        self._extra = self.restore.want_object(EXTRA)
        self._reader = Reader(self._path, manifest, self.restore.reads)
        return {
            "request": {
                "the save that is in the folder": manifest.folder,
                "has an optimizer": optimizer is not None,
                "random_state": random_state,
            },
            "names": self.restore.names,
            "generators": generators,
            "reads_optimizer": optimizer is not None or self.restore.wants_masters,
        }

    def compare(self, shares: list[Any]) -> dict[str, bool]:
        """On rank 0: refuse what no rank can see alone."""
        advice = (
            "Pass the same folder and random_state on every rank, and an optimizer on all or none."
        )
        self._peers.require_equal("load_checkpoint()", [one["request"] for one in shares], advice)
        names = (name for share in shares for name in share["names"])
        if self._peers.size > 1 and (problems := left_over(self.manifest.catalog, names)):
            raise self._misfit(problems)
        return {
            "generators_alike": len({share["generators"] for share in shares}) == 1,
            "reads_optimizer": any(share["reads_optimizer"] for share in shares),
        }

    def check_files(self, *, with_optimizer: bool) -> None:
        for file in self._files_to_check(with_optimizer=with_optimizer):
            check_file(self._path / self.manifest.folder, file)
        self._reader.check()

    def finish(self, generators_alike: bool) -> None:
        self._reader.read()
        self.restore.finish(generators_alike)

    def extra(self) -> Any:
        if self._extra is None:
            return self.manifest.extra
        return deserialize(self._extra, self._index.device)

    def _files_to_check(self, *, with_optimizer: bool) -> list[File]:
        """Ranks share the checksums out, so that each file is read once for them."""
        if self._peers.size == 1:
            return self._reader.files()
        files = [f for f in self.manifest.files if with_optimizer or f.section != "optimizer"]
        files.sort(key=lambda file: file.size)  # so that the shares are about equal
        return files[self._peers.rank :: self._peers.size]

    def _misfit(self, problems: list[str]) -> ArgumentError:
        return ArgumentError(
            f"The checkpoint in {self._path} does not fit the model: {some_of(problems)}. "
            "Build the model with the sizes and the names that it was saved with."
        )
