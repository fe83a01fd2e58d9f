"""Transformers' conversions between a model's tensors and the stored ones, run one at a time.

Transformers runs all of a model's conversions in one call, which needs all tensors in memory.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from .extra import import_extra


@dataclass
class WeightConversion:
    """How some tensors are made from others: by a new name, or by stacking, fusing and the like.

    Attributes:
        name: The name of the first result.
        converter: Transformers' `WeightConverter`, or None if only the name changes.
        model: The whole model on the meta device, from which a converter reads shapes.
        sources: The names of the inputs, by the converter's pattern that they match.
        rename: What becomes of the names of the converter's results.
    """

    name: str
    converter: Any = None
    model: Any = None
    sources: dict[str | None, list[str]] = field(default_factory=dict)
    rename: Callable[[str], str] = str

    @property
    def keys(self) -> list[str]:
        """The names of all inputs."""
        return [key for keys in self.sources.values() for key in keys]

    @property
    def is_by_expert(self) -> bool:
        """Whether each index of the result's first dimension has inputs of its own."""
        steps = [
            (type(operation).__name__, getattr(operation, "dim", None))
            for operation in getattr(self.converter, "operations", ())
        ]
        return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])

    def run(
        self, read: Callable[[str], torch.Tensor], experts: slice = slice(None)
    ) -> dict[str, torch.Tensor]:
        """The results by name. `read` gives an input, and `experts` needs `is_by_expert`."""
        if self.converter is None:
            return {self.name: read(self.keys[0])}
        converter = copy.deepcopy(self.converter)  # it collects its inputs
        for pattern, keys in self.sources.items():
            for key in keys[experts]:
                converter.add_tensor(self.name, key, pattern, read(key))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {
            self.rename(name): result[0] if isinstance(result, list) else result
            for name, result in results.items()
        }


def loading_conversions(
    model: Any, keys: Iterable[str]
) -> tuple[list[WeightConversion], list[Any]]:
    """The conversions from the stored `keys` to `model`'s names, and the rules that they use."""
    loading = import_extra("transformers.core_model_loading")
    rules = import_extra("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings, converters, by_pattern = _by_kind(rules)
    state = model.state_dict()
    prefix = model.base_model_prefix
    found: dict[str, WeightConversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        conversion = found.setdefault(name, WeightConversion(name, by_pattern.get(pattern), model))
        conversion.sources.setdefault(pattern, []).append(key)
    return list(found.values()), [rule for rule in rules if rule.was_used()]


def saving_conversions(
    model: Any, names: Iterable[str], loaded_by: list[Any] | None
) -> list[WeightConversion]:
    """The conversions from `model`'s `names` to the stored keys.

    Args:
        loaded_by: The rules to reverse. None for those of a model that was not loaded.
    """
    loading = import_extra("transformers.core_model_loading")
    if loaded_by is None:
        mapping = import_extra("transformers.conversion_mapping")
        rules = mapping.get_model_conversion_mapping(model, add_legacy=False)
        loaded_by = [rule for rule in rules if not isinstance(rule, loading.PrefixChange)]
    reverse = [rule.reverse_transform() for rule in reversed(loaded_by)]
    renamings, converters, by_pattern = _by_kind(reverse)

    def rename(name: str) -> str:
        return loading.apply_renamings(name, renamings)

    found: dict[str, WeightConversion] = {}
    for name in sorted(names, key=loading.dot_natural_key):
        key, pattern = loading.apply_converters(name, converters)
        if pattern is None:
            key = rename(name)
        new = WeightConversion(key, by_pattern.get(pattern), model, rename=rename)
        found.setdefault(key, new).sources.setdefault(pattern, []).append(name)
    return list(found.values())


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any], dict[str | None, Any]]:
    """The renamings, the converters, and the converters by their source patterns."""
    loading = import_extra("transformers.core_model_loading")
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    return renamings, converters, by_pattern
