"""`from_pretrained`: load a transformers model, of which each rank reads only its shards."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parallel_state import ArgumentError, ParallelContext, use
from parallel_state._groups import Coordinates, peers_of
from parallel_state._log import logger
from parallel_state._peers import Peers, collective_device, world_group
from parallel_state._sharding import has_padding
from parallel_state.rng._internal import seed_of

from .._checkpoint import summarize
from .._index import ModelIndex
from .._modules import note_loaded
from .parallelize import parallelize
from .transformers_private import (
    PretrainedFolder,
    PretrainedWeights,
    add_lora,
    initialize_lora,
    name_without_adapter,
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    plan: Mapping[str, str] | None = None,
    sequence_parallel: bool = False,
    context: ParallelContext | None = None,
    model_class: type | None = None,
    peft_config: object = None,
    **options: Any,
) -> Any:
    """Load a transformers model, split over the layout as `parallelize` splits it.

    Every rank calls this, and reads only its own shards from the safetensors files. The values are
    those that transformers' `from_pretrained` gives, and the model is in evaluation mode, as
    there. FP8 weights are dequantised. A missing or misshapen tensor is an error on all ranks.
    A head that the configuration ties, but that is stored with other values, is untied. A dry run
    reads only the configuration.

    Example:
        model = layers.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)

    Args:
        name_or_folder: A model's name on the Hugging Face Hub, or a local folder.
        dtype: That of the parameters; by default the stored one. Modules that the model keeps in
            float32 stay so.
        device: By default this rank's GPU if the job uses NCCL, and otherwise the CPU.
        plan: As for `parallelize`.
        sequence_parallel: As for `parallelize`.
        context: The `ParallelContext`; by default the current one.
        model_class: A model's class or an auto class; by default `AutoModelForCausalLM`. A task's
            head that the folder lacks, such as a classifier's, starts from the seed.
        peft_config: A peft `LoraConfig`. The result is then a peft model with a new adapter, whose
            initial values depend on the seed, and not on the layout.
        options: Transformers' `revision`, `token`, `subfolder`, `cache_dir`, `local_files_only`,
            `attn_implementation` and `experts_implementation`, and new values for the settings in
            config.json.
    """
    layout_context = Coordinates(context).context
    is_alone = layout_context is None or layout_context.is_offline
    peers = Peers() if is_alone else peers_of(layout_context)
    settings: dict[str, object] = {}
    with peers.agreeing("from_pretrained()", settings):
        device = _device_of(device)
        dtype = options.pop("torch_dtype", dtype)  # transformers takes either name
        folder = PretrainedFolder(name_or_folder, options)
        weights = PretrainedWeights(folder, model_class, dtype)
        settings |= {"dtype": weights.dtype, "revision": folder.revision}

    def on_first_rank(_: object) -> list[str]:
        folder.download_tokenizer()
        if weights.unused:
            logger.warning("The model does not use these tensors: %s", summarize(weights.unused))
        if weights.new:
            logger.warning("These are new, and need training: %s", summarize(weights.new))
        return weights.differing_ties()

    untied = peers.run(lambda: None, on_first_rank)
    with peers.agreeing("from_pretrained()"):
        model = weights.build(untied, seed_of(layout_context))
        if peft_config is not None:
            model = add_lora(model, peft_config)
        parallelize(model, plan, sequence_parallel=sequence_parallel, context=context)
        _allocate(model, device)
        with use(layout_context):  # its seed picks an adapter's values
            _fill(model, weights, peft_config)
    return model.eval()


def _device_of(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        return collective_device(world_group()) if dist.is_initialized() else torch.device("cpu")
    if (device := torch.device(given)).type == "meta":
        raise ArgumentError(
            "device='meta' cannot hold the weights. Pass a real device, or build the model from "
            "its configuration on the meta device, and pass it to parallelize()."
        )
    return device


@torch.no_grad()
def _allocate(model: nn.Module, device: torch.device) -> None:
    """Give the model memory on `device`. Buffers that have values keep them."""
    buffers = model.named_buffers(remove_duplicate=False)
    computed = {name: buffer for name, buffer in buffers if not buffer.is_meta}
    model.to_empty(device=device)
    for name, values in computed.items():
        model.get_buffer(name).copy_(values)


@torch.no_grad()
def _fill(model: nn.Module, weights: PretrainedWeights, peft_config: object) -> None:
    for entry in ModelIndex(model).entries:
        name = entry.name if peft_config is None else name_without_adapter(entry.name)
        if peft_config is not None and name not in weights:
            initialize_lora(entry, peft_config)
            continue
        note_loaded(entry.module)
        if entry.is_alias:
            continue
        if has_padding(entry.spec):
            entry.tensor.zero_()
        targets = {piece.box: piece.local_box.of(entry.tensor) for piece in entry.spec.pieces}
        weights.read_into(name, targets)
