"""`ModelIndex`, the one index of a model, which clipping, sums, checkpoints and `verify` read.

Each use walks the model for a fingerprint of its modules, tensors and declarations, and reads names
and shards anew only if that has changed. Clipping exchanges the names of the stages' ties only in
its first call. After that it sends a digest of them inside its all-reduce, so that all stages
notice a change on any.
"""

from __future__ import annotations

import hashlib
import json
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from parallel_state import ArgumentError, LayoutWarning, NotInitializedError, current
from parallel_state._groups import Coordinates, is_lone_process, peers_of
from parallel_state._peers import Peers, collective_device
from parallel_state._sharding import shard_count

from .._modules import Layer, ProjectingLayer, declarations_of
from .entries import Entry, WalkedChunk, fingerprint, module_names, prefix_of, read_entries, walk

Model = nn.Module | Iterable[nn.Module]


class Tie(NamedTuple):
    """A tensor that several pipeline ranks hold."""

    stages: list[int]
    name: str  # on the first of those stages
    is_ambiguous: bool  # one stage has two tensors with this tie


class _CachedIndex:
    """The part of an index that is cached between calls. It keeps none of the model alive."""

    def __init__(
        self, chunks: list[WalkedChunk], coordinates: Coordinates, facts: list[object]
    ) -> None:
        contexts = {one.context for one in _coordinates_in(chunks)}
        if len(contexts) > 1:
            raise ArgumentError(
                f"The model's layers were built under {len(contexts)} different contexts. "
                "Build all of them after initialize_model_parallel(), or pass each part on its own."
            )
        self.facts = facts
        self.names = module_names(chunks, coordinates)
        self.entries = read_entries(chunks, self.names, coordinates)
        self.parameters = [e for e in self.entries if e.is_parameter and not e.is_alias]
        self.ties: dict[str, Tie] = {}
        self.ties_digest = math.nan  # of all stages' ties; NaN equals nothing, until they are known
        self.has_checked_sharing = False


_cached_by_first_chunk: weakref.WeakKeyDictionary[nn.Module, _CachedIndex] = (
    weakref.WeakKeyDictionary()
)


class ModelIndex:
    """What this rank holds of a module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.

    Attributes:
        entries: Every parameter and persistent buffer, under each name that it has.
        parameters: Each parameter once.
    """

    def __init__(self, model: Model) -> None:
        self.chunks = _chunks_of(model)
        self._walked = [walk(chunk) for chunk in self.chunks]
        self.coordinates = next(_coordinates_in(self._walked), None) or Coordinates()
        self.context = self.coordinates.context

        place = self.context, self.coordinates.sizes, self.coordinates.ranks
        facts = [place, *fingerprint(self._walked)]
        cached = _cached_by_first_chunk.get(self.chunks[0])
        if cached is None or cached.facts != facts:
            cached = _CachedIndex(self._walked, self.coordinates, facts)
            _cached_by_first_chunk[self.chunks[0]] = cached
        self._cached = cached
        self.entries = cached.entries
        self.parameters = cached.parameters

    @property
    def rank(self) -> int:
        """This process's rank in the layout."""
        return 0 if self.context is None else self.context.rank

    @property
    def stages(self) -> Peers:
        """The ranks of this rank's pipeline."""
        return Peers.of(self.coordinates.group("pp"))

    @property
    def device(self) -> torch.device:
        """Where this rank's chunks compute."""
        if self.entries:
            return self.entries[0].tensor.device
        group = self.coordinates.group("pp")
        return torch.get_default_device() if group is None else collective_device(group)

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold other parts of the model, FSDP2 aside."""
        axes = {"pp"}.union(*(entry.spec.split_axes for entry in self.parameters))
        return any(self.coordinates.sizes[axis] > 1 for axis in axes)

    def peers(self, role: str | None = None) -> Peers:
        """All ranks of the model's context, or those of this rank's group `role`."""
        return peers_of(self.context, role)

    def whole_model_peers(self, role: str | None = None) -> Peers:
        """`peers`, for a call that needs every shard. It refuses a model with shards elsewhere."""
        self.coordinates.group("tp")  # refuses shards that exist only by the setters
        if self.context is None or self.context.layout.world_size == 1:
            self._refuse_shards_of_other_ranks()
        return self.peers(role)

    def loading_peers(self) -> Peers:
        """The ranks that load the model. With an offline context or none, a rank loads alone."""
        if self.context is None or self.context.is_offline:
            return Peers()
        return self.peers() if self.context.layout.world_size == 1 else self.whole_model_peers()

    def modules_of(self, chunk: int) -> list[tuple[str, nn.Module]]:
        """The modules of one chunk, root first, with their names in the whole model."""
        pairs = zip(self._cached.names[chunk], self._walked[chunk], strict=True)
        return [(name, module) for name, (_, module) in pairs]

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return [pair for chunk in range(len(self.chunks)) for pair in self.modules_of(chunk)]

    def fp8_layers(self) -> list[tuple[str, ProjectingLayer]]:
        """The layers that can run in FP8, each with the prefix of its keys."""
        return [
            (prefix_of(name), module)
            for name, module in self.named_modules()
            if isinstance(module, ProjectingLayer)
        ]

    def conventions(self) -> dict[str, dict[str, int]]:
        """By layer, the arguments that give its tensors another meaning at the same shapes."""
        layers = [(name, one) for name, one in self.named_modules() if isinstance(one, Layer)]
        return {name: found for name, layer in layers if (found := layer._conventions())}

    def ties(self) -> dict[str, Tie]:
        """The ties that span pipeline ranks. Every stage must ask, as they exchange names."""
        cached = self._cached
        if (stages := self.stages).size > 1:
            mine = [(entry.tie, entry.name) for entry in self.parameters if entry.tie is not None]
            by_stage = stages.all_gather(mine)
            cached.ties = _ties_across(by_stage)
            cached.ties_digest = _digest(by_stage)
        return cached.ties

    def sum_over_stages(self, term_given: Callable[[dict[str, Tie]], torch.Tensor]) -> torch.Tensor:
        """The sum of a float64 scalar that each stage computes from the `ties`.

        It takes one all-reduce: each stage uses the ties that it last learned, and sends their
        digest along. Only if those differ are names exchanged, and the terms computed again.
        """
        stages = self.stages
        cached = self._cached
        term = term_given(cached.ties)
        if stages.size == 1:
            return term
        mine = torch.stack([term, torch.full_like(term, cached.ties_digest)])
        total, sum_of_digests = stages.all_reduce(mine)
        # A stage with a new index has sent NaN, which fails this test on every stage.
        if sum_of_digests.item() == stages.size * cached.ties_digest:
            return total
        return stages.all_reduce(term_given(self.ties()))

    def stored_names(self) -> dict[str, str]:
        """For each name here, the one under which its tensor is stored. Every stage must ask."""
        names = {entry.name: entry.first_name for entry in self.entries}
        if self.context is None or self.context.layout.pp == 1:
            return names
        ties = self.ties()
        for entry in self.entries:
            if entry.tie in ties and not ties[entry.tie].is_ambiguous:
                names[entry.name] = ties[entry.tie].name
        return names

    def require_layout(self, action: str) -> None:
        """Refuse a model without a context among other ranks, which `action` would leave out."""
        now = current()
        is_alone = is_lone_process() if now is None else now.layout.world_size == 1
        if self.context is None and not is_alone:
            raise NotInitializedError(
                f"{action} got a model that was built before initialization, so it knows none of "
                "the other ranks. Build it after initialize_model_parallel()."
            )

    def require_memory(self, action: str) -> None:
        """Refuse a model that is still on the meta device."""
        for entry in self.entries:
            if entry.tensor.is_meta:
                raise ArgumentError(
                    f"{entry.name} is on the meta device, so it has no values. Call to_empty() "
                    f"before {action}."
                )

    def require_unique_names(self) -> None:
        """Refuse a model in which one name means two tensors."""
        for first, second in different_tensors(self.entries, key=lambda entry: entry.name):
            raise ArgumentError(
                f"Two tensors are both called {first.name!r} in the whole model ({first.path} and "
                f"{second.path}). Give each layer its own path as name=."
            )

    def warn_of_unshared_ties(self, stacklevel: int = 4) -> None:
        """Warn, once for a model, of two tensors that would be one if they were on two stages."""
        if self._cached.has_checked_sharing:
            return
        self._cached.has_checked_sharing = True
        for first, second in different_tensors(self.parameters, key=lambda entry: entry.tie):
            warnings.warn(
                f"{first.path} and {second.path} have the same name or tie, {first.tie!r}. On "
                "two pipeline ranks they would be one tensor, but here they are two, and train "
                "apart. Assign one Parameter to both, or give them different names.",
                LayoutWarning,
                stacklevel=stacklevel,
            )
            return

    def _refuse_shards_of_other_ranks(self) -> None:
        layers = (module for _, module in self.named_modules() if isinstance(module, Layer))
        if self.context is None and any(one._config.coordinates.has_own_group for one in layers):
            raise NotInitializedError(
                "The model is split over a tp_group or cp_group, but has no layout that knows its "
                "other ranks. Call initialize_model_parallel() before you build it."
            )
        for entry in self.parameters:
            if shard_count(entry.tensor) > 1:
                raise NotInitializedError(
                    f"{entry.name} is sharded over {shard_count(entry.tensor)} ranks, but the "
                    "model has no layout that knows them. Call initialize_model_parallel() before "
                    "you build it, and shard it with data_parallel(fsdp=True)."
                )


def as_chunks(model: Model) -> list[Any]:
    """The model's chunks, unchecked, as a list, which unlike an iterator can be read again."""
    is_list = isinstance(model, Iterable) and not isinstance(model, nn.Module)
    return list(model) if is_list else [model]  # type: ignore[arg-type]


def _chunks_of(model: Model) -> list[nn.Module]:
    chunks = as_chunks(model)
    non_modules = [type(chunk).__name__ for chunk in chunks if not isinstance(chunk, nn.Module)]
    if non_modules or not chunks:
        found = non_modules[0] if non_modules else "nothing"
        raise ArgumentError(
            f"The model holds {found}. Pass the module itself, or a list of pipeline chunks."
        )
    return chunks


def _coordinates_in(chunks: list[WalkedChunk]) -> Iterator[Coordinates]:
    for chunk in chunks:
        for _, module in chunk:
            if isinstance(module, Layer):
                yield module._config.coordinates
            for declaration in declarations_of(module).values():
                yield declaration.coordinates


def _ties_across(by_stage: list[list[tuple[str, str]]]) -> dict[str, Tie]:
    """The ties that several stages hold, from each stage's (tie, name) pairs."""
    holders: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for stage, pairs in enumerate(by_stage):
        for tie, name in pairs:
            holders[tie].append((stage, name))
    ties = {}
    for tie, found in holders.items():
        stages = sorted({stage for stage, _ in found})
        if len(stages) > 1:
            _, first_name = found[0]
            ties[tie] = Tie(stages, first_name, is_ambiguous=len(found) > len(stages))
    return ties


def _digest(value: object) -> float:
    """A hash of JSON, short enough that float64 sums thousands of them exactly."""
    short_hash = hashlib.blake2b(json.dumps(value).encode(), digest_size=5)
    return float(int(short_hash.hexdigest(), 16))


def different_tensors(
    entries: list[Entry], key: Callable[[Entry], str | None]
) -> Iterator[tuple[Entry, Entry]]:
    """Pairs of entries that have the same `key` but are not the same tensor."""
    firsts: dict[str, Entry] = {}
    for entry in entries:
        if (label := key(entry)) is not None:
            first = firsts.setdefault(label, entry)
            if first.tensor is not entry.tensor:
                yield first, entry
