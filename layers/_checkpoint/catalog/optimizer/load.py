"""`OptimizerLoader`: gives optimisers the state and the settings that a catalog lists."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from parallel_state import ArgumentError

from ...._index import Entry, ModelIndex, OptimizerOfMasters, Optimizers, parameters_of
from ...._modules import mark_state_of
from ..parts import ReadPlan, parts_of
from ..schema import Catalog, ParameterRecord, StateItem
from .unwrap import StateKey, UnwrappedOptimizer, algorithm_of, not_elementwise, unwrap_optimizers

_WITHOUT = "or load the weights alone, with optimizer=None"


class OptimizerLoader:
    """Checks optimisers against a catalog, and adds the reads of their state to `reads`.

    The optimisers do not change until those reads are carried out and `finish` is called.
    """

    def __init__(
        self, index: ModelIndex, optimizers: Optimizers, catalog: Catalog, reads: ReadPlan
    ) -> None:
        if catalog.optimizer is None:
            raise ArgumentError(
                "The checkpoint was saved without an optimizer. Load it with optimizer=None."
            )
        self._catalog = catalog
        self._saved = catalog.optimizer
        self._reads = reads
        self._settings: dict[UnwrappedOptimizer, list[dict[str, object]]] = {}  # of each group
        self._states: dict[torch.Tensor, dict[str, object]] = {}
        self._exact: set[torch.Tensor] = set()  # the keys whose dtype is the one that was saved
        for optimizer in unwrap_optimizers(index, optimizers):
            self._settings[optimizer] = [
                self._settings_for(optimizer, *one) for one in optimizer.groups
            ]
            for entry in optimizer.entries:
                for state_key in optimizer.state_keys_of(entry):
                    self._plan_state(state_key, optimizer.inner.state.get(state_key.tensor, {}))

    def finish(self) -> None:
        """Give the optimisers their state and settings, once the state has been read."""
        for optimizer, settings in self._settings.items():
            self._load_state_dict(optimizer.inner, settings)
            has_masters = isinstance(optimizer.outer, OptimizerOfMasters)
            mark_state_of(optimizer.inner, is_of_one_rank=has_masters)
            for group, saved in zip(optimizer.outer.param_groups, settings, strict=True):
                group.update(saved)

    def _load_state_dict(
        self, optimizer: torch.optim.Optimizer, settings: list[dict[str, object]]
    ) -> None:
        tensors = parameters_of(optimizer)
        numbers = itertools.count()
        groups = [
            {**group, **saved, "params": [next(numbers) for _ in group["params"]]}
            for group, saved in zip(optimizer.param_groups, settings, strict=True)
        ]
        states = {n: state for n, tensor in enumerate(tensors) if (state := self._states[tensor])}
        with _casting_state():
            optimizer.load_state_dict({"state": states, "param_groups": groups})
        # Torch has cast all state to its parameter's dtype, which would round float32 moments of
        # bfloat16 weights.
        for tensor in tensors:
            is_exact = tensor in self._exact
            for key, value in self._states[tensor].items():
                cast = optimizer.state[tensor][key]
                if isinstance(value, str | list | dict):  # which torch takes apart
                    optimizer.state[tensor][key] = value
                elif is_exact and isinstance(value, torch.Tensor) and cast.dtype != value.dtype:
                    optimizer.state[tensor][key] = value.to(cast.device)

    def _record(self, entry: Entry) -> ParameterRecord:
        record = self._saved["parameters"].get(self._catalog.stored_name(entry.name))
        if record is None:
            raise ArgumentError(
                f"The optimizer trains {entry.name}, but the saved one did not. Add that parameter "
                f"after loading, with add_param_group(), {_WITHOUT}."
            )
        return record

    def _settings_for(
        self, optimizer: UnwrappedOptimizer, group: dict[str, object], entries: list[Entry]
    ) -> dict[str, object]:
        numbers = [self._record(entry)["group"] for entry in entries]
        if not entries:
            return {}
        saved = self._saved["groups"][numbers[0]]
        if saved["kind"] not in (algorithm_of(optimizer.inner), algorithm_of(optimizer.outer)):
            raise ArgumentError(
                f"The optimizer is {algorithm_of(optimizer.inner)}, but the saved one is "
                f"{saved['kind']}. Use that, {_WITHOUT}."
            )
        for entry, number in zip(entries, numbers, strict=True):
            if number != numbers[0]:
                first = saved["settings"]
                other = self._saved["groups"][number]["settings"]
                differing = ", ".join(
                    key for key in first | other if first.get(key) != other.get(key)
                )
                raise ArgumentError(
                    f"{entries[0].name} and {entry.name} are in one parameter group, but were "
                    f"saved with different {differing}. Group the parameters as they were, "
                    f"{_WITHOUT}."
                )
        return {key: _like(group.get(key), value) for key, value in saved["settings"].items()}

    def _plan_state(self, state_key: StateKey, present: dict[str, object]) -> None:
        record = self._record(state_key.entry)
        section, name = "model", self._catalog.stored_name(state_key.entry.name)
        if "master" in record:
            section, name = "optimizer", record["master"]
        if state_key.is_master:
            self._reads.add(parts_of(section, name, *state_key.placed(state_key.tensor)))
        if self._catalog.tensors[section][name].dtype == state_key.tensor.dtype:
            self._exact.add(state_key.tensor)

        state = self._states[state_key.tensor] = {}
        for key, stored in self._state_of(state_key, record).items():
            if "value" in stored:
                state[key] = stored["value"]
            elif stored["elementwise"]:
                state[key] = self._plan_elements(state_key, stored["tensor"], present.get(key))
            else:
                shape = self._catalog.tensors["optimizer"][stored["tensor"]].shape
                if shape and state_key.is_sharded:
                    raise not_elementwise(state_key.entry, key, shape)
                state[key] = self._reads.add_whole("optimizer", stored["tensor"])

    def _state_of(self, state_key: StateKey, record: ParameterRecord) -> dict[str, StateItem]:
        """The saved state of one key, which is a whole stack of experts, or one expert in it."""
        name = state_key.entry.name
        if state_key.expert is None:
            if "experts" in record:
                raise ArgumentError(
                    f"Each expert in {name} was saved with its own state. Use "
                    f"WholeTensorOptimizer, {_WITHOUT}."
                )
            return record["state"]
        for key, stored in record["state"].items():
            is_whole = "tensor" in stored and not stored["elementwise"]
            if is_whole and self._catalog.tensors["optimizer"][stored["tensor"]].shape:
                raise ArgumentError(
                    f"The saved {key!r} for {name} is of all its experts, but WholeTensorOptimizer "
                    f"steps each alone. Use the optimizer that was saved, {_WITHOUT}."
                )
        return record["state"] | record.get("experts", {}).get(str(state_key.expert.number), {})

    def _plan_elements(self, state_key: StateKey, name: str, present: object) -> torch.Tensor:
        """Plan the read of elementwise state. If `present` fits, it is reused to spare memory."""
        dtype = self._catalog.tensors["optimizer"][name].dtype
        shape = state_key.tensor.shape
        if isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (shape, dtype):
            buffer = present
        else:
            buffer = torch.zeros_like(state_key.tensor, dtype=dtype)
        self._reads.add(parts_of("optimizer", name, *state_key.placed(buffer)))
        return buffer


def _casting_state() -> AbstractContextManager[None]:
    """Ask torch to cast state to its parameter's dtype. Unasked, newer releases warn of it."""
    preserve = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return nullcontext() if preserve is None else preserve(False)


def _like(present: object, value: Any) -> object:
    """A setting in the form that the optimiser has it in: JSON has no tuples and no tensors."""
    if isinstance(present, torch.Tensor):
        return torch.full_like(present, value)
    if isinstance(present, tuple) and isinstance(value, list) and len(present) == len(value):
        return tuple(map(_like, present, value))
    if isinstance(present, dict) and isinstance(value, dict):
        return {key: _like(present.get(key), item) for key, item in value.items()}
    return value
