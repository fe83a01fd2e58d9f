"""Loading: all ranks check everything, and then each reads the boxes that overlap its shards."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fp8._delayed import STATE_KEYS
from parallel_state import AgreementError, ArgumentError
from parallel_state._runtime import ContextRanks, ranks_that_differ

from ..._modules import ProjectingLayer
from ..index import Model, ModelIndex
from ..optimizers import Optimizers
from ..whole_tensors import misfits, some_of
from .files import Reader, check_file, parts_of
from .folder import as_path, locked
from .manifest import File, describe_layout, read_manifest
from .optimizer import OptimizerLoad
from .random_state import describe_random, restore_random


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str], model: Model, optimizer: Optimizers | None = None
) -> Any:
    """Restore what `save_checkpoint` stored, under any layout, and return its `extra`.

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
    """
    index = ModelIndex(model)
    context = index.context
    is_alone = context is None or context._offline or context.layout.world_size == 1
    ranks = ContextRanks(None) if is_alone else index.ranks
    ranks.participants().meet("load_checkpoint()")
    with ExitStack() as stack:

        def lock(_paths: list[str]) -> None:
            stack.enter_context(locked(Path(path), to_write=False))

        ranks.run_together(lambda: str(as_path(path)), lock)
        load = _Load(Path(path), index, ranks)
        generators_alike = ranks.run_together(lambda: load.prepare(optimizer), load.compare)
        ranks.run_together(lambda: load.finish(generators_alike))
    return load.manifest.extra


class _Load:
    """One rank's part in a load."""

    def __init__(self, path: Path, index: ModelIndex, ranks: ContextRanks) -> None:
        self._path = path
        self._index = index
        self._ranks = ranks
        self._optimizer: OptimizerLoad | None = None
        self._fp8: list[tuple[ProjectingLayer, dict[str, torch.Tensor]]] = []
        self._generators: dict[str, torch.Tensor] = {}

    def prepare(self, optimizer: Optimizers | None) -> dict[str, Any]:
        """Do all that can fail, and change nothing. Returns what the ranks must compare."""
        index = self._index
        self.manifest = manifest = read_manifest(self._path)
        self._reader = Reader(self._path, manifest)
        self._same_layout = manifest.layout == describe_layout(index.context)
        index.require_unique_names()
        self._want_weights()
        self._want_fp8_state()
        if optimizer is not None:
            self._optimizer = OptimizerLoad(index, optimizer, manifest, self._reader)
        for kind in ("cpu", "cuda"):
            source = index.rank if self._same_layout else 0
            name = f"{source}:generator.{kind}"
            if name in manifest.tensors["ranks"]:
                self._generators[kind] = self._want_whole("ranks", name)

        # ContextRanks share the checksums out, so that a file is read once for them however many
        # ranks need it.
        for file in self._files_to_check(with_optimizer=optimizer is not None):
            check_file(self._path / manifest.folder, file)
        self._reader.check()
        return {
            "request": [manifest.folder, optimizer is not None],
            "names": [entry.name for entry in index.entries],
            "generators": describe_random(index)["generators"],
        }

    def compare(self, shares: list[Any]) -> bool:
        """On rank 0: refuse what no rank can see alone.

        Returns whether torch's generators are alike on all.
        """
        others = ranks_that_differ([share["request"] for share in shares])
        if others:
            raise AgreementError(
                f"The checkpoint in {self._path}, or whether an optimizer is passed, differs on "
                f"{self._ranks.name(others)}. Pass the same folder on every rank, and an optimizer "
                "on all or none."
            )
        if self._ranks.context is not None:
            held = {self.manifest.stored_name(name) for share in shares for name in share["names"]}
            self._refuse(
                [f"{name} is not in the model" for name in self._shapes() if name not in held]
            )
        return len({share["generators"] for share in shares}) == 1

    def finish(self, generators_alike: bool) -> None:
        self._reader.read()
        for layer, stored in self._fp8:
            layer.fp8_meta.load(stored, layer._device)
        if self._optimizer is not None:
            self._optimizer.finish()
        # Under another layout, torch's generators are restored only if all ranks had one state when
        # it was saved, and have one now.
        is_one_state = generators_alike and self.manifest.random["generators_alike"]
        generators = self._generators if self._same_layout or is_one_state else {}
        restore_random(self._index, self.manifest.random, generators)

    def _files_to_check(self, *, with_optimizer: bool) -> list[File]:
        """Ranks share the checksums out, so that each file is read once for them."""
        if self._ranks.count == 1:
            return self._reader.files()
        files = [f for f in self.manifest.files if with_optimizer or f.section != "optimizer"]
        return files[self._ranks.rank :: self._ranks.count]

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        stored = self.manifest.tensors["model"]
        return {
            name: found.shape for name, found in stored.items() if not name.endswith(STATE_KEYS)
        }

    def _want_weights(self) -> None:
        shapes = self._shapes()
        for entry in self._index.entries:
            if entry.name in self.manifest.aliases:
                shapes[entry.name] = shapes[self.manifest.stored_name(entry.name)]
        self._refuse(misfits(self._index, shapes))
        filled = set()
        for entry in self._index.entries:
            if entry.name in shapes and entry.first_name not in filled:
                filled.add(entry.first_name)
                name = self.manifest.stored_name(entry.name)
                self._reader.want(parts_of("model", name, entry.tensor, entry.spec))

    def _want_fp8_state(self) -> None:
        tensors = self.manifest.tensors
        for prefix, layer in self._index.fp8_layers():
            stored = {}
            for key in STATE_KEYS:
                own = f"{self._index.rank}:{prefix}{key}"
                if self._same_layout and own in tensors["ranks"]:
                    stored[key] = self._want_whole("ranks", own)
                elif prefix + key in tensors["model"]:
                    stored[key] = self._want_whole("model", prefix + key)
            layer.fp8_meta.check(stored)
            self._fp8.append((layer, stored))

    def _want_whole(self, section: str, name: str) -> torch.Tensor:
        stored = self.manifest.tensors[section][name]
        room = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self._reader.want(parts_of(section, name, room))
        return room

    def _refuse(self, problems: list[str]) -> None:
        if problems:
            raise ArgumentError(
                f"The checkpoint in {self._path} does not fit the model: {some_of(problems)}. "
                "Build the model with the sizes and the names that it was saved with."
            )
