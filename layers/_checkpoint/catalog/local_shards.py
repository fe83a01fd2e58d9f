"""What one rank holds of the state."""

from typing import Any, NamedTuple

import torch

from parallel_state import ShardSpec
from parallel_state._encoding import dtype_name
from parallel_state._validation import ceil_div

from ..._index import Entry, ModelIndex, Optimizers
from ..._ops import Fingerprint, measure, read
from ..full_state import local_fp8_state
from ..objects import describe_objects, extra_states, replicated_buffers
from ..serialization import digest_of, serialize
from .optimizer import describe_optimizers
from .parts import Part, parts_of
from .random_state import describe_random, generator_states
from .schema import describe_layout

_SAMPLE_SIDE = 32  # elements along each dimension of a box that go into its fingerprint


class Kind(NamedTuple):
    """What all ranks that offer a tensor must say of it."""

    dtype: str
    shape: list[int]
    scope: str | int | None  # its tie, or else its stage; None for FP8 and random state
    is_parameter: bool


class Offer:
    """Making one needs every pipeline stage, and cannot fail. Adding to it needs no other rank.

    Attributes:
        parts: Views of the live tensors.
    """

    def __init__(self, index: ModelIndex) -> None:
        self._index = index
        self._stored_names = index.stored_names()
        self.parts: list[Part] = []
        self._is_only_copy: list[bool] = []  # of each part, as far as this rank knows
        self._tensors: list[tuple[str, str, Kind]] = []  # with their sections and names
        self._optimizer: dict[str, Any] | None = None
        self._random: dict[str, Any] = {"seed": 0, "calls": {}, "generators": 0}
        self._digests: dict[str, str] = {}  # of the objects, by name

    def add_model(self, optimizer: Optimizers | None, action: str) -> None:
        self._index.require_unique_names()
        self._index.require_memory(action)
        for entry in self._index.entries:
            if not entry.is_alias:
                name = self._stored_names[entry.name]
                self._add("model", name, entry.tensor, entry.spec, entry)
        for name, data in extra_states(self._index).items():
            self.add_object(name, data)
        if optimizer is not None:
            self._optimizer, tensors = describe_optimizers(
                self._index, optimizer, self._stored_names
            )
            for name, (entry, tensor, spec) in tensors:
                self._add("optimizer", name, tensor, spec, entry)

    def add_object(self, name: str, data: torch.Tensor) -> None:
        """A serialized value. Equal ones have one name, and so count as copies of one tensor."""
        digest = digest_of(data)
        if digest not in self._digests.values():
            self._add("ranks", digest, data)
        self._digests[name] = digest

    def add_own_buffers(self, unequal: list[str]) -> None:
        """This rank's values of those buffers, beside the one copy that the model has."""
        for entry in replicated_buffers(self._index):
            if entry.name in unequal:
                self.add_object(entry.name, serialize(entry.tensor, entry.name))

    def add_random_state(self) -> None:
        self._random = describe_random(self._index)
        for kind, state in generator_states(self._index).items():
            self._add("ranks", f"{self._index.rank}:generator.{kind}", state)

    def add_fp8_state(self, merged: dict[str, torch.Tensor]) -> None:
        """That which is `merged` over ranks, and this rank's if it differs."""
        for name, own in local_fp8_state(self._index).items():
            self._add("model", name, merged[name])
            if not torch.equal(own.cpu(), merged[name]):
                self._add("ranks", f"{self._index.rank}:{name}", own)

    def describe(self) -> dict[str, Any]:
        """For `Holdings`, which needs the `samples` too. It reads no tensor's elements."""
        return {
            "layout": describe_layout(self._index.context),
            "aliases": {
                name: stored for name, stored in self._stored_names.items() if name != stored
            },
            "optimizer": self._optimizer,
            "random": self._random,
            "conventions": self._index.conventions(),
            "objects": describe_objects(self._index, self._digests),
            "tensors": self._tensors,
            "is_on_cpu": self._index.device.type == "cpu",
            "parts": [(part.section, part.name, *part.box) for part in self.parts],
        }

    def samples(self) -> list[Fingerprint | None]:
        """For each part that may have copies, the fingerprint of a grid of its elements."""
        pairs = list(zip(self.parts, self._is_only_copy, strict=True))
        found = iter(read([measure(_grid_of(part.view)) for part, is_only in pairs if not is_only]))
        return [None if is_only else next(found) for _, is_only in pairs]

    def _add(
        self,
        section: str,
        name: str,
        tensor: torch.Tensor,
        spec: ShardSpec | None = None,
        entry: Entry | None = None,
    ) -> None:
        kind = Kind(
            dtype=dtype_name(tensor.dtype),
            shape=list(tensor.shape if spec is None else spec.global_shape),
            scope=None if entry is None else entry.tie or entry.scope,
            is_parameter=section == "model" and entry is not None and entry.is_parameter,
        )
        self._tensors.append((section, name, kind))
        parts = parts_of(section, name, tensor, spec)
        self.parts += parts
        # A whole tensor may have a copy on another stage, or in a model of no layout.
        is_shard = spec is not None and spec.local_shape != spec.global_shape
        has_one_stage = self._index.coordinates.sizes["pp"] == 1
        is_only_copy = is_shard and has_one_stage and entry is not None and entry.copies == 1
        self._is_only_copy += [is_only_copy] * len(parts)


def _grid_of(view: torch.Tensor) -> torch.Tensor:
    """Few elements, so that a save's pause does not grow with the size of the tensors."""
    side = _SAMPLE_SIDE if view.dim() > 1 else _SAMPLE_SIDE**2
    return view[tuple(slice(None, None, max(ceil_div(size, side), 1)) for size in view.shape)]
