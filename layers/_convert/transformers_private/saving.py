"""`ExportPlan`: the files that transformers or peft would write for a model."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from parallel_state import ArgumentError

from ..._checkpoint import summarize
from .extra import import_extra
from .folder import local_folder_of
from .lora import adapter_conversions, write_adapter_config
from .weight_conversions import WeightConversion, saving_conversions
from .weights import SOURCE, PretrainedSource, build_on_meta


class ExportPlan:
    """What an export stores, worked out from shapes alone.

    Args:
        model: A transformers model or a peft model, which may be split.
        state: All of its tensors, whole and on the meta device.
        first_names: For each name, the first name of the same tensor.
        in_original_format: Reverse transformers' conversions, as its own `save_pretrained` does.

    Attributes:
        conversions: Those that make the model's stored tensors. Empty for a peft model.
        adapters: By the subfolder of each peft adapter, the conversions that make its tensors.
        source: What the model was loaded from, as far as that is known.
    """

    def __init__(
        self,
        model: Any,
        state: dict[str, torch.Tensor],
        first_names: dict[str, str],
        in_original_format: bool,
    ) -> None:
        self._model = model
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not isinstance(base, import_extra("transformers").PreTrainedModel):
            raise ArgumentError(
                f"{type(base).__name__} is not a transformers model, so transformers could not "
                "load it. Use layers.save_checkpoint() or layers.full_state_dict()."
            )
        # FSDP2 gives a module a subclass of its own.
        self._class: Any = next(one for one in type(base).mro() if not issubclass(one, FSDPModule))
        self.source = vars(base).get(SOURCE) or PretrainedSource(local_folder_of(base.name_or_path))
        config = copy.deepcopy(base.config)
        config.architectures = [self._class.__name__]
        dtype = next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
        # The model that transformers will build from the export.
        self._whole = build_on_meta(self._class, config, dtype, {"attn_implementation": "eager"})

        self.conversions: list[WeightConversion] = []
        self.adapters: dict[str, list[WeightConversion]] = {}
        if getattr(model, "peft_config", None):
            by_adapter = adapter_conversions(model, self._whole, state)
            self.adapters = {_subfolder_of(name): found for name, found in by_adapter.items()}
            return
        _require_fit(self._whole, state)
        skipped = set(self._whole._keys_to_ignore_on_save or ())
        for name, other in self._whole.all_tied_weights_keys.items():
            if first_names[name] == first_names[other]:
                skipped.add(name)
        loaded_by = getattr(model, "_weight_conversions", None) if in_original_format else []
        self.conversions = saving_conversions(self._whole, state.keys() - skipped, loaded_by)

    def write_configs(self, folder: Path) -> None:
        """Write config.json and generation_config.json, or each adapter's configuration."""
        for adapter in getattr(self._model, "peft_config", ()):
            write_adapter_config(self._model, adapter, self._class, folder / _subfolder_of(adapter))
        if self.adapters:
            return
        config = self._whole.config
        if self._whole.is_remote_code():
            modules = import_extra("transformers.dynamic_module_utils")
            modules.custom_object_save(self._whole, folder, config=config)
        config.save_pretrained(folder)
        if self._whole.can_generate():
            self._model.generation_config.save_pretrained(folder)


def size_in_bytes(size: int | str) -> int:
    """The value of a `max_shard_size`, such as "5GB"."""
    found: object = size
    if isinstance(size, str):
        try:
            found = import_extra("transformers.utils.hub").convert_file_size_to_int(size)
        except ValueError:
            found = None
    if not isinstance(found, int) or found < 1:
        raise ArgumentError(
            f"max_shard_size={size!r} is not valid. Pass bytes, or a size such as '5GB'."
        )
    return found


def _require_fit(whole: Any, state: dict[str, torch.Tensor]) -> None:
    problems = []
    for name, tensor in whole.state_dict().items():
        if name not in state:
            problems.append(f"{name} is missing")
        elif (shape := tuple(state[name].shape)) != tensor.shape:
            problems.append(f"{name} has shape {shape}, not {tuple(tensor.shape)}")
    if problems:
        raise ArgumentError(
            "The model does not fit its config, so transformers could not load it: "
            f"{summarize(problems)}. Update model.config, or use layers.save_checkpoint()."
        )


def _subfolder_of(adapter: str) -> str:
    return "" if adapter == "default" else adapter
