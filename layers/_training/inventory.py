"""What a rank holds of a model, under the names that the whole model gives it."""

from __future__ import annotations

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state._collectives import (
    all_gather_json,
    as_bytes,
    collective_device,
    from_json_bytes,
    gather_json,
)
from parallel_state._context import ParallelContext
from parallel_state._current import current, is_lone_process
from parallel_state._dtensor import is_dtensor
from parallel_state._errors import ArgumentError, NotInitializedError
from parallel_state._placement import Placement
from parallel_state._sharding import Piece, ShardSpec, cut, whole

from .._modules.base import Layer
from .._modules.projecting import ProjectingLayer

Model = nn.Module | Iterable[nn.Module]
# Where torch's wrappers keep the real module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass
class Entry:
    """A parameter or a persistent buffer."""

    name: str  # in the whole model
    path: str  # in its chunk's state dict
    tensor: torch.Tensor
    spec: ShardSpec
    module: nn.Module
    is_named: bool  # by `name=`, so that the same name on another stage is the same tensor
    is_alias: bool  # an earlier entry is the same tensor under another name

    @property
    def is_expert(self) -> bool:
        return isinstance(self.module, Layer) and self.module._site.expert_index is not None


class Inventory:
    """The tensors and FP8 layers of a module, a list of pipeline chunks, or their wrappers."""

    def __init__(self, model: Model) -> None:
        self.chunks = chunks_of(model)
        sites = [m._site for chunk in self.chunks for m in chunk.modules() if isinstance(m, Layer)]
        contexts = {site.placement.context for site in sites}
        if len(contexts) > 1:
            raise ArgumentError(
                f"The model's layers were built under {len(contexts)} different contexts. "
                "Build all of them after initialize_model_parallel(), or pass each part on its own."
            )
        self.context: ParallelContext | None = contexts.pop() if contexts else current()
        self.placement = sites[0].placement if sites else Placement()
        self.entries: list[Entry] = []
        self.fp8_layers: list[tuple[str, ProjectingLayer]] = []  # with the prefix of their keys
        # Each chunk's, root first, with their names.
        self.modules: list[list[tuple[str, nn.Module]]] = []
        self._seen: set[int] = set()
        for chunk in self.chunks:
            self._add_chunk(chunk)

    def parameters(self) -> list[Entry]:
        """Each parameter once."""
        return [
            entry
            for entry in self.entries
            if isinstance(entry.tensor, nn.Parameter) and not entry.is_alias
        ]

    @property
    def rank(self) -> int:
        """This process's rank in the layout."""
        return 0 if self.context is None else self.context.rank

    def global_rank(self, rank: int) -> int:
        """What torch and the launcher call that rank of the layout."""
        return rank if self.context is None else self.context._table.members[rank]

    def groups(self) -> list[dist.ProcessGroup]:
        """Groups whose product is all ranks of the context: the stage, then the pipeline.

        None has size 1.
        """
        self.placement.group("tp")  # refuses shards that exist only by the setters
        if (context := self.context) is None:
            return []
        return [
            context.group(name) for name in ("tp_dp_cp", "pp") if len(context._members[name]) > 1
        ]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON `value`, by rank in the layout."""
        gathered = [(self.rank, value)]
        for group in self.groups():
            gathered = [item for part in all_gather_json(gathered, group) for item in part]
        return [value for _, value in sorted(gathered, key=lambda item: item[0])]

    def collect(self, value: Any) -> list[Any] | None:
        """Like `gather`, but only rank 0 pays for the result. The others get None."""
        collected = [(self.rank, value)]
        for group in self.groups():
            parts = gather_json(collected, group)  # the stages' first ranks share a pipeline
            if parts is None:
                return None
            collected = [item for part in parts for item in part]
        return [value for _, value in sorted(collected, key=lambda item: item[0])]

    def announce(self, value: Any) -> Any:
        """Rank 0's JSON `value`, on every rank."""
        text = json.dumps(value).encode() if self.rank == 0 else b""
        length = int(self.reduce(torch.tensor(len(text), device="cpu")))
        return from_json_bytes(self.reduce(as_bytes(text.ljust(length, b"\0"))))

    def reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        """`tensor` reduced over all ranks of the context. May overwrite it."""
        wire = tensor
        for group in self.groups():
            wire = wire if wire.is_cuda else wire.to(collective_device(group))
            dist.all_reduce(wire, op, group)
        return wire.to(tensor.device)

    def ties(self) -> dict[str, list[int]]:
        """The names that several pipeline stages hold, with those stages. Every stage must ask."""
        mine = [entry.name for entry in self.parameters() if entry.is_named]
        stages = defaultdict(list)
        for stage, names in enumerate(all_gather_json(mine, self.placement.group("pp"))):
            for name in dict.fromkeys(names):
                stages[name].append(stage)
        return {name: holders for name, holders in stages.items() if len(holders) > 1}

    def copies(self, entry: Entry, piece: Piece) -> float:
        """How many ranks of this stage hold `piece` of `entry`."""
        sizes, tensor = self.placement.sizes, entry.tensor
        axis = sizes["etp" if entry.is_expert else "tp"]
        copies = (axis if piece.holders is None else len(piece.holders)) * (
            sizes["edp"] if entry.is_expert else sizes["dp"] * sizes["cp"]
        )
        if not is_dtensor(tensor):
            return copies
        placed = zip(tensor.device_mesh.shape, tensor.placements, strict=True)  # type: ignore[attr-defined]
        return copies / math.prod(
            size for size, placement in placed if not placement.is_replicate()
        )

    def require_layout(self, action: str) -> None:
        """Refuse a model without a context among other ranks, which `action` would leave out."""
        now = current()
        if self.context is None and not (
            is_lone_process() if now is None else now.layout.world_size == 1
        ):
            raise NotInitializedError(
                f"{action} got a model that was built before initialization, so it knows none of "
                "the other ranks. Build it after initialize_model_parallel()."
            )

    def require_unique_names(self) -> None:
        """Refuse a model in which one name means two tensors."""
        held: dict[str, Entry] = {}
        for entry in self.entries:
            if (other := held.setdefault(entry.name, entry)).tensor is not entry.tensor:
                raise ArgumentError(
                    f"Two tensors are both called {entry.name!r} in the whole model ({other.path} "
                    f"and {entry.path}). Give each layer its own path as name=."
                )

    def _add_chunk(self, chunk: nn.Module) -> None:
        modules = list(_walk(chunk, ()))
        root = modules[0][1]
        # A layer that is the whole model has the empty path, whatever it is called.
        is_whole = len(self.chunks) == 1 and self.placement.sizes["pp"] == 1
        strip = (
            len(root.name) + 1
            if is_whole and isinstance(root, Layer) and root._site.expert_index is None
            else 0
        )
        self.modules.append([])
        for path, module in modules:
            site = module._site if isinstance(module, Layer) else None
            local = "".join(f"{part}." for part in path)
            if site is not None and site.is_named:
                prefix = f"{site.name}."[strip:]
            elif (
                site is not None
                and site.expert_index is not None
                and (path or self.placement.sizes["ep"] > 1)
            ):
                prefix = _expert_prefix(path, site.expert_index)
            else:
                prefix = local
            self.modules[-1].append((prefix[:-1], module))
            if isinstance(module, ProjectingLayer):
                self.fp8_layers.append((prefix, module))
            buffers = {
                k: v
                for k, v in module._buffers.items()
                if k not in module._non_persistent_buffers_set
            }
            for key, tensor in {**module._parameters, **buffers}.items():
                if tensor is not None:
                    spec = getattr(module, "shard_specs", {}).get(key) or self._foreign_spec(tensor)
                    is_named = site is not None and site.is_named
                    self.entries.append(
                        Entry(
                            prefix + key,
                            local + key,
                            tensor,
                            spec,
                            module,
                            is_named,
                            id(tensor) in self._seen,
                        )
                    )
                    self._seen.add(id(tensor))

    def _foreign_spec(self, tensor: Any) -> ShardSpec:
        """A user's own tensor is replicated, unless it carries Megatron's marks of a shard."""
        ranks, rank = self.placement.sizes["tp"], self.placement.ranks["tp"]
        if self.placement.sizes["ep"] > 1 and not getattr(tensor, "allreduce", True):
            raise ArgumentError(
                "A parameter carries allreduce=False, Megatron's mark of an expert, but not which "
                "expert it is. Build experts from our layers, with expert_index=."
            )
        if ranks == 1 or not getattr(tensor, "tensor_model_parallel", False):
            return whole(tensor.shape)
        dim, parts, shape = (
            tensor.partition_dim,
            getattr(tensor, "partition_stride", 1),
            list(tensor.shape),
        )
        length = shape[dim] // parts
        shape[dim] *= ranks
        return cut(
            shape,
            dim,
            [
                ((part * ranks + rank) * length, length, range(rank, rank + 1))
                for part in range(parts)
            ],
        )


def chunks_of(model: Model) -> list[nn.Module]:
    chunks = (
        list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
    )
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        found = type(chunks[0]).__name__ if chunks else "nothing"
        raise ArgumentError(
            f"The model holds {found}. Pass the module itself, or a list of pipeline chunks."
        )
    return chunks


def at_rest(model: Model) -> Inventory:
    """The inventory of the tensors that last.

    After a forward pass alone, FSDP2 shows temporary whole ones.
    """
    chunks = chunks_of(model)
    # Slow to import, and without it nothing is sharded.
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in (module for chunk in chunks for module in chunk.modules()):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
    return Inventory(chunks)


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """Where the parameter's gradient accumulates."""
    if parameter.grad is None or getattr(parameter, "_fills_main_grad", False):
        return getattr(parameter, "main_grad", parameter.grad)
    return parameter.grad  # a bias or a norm may have been given a `main_grad` that nothing fills


def _walk(module: nn.Module, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """Every module with its path, as if no wrappers were there."""
    inner = (
        "module"
        if isinstance(module, DistributedDataParallel)
        else next((k for k in _WRAPPED if k in module._modules), None)
    )
    if inner is None:
        yield path, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(child, path if key == inner else (*path, key))


def _expert_prefix(path: tuple[str, ...], index: int) -> str:
    """The path with the expert's place in a local list replaced by its global index."""
    numbers = [at for at, part in enumerate(path) if part.isdigit()]
    at = numbers[-1] if numbers else len(path)
    return "".join(f"{part}." for part in (*path[:at], str(index), *path[at + 1 :]))
