"""`PretrainedWeights`: what a folder's files mean to transformers, and reading boxes of that."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from parallel_state import ArgumentError
from parallel_state._sharding import Box
from parallel_state._simulation import IS_SIMULATED

from ..._checkpoint import summarize
from ..stored_tensors import BLOCK_ELEMENTS, SafetensorsReader
from .extra import import_extra
from .folder import PretrainedFolder
from .weight_conversions import WeightConversion, loading_conversions

SOURCE = "_pretrained_source"  # a loaded model's attribute, with its `PretrainedSource`
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
# Transformers' keywords, with the values at which they ask for what we do anyway.
_NEUTRAL_OPTIONS = {
    "trust_remote_code": (False, None),
    "use_safetensors": (True, None),
    "low_cpu_mem_usage": (True, False, None),
}


class PretrainedSource(NamedTuple):
    """The folder that a model came from, and the keys there that it has no place for."""

    folder: Path | None
    left_out: Sequence[str] = ()


class PretrainedWeights:
    """The model that a folder describes, and where each of its tensors comes from.

    Building it reads only the files' headers, and refuses missing and misshapen tensors. A dry run
    reads no weights, and needs none.

    Attributes:
        dtype: The model's.
        unused: The stored tensors that the model has no place for, and does not expect.
        new: The parameters of a head that the folder lacks, such as a classifier's.
    """

    def __init__(
        self, folder: PretrainedFolder, model_class: Any, dtype: torch.dtype | str | None
    ) -> None:
        self._folder = folder
        model_class = model_class or import_extra("transformers").AutoModelForCausalLM
        config, implementations = _read_config(folder, model_class)
        quantization = _pop_quantization(config, folder.name)
        name = getattr(config, "transformers_weights", None)
        files = [] if IS_SIMULATED else folder.weight_files(name)
        self._reader = SafetensorsReader(files, quantization)
        if dtype in (None, "auto"):
            dtype = config.dtype or self._reader.first_dtype()
        self.dtype = _as_dtype(dtype)

        self._model = build_on_meta(model_class, config, self.dtype, implementations)
        self._model.config.name_or_path = self._model.name_or_path = folder.name
        if self._model.can_generate():
            self._model.generation_config = folder.generation_config()
        _keep_in_fp32(self._model, self.dtype)
        self._state: dict[str, torch.Tensor] = self._model.state_dict(keep_vars=True)

        conversions, self._model._weight_conversions = loading_conversions(
            self._model, self._reader.shapes
        )
        # By the model's name for a tensor: its name among a conversion's results, and that.
        self._sources: dict[str, tuple[str, WeightConversion]] = {}
        self._unstored: list[str] = []  # constants that the files leave out, and `new`
        self._computed: dict[str, torch.Tensor] = {}  # their values
        self._left_out: list[str] = []
        self.unused: list[str] = []
        self.new: list[str] = []
        if not IS_SIMULATED:
            self._match(conversions)

    def __contains__(self, name: str) -> bool:
        return name in self._state

    def differing_ties(self) -> list[str]:
        """The tensors that the configuration ties to another, but that are stored unlike it."""
        ties = self._model.all_tied_weights_keys
        return [name for name, other in ties.items() if not self._are_equal(name, other)]

    def build(self, untied: list[str], seed: int) -> nn.Module:
        """The whole model, on the meta device but for the buffers that no file holds.

        Args:
            seed: For the values of `new`.
        """
        model = copy.deepcopy(self._model)
        vars(model)[SOURCE] = PretrainedSource(self._folder.path, self._left_out)
        for name in untied:
            _replace(model, name, torch.empty_like(self._state[name]))
            del model.all_tied_weights_keys[name]

        # Transformers computes buffers where it initialises weights, and skips marked tensors.
        for tensor in model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        constants = {name: self._state[name] for name in self._unstored}
        for name, tensor in chain(model.named_non_persistent_buffers(), constants.items()):
            _replace(model, name, torch.empty_like(tensor, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model.initialize_weights()
        for name, tensor in constants.items():
            self._computed[name] = model.get_parameter_or_buffer(name).detach()
            _replace(model, name, torch.empty_like(tensor))
        return model

    def read_into(self, name: str, targets: Mapping[Box, torch.Tensor]) -> None:
        """Copy boxes of the model's tensor `name` into their `targets`, of the boxes' shapes."""
        if name in self._computed:
            _copy_boxes(self._computed[name], targets)
        if name not in self._sources:
            return
        result, conversion = self._sources[name]
        read = partial(self._reader.read, dtype=self._state[name].dtype)
        if conversion.converter is None:
            for box, target in targets.items():
                self._reader.read_into(target, conversion.keys[0], box)
        elif conversion.is_by_expert:
            by_expert: dict[int, dict[Box, torch.Tensor]] = defaultdict(dict)
            for box, target in targets.items():
                for expert, matrix in enumerate(target, start=box.offsets[0]):
                    by_expert[expert][Box(box.offsets[1:], box.sizes[1:])] = matrix
            for expert, matrices in by_expert.items():
                _copy_boxes(conversion.run(read, slice(expert, expert + 1))[result][0], matrices)
        else:
            _copy_boxes(conversion.run(read)[result], targets)

    def _match(self, conversions: list[WeightConversion]) -> None:
        """Find each tensor's source, by converting shapes alone."""
        problems = []
        for conversion in conversions:
            if conversion.name not in self._state:
                self._left_out += conversion.keys
                continue
            try:
                results = conversion.run(self._on_meta)
            except (RuntimeError, ValueError) as error:
                problems.append(f"{conversion.name} cannot be made of its stored parts ({error})")
                results = {conversion.name: self._state[conversion.name]}
            for name in results.keys() & self._state.keys():
                self._sources[name] = name, conversion
                found, wanted = tuple(results[name].shape), tuple(self._state[name].shape)
                if found != wanted:
                    problems.append(f"{name} is stored with shape {found}, not {wanted}")

        names_by_tensor = defaultdict(list)
        for name, tensor in self._state.items():
            names_by_tensor[id(tensor)].append(name)
        for names in names_by_tensor.values():  # a tied weight may be stored under any one name
            if stored := [name for name in names if name in self._sources]:
                for name in names:
                    self._sources.setdefault(name, self._sources[stored[0]])

        missing = self._unstored = [name for name in self._state if name not in self._sources]
        keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(self._left_out))
        self._model._adjust_missing_and_unexpected_keys(keys)  # drops those that it expects
        self.unused = sorted(keys.unexpected_keys)
        for name in missing:
            if _is_in_task_head(self._model, name):
                self.new.append(name)
            elif name in keys.missing_keys or self._state[name].requires_grad:
                problems.append(f"{name} is missing")
        if problems:
            raise ArgumentError(
                f"The weights in {self._folder.name} do not fit {type(self._model).__name__}: "
                f"{summarize(sorted(problems))}. Use the configuration and the class that they "
                "were saved with."
            )

    def _on_meta(self, key: str) -> torch.Tensor:
        return torch.empty(self._reader.shapes[key], device="meta")

    def _are_equal(self, name: str, other: str) -> bool:
        if self._sources.get(name) is self._sources.get(other):
            return True
        tensor = self._state[name]
        for box in Box.covering(tensor.shape).blocks(BLOCK_ELEMENTS):
            first, second = torch.empty(2, *box.sizes, dtype=tensor.dtype, device="cpu")
            self.read_into(name, {box: first})
            self.read_into(other, {box: second})
            if not torch.equal(first, second):
                return False
        return True


def _is_in_task_head(model: Any, name: str) -> bool:
    """Whether `name` is outside the base model, in a class that does not predict words."""
    has_head = model.base_model is not model and model.get_output_embeddings() is None
    return has_head and not name.startswith(f"{model.base_model_prefix}.")


def build_on_meta(
    model_class: Any, config: Any, dtype: torch.dtype, implementations: Mapping[str, object]
) -> Any:
    """A model with no memory. `model_class` is a model's class, or an auto class."""
    initialization = import_extra("transformers.initialization")
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        if issubclass(model_class, nn.Module):
            return model_class._from_config(config, dtype=dtype, **implementations)
        return model_class.from_config(
            config, dtype=dtype, trust_remote_code=False, **implementations
        )


def _read_config(folder: PretrainedFolder, model_class: Any) -> tuple[Any, dict[str, object]]:
    """The configuration with the user's overrides, and the implementations that they chose."""
    given = folder.overrides.items()
    overrides = {key: value for key, value in given if value not in _NEUTRAL_OPTIONS.get(key, ())}
    implementations = {key: overrides.pop(key) for key in _IMPLEMENTATIONS if key in overrides}
    if issubclass(model_class, nn.Module):
        load = model_class.config_class.from_pretrained
    else:
        auto_config = import_extra("transformers").AutoConfig
        load = partial(auto_config.from_pretrained, trust_remote_code=False)
    stored = load(folder.path)
    if unknown := [key for key in overrides if not hasattr(stored, key)]:
        raise ArgumentError(
            f"from_pretrained() has no argument {unknown[0]!r}, and {type(stored).__name__} has no "
            "such setting. Leave it out, or load the model with transformers and pass it to "
            "parallelize()."
        )
    return load(folder.path, **overrides), implementations


def _pop_quantization(config: Any, name: str) -> Mapping[str, Any] | None:
    """Take the `quantization_config` out of `config`, as the loaded model is not quantised."""
    found = [
        vars(one).pop("quantization_config", None) for one in (config, config.get_text_config())
    ]
    quantization = next(filter(None, found), None)
    if quantization and (method := quantization.get("quant_method")) not in ("fp8", "mxfp8"):
        raise ArgumentError(
            f"{name} is quantised with quant_method={method!r}, and only 'fp8' and 'mxfp8' can be "
            "dequantised. Use an unquantised copy of the model."
        )
    return quantization


def _as_dtype(given: object) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise ArgumentError(
            f"dtype={given!r} is not valid. Pass one such as torch.bfloat16, or None for the "
            "stored one. To compute in FP8, use fp8.autocast()."
        )
    return dtype


def _keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """Apply the model's `_keep_in_fp32_modules`, which `from_config` leaves out."""
    if patterns := list(model._get_dtype_plan(dtype)):
        loading = import_extra("transformers.core_model_loading")
        matcher, *_ = loading.build_glob_alternation(patterns)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and matcher.search(name):
                tensor.data = tensor.data.float()


def _copy_boxes(whole: torch.Tensor, targets: Mapping[Box, torch.Tensor]) -> None:
    for box, target in targets.items():
        target.copy_(box.of(whole))


def _replace(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(old := getattr(module, key), nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad)
    setattr(module, key, tensor)
