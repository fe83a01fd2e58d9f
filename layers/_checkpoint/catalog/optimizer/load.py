"""Giving optimisers the state and the settings of a catalog."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from parallel_state import ArgumentError

from ...._index import Entry, ModelIndex, OptimizerOfMasters, Optimizers
from ...._modules import mark_state_of
from ..parts import Reads, parts_of
from ..schema import Catalog
from .holders import Holder, Keeper, keepers_of, kind_of, not_elementwise

_WITHOUT = "or load the weights alone, with optimizer=None"


class OptimizerLoad:
    """Checks optimisers against a catalog and finds memory for their state.

    Only the `reads` and `finish` change them.
    """

    def __init__(
        self, index: ModelIndex, optimizers: Optimizers, catalog: Catalog, reads: Reads
    ) -> None:
        if catalog.optimizer is None:
            raise ArgumentError(
                "The checkpoint was saved without an optimizer. Load it with optimizer=None."
            )
        self._catalog = catalog
        self._saved = catalog.optimizer
        self._reads = reads
        self._settings: dict[Keeper, list[dict[str, Any]]] = {}  # of each group
        self._states: dict[torch.Tensor, dict[str, Any]] = {}
        self._exact: set[torch.Tensor] = set()  # of the dtype that their state was computed for
        for keeper in keepers_of(index, optimizers):
            self._settings[keeper] = [self._settings_for(keeper, *one) for one in keeper.groups]
            for entry in (entry for _, entries in keeper.groups for entry in entries):
                for holder in keeper.holders_of(entry):
                    self._want_state(holder, keeper.inner.state.get(holder.tensor, {}))

    def finish(self) -> None:
        """Hand over the state, once it has been read."""
        for keeper, settings in self._settings.items():
            self._hand_over(keeper.inner, settings)
            mark_state_of(keeper.inner, is_of_one_rank=isinstance(keeper.outer, OptimizerOfMasters))
            for group, saved in zip(keeper.outer.param_groups, settings, strict=True):
                group.update(saved)

    def _hand_over(self, optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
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
                if isinstance(value, str | list | dict):  # which it takes apart
                    optimizer.state[tensor][key] = value
                elif is_exact and isinstance(value, torch.Tensor) and cast.dtype != value.dtype:
                    optimizer.state[tensor][key] = value.to(cast.device)

    def _record(self, entry: Entry) -> dict[str, Any]:
        record = self._saved["parameters"].get(self._catalog.stored_name(entry.name))
        if record is None:
            raise ArgumentError(
                f"The optimizer trains {entry.name}, but the saved one did not. Add that parameter "
                f"after loading, with add_param_group(), {_WITHOUT}."
            )
        return record

    def _settings_for(
        self, keeper: Keeper, group: dict[str, Any], entries: list[Entry]
    ) -> dict[str, Any]:
        numbers = [self._record(entry)["group"] for entry in entries]
        if not entries:
            return {}
        saved = self._saved["groups"][numbers[0]]
        if saved["kind"] not in (kind_of(keeper.inner), kind_of(keeper.outer)):
            raise ArgumentError(
                f"The optimizer is {kind_of(keeper.inner)}, but the saved one is {saved['kind']}. "
                f"Use that, {_WITHOUT}."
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

    def _want_state(self, holder: Holder, present: dict[str, Any]) -> None:
        record = self._record(holder.entry)
        section, name = "model", self._catalog.stored_name(holder.entry.name)
        if "master" in record:
            section, name = "optimizer", record["master"]
        if holder.is_master:
            self._reads.want(parts_of(section, name, *holder.placed(holder.tensor)))
        if self._catalog.tensors[section][name].dtype == holder.tensor.dtype:
            self._exact.add(holder.tensor)

        state = self._states[holder.tensor] = {}
        for key, stored in self._state_of(holder, record).items():
            if "value" in stored:
                state[key] = stored["value"]
            elif stored["elementwise"]:
                state[key] = self._want_elements(holder, stored["tensor"], present.get(key))
            else:
                state[key] = self._want_whole(holder, key, stored["tensor"])

    def _state_of(self, holder: Holder, record: dict[str, Any]) -> dict[str, Any]:
        """An optimiser takes a stack of experts for one tensor, or each expert for one."""
        name = holder.entry.name
        if holder.expert is None:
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
        return record["state"] | record.get("experts", {}).get(str(holder.expert.number), {})

    def _want_elements(self, holder: Holder, name: str, present: Any) -> torch.Tensor:
        """Reading into the `present` state spares a second copy of it."""
        dtype = self._catalog.tensors["optimizer"][name].dtype
        has_shape = isinstance(present, torch.Tensor) and present.shape == holder.tensor.shape
        fits = has_shape and present.dtype == dtype
        room = present if fits else torch.zeros_like(holder.tensor, dtype=dtype)
        self._reads.want(parts_of("optimizer", name, *holder.placed(room)))
        return room

    def _want_whole(self, holder: Holder, key: str, name: str) -> torch.Tensor:
        found = self._catalog.tensors["optimizer"][name]
        if found.shape and holder.is_sharded:
            raise not_elementwise(holder.entry, key, found.shape)
        return self._reads.want_whole("optimizer", name)


def _casting_state() -> AbstractContextManager[None]:
    """Ask torch to cast state to its parameter's dtype. Unasked, newer releases warn of it."""
    preserve = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return nullcontext() if preserve is None else preserve(False)


def _like(present: Any, value: Any) -> Any:
    """A setting in the form that the optimiser has it in: JSON has no tuples and no tensors."""
    if isinstance(present, torch.Tensor):
        return torch.full_like(present, value)
    if isinstance(present, tuple) and isinstance(value, list) and len(present) == len(value):
        return tuple(map(_like, present, value))
    if isinstance(present, dict) and isinstance(value, dict):
        return {key: _like(present.get(key), item) for key, item in value.items()}
    return value
