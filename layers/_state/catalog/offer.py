"""What one rank holds of the state."""

import math
import zlib
from typing import Any, NamedTuple

import torch

from parallel_state import ShardSpec
from parallel_state._runtime import dtype_name

from ..entries import Entry
from ..index import ModelIndex
from ..objects import describe_objects, extra_states, replicated_buffers
from ..optimizers import Optimizers
from ..serialization import digest_of, serialize
from ..whole_tensors import local_fp8_state
from .optimizer import describe_optimizers
from .parts import Part, parts_of
from .random_state import describe_random, generator_states
from .schema import describe_layout

_SAMPLE = 256  # elements of a box that go into its checksum
_VALUES = 8  # of a matrix, which tell a shard from a replica that has drifted
_FAR = 0.25  # of their norm
_TINY = 1e-3  # a norm of values that started at zero, beside which any drift is large


class Kind(NamedTuple):
    """What all ranks that offer a tensor must say of it."""

    dtype: str
    shape: list[int]
    scope: str | int | None  # its tie, or else its stage; None for FP8 and random state
    is_parameter: bool


class Sample(NamedTuple):
    """What stands for a box when its copies are compared."""

    checksum: int
    values: list[float]  # from its diagonal

    def is_far_from(self, other: "Sample") -> bool:
        """By more than replicas drift."""
        size = max(math.hypot(*self.values), math.hypot(*other.values), _TINY)
        return math.dist(self.values, other.values) > _FAR * size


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
            "parts": [(part.section, part.name, *part.box) for part in self.parts],
        }

    def samples(self) -> list[Sample]:
        return [
            Sample(0, []) if is_only_copy else _sample(part)
            for part, is_only_copy in zip(self.parts, self._is_only_copy, strict=True)
        ]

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


def checksum_of(part: Part) -> int:
    """Of the start of its first row."""
    first_row = part.view[(0,) * (part.view.dim() - 1)].reshape(-1)
    start = first_row[:_SAMPLE].cpu().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(start.view(torch.uint8).numpy().data)


def _sample(part: Part) -> Sample:
    view = part.view
    values = []
    is_matrix = view.dim() > 1 and view.is_floating_point() and view.itemsize > 1
    if is_matrix and part.section == "model":  # only parameters are refused for their values
        diagonal = tuple([n * size // _VALUES for n in range(_VALUES)] for size in view.shape)
        values = [float(f"{value:.3g}") for value in view[diagonal].tolist()]
    return Sample(checksum_of(part), values)
