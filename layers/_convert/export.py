"""`save_pretrained`: write a folder that transformers loads, from any layout."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallel_state import ArgumentError, _torch_private
from parallel_state._groups import agreeing_after_audit
from parallel_state._peers import Peers
from parallel_state._sharding import is_dtensor
from parallel_state._simulation import IS_SIMULATED, NO_SAVES

from .._checkpoint import WholeTensors, as_path, shards_by_name
from .._index import Model, ModelIndex
from .export_files import ExportWriter
from .operations import Forward
from .transformers_private import ExportPlan, size_in_bytes

_MAX_SHARD_SIZE = "5GB"
# Transformers' other keywords, with the values at which they ask for nothing more.
_NEUTRAL_OPTIONS: dict[str, list[object]] = {
    "safe_serialization": [True],
    "is_main_process": [True, False],  # the first rank writes
    "state_dict": [None],
    "variant": [None],
    "push_to_hub": [False],
}


def save_pretrained(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    max_shard_size: int | str = _MAX_SHARD_SIZE,
    save_original_format: bool = True,
    **options: object,
) -> None:
    """Write the whole model into a folder that transformers' `from_pretrained` loads.

    Every rank calls this. The first rank writes, and holds one whole tensor at a time. A failure
    is an error on all ranks. Of a peft model, the adapters are written, as peft writes them.
    A dry run writes nothing.

    Stored tensors that the model did not load, such as a vision tower, are not exported. So such a
    model cannot be saved into the folder that it came from.

    A converted model's own `save_pretrained` method does the same as this function, except that
    the first rank may call it alone if nothing is split.

    Example:
        layers.save_pretrained(model, "runs/chat")

    Args:
        model: A transformers or peft model, or its DDP or FSDP2 wrapper.
        folder: It gets the weights, config.json and generation_config.json. It also gets the
            tokenizer and chat template of the folder that the model came from, unless it has
            your own; `.copied_files.json` there lists the copies. Earlier weights stay whole until
            the new ones are, and are then deleted.
        max_shard_size: The most bytes in one file, unless one tensor has more.
        save_original_format: Store tensors as the loaded folder did, such as each expert apart.
            If False, they have the names and shapes of the model's `state_dict()`.
        options: Transformers' other keywords, which are refused if they ask for anything more.
    """
    _export(ModelIndex(model), False, folder, max_shard_size, save_original_format, **options)


def save_pretrained_method(
    model: nn.Module, _: Forward, /, save_directory: str | os.PathLike[str], **options: Any
) -> None:
    """A converted model's own `save_pretrained`.

    If nothing is split, transformers' users call it on the first rank alone, so that one must not
    wait for the others.
    """
    index = ModelIndex(model)
    is_split = any(index.coordinates.sizes[axis] > 1 for axis in ("tp", "pp", "ep", "etp"))
    is_alone = not is_split and not any(map(is_dtensor, model.parameters()))
    if not is_alone or index.peers().rank == 0:
        _export(index, is_alone, save_directory, **options)


@torch.no_grad()
def _export(
    index: ModelIndex,
    is_alone: bool,
    folder: object,
    max_shard_size: int | str = _MAX_SHARD_SIZE,
    save_original_format: bool = True,
    **options: object,
) -> None:
    peers = Peers() if is_alone else index.whole_model_peers()
    settings: dict[str, object] = {}
    with agreeing_after_audit(None if is_alone else index.context, "save_pretrained()", settings):
        settings["folder"] = path = _check_arguments(folder, options)
        most_bytes = size_in_bytes(max_shard_size)
        shards = shards_by_name(index, "save_pretrained()")
    if IS_SIMULATED:  # its weights mean nothing, and must not replace real ones
        return
    tensors = WholeTensors(shards, peers)
    writer = ExportWriter(path, most_bytes)

    def start(names_by_rank: list[dict[str, str]]) -> list[list[str]]:
        """On the first rank: plan the files. Returns the names of the tensors for each write."""
        first_names = {name: first for names in names_by_rank for name, first in names.items()}
        state = tensors.on_meta()
        root = _torch_private.unwrapped(index.chunks[0])
        plan = ExportPlan(root, state, first_names, save_original_format)
        writer.check(plan)
        return [] if NO_SAVES else stack.enter_context(writer.open(plan, state, peers.timeout))

    is_writer = peers.rank == 0
    stored_names = index.stored_names()
    with ExitStack() as stack:
        for step, names in enumerate(peers.run(lambda: stored_names, start)):
            whole = {name: tensors.gather(name, keep=is_writer) for name in names}
            peers.run(partial(writer.write, step, whole) if is_writer else whole.clear)
        if not NO_SAVES:
            peers.run(lambda: None, lambda _: writer.commit(), always=stack.close)


def _check_arguments(folder: object, options: dict[str, object]) -> Path:
    """Refuse the `options` that cannot be honoured, and return the folder."""
    for name, value in options.items():
        if not any(value is neutral for neutral in _NEUTRAL_OPTIONS.get(name, ())):
            raise ArgumentError(
                f"save_pretrained() does not support {name}=: it writes the model's own tensors "
                "into local safetensors files. Leave it out."
            )
    return as_path(folder)
