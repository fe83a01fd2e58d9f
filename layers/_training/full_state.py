"""A model's state as whole tensors."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from fp8._state import STATE_KEYS
from parallel_state._dtensor import localize
from parallel_state._errors import ArgumentError

from .._modules.base import drop_extra_state
from .inventory import Entry, Inventory, Model, at_rest

_MOST_PROBLEMS = 8


@torch.no_grad()
def full_state_dict(model: Model) -> dict[str, torch.Tensor]:
    """The state of the whole model, unsharded and unpadded, on every rank's CPU.

    Every rank calls this.
    """
    inventory = at_rest(model)
    inventory.require_unique_names()
    state = gather_whole(
        inventory, {entry.name: (entry, entry.tensor) for entry in inventory.entries}
    )
    return state | gather_fp8_state(inventory)


def gather_whole(
    inventory: Inventory, tensors: Mapping[str, tuple[Entry, torch.Tensor]]
) -> dict[str, torch.Tensor]:
    """Join tensors that are sharded like their entries, such as parameters or their gradients."""
    held = {name: localize(tensor, entry.spec) for name, (entry, tensor) in tensors.items()}
    stage = inventory.placement.ranks["pp"]
    offers = {
        name: [
            spec.global_shape,
            str(part.dtype),
            -1 if tensors[name][0].is_named else stage,
            [p.offsets for p in spec.pieces],
        ]
        for name, (part, spec) in held.items()
    }
    kinds: dict[str, list[Any]] = {}
    senders: dict[tuple[str, tuple[int, ...]], int] = {}
    for rank, theirs in enumerate(inventory.gather(offers)):
        for name, (*kind, pieces) in theirs.items():
            if kinds.setdefault(name, kind) != kind:
                raise ArgumentError(
                    f"Ranks use the name {name!r} for different tensors. Give each layer its path "
                    "in the whole model as name=, and keep other modules under paths that no other "
                    "stage uses."
                )
            for offsets in pieces:
                senders.setdefault((name, tuple(offsets)), rank)

    state = {}
    for name, (shape, dtype, _) in kinds.items():
        full = torch.zeros(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
        for piece in held[name][1].pieces if name in held else ():
            if senders[name, piece.offsets] == inventory.rank:
                full[piece.in_whole].copy_(held[name][0][piece.in_local])
        # One rank sends each byte and the rest send zero, so the sum is exact for any dtype.
        state[name] = inventory.reduce(full.view(-1).view(torch.uint8)).view(full.dtype).view(shape)
    return state


def local_fp8_state(inventory: Inventory) -> dict[str, torch.Tensor]:
    """This rank's live FP8 state, under its names in the whole model."""
    return {
        prefix + key: value
        for prefix, layer in inventory.fp8_layers
        for key, value in layer.fp8_meta.tensors().items()
    }


def gather_fp8_state(inventory: Inventory) -> dict[str, torch.Tensor]:
    """All layers' FP8 state.

    Where ranks differ, the largest amax and the smallest scale, which suit all shards.
    """
    mine = local_fp8_state(inventory)
    offers = inventory.collect({key: tensor.shape for key, tensor in mine.items()}) or []
    shapes = inventory.announce({key: shape for theirs in offers for key, shape in theirs.items()})
    if not shapes:
        return {}
    signs = {key: -1 if key.endswith(".scale") else 1 for key in shapes}
    parts = [
        mine[key].cpu() * signs[key]
        if key in mine
        else torch.full(shape, -torch.inf, dtype=torch.float32, device="cpu")
        for key, shape in shapes.items()
    ]
    merged = inventory.reduce(torch.cat([part.flatten() for part in parts]), dist.ReduceOp.MAX)
    return {
        key: part.view(shapes[key]) * signs[key]
        for key, part in zip(shapes, merged.split([p.numel() for p in parts]), strict=True)
    }


@torch.no_grad()
def load_full_state_dict(model: Model, state: Mapping[str, torch.Tensor]) -> None:
    """Give this rank its shards of `state`, the whole model's.

    It needs no other rank, so it works offline. Everything is checked before anything is changed.
    Transformer Engine's `_extra_state` keys are skipped.
    """
    inventory, state = at_rest(model), dict(state)
    inventory.require_unique_names()
    drop_extra_state(state, "")
    fp8 = [
        (layer, {key: state.pop(prefix + key) for key in STATE_KEYS if prefix + key in state})
        for prefix, layer in inventory.fp8_layers
    ]
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    if problems := misfits(inventory, shapes):
        raise ArgumentError(
            f"The state does not fit the model: {some_of(problems)}. "
            "Pass whole tensors under the names that full_state_dict() gives."
        )
    for layer, stored in fp8:
        layer.fp8_meta.check(stored)

    for entry in inventory.entries:
        if entry.name in state:
            held, spec = localize(entry.tensor, entry.spec)
            for piece in spec.pieces:
                held[piece.in_local].copy_(state[entry.name][piece.in_whole])
    for layer, stored in fp8:
        layer.fp8_meta.load(stored, next(layer.parameters()).device)


def misfits(inventory: Inventory, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Why whole tensors of these names and shapes do not fit, as far as this rank can tell."""
    entries, sizes = inventory.entries, inventory.placement.sizes
    # A tied weight needs one name.
    provided = {id(entry.tensor) for entry in entries if entry.name in shapes}
    problems = [f"{entry.name} is missing" for entry in entries if id(entry.tensor) not in provided]
    problems += [
        f"{entry.name} has shape {shapes[entry.name]}, not {entry.spec.global_shape}"
        for entry in entries
        if entry.name in shapes and shapes[entry.name] != entry.spec.global_shape
    ]
    problems += [
        f"{entry.name} is on the meta device: call to_empty() first"
        for entry in entries
        if entry.tensor.is_meta
    ][:1]
    if sizes["pp"] == sizes["ep"] == 1:  # otherwise the rest may be another rank's
        problems += [
            f"{name} is not in the model"
            for name in sorted(shapes.keys() - {e.name for e in entries})
        ]
    return problems


def some_of(problems: list[str]) -> str:
    """As many problems as a reader will want."""
    more = f"; and {len(problems) - _MOST_PROBLEMS} more" if len(problems) > _MOST_PROBLEMS else ""
    return "; ".join(problems[:_MOST_PROBLEMS]) + more
