"""`LocalShards`: the boxes of the state that one rank holds, and the list that it sends of them."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypedDict

import torch

from parallel_state import ShardSpec
from parallel_state._encoding import dtype_name
from parallel_state._validation import ceil_div

from ..._index import Entry, ModelIndex, Optimizers
from ..._ops import Fingerprint, measure, read
from ..objects import Position, extra_state_modules, replicated_buffers
from ..serialization import digest_of, serialize
from .fp8_state import local_fp8_state
from .optimizer import describe_optimizers
from .parts import Part, parts_of
from .random_state import RankRandomState, describe_random, generator_states
from .schema import OptimizerRecord, describe_layout

_SAMPLE_SIDE = 32  # elements along each dimension of a box that go into its fingerprint


class TensorInfo(NamedTuple):
    """The properties of a whole tensor, which must be equal on all ranks that hold a box of it."""

    dtype: str
    shape: list[int]
    scope: str | int | None  # its tie, or else its stage; None for FP8 and random state
    is_parameter: bool


class ShardList(TypedDict):
    """One rank's message to `GlobalShards`. The first six fields are its share of the `Catalog`."""

    layout: dict[str, object]
    aliases: dict[str, str]
    optimizer: OptimizerRecord | None
    random: RankRandomState
    conventions: dict[str, dict[str, int]]
    objects: tuple[Position, dict[str, str]]  # the rank's place, and its digests by name
    sizes: Mapping[str, int]  # of the axes
    tensors: list[tuple[str, str, TensorInfo]]  # each after its section and name
    parts: list[tuple[str, str, tuple[int, ...], tuple[int, ...]]]  # section, name, offsets, sizes
    is_on_cpu: bool
    samples: list[Fingerprint | None]  # of each part; all None if replicas are not compared


class LocalShards:
    """Collects the boxes of the state that this rank holds. It needs no other rank.

    Args:
        stored_names: For each name in the model, the name of its tensor in the catalog.

    Attributes:
        parts: Views of the live tensors.
        objects: The serialized values, by digest.
    """

    def __init__(self, index: ModelIndex, stored_names: dict[str, str]) -> None:
        self._index = index
        self._stored_names = stored_names
        self.parts: list[Part] = []
        self.objects: dict[str, torch.Tensor] = {}
        self._is_only_copy: list[bool] = []  # of each part, as far as this rank knows
        self._tensors: list[tuple[str, str, TensorInfo]] = []
        self._optimizer: OptimizerRecord | None = None
        self._random: RankRandomState = {"seed": 0, "calls": {}, "generators": 0}
        self._digests: dict[str, str] = {}  # of the objects, by name

    def add_model(self, optimizer: Optimizers | None, action: str) -> None:
        """Add each parameter and buffer once, the modules' extra state and the optimiser's."""
        self.add_entries((entry for entry in self._index.entries if not entry.is_alias), action)
        self.add_extra_states()
        if optimizer is not None:
            add = partial(self._add, "optimizer")
            self._optimizer = describe_optimizers(self._index, optimizer, self._stored_names, add)

    def add_entries(self, entries: Iterable[Entry], action: str) -> None:
        """Add parameters and buffers. `action` is the user's call, for error messages."""
        self._index.require_unique_names()
        self._index.require_memory(action)
        for entry in entries:
            self._add("model", self._stored_names[entry.name], entry.tensor, entry.spec, entry)

    def add_extra_states(self) -> None:
        for name, module in extra_state_modules(self._index).items():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                origin = f"get_extra_state() of {type(module).__name__}"
                self.add_object(name, serialize(module.get_extra_state(), origin))

    def add_object(self, name: str, data: torch.Tensor) -> None:
        """Add a serialized value under its digest, so that equal values are stored once."""
        digest = self._digests[name] = digest_of(data)
        if digest not in self.objects:
            self.objects[digest] = data
            self._add("ranks", digest, data)

    def add_own_buffers(self, unequal: list[str]) -> None:
        """Add this rank's values of the `unequal` buffers, beside the one copy in "model"."""
        for entry in replicated_buffers(self._index):
            if entry.name in unequal:
                self.add_object(entry.name, serialize(entry.tensor, entry.name))

    def add_random_state(self) -> None:
        self._random = describe_random(self._index)
        for kind, state in generator_states(self._index).items():
            self._add("ranks", f"{self._index.rank}:generator.{kind}", state)

    def add_fp8_state(self, merged: dict[str, torch.Tensor]) -> None:
        """Add the FP8 state that is `merged` over ranks, and this rank's own where it differs."""
        for name, own in local_fp8_state(self._index).items():
            self._add("model", name, merged[name])
            if not torch.equal(own.cpu(), merged[name]):
                self._add("ranks", f"{self._index.rank}:{name}", own)

    def describe(self, *, with_samples: bool = False) -> ShardList:
        """The list of what has been added. Only the samples need the tensors' elements."""
        return {
            "layout": describe_layout(self._index.context),
            "aliases": {
                name: stored for name, stored in self._stored_names.items() if name != stored
            },
            "optimizer": self._optimizer,
            "random": self._random,
            "conventions": self._index.conventions(),
            "objects": (self._index.coordinates.ranks, self._digests),
            "sizes": self._index.coordinates.sizes,
            "tensors": self._tensors,
            "parts": [(part.section, part.name, *part.box) for part in self.parts],
            "is_on_cpu": self._index.device.type == "cpu",
            "samples": self.samples() if with_samples else [None] * len(self.parts),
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
        info = TensorInfo(
            dtype=dtype_name(tensor.dtype),
            shape=list(tensor.shape if spec is None else spec.global_shape),
            scope=None if entry is None else entry.tie or self._index.coordinates.ranks["pp"],
            is_parameter=section == "model" and entry is not None and entry.is_parameter,
        )
        self._tensors.append((section, name, info))
        parts = parts_of(section, name, tensor, spec)
        self.parts += parts
        # A whole tensor may have a copy on another stage, or in a model of no layout.
        is_shard = spec is not None and spec.local_shape != spec.global_shape
        has_one_stage = self._index.coordinates.sizes["pp"] == 1
        is_only_copy = is_shard and has_one_stage and entry is not None and entry.copies == 1
        self._is_only_copy += [is_only_copy] * len(parts)


def _grid_of(view: torch.Tensor) -> torch.Tensor:
    """A few evenly spaced elements, so that a save's pause does not grow with the tensors."""
    side = _SAMPLE_SIDE if view.dim() > 1 else _SAMPLE_SIDE**2
    return view[tuple(slice(None, None, max(ceil_div(size, side), 1)) for size in view.shape)]
