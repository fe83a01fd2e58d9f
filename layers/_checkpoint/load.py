"""Loading: all ranks check everything, and then each reads the boxes that overlap its shards."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from fp8._state import STATE_KEYS
from parallel_state._errors import AgreementError, ArgumentError

from .._modules.projecting import ProjectingLayer
from .._training.full_state import misfits, some_of
from .._training.inventory import Inventory, Model, at_rest
from .files import Reader, check_file, parts_of
from .folder import as_path, locked
from .manifest import describe_layout, read_manifest
from .optimizer import OptimizerLoad
from .random_state import describe_random, restore_random
from .together import Ranks


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str], model: Model, optimizer: Optimizer | None = None
) -> Any:
    """Restore what `save_checkpoint` stored, under any layout, and return its `extra`.

    Every rank of the model's context calls this, and reads only what it holds. A model of an
    offline context loads alone. If a file is missing or damaged, or the checkpoint does not fit,
    every rank raises and nothing has changed. The optimiser may be new, and takes the saved
    learning rate and other settings.
    """
    inventory = at_rest(model)
    context = inventory.context
    ranks = Ranks(None if context is None or context._offline else inventory)
    with ExitStack() as stack:
        ranks.step(
            lambda: str(as_path(path)),
            lambda _: stack.enter_context(locked(Path(path), to_write=False)),
        )
        load = _Load(Path(path), inventory, ranks)
        generators_alike = ranks.step(lambda: load.prepare(optimizer), load.compare)
        ranks.step(lambda: load.finish(generators_alike))
    return load.manifest.extra


class _Load:
    """One rank's part in a load."""

    def __init__(self, path: Path, inventory: Inventory, ranks: Ranks) -> None:
        self._path, self._inventory, self._ranks = path, inventory, ranks
        self._optimizer: OptimizerLoad | None = None
        self._fp8: list[tuple[ProjectingLayer, dict[str, torch.Tensor]]] = []
        self._generators: dict[str, torch.Tensor] = {}

    def prepare(self, optimizer: Optimizer | None) -> dict[str, Any]:
        """Do all that can fail, and change nothing. Returns what the ranks must compare."""
        inventory = self._inventory
        self.manifest = manifest = read_manifest(self._path)
        self._reader = Reader(self._path, manifest)
        self._same_layout = manifest.layout == describe_layout(inventory.context)
        inventory.require_unique_names()
        self._want_weights()
        self._want_fp8_state()
        if optimizer is not None:
            self._optimizer = OptimizerLoad(inventory, optimizer, manifest, self._reader)
        for kind in ("cpu", "cuda"):
            name = f"{inventory.rank if self._same_layout else 0}:generator.{kind}"
            if name in manifest.tensors["ranks"]:
                self._generators[kind] = self._want_whole("ranks", name)

        # Ranks share the checksums out, so that a file is read once for them however many ranks
        # need it.
        files = [
            file for file in manifest.files if optimizer is not None or file.section != "optimizer"
        ]
        for file in (
            files[self._ranks.rank :: self._ranks.count]
            if self._ranks.count > 1
            else self._reader.files()
        ):
            check_file(self._path / manifest.folder, file)
        self._reader.check()
        return {
            "request": [manifest.folder, optimizer is not None],
            "names": [entry.name for entry in inventory.entries],
            "generators": describe_random(inventory)["generators"],
        }

    def compare(self, shares: list[Any]) -> bool:
        """On rank 0: refuse what no rank can see alone.

        Returns whether torch's generators are alike on all.
        """
        if others := [
            rank for rank, share in enumerate(shares) if share["request"] != shares[0]["request"]
        ]:
            raise AgreementError(
                f"The checkpoint in {self._path}, or whether an optimizer is passed, differs on "
                f"{self._ranks.name(others)}. Pass the same folder on every rank, and an optimizer "
                "on all or none."
            )
        if self._ranks.inventory is not None:
            held = {
                self.manifest.aliases.get(name, name) for share in shares for name in share["names"]
            }
            self._refuse(
                [f"{name} is not in the model" for name in self._shapes() if name not in held]
            )
        return len({share["generators"] for share in shares}) == 1

    def finish(self, generators_alike: bool) -> None:
        self._reader.read()
        for layer, stored in self._fp8:
            layer.fp8_meta.load(stored, next(layer.parameters()).device)
        if self._optimizer is not None:
            self._optimizer.finish()
        # On another layout a generator has an heir only if there is one state, before and after.
        inherits = self._same_layout or (
            generators_alike and self.manifest.random["generators_alike"]
        )
        restore_random(self._inventory, self.manifest.random, self._generators if inherits else {})

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        stored = self.manifest.tensors["model"]
        return {
            name: found.shape for name, found in stored.items() if not name.endswith(STATE_KEYS)
        }

    def _want_weights(self) -> None:
        entries, aliases, shapes = self._inventory.entries, self.manifest.aliases, self._shapes()
        shapes |= {
            entry.name: shapes[aliases[entry.name]] for entry in entries if entry.name in aliases
        }
        self._refuse(misfits(self._inventory, shapes))
        filled: set[int] = set()
        for entry in entries:
            if entry.name in shapes and id(entry.tensor) not in filled:
                filled.add(id(entry.tensor))
                self._reader.want(
                    parts_of("model", aliases.get(entry.name, entry.name), entry.tensor, entry.spec)
                )

    def _want_fp8_state(self) -> None:
        tensors = self.manifest.tensors
        for prefix, layer in self._inventory.fp8_layers:
            stored = {}
            for key in STATE_KEYS:
                if (
                    self._same_layout
                    and (own := f"{self._inventory.rank}:{prefix}{key}") in tensors["ranks"]
                ):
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
