"""Describing the state and the settings of optimisers for the catalog."""

from collections.abc import Callable, Iterator

import torch
from torch.optim import Optimizer

from parallel_state import ArgumentError, ShardSpec

from ...._index import Entry, ModelIndex, Optimizers, is_plain, parameters_of, settings_of
from ..schema import GroupRecord, OptimizerRecord, ParameterRecord
from .unwrap import StateKey, algorithm_of, not_elementwise, unwrap_optimizers

# Takes a name, a tensor, its spec if it is sharded like its parameter, and that parameter.
AddTensor = Callable[[str, torch.Tensor, ShardSpec | None, Entry], None]


def describe_optimizers(
    index: ModelIndex, optimizers: Optimizers, stored_names: dict[str, str], add: AddTensor
) -> OptimizerRecord:
    """This rank's share of the catalog's "optimizer". Each tensor that it names goes to `add`."""
    groups: list[GroupRecord] = []
    parameters = {}
    for optimizer in unwrap_optimizers(index, optimizers):
        _refuse_hidden_state(optimizer.inner)
        for group, entries in optimizer.groups:
            for entry in entries:
                name = stored_names[entry.name]
                record: ParameterRecord = {"group": len(groups), "state": {}}
                for state_key in optimizer.state_keys_of(entry):
                    _record_state(record, name, state_key, optimizer.inner, add)
                    # Only owners list it: a group's counter stands still on the other ranks.
                    parameters[name] = record
            groups.append({"kind": algorithm_of(optimizer.inner), "settings": settings_of(group)})
    return {"groups": groups, "parameters": parameters}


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


def _record_state(
    record: ParameterRecord, name: str, state_key: StateKey, optimizer: Optimizer, add: AddTensor
) -> None:
    """Enter the state of one key in the `record` of the parameter `name`."""
    entry, tensor, expert = state_key
    if tensor.dtype != entry.tensor.dtype:
        record["master"] = f"{name}::master"
        add(record["master"], *state_key.placed(tensor), entry)
    for key, value in optimizer.state.get(tensor, {}).items():
        is_elementwise = _is_elementwise(state_key, key, value)
        items, tensor_name = record["state"], f"{name}:{key}"
        # A stack's experts are boxes of one elementwise tensor, and all step together.
        if expert is not None and not is_elementwise and key != "step":
            items = record.setdefault("experts", {}).setdefault(str(expert.number), {})
            tensor_name = f"{name}[{expert.number}]:{key}"
        if isinstance(value, torch.Tensor):
            items[key] = {"tensor": tensor_name, "elementwise": is_elementwise}
            view, spec = state_key.placed(value) if is_elementwise else (value, None)
            add(tensor_name, view, spec, entry)
        elif is_plain(value):
            items[key] = {"value": value}
        else:
            raise ArgumentError(
                f"The optimizer's {key!r} for {entry.name} is a {type(value).__name__}, which only "
                "a pickle could store. Keep tensors and numbers there, or save with optimizer=None."
            )


def _is_elementwise(state_key: StateKey, key: str, value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not value.dim():
        return False
    if value.shape != state_key.tensor.shape and state_key.is_sharded:
        raise not_elementwise(state_key.entry, key, tuple(value.shape))
    return value.shape == state_key.tensor.shape


def _refuse_hidden_state(optimizer: Optimizer) -> None:
    """Refuse an optimiser with state that is under none of its parameters."""
    name = type(optimizer).__name__
    trained = set(parameters_of(optimizer))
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
