"""`full_state_dict` and `load_full_state_dict`: a model's state as whole tensors."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._groups import agreeing_after_audit
from parallel_state._sharding import localize

from .._index import Model, ModelIndex
from .._modules import EXTRA_STATE, drop_extra_state, note_loaded, pop_fp8_state
from .catalog import GlobalShards, LocalShards, find_mismatches, gather_fp8_state, summarize
from .objects import choose_value, extra_state_modules
from .serialization import deserialize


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
    peers = index.whole_model_peers()
    with agreeing_after_audit(index.context, "full_state_dict()"):
        # Unlike in a checkpoint, each name of a tied weight is a tensor of its own.
        shards = LocalShards(index, {entry.name: entry.name for entry in index.entries})
        shards.add_entries(index.entries, "full_state_dict()")
        shards.add_extra_states()
    merged = GlobalShards(dict(enumerate(peers.all_gather(shards.describe()))), peers.name)
    if not peers.is_alone:  # a dry run lacks the other ranks' shards
        merged.check_cover()
    to_send = defaultdict(list)
    for (section, name, _), (first, *_others) in merged.copies.items():
        if first.rank == peers.rank:
            to_send[section, name].append(shards.parts[first.part])

    def read(section: str, name: str) -> torch.Tensor:
        """One whole tensor on every rank's CPU."""
        stored = merged.catalog.tensors[section][name]
        whole = torch.zeros(stored.shape, dtype=stored.dtype, device="cpu")
        for part in to_send[section, name]:
            part.box.of(whole).copy_(part.view)
        # One rank sends each byte and the rest send zero, so the sum is exact for any dtype.
        summed = peers.all_reduce(whole.view(-1).view(torch.uint8))
        return summed.view(stored.dtype).view(stored.shape)

    state: dict[str, Any] = {name: read("model", name) for name in merged.catalog.tensors["model"]}
    state |= gather_fp8_state(index)
    sizes = dict.fromkeys(index.coordinates.sizes, 1)  # the layout of one process
    for name, record in merged.catalog.objects.items():
        digest, warning = choose_value(name, record, dict.fromkeys(sizes, 0), sizes)
        if warning:
            warnings.warn(warning, stacklevel=3)
        gathered = read("ranks", digest)
        data = shards.objects.get(digest, gathered)  # in a dry run, the sender may not exist
        if (value := deserialize(data, torch.device("cpu"))) is not None:
            state[name] = value
    return state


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
    if problems := find_mismatches(index, shapes):
        raise ArgumentError(
            f"The state does not fit the model: {summarize(problems)}. "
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
