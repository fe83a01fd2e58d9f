"""The boxes of whole tensors that lie in this rank's memory, and those that would fill them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from parallel_state import ArgumentError, ShardSpec
from parallel_state._sharding import Box, localize, plan_transfers

from .schema import Catalog, StoredBox


class Part(NamedTuple):
    """A box of a whole tensor, as a view of this rank's memory."""

    section: str
    name: str
    box: Box
    view: torch.Tensor


def parts_of(
    section: str, name: str, tensor: torch.Tensor, spec: ShardSpec | None = None
) -> list[Part]:
    """What this rank holds of a whole tensor. With no `spec`, all of it."""
    held, spec = localize(tensor, spec)
    pieces = (piece for piece in spec.pieces if math.prod(piece.sizes))
    return [Part(section, name, piece.box, piece.local_box.of(held)) for piece in pieces]


class Read(NamedTuple):
    """One copy out of a stored box."""

    section: str
    name: str
    stored: StoredBox
    in_stored: Box
    target: torch.Tensor


class Reads:
    """The copies that fill some parts from a catalog's boxes.

    Attributes:
        by_place: Only the places that have something wanted.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.by_place: dict[int, list[Read]] = defaultdict(list)

    def want(self, parts: Iterable[Part]) -> None:
        for section, name, box, view in parts:
            if 0 in view.stride() and view.numel() > 1 and not view.is_contiguous():
                raise ArgumentError(
                    f"{name} is an expanded tensor, which cannot be written. Clone it first."
                )
            boxes = self._catalog.tensors[section][name].boxes
            for transfer in plan_transfers([stored.box for stored in boxes], [box]):
                stored = boxes[transfer.source]
                read = Read(section, name, stored, transfer.in_source, transfer.in_target.of(view))
                self.by_place[stored.place].append(read)

    def want_whole(self, section: str, name: str) -> torch.Tensor:
        """New memory on the CPU, which the copies will fill."""
        stored = self._catalog.tensors[section][name]
        room = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.want(parts_of(section, name, room))
        return room
