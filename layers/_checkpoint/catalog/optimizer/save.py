"""Describing the state and the settings of optimisers for the catalog."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from parallel_state import ArgumentError, ShardSpec

from ...._index import Entry, ModelIndex, Optimizers, is_plain, settings_of
from ..schema import GroupRecord, OptimizerRecord, ParameterRecord, StateItem
from .unwrap import StateKey, algorithm_of, not_elementwise, unwrap_optimizers


class StateTensor(NamedTuple):
    """A tensor of a parameter's state. It has a `spec` only if it is sharded like the parameter."""

    name: str  # which the experts of a stack share
    entry: Entry
    tensor: torch.Tensor
    spec: ShardSpec | None


def describe_optimizers(
    index: ModelIndex, optimizers: Optimizers, stored_names: dict[str, str]
) -> tuple[OptimizerRecord, list[StateTensor]]:
    """This rank's share of the catalog's "optimizer", and the tensors that it names."""
    groups: list[GroupRecord] = []
    parameters = {}
    tensors: list[StateTensor] = []
    for optimizer in unwrap_optimizers(index, optimizers):
        _refuse_hidden_state(optimizer.inner)
        for group, entries in optimizer.groups:
            for entry in entries:
                record = _ParameterState(stored_names[entry.name], len(groups))
                for state_key in optimizer.state_keys_of(entry):
                    record.add(state_key, optimizer.inner.state.get(state_key.tensor, {}))
                    # Only owners list it: a group's counter stands still on the other ranks.
                    parameters[record.name] = record.fields
                tensors += record.tensors
            groups.append({"kind": algorithm_of(optimizer.inner), "settings": settings_of(group)})
    return {"groups": groups, "parameters": parameters}, tensors


def merge_optimizers(shares: list[OptimizerRecord]) -> OptimizerRecord:
    """Merge all ranks' records into one. Groups with equal settings become one group."""
    groups: list[GroupRecord] = []
    numbers: dict[str, int] = {}  # by a group's text
    parameters: dict[str, ParameterRecord] = {}
    for share in shares:
        texts = [repr(group) for group in share["groups"]]
        for name, found in share["parameters"].items():
            if name not in parameters:
                text = texts[found["group"]]
                if text not in numbers:
                    numbers[text] = len(groups)
                    groups.append(share["groups"][found["group"]])
                parameters[name] = {"group": numbers[text], "state": {}}
            merged = parameters[name]
            merged["state"] = found["state"] | merged["state"]
            if "experts" in found:
                merged["experts"] = found["experts"] | merged.get("experts", {})
            if "master" in found:
                merged["master"] = found["master"]
    return {"groups": groups, "parameters": parameters}


class _ParameterState:
    """This rank's share of one parameter's state: JSON `fields`, and the `tensors` they name."""

    def __init__(self, name: str, group: int) -> None:
        self.name = name
        self.fields: ParameterRecord = {"group": group, "state": {}}
        self.tensors: list[StateTensor] = []

    def add(self, state_key: StateKey, state: dict[str, object]) -> None:
        if state_key.tensor.dtype != state_key.entry.tensor.dtype:
            self.fields["master"] = f"{self.name}::master"
            self._add_elements(self.fields["master"], state_key, state_key.tensor)
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and _is_elementwise(state_key, key, value):
                name = f"{self.name}:{key}"
                self.fields["state"][key] = {"tensor": name, "elementwise": True}
                self._add_elements(name, state_key, value)
            elif state_key.expert is None or key == "step":  # a stack's experts all step together
                self.fields["state"][key] = self._whole(f"{self.name}:{key}", state_key, key, value)
            else:
                number = state_key.expert.number
                own = self.fields.setdefault("experts", {}).setdefault(str(number), {})
                own[key] = self._whole(f"{self.name}[{number}]:{key}", state_key, key, value)

    def _add_elements(self, name: str, state_key: StateKey, tensor: torch.Tensor) -> None:
        self.tensors.append(StateTensor(name, state_key.entry, *state_key.placed(tensor)))

    def _whole(self, name: str, state_key: StateKey, key: str, value: object) -> StateItem:
        if isinstance(value, torch.Tensor):
            self.tensors.append(StateTensor(name, state_key.entry, value, spec=None))
            return {"tensor": name, "elementwise": False}
        if is_plain(value):
            return {"value": value}
        raise ArgumentError(
            f"The optimizer's {key!r} for {state_key.entry.name} is a {type(value).__name__}, "
            "which only a pickle could store. Keep tensors and numbers there, or save with "
            "optimizer=None."
        )


def _is_elementwise(state_key: StateKey, key: str, value: torch.Tensor) -> bool:
    if not value.dim():
        return False
    if value.shape != state_key.tensor.shape and state_key.is_sharded:
        raise not_elementwise(state_key.entry, key, tuple(value.shape))
    return value.shape == state_key.tensor.shape


def _refuse_hidden_state(optimizer: Optimizer) -> None:
    """Refuse an optimiser with state that is under none of its parameters."""
    name = type(optimizer).__name__
    trained = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    for key in optimizer.state:
        if not (key in trained or isinstance(key, torch.nn.Parameter)):
            shown = "a tensor of its own" if isinstance(key, torch.Tensor) else repr(key)
            raise ArgumentError(
                f"{name} keeps {shown} as a key of its state, and the checkpoint would lose that. "
                "Keep state under the parameters or in their groups, or save with optimizer=None."
            )
    for wrapped in _optimizers_within(optimizer):
        own = optimizer.state
        if any(state and own.get(key) is not state for key, state in wrapped.state.items()):
            raise ArgumentError(
                f"{name} keeps state in another optimizer, a {type(wrapped).__name__}, and the "
                "checkpoint would lose it. Pass that one, or save with optimizer=None."
            )


def _optimizers_within(optimizer: Optimizer) -> Iterator[Optimizer]:
    for value in vars(optimizer).values():
        items = list(value.values()) if isinstance(value, dict) else value
        for item in items if isinstance(items, list | tuple) else [items]:
            if isinstance(item, Optimizer):
                yield item
