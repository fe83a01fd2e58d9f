"""Giving one rank's model and optimisers the state that a catalog lists."""

import warnings
from collections.abc import Callable, Iterable

import torch

from fp8._delayed import STATE_KEYS

from ..._index import Entry, ModelIndex, Optimizers, prefix_of
from ..._modules import EXTRA_STATE, ProjectingLayer, note_loaded
from ..full_state import misfits, some_of
from ..objects import choose_value, extra_state_modules, replicated_buffers
from ..serialization import deserialize
from .optimizer import OptimizerLoad
from .parts import Reads, parts_of
from .random_state import describe_random, restore_random
from .schema import Catalog, describe_layout


class Restore:
    """Making one does all that can fail, and changes nothing. Do its `reads`, and then `finish`.

    Args:
        misfit: Makes the error for a list of problems.

    Attributes:
        names: What this rank has a place for. `left_over` needs those of all ranks.
        wants_masters: Some weights are read from the optimiser's masters.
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
        modules = extra_state_modules(index)
        # A module that takes no extra state skips it, as ours do in place of Transformer Engine's.
        places = {*modules, *(prefix_of(name) + EXTRA_STATE for name, _ in index.named_modules())}
        self.names = [entry.name for entry in index.entries] + sorted(
            places & catalog.objects.keys()
        )
        problems = misfits(index, shapes) + self._other_conventions()
        if not problems and index.coordinates.sizes["pp"] == index.coordinates.sizes["ep"] == 1:
            problems = left_over(catalog, self.names)
        if problems:
            raise misfit(problems)

        self._warnings: list[str] = []
        self._from_masters: list[tuple[torch.Tensor, torch.Tensor]] = []  # with the stored weights
        self._want_weights(shapes)
        self.wants_masters = bool(self._from_masters)
        self._buffers = [(one, self.want_object(one.name)) for one in replicated_buffers(index)]
        self._extra_states = [(module, self.want_object(name)) for name, module in modules.items()]
        if missing := [name for name in modules if name not in catalog.objects]:
            self._warnings.append(f"{missing[0]} was not stored, so its module keeps what it has.")
        self._fp8 = [(layer, self._want_fp8(prefix, layer)) for prefix, layer in index.fp8_layers()]
        self._optimizer = None
        if optimizer is not None:
            self._optimizer = OptimizerLoad(index, optimizer, catalog, self.reads)
        self._generators: dict[str, torch.Tensor] | None = None

    def want_object(self, name: str) -> torch.Tensor | None:
        """Memory for this rank's serialized value, if there is any."""
        if (record := self._catalog.objects.get(name)) is None:
            return None
        coordinates = self._index.coordinates
        digest, warning = choose_value(name, record, coordinates.ranks, coordinates.sizes)
        self._warnings += filter(None, [warning])
        return self.reads.want_whole("ranks", digest)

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
        self._finish_tensors()
        for entry in self._index.parameters:
            note_loaded(entry.module)
        for module, data in self._extra_states:
            if data is not None:
                module.set_extra_state(deserialize(data, self._index.device))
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

    def warn(self, stacklevel: int) -> None:
        """Of what could not be given back as it was."""
        if self._warnings:
            warnings.warn(some_of(self._warnings), stacklevel=stacklevel + 1)

    @torch.inference_mode()  # a model for generation may have been built in it
    def _finish_tensors(self) -> None:
        for master, weight in self._from_masters:
            # A weight that was edited after the last step is newer than its master.
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
        self._from_masters.clear()
        for entry, data in self._buffers:
            if data is not None:
                entry.tensor.copy_(deserialize(data, entry.tensor.device))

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
                self._want_weight(entry, self._catalog.stored_name(entry.name))

    def _want_weight(self, entry: Entry, name: str) -> None:
        parts = parts_of("model", name, entry.tensor, entry.spec)
        dtype = self._catalog.tensors["model"][name].dtype
        optimizer = self._catalog.optimizer or {"parameters": {}}
        master = optimizer["parameters"].get(name, {}).get("master")
        if master is None or entry.tensor.itemsize <= dtype.itemsize:
            self.reads.want(parts)
            return
        for part in parts:
            weight = torch.empty_like(part.view, dtype=dtype)
            of_master = part._replace(section="optimizer", name=master)
            self.reads.want([part._replace(view=weight), of_master])
            self._from_masters.append((part.view, weight))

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
    """The problems that no rank can see alone, from all ranks' `Restore.names`."""
    held = set(map(catalog.stored_name, names))
    stored = [*_shapes(catalog), *(name for name in catalog.objects if name.endswith(EXTRA_STATE))]
    return [f"{name} is not in the model" for name in stored if name not in held]


def _shapes(catalog: Catalog) -> dict[str, tuple[int, ...]]:
    stored = catalog.tensors["model"]
    return {name: one.shape for name, one in stored.items() if not name.endswith(STATE_KEYS)}
