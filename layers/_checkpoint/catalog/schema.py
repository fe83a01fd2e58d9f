"""All that is known of a whole model's state but its tensors' elements.

A checkpoint's manifest holds these fields, so they are part of its format.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from parallel_state import Layout, ParallelContext
from parallel_state._encoding import dtype_name, dtype_named
from parallel_state._sharding import Box

from ..objects import Record

SECTIONS = ("model", "optimizer", "ranks")


class StoredBox(NamedTuple):
    """A part of a tensor that lies in one place."""

    place: int  # in a list of files, or of sets of ranks
    offsets: list[int]
    sizes: list[int]

    @property
    def box(self) -> Box:
        return Box(tuple(self.offsets), tuple(self.sizes))


@dataclass
class Stored:
    """A whole tensor. Its boxes do not overlap, and cover it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    boxes: list[StoredBox] = field(default_factory=list)


@dataclass
class Catalog:
    layout: dict[str, Any]
    tensors: dict[str, dict[str, Stored]]  # by section and name
    aliases: dict[str, str]  # a tied weight's other names
    optimizer: dict[str, Any] | None
    random: dict[str, Any]
    conventions: dict[str, dict[str, Any]]  # by layer: the arguments that say what its values mean
    objects: dict[str, Record]  # each digest in them is the name of a tensor in "ranks"

    def stored_name(self, name: str) -> str:
        """The name under which that tensor of the model has its boxes."""
        return self.aliases.get(name, name)

    def to_json(self) -> dict[str, Any]:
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
        """Raises one of Python's own errors for fields that are not sound."""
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


def describe_layout(context: ParallelContext | None) -> dict[str, Any]:
    layout = Layout(1) if context is None else context.layout
    return {
        key: getattr(layout, key)
        for key in ("world_size", "tp", "pp", "cp", "ep", "etp", "vpp", "order")
    }


def _check_optimizer(optimizer: dict[str, Any], tensors: dict[str, Stored]) -> None:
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


def _stored(name: str, found: dict[str, Any]) -> Stored:
    shape = tuple(found["shape"])
    boxes = [StoredBox(*fields) for fields in found["boxes"]]
    are_inside = all(_lies_in(box, shape) for box in boxes)
    if not are_inside or sum(math.prod(box.sizes) for box in boxes) != math.prod(shape):
        raise ValueError(f"the boxes of {name} do not make up its shape")
    return Stored(dtype_named(found["dtype"]), shape, boxes)


def _lies_in(box: StoredBox, shape: tuple[int, ...]) -> bool:
    spans = zip(box.offsets, box.sizes, shape, strict=True)
    return all(0 <= offset < offset + size <= end for offset, size, end in spans)


def _require(found: dict[str, Any], **kinds: type) -> None:
    for key, kind in kinds.items():
        if not isinstance(found[key], kind):
            raise TypeError(f"{key} is no {kind.__name__}")
