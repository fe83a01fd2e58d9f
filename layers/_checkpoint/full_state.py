"""A model's state as whole tensors."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel_state import ArgumentError
from parallel_state._encoding import dtype_name, dtype_named
from parallel_state._groups import agreeing_after_audit
from parallel_state._sharding import Box, localize, plan_transfers

from .._index import Model, ModelIndex
from .._modules import EXTRA_STATE, drop_extra_state, note_loaded, pop_fp8_state
from .objects import (
    choose_value,
    describe_objects,
    extra_state_modules,
    extra_states,
    merge_objects,
)
from .serialization import deserialize, digest_of

_MOST_PROBLEMS = 8


class _Kind(NamedTuple):
    """What all ranks that hold a tensor must say of it."""

    shape: list[int]
    dtype: str
    scope: str | int


@torch.no_grad()
def full_state_dict(model: Model) -> dict[str, Any]:
    """The state of the whole model, unsharded and unpadded, on every rank's CPU.

    Every rank calls this. The keys are the same under any layout. As in torch's `state_dict`,
    what a module's `get_extra_state` returns is under `_extra_state`, unless it is None.

    Example:
        state = layers.full_state_dict(model)
        if torch.distributed.get_rank() == 0:
            safetensors.torch.save_file(state, "model.safetensors")

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
    """
    index = ModelIndex(model)
    index.whole_model_peers()
    with agreeing_after_audit(index.context, "full_state_dict()"):
        index.require_unique_names()
        extra = extra_states(index)
    return _gather_whole(index) | gather_fp8_state(index) | _gather_extra_state(index, extra)


@torch.no_grad()
def load_full_state_dict(model: Model, state: Mapping[str, Any]) -> None:
    """Give this rank its shards of the whole model's state. It needs no other rank.

    Everything is checked before anything is changed.

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        state: Whole tensors, under the names that `full_state_dict` gives. An `_extra_state` goes
            to its module's `set_extra_state`. If there is none, as for Transformer Engine's, it is
            skipped.
    """
    index = ModelIndex(model)
    index.require_unique_names()
    state = dict(state)
    modules = extra_state_modules(index)
    extra = [(module, state.pop(name)) for name, module in modules.items() if name in state]
    sizes = index.coordinates.sizes
    if sizes["pp"] > 1 or sizes["ep"] > 1:  # all but Transformer Engine's may be another rank's
        ours = {prefix + EXTRA_STATE for prefix, _ in index.fp8_layers()}
        state = {k: v for k, v in state.items() if k in ours or not k.endswith(EXTRA_STATE)}
    drop_extra_state(state, prefix="", wanted=())
    fp8_states = [(layer, pop_fp8_state(state, prefix)) for prefix, layer in index.fp8_layers()]
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    if problems := misfits(index, shapes):
        raise ArgumentError(
            f"The state does not fit the model: {some_of(problems)}. "
            "Pass whole tensors under the names that full_state_dict() gives."
        )
    for layer, stored in fp8_states:
        layer.fp8_meta.check(stored)

    for entry in index.entries:
        if entry.name in state:
            note_loaded(entry.module)
            held, spec = localize(entry.tensor, entry.spec)
            for piece in spec.pieces:
                held[piece.in_local].copy_(state[entry.name][piece.in_whole])
    for layer, stored in fp8_states:
        layer.fp8_meta.load(stored, layer._device)
    for module, value in extra:
        module.set_extra_state(copy.deepcopy(value))  # or two models would share it


def local_fp8_state(index: ModelIndex) -> dict[str, torch.Tensor]:
    """This rank's live FP8 state, under its names in the whole model."""
    return {
        prefix + key: tensor
        for prefix, layer in index.fp8_layers()
        for key, tensor in layer.fp8_meta.tensors().items()
    }


def gather_fp8_state(index: ModelIndex) -> dict[str, torch.Tensor]:
    """All layers' FP8 state.

    Of ranks' values, the largest amax and smallest scale suit them all. A scale of 1 is that of a
    rank where the layer has not run, and counts only if no rank has another.
    """
    ranks = index.whole_model_peers()
    mine = local_fp8_state(index)
    shapes = ranks.run(
        lambda: {key: tensor.shape for key, tensor in mine.items()},
        lambda offers: {key: shape for theirs in offers for key, shape in theirs.items()},
    )
    if not shapes:
        return {}

    # Scales are negated, so that one MAX reduction serves both.
    signs = {key: -1 if key.endswith(".scale") else 1 for key in shapes}
    parts = []
    for key, shape in shapes.items():
        if key in mine:
            part = mine[key].cpu().flatten() * signs[key]
            parts.append(part.masked_fill(part == -1, -torch.inf))
        else:
            size = (math.prod(shape),)
            parts.append(torch.full(size, -torch.inf, dtype=torch.float32, device="cpu"))
    largest = ranks.all_reduce(torch.cat(parts), dist.ReduceOp.MAX)
    merged = largest.masked_fill(largest == -torch.inf, -1).split(list(map(len, parts)))
    return {
        key: part.view(shapes[key]) * signs[key] for key, part in zip(shapes, merged, strict=True)
    }


def misfits(index: ModelIndex, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Why whole tensors of these names and shapes do not fit, as far as this rank can tell."""
    entries = index.entries
    provided = {entry.first_name for entry in entries if entry.name in shapes}  # under any name
    problems = [f"{entry.name} is missing" for entry in entries if entry.first_name not in provided]
    for entry in entries:
        expected = entry.spec.global_shape
        if shapes.get(entry.name, expected) != expected:
            problems.append(f"{entry.name} has shape {shapes[entry.name]}, not {expected}")
    if on_meta := [entry.name for entry in entries if entry.tensor.is_meta]:
        problems.append(f"{on_meta[0]} is on the meta device: call to_empty() first")
    sizes = index.coordinates.sizes
    if sizes["pp"] == sizes["ep"] == 1:  # otherwise the rest may be another rank's
        unknown = shapes.keys() - {entry.name for entry in entries}
        problems += [f"{name} is not in the model" for name in sorted(unknown)]
    return problems


def some_of(problems: list[str]) -> str:
    """As many problems as a reader will want."""
    shown = problems[:_MOST_PROBLEMS]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return "; ".join(shown)


def _gather_extra_state(index: ModelIndex, mine: dict[str, torch.Tensor]) -> dict[str, Any]:
    ranks = index.whole_model_peers()
    digests = {name: digest_of(data) for name, data in mine.items()}
    lengths = {name: len(data) for name, data in mine.items()}
    shares = ranks.all_gather({**describe_objects(index, digests), "lengths": lengths})
    sizes = dict.fromkeys(index.coordinates.sizes, 1)
    state = {}
    for name, record in merge_objects(shares).items():
        digest, warning = choose_value(name, record, dict.fromkeys(sizes, 0), sizes)
        if warning:
            warnings.warn(warning, stacklevel=4)
        sender = next(rank for rank, share in enumerate(shares) if name in share["lengths"])
        zeros = torch.zeros(shares[sender]["lengths"][name], dtype=torch.uint8, device="cpu")
        data = ranks.all_reduce(mine[name].clone() if sender == ranks.rank else zeros)
        if digests.get(name) == digest:  # in a dry run, the sender may not exist
            data = mine[name]
        if (value := deserialize(data, torch.device("cpu"))) is not None:
            state[name] = value
    return state


def _gather_whole(index: ModelIndex) -> dict[str, torch.Tensor]:
    ranks = index.whole_model_peers()
    shards = {}
    offers = {}
    for entry in index.entries:
        held, spec = localize(entry.tensor, entry.spec)
        shards[entry.name] = [held[piece.in_local] for piece in spec.pieces]
        kind = _Kind(list(spec.global_shape), dtype_name(held.dtype), entry.scope)
        offers[entry.name] = kind, [piece.box for piece in spec.pieces]

    kinds: dict[str, _Kind] = {}
    boxes: dict[str, list[Box]] = defaultdict(list)
    holders: dict[str, list[tuple[int, int]]] = defaultdict(list)  # each box's rank and piece
    for rank, theirs in enumerate(ranks.all_gather(offers)):
        for name, (fields, pieces) in theirs.items():
            if kinds.setdefault(name, _Kind(*fields)) != _Kind(*fields):
                raise ArgumentError(
                    f"Ranks use the name {name!r} for different tensors. Give each layer its path "
                    "in the whole model as name=, and keep other modules under paths that no other "
                    "stage uses."
                )
            boxes[name] += [Box(tuple(offsets), tuple(sizes)) for offsets, sizes in pieces]
            holders[name] += [(rank, piece) for piece in range(len(pieces))]

    state = {}
    for name, kind in kinds.items():
        full = torch.zeros(kind.shape, dtype=dtype_named(kind.dtype), device="cpu")
        for transfer in plan_transfers(boxes[name], [Box.covering(kind.shape)]):
            sender, piece = holders[name][transfer.source]
            if sender == ranks.rank:
                full[transfer.in_target.slices].copy_(shards[name][piece])
        # One rank sends each byte and the rest send zero, so the sum is exact for any dtype.
        summed = ranks.all_reduce(full.view(-1).view(torch.uint8))
        state[name] = summed.view(full.dtype).view(kind.shape)
    return state
