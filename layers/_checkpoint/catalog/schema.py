"""`Catalog`: the description of a whole model's state, without its tensors' elements.

A checkpoint's manifest holds these fields, so they are part of its format.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import torch

from fp8._delayed import STATE_KEYS
from parallel_state import Layout, ParallelContext
from parallel_state._encoding import dtype_name, dtype_named
from parallel_state._sharding import Box

from ..objects import ObjectRecord

SECTIONS = ("model", "optimizer", "ranks")


class StoredBox(NamedTuple):
    """A box of a whole tensor, with the file or the ranks that hold it."""

    place: int  # in a list of files, or of sets of ranks
    offsets: list[int]
    sizes: list[int]

    @property
    def box(self) -> Box:
        return Box(tuple(self.offsets), tuple(self.sizes))


@dataclass
class StoredTensor:
    """The description of a whole tensor. Its boxes do not overlap, and cover it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    boxes: list[StoredBox] = field(default_factory=list)


class StateItem(TypedDict, total=False):
    """One item of a parameter's optimiser state: a plain `value`, or the name of a `tensor`."""

    value: object
    tensor: str
    elementwise: bool  # whether that tensor is sharded like the parameter


class ParameterRecord(TypedDict, total=False):
    """A parameter's optimiser state. Only `master` and `experts` may be absent."""

    group: int
    state: dict[str, StateItem]
    master: str  # the name of a 16-bit parameter's fp32 copy
    experts: dict[str, dict[str, StateItem]]  # further state of each in a stack, by its number


class GroupRecord(TypedDict):
    kind: str  # the optimiser's class
    settings: dict[str, object]


class OptimizerRecord(TypedDict):
    groups: list[GroupRecord]
    parameters: dict[str, ParameterRecord]


class RandomRecord(TypedDict):
    seed: int
    calls: dict[str, int]  # of our dropout, by layer
    generators_alike: bool  # whether torch's generators were equal on all ranks


@dataclass
class Catalog:
    """The description of a whole state: each tensor's boxes, and all that is not a tensor."""

    layout: dict[str, object]
    tensors: dict[str, dict[str, StoredTensor]]  # by section and name
    aliases: dict[str, str]  # a tied weight's other names
    optimizer: OptimizerRecord | None
    random: RandomRecord
    conventions: dict[str, dict[str, int]]  # by layer: the arguments that give values a meaning
    objects: dict[str, ObjectRecord]  # each digest in them is the name of a tensor in "ranks"

    def stored_name(self, name: str) -> str:
        """The name under which the model's tensor `name` has its boxes."""
        return self.aliases.get(name, name)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole shapes of the parameters and buffers, by name. FP8 state is left out."""
        stored = self.tensors["model"]
        return {name: one.shape for name, one in stored.items() if not name.endswith(STATE_KEYS)}

    def to_json(self) -> dict[str, object]:
        tensors = {
            section: {
                name: {"dtype": dtype_name(one.dtype), "shape": one.shape, "boxes": one.boxes}
                for name, one in named.items()
            }
            for section, named in self.tensors.items()
        }
        return {**vars(self), "tensors": tensors}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Catalog:
        """The inverse of `to_json`. Damaged fields raise one of Python's own errors."""
        tensors = {
            section: {name: _stored(name, one) for name, one in fields["tensors"][section].items()}
            for section in SECTIONS
        }
        aliases = dict(fields["aliases"])
        if lost := set(aliases.values()) - tensors["model"].keys():
            raise KeyError(lost.pop())
        if fields["optimizer"] is not None:
            _check_optimizer(fields["optimizer"], tensors["optimizer"])
        _require(fields["random"], seed=int, calls=dict, generators_alike=bool)
        objects = dict(fields.get("objects", {}))
        for record in objects.values():
            _require(record, axes=dict, values=dict)
            if lost := set(record["values"].values()) - tensors["ranks"].keys():
                raise KeyError(lost.pop())
        return cls(
            layout=dict(fields["layout"]),
            tensors=tensors,
            aliases=aliases,
            optimizer=fields["optimizer"],
            random=fields["random"],
            conventions=dict(fields.get("conventions", {})),
            objects=objects,
        )


def describe_layout(context: ParallelContext | None) -> dict[str, object]:
    layout = Layout(1) if context is None else context.layout
    return {
        key: getattr(layout, key)
        for key in ("world_size", "tp", "pp", "cp", "ep", "etp", "vpp", "order")
    }


def _check_optimizer(optimizer: OptimizerRecord, tensors: dict[str, StoredTensor]) -> None:
    for parameter in optimizer["parameters"].values():
        _require(optimizer["groups"][parameter["group"]], kind=str, settings=dict)
        names = [parameter["master"]] if "master" in parameter else []
        for state in (parameter["state"], *parameter.get("experts", {}).values()):
            for stored in state.values():
                if "value" not in stored:
                    _require(stored, tensor=str, elementwise=bool)
                    names.append(stored["tensor"])
        if lost := set(names) - tensors.keys():
            raise KeyError(lost.pop())


def _stored(name: str, found: dict[str, Any]) -> StoredTensor:
    shape = tuple(found["shape"])
    boxes = [StoredBox(*fields) for fields in found["boxes"]]
    are_inside = all(_lies_in(box, shape) for box in boxes)
    if not are_inside or sum(math.prod(box.sizes) for box in boxes) != math.prod(shape):
        raise ValueError(f"the boxes of {name} do not make up its shape")
    return StoredTensor(dtype_named(found["dtype"]), shape, boxes)


def _lies_in(box: StoredBox, shape: tuple[int, ...]) -> bool:
    spans = zip(box.offsets, box.sizes, shape, strict=True)
    return all(0 <= offset < offset + size <= end for offset, size, end in spans)


def _require(found: Mapping[str, object], **kinds: type) -> None:
    for key, kind in kinds.items():
        if not isinstance(found[key], kind):
            raise TypeError(f"{key} is no {kind.__name__}")
