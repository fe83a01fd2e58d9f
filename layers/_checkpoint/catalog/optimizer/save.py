"""Describing optimisers for the catalog."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from parallel_state import ArgumentError, ShardSpec

from ...._index import Entry, ModelIndex, Optimizers, is_plain, settings_of
from .holders import Holder, keepers_of, kind_of, not_elementwise


class StateTensor(NamedTuple):
    """A tensor of a parameter's state. Its `spec` is None unless it is sharded like that."""

    entry: Entry
    tensor: torch.Tensor
    spec: ShardSpec | None


Tensors = list[tuple[str, StateTensor]]  # with their names, which a stack's experts share


def describe_optimizers(
    index: ModelIndex, optimizers: Optimizers, stored_names: dict[str, str]
) -> tuple[dict[str, Any], Tensors]:
    """This rank's share of the catalog's "optimizer", and the tensors that it names."""
    groups: list[dict[str, Any]] = []
    parameters = {}
    tensors: Tensors = []
    for keeper in keepers_of(index, optimizers):
        _refuse_hidden_state(keeper.inner)
        for group, entries in keeper.groups:
            for entry in entries:
                record = _Record(stored_names[entry.name], len(groups))
                for holder in keeper.holders_of(entry):
                    record.add(holder, keeper.inner.state.get(holder.tensor, {}))
                    # Only from here: a counter in a group stands still on ranks that own none.
                    parameters[record.name] = record.fields
                tensors += record.tensors
            groups.append({"kind": kind_of(keeper.inner), "settings": settings_of(group)})
    return {"groups": groups, "parameters": parameters}, tensors


def merge_optimizers(shares: list[dict[str, Any]]) -> dict[str, Any]:
    """All ranks' shares as one. Groups with equal settings become one group."""
    groups: list[dict[str, Any]] = []
    numbers: dict[str, int] = {}  # by a group's text
    parameters: dict[str, Any] = {}
    for share in shares:
        texts = [repr(group) for group in share["groups"]]
        for name, found in share["parameters"].items():
            if name not in parameters:
                text = texts[found["group"]]
                if text not in numbers:
                    numbers[text] = len(groups)
                    groups.append(share["groups"][found["group"]])
                parameters[name] = {"group": numbers[text]}
            merged = parameters[name]
            for field in found.keys() & {"state", "experts"}:
                merged[field] = found[field] | merged.get(field, {})
            if "master" in found:
                merged["master"] = found["master"]
    return {"groups": groups, "parameters": parameters}


class _Record:
    """What this rank has of one parameter's state: JSON `fields`, and the `tensors` they name."""

    def __init__(self, name: str, group: int) -> None:
        self.name = name
        self.fields: dict[str, Any] = {"group": group, "state": {}}
        self.tensors: Tensors = []

    def add(self, holder: Holder, state: dict[str, Any]) -> None:
        if holder.tensor.dtype != holder.entry.tensor.dtype:
            self.fields["master"] = f"{self.name}::master"
            self._add_elements(self.fields["master"], holder, holder.tensor)
        for key, value in state.items():
            if _is_elementwise(holder, key, value):
                name = f"{self.name}:{key}"
                self.fields["state"][key] = {"tensor": name, "elementwise": True}
                self._add_elements(name, holder, value)
            elif holder.expert is None or key == "step":  # a stack's experts all step together
                self.fields["state"][key] = self._whole(f"{self.name}:{key}", holder, key, value)
            else:
                number = holder.expert.number
                own = self.fields.setdefault("experts", {}).setdefault(str(number), {})
                own[key] = self._whole(f"{self.name}[{number}]:{key}", holder, key, value)

    def _add_elements(self, name: str, holder: Holder, tensor: torch.Tensor) -> None:
        self.tensors.append((name, StateTensor(holder.entry, *holder.placed(tensor))))

    def _whole(self, name: str, holder: Holder, key: str, value: object) -> dict[str, Any]:
        if isinstance(value, torch.Tensor):
            self.tensors.append((name, StateTensor(holder.entry, value, spec=None)))
            return {"tensor": name, "elementwise": False}
        if is_plain(value):
            return {"value": value}
        raise ArgumentError(
            f"The optimizer's {key!r} for {holder.entry.name} is a {type(value).__name__}, which "
            "only a pickle could store. Keep tensors and numbers there, or save with "
            "optimizer=None."
        )


def _is_elementwise(holder: Holder, key: str, value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not value.dim():
        return False
    if value.shape != holder.tensor.shape and holder.is_sharded:
        raise not_elementwise(holder.entry, key, tuple(value.shape))
    return value.shape == holder.tensor.shape


def _refuse_hidden_state(optimizer: Optimizer) -> None:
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
