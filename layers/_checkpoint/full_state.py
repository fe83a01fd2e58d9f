"""`full_state_dict` and `load_full_state_dict`: a model's state as whole tensors."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from parallel_state import ArgumentError
from parallel_state._groups import agreeing_after_audit
from parallel_state._peers import Peers
from parallel_state._sharding import Box, localize, plan_transfers

from .._index import Model, ModelIndex
from .._modules import EXTRA_STATE, drop_extra_state, note_loaded, pop_fp8_state
from .catalog import GlobalShards, LocalShards, Part, find_mismatches, gather_fp8_state, summarize
from .objects import choose_value, extra_state_modules
from .serialization import deserialize

_BLOCK_BYTES = 4 << 20  # of one collective, which on NCCL passes through the GPU's memory


def shards_by_name(index: ModelIndex, action: str) -> LocalShards:
    """This rank's shards. Unlike in a checkpoint, each name of a tied weight is its own tensor."""
    shards = LocalShards(index, {entry.name: entry.name for entry in index.entries})
    shards.add_entries(index.entries, action)
    return shards


class WholeTensors:
    """Joins all ranks' shards into whole tensors, one at a time. Every rank makes every call."""

    def __init__(self, shards: LocalShards, peers: Peers) -> None:
        self._peers = peers
        merged = GlobalShards(dict(enumerate(peers.all_gather(shards.describe()))), peers.name)
        if not peers.is_alone:  # a dry run lacks the other ranks' shards
            merged.check_cover()
        self.catalog = merged.catalog
        self._to_send: dict[tuple[str, str], list[Part]] = defaultdict(list)
        for (section, name, _), (first, *_others) in merged.copies.items():
            if first.rank == peers.rank:
                self._to_send[section, name].append(shards.parts[first.part])

    def on_meta(self) -> dict[str, torch.Tensor]:
        """The whole model's parameters and buffers, on the meta device. It sends nothing."""
        return {
            name: torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            for name, stored in self.catalog.tensors["model"].items()
        }

    def gather(self, name: str, *, section: str = "model", keep: bool = True) -> torch.Tensor:
        """One whole tensor on the CPU, or without `keep` on the meta device."""
        stored = self.catalog.tensors[section][name]
        parts = self._to_send[section, name]
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu" if keep else "meta")
        for box in Box.covering(stored.shape).blocks(_BLOCK_BYTES // stored.dtype.itemsize):
            block = torch.zeros(box.sizes, dtype=stored.dtype, device="cpu")
            for transfer in plan_transfers([part.box for part in parts], [box]):
                held = transfer.in_source.of(parts[transfer.source].view)
                transfer.in_target.of(block).copy_(held)
            # One rank sends each byte and the rest send zero, so the sum is exact for any dtype.
            summed = self._peers.all_reduce(block.view(-1).view(torch.uint8))
            if keep:
                box.of(whole).copy_(summed.view(stored.dtype).view(box.sizes))
        return whole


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
        shards = shards_by_name(index, "full_state_dict()")
        shards.add_extra_states()
    tensors = WholeTensors(shards, peers)
    state: dict[str, Any] = {name: tensors.gather(name) for name in tensors.on_meta()}
    state |= gather_fp8_state(index)
    sizes = dict.fromkeys(index.coordinates.sizes, 1)  # the layout of one process
    for name, record in tensors.catalog.objects.items():
        digest, warning = choose_value(name, record, dict.fromkeys(sizes, 0), sizes)
        if warning:
            warnings.warn(warning, stacklevel=3)
        gathered = tensors.gather(digest, section="ranks")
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
