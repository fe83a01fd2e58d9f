"""Adding peft's LoRA to a model on the meta device, and finding an adapter's tensors to store."""

import copy
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallel_state import ArgumentError, rng

from ..._index import Entry
from .extra import import_extra
from .weight_conversions import WeightConversion

_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.default)(?=\.)")
_LORA_TENSOR = re.compile(r"\.(lora_(?:embedding_)?[AB])\.default(?:\.weight|\.bias)?$")


def add_lora(model: nn.Module, config: Any) -> nn.Module:
    """`model` inside peft's wrapper, with the adapter on the meta device."""
    peft = import_extra("peft")
    initialization = getattr(config, "init_lora_weights", None)
    if type(config) is not peft.LoraConfig or initialization not in (True, "gaussian"):
        raise _unsupported(f"a {type(config).__name__} with init_lora_weights={initialization!r}")
    if config.use_dora or config.layer_replication:
        raise _unsupported("use_dora" if config.use_dora else "layer_replication")
    names = model.state_dict().keys()
    with torch.device("meta"):
        wrapped = peft.get_peft_model(model, copy.deepcopy(config))
    for name in wrapped.state_dict():
        if name_without_adapter(name) not in names and not _LORA_TENSOR.search(name):
            raise _unsupported(name)
    return wrapped


def name_without_adapter(name: str) -> str:
    """The name that a tensor of `add_lora`'s result had before, or that its original had."""
    return _WRAPPERS.sub("", name.removeprefix(_PREFIX))


def initialize_lora(entry: Entry, config: Any) -> None:
    """Fill a shard of LoRA's from peft's distribution, with values that no layout changes."""
    (matrix,) = _LORA_TENSOR.findall(entry.name)
    rows, *columns = entry.spec.global_shape
    if matrix in ("lora_B", "lora_embedding_A"):
        entry.tensor.zero_()
    elif matrix == "lora_embedding_B":
        rng.normal_(entry.tensor, entry.spec, name=entry.name)
    elif config.init_lora_weights == "gaussian":
        rng.normal_(entry.tensor, entry.spec, std=1 / rows, name=entry.name)
    else:  # as `nn.Linear` starts
        bound = 1 / math.sqrt(columns[0])
        rng.uniform_(entry.tensor, entry.spec, -bound, bound, name=entry.name)


def adapter_conversions(
    model: Any, whole: nn.Module, state: dict[str, torch.Tensor]
) -> dict[str, list[WeightConversion]]:
    """By adapter, which tensors of the whole `state` peft stores, and under which keys.

    Args:
        whole: The base model on the meta device. Peft is asked about that one with the same
            adapters, since it would overlook the modules that `model` has on other stages.
    """
    peft = import_extra("peft")
    wrapped = None
    for adapter, config in copy.deepcopy(model.peft_config).items():
        config.base_model_name_or_path = None
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # others would read the base weights
        with torch.device("meta"):
            if wrapped is None:
                wrapped = peft.get_peft_model(whole, config, adapter)
            else:
                wrapped.add_adapter(adapter, config)

    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX  # or it was injected in place
    prefixed = {prefix + name: tensor for name, tensor in state.items()}
    names = {id(tensor): name for name, tensor in state.items()}
    found: dict[str, list[WeightConversion]] = {adapter: [] for adapter in model.peft_config}
    for adapter, conversions in found.items():
        for key, tensor in peft.get_peft_model_state_dict(wrapped, prefixed, adapter).items():
            if id(tensor) not in names:
                raise ArgumentError(
                    f"Peft computes {key} as it saves, which cannot be done tensor by tensor. Load "
                    "layers.full_state_dict(model) into an unsplit model, and save that."
                )
            conversions.append(WeightConversion(key, sources={None: [names[id(tensor)]]}))
    return found


def write_adapter_config(model: Any, adapter: str, base_class: type, folder: Path) -> None:
    """Write adapter_config.json as peft does."""
    config = copy.deepcopy(model.peft_config[adapter])
    config.inference_mode = True
    classes = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else classes)


def _unsupported(what: str) -> ArgumentError:
    return ArgumentError(
        f"peft_config asks for {what}, which cannot be initialised in shards. Pass a LoraConfig "
        "with init_lora_weights=True or 'gaussian', or apply peft to a model that transformers "
        "has loaded, and pass that to parallelize()."
    )
