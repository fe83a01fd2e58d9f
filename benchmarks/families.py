"""Tiny, seeded models of transformers' causal language model families."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .family_sizes import (
    EXCEPTIONS,
    EXPERTS,
    LATENT_ATTENTION,
    LAYERS,
    OPTIONAL_SIZES,
    SIZES,
    TOWER_SIZES,
)

_DENSE = """
    llama mistral ministral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 olmo3 granite
    cohere cohere2 starcoder2 gpt_neox glm glm4 smollm3 exaone4 ernie4_5 seed_oss helium nemotron
"""
_MIXTURES = """
    mixtral qwen2_moe qwen3_moe qwen3_next deepseek_v2 deepseek_v3 gpt_oss olmoe glm4_moe phimoe
    granitemoe ernie4_5_moe hunyuan_v1_moe minimax_m2
"""
MIXTURES = tuple(_MIXTURES.split())  # their experts use transformers' experts interface
WELL_KNOWN = (*_DENSE.split(), *MIXTURES)

_MAX_PARAMETERS = 20_000_000


def causal_types() -> list[str]:
    """Every causal language model type that ships a `tp_plan` for its layers."""
    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if _has_plan(CONFIG_MAPPING[name])]


def tiny_model(model_type: str, **config_overrides: Any) -> PreTrainedModel:
    """A four-layer float32 model in training mode, which is the same in every process.

    It has no dropout, and no parameter is left at zero or one, where a mistake would not show.

    Args:
        model_type: One of `causal_types()`.
        config_overrides: Fields of the configuration, or of a composite type's text configuration.
    """
    config = tiny_config(model_type, **config_overrides)
    with torch.device("meta"):
        count = _from_config(config).num_parameters()
    if count > _MAX_PARAMETERS:
        raise ValueError(
            f"A tiny {model_type} would have {count:,} parameters, and the limit is "
            f"{_MAX_PARAMETERS:,}. Add the fields that are still large to family_sizes.py."
        )
    with torch.random.fork_rng(devices=[]), _nan_for_uninitialised():
        torch.manual_seed(0)
        model = _from_config(config)
        _perturb(model)
    return model.train()


def tiny_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    """The configuration of `tiny_model`."""
    config_class = CONFIG_MAPPING[model_type]
    default = config_class()
    text = default.get_text_config()
    settings = _text_settings(text) | EXCEPTIONS.get(text.model_type, {})
    settings = copy.deepcopy(settings | overrides)  # configurations change what they are given
    if text is not default:
        settings = {"text_config": type(text)(**settings)}
        if MODEL_FOR_CAUSAL_LM_MAPPING[config_class] is MODEL_FOR_CAUSAL_LM_MAPPING.get(
            type(text), None
        ):
            return settings["text_config"]  # only the text model is built
    for name in config_class.sub_configs.keys() - settings.keys():
        if (tower := getattr(default, name)) is not None:
            settings[name] = type(tower)(**_declared(tower, TOWER_SIZES))
    return config_class(**settings)


def _has_plan(config_class: type[PreTrainedConfig]) -> bool:
    if config_class.base_model_tp_plan:
        return True
    if "text_config" not in config_class.sub_configs:
        return False
    try:
        return bool(config_class().get_text_config().base_model_tp_plan)
    except Exception:  # it has no default text model, and so no plan of its own
        return False


def _text_settings(default: PreTrainedConfig) -> dict[str, Any]:
    """The fields to change in a text model's default configuration, found by their names."""
    values = default.to_dict()
    settings = _declared(default, SIZES)
    settings |= {name: size for name, size in OPTIONAL_SIZES.items() if values.get(name)}
    if "kv_lora_rank" in values:
        settings |= _declared(default, LATENT_ATTENTION)
    for name, value in _declared(default, values).items():
        if name.endswith(("dropout", "pdrop", "jitter_noise")):
            settings[name] = 0.0
        elif name.endswith("_token_id") and value is not None:
            settings[name] = 0 if name == "pad_token_id" else 1
        elif name in ("layer_types", "mlp_layer_types", "indexer_types"):
            kinds = list(dict.fromkeys(value or ()))
            if len(kinds) > 1:
                settings[name] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
    if values.get("attn_logit_softcapping"):
        settings["attn_implementation"] = "eager"  # the default, SDPA, ignores the cap
    return settings


def _declared(config: PreTrainedConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of `settings` that are fields of `config`."""
    names = {field.name for field in dataclasses.fields(config)}
    return {name: value for name, value in settings.items() if name in names}


def _from_config(config: PreTrainedConfig) -> PreTrainedModel:
    return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)


@contextmanager
def _nan_for_uninitialised() -> Iterator[None]:
    """Have `torch.empty` give NaN, so that what a model leaves uninitialised can be found."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


@torch.no_grad()
def _perturb(model: nn.Module) -> None:
    """Draw matrices that keep activations near 1, and move all else off its initial value."""
    names = {tensor: name for name, tensor in model.state_dict(keep_vars=True).items()}
    for tensor, name in names.items():
        if name.endswith("tid2eid"):  # DeepSeek-V4's experts for each token, all 0 until loaded
            tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(tensor.shape[1]).indices)
        elif tensor.is_floating_point() and tensor.squeeze().dim() > 1:
            tensor.normal_(std=max(tensor.shape[-1], 16) ** -0.5)
        elif tensor.is_floating_point():
            tensor.nan_to_num_(0.0).add_(torch.randn_like(tensor), alpha=0.1)
