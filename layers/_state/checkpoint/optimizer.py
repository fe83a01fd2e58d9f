"""An optimiser's state and settings, keyed by the parameters' names in the whole model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from parallel_state import ArgumentError, ShardSpec
from parallel_state._sharding import is_dtensor, whole

from ..entries import Entry
from ..index import ModelIndex
from .files import Part, Reader, parts_of
from .manifest import Manifest

# These say how this process runs the update, and not what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_WITHOUT = "or load the weights alone, with optimizer=None"


class StateTensor(NamedTuple):
    """A tensor of a parameter's state. Its `spec` is None unless it is sharded like that."""

    entry: Entry
    tensor: torch.Tensor
    spec: ShardSpec | None


Tensors = dict[str, StateTensor]


def describe_optimizer(
    index: ModelIndex, optimizer: Optimizer, stored_names: dict[str, str]
) -> tuple[dict[str, Any], Tensors]:
    """This rank's share of the manifest's "optimizer", and the tensors that it names."""
    groups: list[dict[str, Any]] = []
    parameters = {}
    tensors: Tensors = {}
    for number, (group, entries) in enumerate(_groups(index, optimizer)):
        groups.append({"kind": _kind(optimizer), "settings": _settings_of(group)})
        for entry in entries:
            name = stored_names[entry.name]
            state = _describe_state(entry, name, optimizer.state.get(entry.tensor, {}), tensors)
            parameters[name] = {"group": number, "state": state}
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
                parameters[name] = {"group": numbers[text], "state": {}}
            parameters[name]["state"] = found["state"] | parameters[name]["state"]
    return {"groups": groups, "parameters": parameters}


class OptimizerLoad:
    """Checks an optimiser against a checkpoint and finds memory for its state.

    Only `finish` changes it.
    """

    def __init__(
        self, index: ModelIndex, optimizer: Optimizer, manifest: Manifest, reader: Reader
    ) -> None:
        if manifest.optimizer is None:
            raise ArgumentError(
                "The checkpoint was saved without an optimizer. Load it with optimizer=None."
            )
        self._optimizer = optimizer
        self._manifest = manifest
        self._saved = manifest.optimizer
        self._settings: list[dict[str, Any]] = []
        self._states: list[tuple[torch.Tensor, dict[str, Any]]] = []
        self._exact: set[int] = set()  # parameters of the dtype that they were saved in
        for group, entries in _groups(index, optimizer):
            found = [self._record(entry) for entry in entries]
            self._settings.append(
                self._settings_for(group, entries, [record["group"] for record in found])
            )
            for entry, record in zip(entries, found, strict=True):
                weight = manifest.tensors["model"][manifest.stored_name(entry.name)]
                if weight.dtype == entry.tensor.dtype:
                    self._exact.add(id(entry.tensor))
                state = {}
                for key, stored in record["state"].items():
                    state[key], parts = self._room_for(entry, key, stored)
                    reader.want(parts)
                self._states.append((entry.tensor, state))

    def finish(self) -> None:
        """Hand over the state, once it has been read."""
        optimizer = self._optimizer
        numbers = iter(range(len(self._states)))
        groups = [
            {**group, **settings, "params": [next(numbers) for _ in group["params"]]}
            for group, settings in zip(optimizer.param_groups, self._settings, strict=True)
        ]
        states = {number: state for number, (_, state) in enumerate(self._states) if state}
        optimizer.load_state_dict({"state": states, "param_groups": groups})
        # Torch has cast all state to its parameter's dtype, which would round float32 moments of
        # bfloat16 weights.
        for parameter, state in self._states:
            is_exact = id(parameter) in self._exact
            for key, value in state.items():
                cast = optimizer.state[parameter][key]
                if isinstance(value, str | list):  # which it takes apart
                    optimizer.state[parameter][key] = value
                elif is_exact and isinstance(value, torch.Tensor) and cast.dtype != value.dtype:
                    optimizer.state[parameter][key] = value.to(cast.device)

    def _record(self, entry: Entry) -> dict[str, Any]:
        record = self._saved["parameters"].get(self._manifest.stored_name(entry.name))
        if record is None:
            raise ArgumentError(
                f"The optimizer trains {entry.name}, but the saved one did not. Add that parameter "
                f"after loading, with add_param_group(), {_WITHOUT}."
            )
        return record

    def _settings_for(
        self, group: dict[str, Any], entries: list[Entry], numbers: list[int]
    ) -> dict[str, Any]:
        if not entries:
            return {}
        saved = self._saved["groups"][numbers[0]]
        if saved["kind"] != (kind := _kind(self._optimizer)):
            raise ArgumentError(
                f"The optimizer is {kind}, but the saved one is {saved['kind']}. Use that, "
                f"{_WITHOUT}."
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

    def _room_for(self, entry: Entry, key: str, stored: dict[str, Any]) -> tuple[Any, list[Part]]:
        if "value" in stored:
            return stored["value"], []
        name = stored["tensor"]
        parameter = entry.tensor
        found = self._manifest.tensors["optimizer"][name]
        if not stored["elementwise"]:
            if found.shape and _is_sharded(entry):
                raise _not_elementwise(entry, key, found.shape)
            room = torch.empty(found.shape, dtype=found.dtype, device="cpu")
            return room, parts_of("optimizer", name, room)
        # Reading into the old state spares a second copy of it.
        room = self._optimizer.state.get(parameter, {}).get(key)
        has_shape = isinstance(room, torch.Tensor) and room.shape == parameter.shape
        if not has_shape or room.dtype != found.dtype:
            room = torch.zeros_like(parameter, dtype=found.dtype)
        return room, parts_of("optimizer", name, room, entry.spec)


def _groups(
    index: ModelIndex, optimizer: Optimizer
) -> Iterator[tuple[dict[str, Any], list[Entry]]]:
    if not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, or None."
        )
    entries = {id(entry.tensor): entry for entry in index.parameters}
    for group in optimizer.param_groups:
        strangers = [parameter for parameter in group["params"] if id(parameter) not in entries]
        if strangers:
            raise ArgumentError(
                f"The optimizer has a parameter of shape {tuple(strangers[0].shape)} that is not "
                "in the model, so its state has no name. Pass every chunk of the model, and make "
                "the optimizer after data_parallel()."
            )
        yield group, [entries[id(parameter)] for parameter in group["params"]]


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: _plain(value) for key, value in group.items() if key not in _LOCAL_SETTINGS}
    return {key: value for key, value in settings.items() if _is_plain(value)}


def _describe_state(
    entry: Entry, stored_name: str, state: dict[str, Any], tensors: Tensors
) -> dict[str, Any]:
    """One parameter's state as JSON. Its tensors are added to `tensors`."""
    described: dict[str, Any] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            name = f"{stored_name}:{key}"
            elementwise = _is_elementwise(entry, key, value)
            tensors[name] = StateTensor(entry, value, entry.spec if elementwise else None)
            described[key] = {"tensor": name, "elementwise": elementwise}
        elif _is_plain(value):
            described[key] = {"value": value}
        else:
            raise ArgumentError(
                f"The optimizer's {key!r} for {entry.name} is a {type(value).__name__}, which only "
                "a pickle could store. Keep tensors and numbers there, or save with optimizer=None."
            )
    return described


def _kind(optimizer: Optimizer) -> str:
    """The algorithm's name, which a subclass of one of torch's optimisers keeps."""
    classes = type(optimizer).__mro__
    known = [
        cls for cls in classes if cls.__module__.startswith("torch.optim.") and cls is not Optimizer
    ]
    return (known or classes)[0].__name__


def _is_sharded(entry: Entry) -> bool:
    return is_dtensor(entry.tensor) or entry.spec.pieces != whole(entry.spec.global_shape).pieces


def _is_elementwise(entry: Entry, key: str, value: torch.Tensor) -> bool:
    if value.dim() and value.shape != entry.tensor.shape and _is_sharded(entry):
        raise _not_elementwise(entry, key, tuple(value.shape))
    return value.dim() > 0 and value.shape == entry.tensor.shape


def _not_elementwise(entry: Entry, key: str, shape: tuple[int, ...]) -> ArgumentError:
    return ArgumentError(
        f"The optimizer's {key!r} for {entry.name} has shape {shape}. It is neither a scalar nor "
        "shaped like the parameter, so it cannot be sharded with it. Use an elementwise optimizer, "
        "or pass optimizer=None."
    )


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_one_number = getattr(value, "shape", None) in ((), (1,))
    return value.item() if is_one_number else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _like(present: Any, value: Any) -> Any:
    """A setting in the form that the optimiser has it in: JSON has no tuples and no tensors."""
    if isinstance(present, torch.Tensor):
        return torch.full_like(present, value)
    if isinstance(present, tuple) and isinstance(value, list) and len(present) == len(value):
        return tuple(map(_like, present, value))
    return value
