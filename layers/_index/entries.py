"""Reading a model: each tensor under its name in the whole model, with its shard and its tie."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from parallel_state import ArgumentError, ShardSpec, _torch_private
from parallel_state._groups import Coordinates
from parallel_state._sharding import count_copies, has_padding, is_whole, whole

from .._modules import (
    Declaration,
    Layer,
    PartialSum,
    declarations_of,
    equal_share_spec,
    has_tied_buffers,
    shard_specs_of,
)

_Path = tuple[str, ...]
WalkedChunk = list[tuple[_Path, nn.Module]]  # a chunk's modules with their paths, root first

_SUM_ONE_TERM = (
    "Leave partial_grad out, and where a term is partial, use the weight as "
    "copy_to_tensor_model_parallel_region(weight)."
)


@dataclass(frozen=True)
class Entry:
    """A parameter or a persistent buffer. It keeps neither the tensor nor its module alive.

    Attributes:
        name: Its name in the whole model.
        first_name: The name of the first entry that is the same tensor.
        path: Its key in its chunk's state dict.
        chunk: Which of this rank's chunks has it.
        tie: Entries of two stages with equal ties are the same tensor. It is a declared `tie`, or
            else a name that the user gave. None for a tensor that is known only by its path.
        is_named: The user gave `name`, so it means this tensor on every stage.
        has_init: This module has declared an `init` for it.
        is_alias: An earlier entry is the same tensor.
        copies: How many ranks of the stage hold its only piece. None if it has other pieces, or
            padding.
        partial_sums: The sums of its gradient over ranks, from all modules that hold it. Empty
            unless the whole gradient is partial.
    """

    name: str
    first_name: str
    path: str
    chunk: int
    spec: ShardSpec
    tie: str | None
    is_named: bool
    is_parameter: bool
    has_init: bool
    is_alias: bool
    copies: int | None
    partial_sums: tuple[PartialSum, ...]
    key: str  # the module's attribute that holds it
    owner: Callable[[], Any]  # a weak reference to the module

    @property
    def name_in_stage(self) -> str:
        """`name` with the chunk's number, since two chunks of a rank may have one `name`."""
        return f"{self.chunk}:{self.name}"

    @property
    def module(self) -> nn.Module:
        return self.owner()

    @property
    def tensor(self) -> torch.Tensor:
        """The tensor that the module holds now, which FSDP2 may have replaced."""
        return _torch_private.tensors_of(self.owner())[self.key]


class _Use(NamedTuple):
    """One place where a model holds a tensor."""

    chunk: int
    module: nn.Module
    key: str
    tensor: torch.Tensor
    path: str
    name: str
    is_named: bool  # by the user
    spec: ShardSpec | None
    declaration: Declaration | None


def walk(chunk: nn.Module) -> WalkedChunk:
    """Every module of `chunk` with its path, as if no wrappers were there.

    FSDP2's units are resharded, since after a forward pass alone they still show whole tensors.
    """
    found: WalkedChunk = []
    wrappers: list[nn.Module] = []
    _visit(chunk, (), found, wrappers)
    for unit in _torch_private.fsdp_units([*wrappers, *(module for _, module in found)]):
        unit.reshard()
    return found


def fingerprint(chunks: list[WalkedChunk]) -> list[object]:
    """All that `read_entries` depends on, without keeping a module or a tensor alive.

    Every step pays for it, so it only collects what is there.
    """
    facts: list[object] = []
    numbers: dict[int, int] = {}  # a shared tensor has the same number wherever it is used
    for chunk in chunks:
        for path, module in chunk:
            specs = vars(module).get("shard_specs", ())
            facts += path, weakref.ref(module)
            for declaration in declarations_of(module).values():
                facts.append(declaration.identity)
            for key, tensor in _torch_private.tensors_of(module).items():
                number = numbers.setdefault(id(tensor), len(numbers))
                facts += key, number
                if tensor is None:
                    facts.append(None)
                elif key in specs:
                    facts.append(specs[key])
                else:
                    facts += tensor.shape, _megatron_marks(tensor) if vars(tensor) else None
    return facts


def module_names(chunks: list[WalkedChunk], coordinates: Coordinates) -> list[list[str]]:
    """Each module's name in the whole model, by chunk."""
    # A layer that is the whole model has the empty path, whatever it is called.
    _, root = chunks[0][0]
    is_whole = len(chunks) == 1 and coordinates.sizes["pp"] == 1
    skipped = ""
    if is_whole and isinstance(root, Layer) and root._config.expert_index is None:
        skipped = f"{root.name}."
    return [
        [_module_name(path, module, skipped, coordinates) for path, module in chunk]
        for chunk in chunks
    ]


def read_entries(
    chunks: list[WalkedChunk], names: list[list[str]], coordinates: Coordinates
) -> list[Entry]:
    """An entry for every use of a tensor, in order. Uses of one tensor share a shard and a tie."""
    uses = list(_uses(chunks, names))
    by_tensor: dict[int, list[_Use]] = defaultdict(list)
    for use in uses:
        by_tensor[id(use.tensor)].append(use)
    return [_entry(use, by_tensor[id(use.tensor)], coordinates) for use in uses]


def prefix_of(name: str) -> str:
    """What the names of a module's tensors begin with."""
    return f"{name}." if name else ""


def _visit(module: nn.Module, path: _Path, found: WalkedChunk, wrappers: list[nn.Module]) -> None:
    children = _torch_private.children_of(module)
    wrapped = _torch_private.wrapped_key(module) if children else None
    if wrapped is None:
        found.append((path, module))
    else:
        wrappers.append(module)
    for key, child in children.items():
        if child is not None:
            _visit(child, path if key == wrapped else (*path, key), found, wrappers)


def _module_name(path: _Path, module: nn.Module, skipped: str, coordinates: Coordinates) -> str:
    if not isinstance(module, Layer):
        return ".".join(path)
    config = module._config
    if config.is_named:
        return f"{config.name}.".removeprefix(skipped)[:-1]
    if config.expert_index is not None and (path or coordinates.sizes["ep"] > 1):
        return _expert_path(path, config.expert_index)
    return ".".join(path)


def _expert_path(path: _Path, expert_index: int) -> str:
    """The name of an unnamed layer with `expert_index=`. Nothing else is named by this rule.

    The last number in its path is its place in this rank's list, and the index replaces that.
    """
    numbers = [place for place, part in enumerate(path) if part.isdigit()]
    place = numbers[-1] if numbers else len(path)
    return ".".join([*path[:place], str(expert_index), *path[place + 1 :]])


def _uses(chunks: list[WalkedChunk], names: list[list[str]]) -> Iterator[_Use]:
    for number, (chunk, chunk_names) in enumerate(zip(chunks, names, strict=True)):
        for (path, module), module_name in zip(chunk, chunk_names, strict=True):
            _refuse_reparametrized(path, module)
            is_named_layer = isinstance(module, Layer) and module._config.is_named
            for key, tensor in _torch_private.tensors_of(module).items():
                if tensor is None:
                    continue
                declaration = declarations_of(module).get(key)
                global_name = None if declaration is None else declaration.global_name
                whole_key = key if declaration is None else declaration.key or key
                is_tied_buffer = has_tied_buffers(module) and not isinstance(tensor, nn.Parameter)
                yield _Use(
                    chunk=number,
                    module=module,
                    key=key,
                    tensor=tensor,
                    path=".".join([*path, key]),
                    name=global_name or prefix_of(module_name) + whole_key,
                    is_named=is_named_layer or global_name is not None or is_tied_buffer,
                    spec=shard_specs_of(module).get(key),
                    declaration=declaration,
                )


def _refuse_reparametrized(path: _Path, module: nn.Module) -> None:
    """Refuse a declared shard that is now computed, whose inputs would pass for replicas."""
    for key, declaration in declarations_of(module).items():
        spec = shard_specs_of(module)[key]
        is_replica = not (spec.split_axes or spec.partial_grad)
        if declaration.is_of_layer or is_replica or key in _torch_private.parameters_of(module):
            continue
        if key in dir(module):
            raise ArgumentError(
                f"{'.'.join([*path, key])} was declared, but is now computed from other "
                "parameters. Register the parametrization first, and then declare those."
            )


def _entry(use: _Use, uses: list[_Use], coordinates: Coordinates) -> Entry:
    """The entry of one of the `uses` of a tensor."""
    _require_one_declaration(uses)
    spec = _spec_of(uses, coordinates)
    ties = [other.declaration.tie for other in uses if other.declaration is not None]
    ties += [other.name for other in uses if other.is_named]
    copies = None
    if len(spec.pieces) == 1 and not has_padding(spec):
        copies = count_copies(spec, spec.pieces[0], coordinates.sizes)
    return Entry(
        name=use.name,
        first_name=uses[0].name,
        path=use.path,
        chunk=use.chunk,
        spec=spec,
        tie=next(filter(None, ties), None),
        is_named=use.is_named,
        is_parameter=isinstance(use.tensor, nn.Parameter),
        has_init=use.declaration is not None and use.declaration.has_init,
        is_alias=use is not uses[0],
        copies=copies,
        partial_sums=_partial_sums(uses),
        key=use.key,
        owner=weakref.ref(use.module),
    )


def _partial_sums(uses: list[_Use]) -> tuple[PartialSum, ...]:
    sums = [use.declaration.partial_sum for use in uses if use.declaration is not None]
    if None in sums:  # one layer's term is complete already
        return ()
    return tuple(filter(None, sums))


def _require_one_declaration(uses: list[_Use]) -> None:
    """Refuse a shared tensor that `declare` describes in two ways."""
    declared = [(use, use.declaration) for use in uses if use.declaration is not None]
    for (first, one), (second, other) in itertools.pairwise(declared):
        fix = "Declare both alike, or do not share it."
        if one.tie and other.tie and one.tie != other.tie:
            difference = f"as tie={one.tie!r} and tie={other.tie!r}"
        elif one.is_of_layer and other.is_of_layer:
            continue
        elif (one.partial_sum is None) != (other.partial_sum is None):
            difference = "with partial_grad=True in only one"
            fix = _SUM_ONE_TERM
        elif first.spec != second.spec:
            difference = "with different shards"
        elif one.partial_sum is not None and one.is_of_layer != other.is_of_layer:
            difference = "each with a sum of its partial gradient, which would count it twice"
            fix = _SUM_ONE_TERM
        else:
            continue
        raise ArgumentError(
            f"{first.path} and {second.path} are one tensor, but are declared {difference}. {fix}"
        )


def _spec_of(uses: list[_Use], coordinates: Coordinates) -> ShardSpec:
    spec = next((use.spec for use in uses if use.spec is not None), None)
    if spec is None:
        return _spec_by_megatron_marks(uses[0].tensor, coordinates)
    if not spec.split_axes and not is_whole(spec):  # a `ShardSpec.box` does not say among whom
        return replace(spec, split_axes=("tp",))
    return spec


def _megatron_marks(tensor: torch.Tensor) -> tuple[bool, int | None, int]:
    """From Megatron's attributes: is it an expert's, any split dimension, and its stride."""
    of_expert = not getattr(tensor, "allreduce", True)
    if not getattr(tensor, "tensor_model_parallel", False):
        return of_expert, None, 1
    return of_expert, getattr(tensor, "partition_dim", -1), getattr(tensor, "partition_stride", 1)


def _spec_by_megatron_marks(tensor: torch.Tensor, coordinates: Coordinates) -> ShardSpec:
    """The shard of an undeclared tensor: a replica, unless Megatron's marks say otherwise."""
    of_expert, split_dim, parts = _megatron_marks(tensor)
    if of_expert and coordinates.sizes["ep"] > 1:
        raise ArgumentError(
            "A parameter carries allreduce=False, Megatron's mark of an expert, but not which "
            "expert it is. Build experts from our layers, with expert_index=, or declare a stack "
            "of them with expert_dim=."
        )
    if split_dim is None or coordinates.sizes["tp"] == 1:
        return whole(tensor.shape)
    return equal_share_spec(tensor.shape, coordinates, split_dim % tensor.dim(), parts)
