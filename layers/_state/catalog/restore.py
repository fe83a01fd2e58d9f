"""Giving one rank's model and optimisers the state that a catalog lists."""

from collections.abc import Callable, Iterable

import torch

from fp8._delayed import STATE_KEYS

from ..._modules import ProjectingLayer
from ..index import ModelIndex
from ..optimizers import Optimizers
from ..whole_tensors import misfits
from .optimizer import OptimizerLoad
from .parts import Reads, parts_of
from .random_state import describe_random, restore_random
from .schema import Catalog, describe_layout


class Restore:
    """Making one does all that can fail, and changes nothing. Do its `reads`, and then `finish`.

    Args:
        misfit: Makes the error for a list of problems.
    """

    def __init__(
        self,
        index: ModelIndex,
        optimizer: Optimizers | None,
        catalog: Catalog,
        misfit: Callable[[list[str]], Exception],
    ) -> None:
        self._index = index
        self._catalog = catalog
        self._same_layout = catalog.layout == describe_layout(index.context)
        self.reads = Reads(catalog)
        index.require_unique_names()
        shapes = _shapes(catalog)
        for entry in index.entries:
            if entry.name in catalog.aliases:
                shapes[entry.name] = shapes[catalog.stored_name(entry.name)]
        if problems := misfits(index, shapes) + self._other_conventions():
            raise misfit(problems)

        self._want_weights(shapes)
        self._fp8 = [(layer, self._want_fp8(prefix, layer)) for prefix, layer in index.fp8_layers()]
        self._optimizer = None
        if optimizer is not None:
            self._optimizer = OptimizerLoad(index, optimizer, catalog, self.reads)
        self._generators: dict[str, torch.Tensor] | None = None

    def want_random_state(self) -> int:
        """Returns a checksum of this rank's generators as they are now."""
        source = self._index.rank if self._same_layout else 0
        names = {kind: f"{source}:generator.{kind}" for kind in ("cpu", "cuda")}
        self._generators = {
            kind: self.reads.want_whole("ranks", name)
            for kind, name in names.items()
            if name in self._catalog.tensors["ranks"]
        }
        return describe_random(self._index)["generators"]

    def finish(self, generators_alike: bool) -> None:
        """`generators_alike` is whether all ranks' checksums were."""
        for layer, stored in self._fp8:
            layer.fp8_meta.load(stored, layer._device)
        if self._optimizer is not None:
            self._optimizer.finish()
        if self._generators is not None:
            # Under another layout, torch's generators are restored only if all ranks had one state
            # then, and have one now.
            random = self._catalog.random
            fit = self._same_layout or (generators_alike and random["generators_alike"])
            restore_random(self._index, random, self._generators if fit else {})

    def _other_conventions(self) -> list[str]:
        return [
            f"{name or 'the layer'} had {argument}={before}, and now has {now[argument]}"
            for name, now in self._index.conventions().items()
            for argument, before in self._catalog.conventions.get(name, {}).items()
            if now.get(argument, before) != before
        ]

    def _want_weights(self, shapes: dict[str, tuple[int, ...]]) -> None:
        filled = set()
        for entry in self._index.entries:
            if entry.name in shapes and entry.first_name not in filled:
                filled.add(entry.first_name)
                name = self._catalog.stored_name(entry.name)
                self.reads.want(parts_of("model", name, entry.tensor, entry.spec))

    def _want_fp8(self, prefix: str, layer: ProjectingLayer) -> dict[str, torch.Tensor]:
        tensors = self._catalog.tensors
        stored = {}
        for key in STATE_KEYS:
            own = f"{self._index.rank}:{prefix}{key}"
            if self._same_layout and own in tensors["ranks"]:
                stored[key] = self.reads.want_whole("ranks", own)
            elif prefix + key in tensors["model"]:
                stored[key] = self.reads.want_whole("model", prefix + key)
        layer.fp8_meta.check(stored)
        return stored


def left_over(catalog: Catalog, names: Iterable[str]) -> list[str]:
    """The problems that no rank can see alone, from the `names` of all ranks' tensors."""
    held = set(map(catalog.stored_name, names))
    return [f"{name} is not in the model" for name in _shapes(catalog) if name not in held]


def _shapes(catalog: Catalog) -> dict[str, tuple[int, ...]]:
    stored = catalog.tensors["model"]
    return {name: one.shape for name, one in stored.items() if not name.endswith(STATE_KEYS)}
