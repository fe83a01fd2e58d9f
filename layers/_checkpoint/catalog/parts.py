"""The boxes of whole tensors that lie in this rank's memory, and the copies that fill them."""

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
    """The boxes of a whole tensor that this rank's `tensor` holds. With no `spec`, it is whole."""
    held, spec = localize(tensor, spec)
    pieces = (piece for piece in spec.pieces if math.prod(piece.sizes))
    return [Part(section, name, piece.box, piece.local_box.of(held)) for piece in pieces]


class ReadItem(NamedTuple):
    """One copy: the elements `in_stored` of a stored box go into `target`."""

    section: str
    name: str
    stored: StoredBox
    in_stored: Box
    target: torch.Tensor


class ReadPlan:
    """The copies that fill some parts from a catalog's boxes.

    Attributes:
        by_place: The copies, by the `StoredBox.place` that they read from.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.by_place: dict[int, list[ReadItem]] = defaultdict(list)

    def add(self, parts: Iterable[Part]) -> None:
        for section, name, box, view in parts:
            if 0 in view.stride() and view.numel() > 1 and not view.is_contiguous():
                raise ArgumentError(
                    f"{name} is an expanded tensor, which cannot be written. Clone it first."
                )
            boxes = self._catalog.tensors[section][name].boxes
            for transfer in plan_transfers([stored.box for stored in boxes], [box]):
                stored = boxes[transfer.source]
                read = ReadItem(
                    section, name, stored, transfer.in_source, transfer.in_target.of(view)
                )
                self.by_place[stored.place].append(read)

    def add_whole(self, section: str, name: str) -> torch.Tensor:
        """Plan the read of a whole tensor, and return the new CPU memory that it will fill."""
        stored = self._catalog.tensors[section][name]
        buffer = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.add(parts_of(section, name, buffer))
        return buffer
