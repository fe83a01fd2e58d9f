"""`StateLoader`: gives one rank's model and optimisers the state that a catalog lists."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TypedDict

import torch

from fp8._delayed import STATE_KEYS

from ..._index import Entry, ModelIndex, Optimizers, prefix_of
from ..._modules import EXTRA_STATE, ProjectingLayer, note_loaded
from ..objects import choose_value, extra_state_modules, replicated_buffers
from ..serialization import deserialize
from .optimizer import OptimizerLoader
from .parts import ReadPlan, parts_of
from .random_state import describe_random, restore_random
from .schema import Catalog, describe_layout

_MOST_PROBLEMS = 8


class LoaderReport(TypedDict):
    """What rank 0 needs of each rank's `StateLoader`, for the checks that none can make alone."""

    names: list[str]  # of the tensors and extra states that the rank takes
    generators: int | None  # a checksum of torch's generators before the load, if they are loaded
    reads_optimizer: bool  # its state, or masters as weights


class StateLoader:
    """Checks a model against a catalog, and plans the `reads` that fill this rank's shards.

    The constructor does all that can fail, and changes nothing. The caller then carries out the
    `reads`, from files or from other ranks, and calls `finish`.

    Args:
        mismatch_error: Makes the error for a list of problems.
    """

    def __init__(
        self,
        index: ModelIndex,
        optimizer: Optimizers | None,
        catalog: Catalog,
        mismatch_error: Callable[[list[str]], Exception],
        *,
        random_state: bool,
    ) -> None:
        self._index = index
        self._catalog = catalog
        self._same_layout = catalog.layout == describe_layout(index.context)
        self.reads = ReadPlan(catalog)
        index.require_unique_names()
        shapes = catalog.weight_shapes()
        for entry in index.entries:
            if entry.name in catalog.aliases:
                shapes[entry.name] = shapes[catalog.stored_name(entry.name)]
        modules = extra_state_modules(index)
        # A module that takes no extra state skips it, as ours do in place of Transformer Engine's.
        places = {*modules, *(prefix_of(name) + EXTRA_STATE for name, _ in index.named_modules())}
        names = [entry.name for entry in index.entries] + sorted(places & catalog.objects.keys())
        problems = find_mismatches(index, shapes) + self._changed_conventions()
        if not problems and index.coordinates.sizes["pp"] == index.coordinates.sizes["ep"] == 1:
            problems = unexpected_tensors(catalog, names)
        if problems:
            raise mismatch_error(problems)

        self._warnings: list[str] = []
        self._from_masters: list[tuple[torch.Tensor, torch.Tensor]] = []  # with the stored weights
        self._plan_weights(shapes)
        self._buffers = [(one, self.plan_object(one.name)) for one in replicated_buffers(index)]
        self._extra_states = [(module, self.plan_object(name)) for name, module in modules.items()]
        if missing := [name for name in modules if name not in catalog.objects]:
            self._warnings.append(f"{missing[0]} was not stored, so its module keeps what it has.")
        self._fp8 = [(layer, self._plan_fp8(prefix, layer)) for prefix, layer in index.fp8_layers()]
        self._optimizer = None
        if optimizer is not None:
            self._optimizer = OptimizerLoader(index, optimizer, catalog, self.reads)
        self._generators = self._plan_generators() if random_state else None
        self.report: LoaderReport = {
            "names": names,
            "generators": describe_random(index)["generators"] if random_state else None,
            "reads_optimizer": optimizer is not None or bool(self._from_masters),
        }

    def plan_object(self, name: str) -> torch.Tensor | None:
        """Plan the read of this rank's serialized value. Returns its buffer, if it has one."""
        if (record := self._catalog.objects.get(name)) is None:
            return None
        coordinates = self._index.coordinates
        digest, warning = choose_value(name, record, coordinates.ranks, coordinates.sizes)
        self._warnings += filter(None, [warning])
        return self.reads.add_whole("ranks", digest)

    def finish(self, generators_alike: bool) -> None:
        """Hand what has been read to the modules, the optimisers and the generators.

        Args:
            generators_alike: Whether all ranks have reported the same "generators".
        """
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
        """Warn of any state that could not be restored as it was saved."""
        if self._warnings:
            warnings.warn(summarize(self._warnings), stacklevel=stacklevel + 1)

    @torch.inference_mode()  # a model for generation may have been built in it
    def _finish_tensors(self) -> None:
        for master, weight in self._from_masters:
            # A weight that was edited after the last step is newer than its master.
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
        self._from_masters.clear()
        for entry, data in self._buffers:
            if data is not None:
                entry.tensor.copy_(deserialize(data, entry.tensor.device))

    def _changed_conventions(self) -> list[str]:
        return [
            f"{name or 'the layer'} had {argument}={before}, and now has {now[argument]}"
            for name, now in self._index.conventions().items()
            for argument, before in self._catalog.conventions.get(name, {}).items()
            if now.get(argument, before) != before
        ]

    def _plan_weights(self, shapes: dict[str, tuple[int, ...]]) -> None:
        filled = set()
        for entry in self._index.entries:
            if entry.name in shapes and entry.first_name not in filled:
                filled.add(entry.first_name)
                self._plan_weight(entry, self._catalog.stored_name(entry.name))

    def _plan_weight(self, entry: Entry, name: str) -> None:
        """Plan the reads of one tensor. One that is wider than it was stored gets the master."""
        parts = parts_of("model", name, entry.tensor, entry.spec)
        dtype = self._catalog.tensors["model"][name].dtype
        optimizer = self._catalog.optimizer
        master = optimizer["parameters"].get(name, {}).get("master") if optimizer else None
        if master is None or entry.tensor.itemsize <= dtype.itemsize:
            self.reads.add(parts)
            return
        for part in parts:
            weight = torch.empty_like(part.view, dtype=dtype)
            of_master = part._replace(section="optimizer", name=master)
            self.reads.add([part._replace(view=weight), of_master])
            self._from_masters.append((part.view, weight))

    def _plan_generators(self) -> dict[str, torch.Tensor]:
        source = self._index.rank if self._same_layout else 0
        names = {kind: f"{source}:generator.{kind}" for kind in ("cpu", "cuda")}
        return {
            kind: self.reads.add_whole("ranks", name)
            for kind, name in names.items()
            if name in self._catalog.tensors["ranks"]
        }

    def _plan_fp8(self, prefix: str, layer: ProjectingLayer) -> dict[str, torch.Tensor]:
        tensors = self._catalog.tensors
        stored = {}
        for key in STATE_KEYS:
            own = f"{self._index.rank}:{prefix}{key}"
            if self._same_layout and own in tensors["ranks"]:
                stored[key] = self.reads.add_whole("ranks", own)
            elif prefix + key in tensors["model"]:
                stored[key] = self.reads.add_whole("model", prefix + key)
        layer.fp8_meta.check(stored)
        return stored


def find_mismatches(index: ModelIndex, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Why whole tensors of these names and shapes do not fit, as far as this rank can tell."""
    entries = index.entries
    provided = {entry.first_name for entry in entries if entry.name in shapes}  # under any name
    problems = [f"{entry.name} is missing" for entry in entries if entry.first_name not in provided]
    for entry in entries:
        expected = entry.spec.global_shape
        if shapes.get(entry.name, expected) != expected:
            problems.append(f"{entry.name} has shape {shapes[entry.name]}, not {expected}")
    if on_meta := [entry.name for entry in entries if entry.tensor.is_meta]:
        problems.append(f"{on_meta[0]} is on the meta device: call to_empty() first")
    sizes = index.coordinates.sizes
    if sizes["pp"] == sizes["ep"] == 1:  # otherwise the rest may be another rank's
        unknown = shapes.keys() - {entry.name for entry in entries}
        problems += [f"{name} is not in the model" for name in sorted(unknown)]
    return problems


def unexpected_tensors(catalog: Catalog, names: Iterable[str]) -> list[str]:
    """A line for each stored tensor that is not among `names`: those that any rank takes."""
    held = set(map(catalog.stored_name, names))
    extra_states = [name for name in catalog.objects if name.endswith(EXTRA_STATE)]
    stored = [*catalog.weight_shapes(), *extra_states]
    return [f"{name} is not in the model" for name in stored if name not in held]


def summarize(problems: list[str]) -> str:
    """The first few problems in one line, with the count of the others."""
    shown = problems[:_MOST_PROBLEMS]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return "; ".join(shown)
