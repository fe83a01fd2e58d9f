"""Loading: all ranks check everything, and then each reads the boxes that overlap its shards."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._peers import Peers
from parallel_state._validation import one_of

from ..._index import Model, ModelIndex, Optimizers
from ..catalog import LoaderReport, StateLoader, summarize, unexpected_tensors
from ..objects import EXTRA
from ..serialization import deserialize
from .background import finish_pending_save
from .lock import locked
from .manifest import read_manifest
from .paths import as_path
from .tensor_files import check_boxes, check_file, read_boxes

_LoadMessage = tuple[LoaderReport, dict[str, object], str]  # with the arguments and the subfolder


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizers | None = None,
    *,
    random_state: bool | None = None,
) -> Any:
    """Restore what `save_checkpoint` stored, under any layout, and return this rank's `extra`.

    Every rank of the model's context calls this, and reads only what it holds. A model that was
    built under `ParallelContext.offline` loads that rank's shards alone, in a single process.

    If a file is missing or damaged, or the checkpoint does not fit, every rank raises and nothing
    has changed. That includes a model that reads tensors of the same shapes differently, as with
    another number of heads.

    Weights are converted to the model's dtype. An fp32 model that loads a bf16 run gets the fp32
    masters, if the checkpoint has them. Tensors in `extra` come back on the CPU, or on the model's
    device if they were on a GPU. A module whose extra state was not stored keeps its own, with a
    warning.

    A plain optimiser, a `WholeTensorOptimizer` and a `ZeroRedundancyOptimizer` of one underlying
    class load each other's state. The exception is a stack of experts whose state has more than a
    `step` and tensors of the stack's shape: that loads only into the kind that saved it.

    Example:
        step = layers.load_checkpoint("runs/gpt", model, optimizer)["step"]

    Args:
        path: The folder that it was saved in.
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        optimizer: One, or a list. It may be new, and takes the saved learning rate and other
            settings too, except `foreach`, `fused`, `capturable` and `differentiable`. Its groups
            may differ from the saved ones, as long as each group's parameters were saved with equal
            settings. None loads the model alone.
        random_state: Whether to restore the process's random state. By default only with an
            optimiser, so that loading a reference model does not change the run's dropout.
    """
    index = ModelIndex(model)
    peers = agree_to_load(index, "load_checkpoint()")
    with ExitStack() as stack:

        def lock(_paths: list[str]) -> None:
            stack.enter_context(locked(Path(path), to_write=False, timeout=peers.timeout))

        peers.run(lambda: str(as_path(path)), lock)
        load = _LoadOperation(Path(path), index, peers)
        prepare = partial(load.prepare, optimizer, random_state)
        generators_alike, reads_optimizer = peers.run(prepare, load.compare)
        peers.run(lambda: load.check_files(with_optimizer=reads_optimizer))
        peers.run(lambda: load.finish(generators_alike))
    load.loader.warn(stacklevel=3)
    return load.manifest.extra if load.extra is None else deserialize(load.extra, index.device)


def agree_to_load(index: ModelIndex, purpose: str) -> Peers:
    """Return the ranks that load together, once all have come and none is still saving."""
    peers = index.loading_peers()
    with peers.agreeing(purpose):
        finish_pending_save()
    return peers


class _LoadOperation:
    """One rank's part in a load."""

    def __init__(self, path: Path, index: ModelIndex, peers: Peers) -> None:
        self._path = path
        self._index = index
        self._peers = peers

    def prepare(self, optimizer: Optimizers | None, random_state: bool | None) -> _LoadMessage:
        """Work out the reads, and change nothing. Returns what the ranks must compare."""
        if one_of("random_state", random_state, (None, True, False)) is None:
            random_state = optimizer is not None
        self.manifest = manifest = read_manifest(self._path)
        catalog = manifest.catalog
        self._folder = self._path / manifest.folder  # whose name differs for each save
        optimizers_files = self._folder.glob("optimizer/*")
        if optimizer is None and not any(optimizers_files):  # deleted, and the masters with them
            catalog = replace(catalog, optimizer=None)
        self.loader = StateLoader(
            self._index, optimizer, catalog, self._mismatch_error, random_state=bool(random_state)
        )
        self.extra = self.loader.plan_object(EXTRA)
        has_optimizer = optimizer is not None
        asked: dict[str, object] = {"has an optimizer": has_optimizer, "random_state": random_state}
        return self.loader.report, asked, str(self._folder)

    def compare(self, messages: list[_LoadMessage]) -> tuple[bool, bool]:
        """On rank 0: refuse what no rank can see alone.

        Returns whether all generators are alike, and whether any reads the optimiser's files.
        """
        advice = (
            "Pass the same folder and random_state on every rank, and an optimizer on all or none."
        )
        reports, settings, folders = zip(*messages, strict=True)
        if len({Path(one).name for one in folders}) > 1:  # other paths may lead to the same save
            for own, folder in zip(settings, folders, strict=True):
                own["the save that is in the folder"] = folder
        self._peers.require_equal("load_checkpoint()", settings, advice)
        names = (name for one in reports for name in one["names"])
        if self._peers.size > 1 and (problems := unexpected_tensors(self.manifest.catalog, names)):
            raise self._mismatch_error(problems)
        generators_alike = len({one["generators"] for one in reports}) == 1
        return generators_alike, any(one["reads_optimizer"] for one in reports)

    def check_files(self, *, with_optimizer: bool) -> None:
        """Verify checksums, each file's on one rank, and then the boxes that this rank reads."""
        if self._peers.size == 1:
            files = [self.manifest.files[place] for place in self.loader.reads.by_place]
        else:
            files = [f for f in self.manifest.files if with_optimizer or f.section != "optimizer"]
            files.sort(key=lambda file: file.size)  # so that the shares are about equal
        for file in files[self._peers.rank :: self._peers.size]:
            check_file(self._folder, file)
        check_boxes(self._folder, self.manifest, self.loader.reads)

    def finish(self, generators_alike: bool) -> None:
        read_boxes(self._folder, self.manifest, self.loader.reads)
        self.loader.finish(generators_alike)

    def _mismatch_error(self, problems: list[str]) -> ArgumentError:
        return ArgumentError(
            f"The checkpoint in {self._path} does not fit the model: {summarize(problems)}. "
            "Build the model with the sizes and the names that it was saved with."
        )
