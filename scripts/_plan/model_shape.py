"""The sizes of a language model, read from its Hugging Face configuration."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallel_state import ArgumentError
from parallel_state._validation import whole_number

_Config = Mapping[str, Any]
_GATED_ACTIVATIONS = ("silu", "swiglu", "swish", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class ModelShape:
    """A decoder like Llama, whose MLPs may be mixtures of experts.

    Attributes:
        attention_parameters: Those of one layer.
        dense_width: The inner size of the MLP that every token takes, as a mean over the layers.
            In a mixture it is that of the shared experts.
        mlp_matrices: Three if an MLP has a gate, and otherwise two.
        expert_share: Of the layers, those that have experts.
    """

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    is_tied: bool
    normalizes_heads: bool
    attention_parameters: int
    dense_width: float
    mlp_matrices: int
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    expert_share: float = 0.0

    @property
    def dense_parameters(self) -> float:
        """Those of one layer, outside its experts."""
        return self.attention_parameters + self.mlp_matrices * self.hidden * self.dense_width

    @property
    def expert_parameters(self) -> float:
        """Those of one expert, as a mean over the layers."""
        return self.expert_share * self.mlp_matrices * self.hidden * self.expert_width

    @property
    def parameters(self) -> float:
        of_layer = self.dense_parameters + self.experts * self.expert_parameters
        return self.layers * of_layer + (1 if self.is_tied else 2) * self.vocabulary * self.hidden


def read_model(name: str) -> ModelShape:
    """The model in a configuration file, in a folder, or of that name on the Hub."""
    path = _find_config(name)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"--model: {path} cannot be read as JSON ({error}). Pass a model's config.json."
        ) from None
    if not isinstance(config, dict):
        raise ArgumentError(f"--model: {path} holds no JSON object. Pass a model's config.json.")
    text_config = config.get("text_config")
    try:
        return _shape_of(config | (text_config if isinstance(text_config, dict) else {}))
    except ArgumentError as error:
        raise ArgumentError(f"--model: in {path}, {error}") from None


def _find_config(name: str) -> Path:
    if os.path.isdir(name):
        return Path(name, "config.json")
    if os.path.exists(name) or name.endswith(".json") or name.startswith(("/", ".", "~")):
        return Path(name)
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the Hub's errors have no common base
        reason = str(error).strip().partition("\n")[0]
        raise ArgumentError(
            f"--model {name} is no file or folder, and its config.json could not be fetched from "
            f"the Hugging Face Hub ({reason}). Pass the path of that file."
        ) from None


def _shape_of(config: _Config) -> ModelShape:
    layers = _size(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden = _size(config, "hidden_size", "n_embd", "d_model")
    heads = _size(config, "num_attention_heads", "n_head", "n_heads")
    kv_heads = _size(config, "num_key_value_heads", default=heads)
    head_size = _size(config, "head_dim", default=hidden // heads)
    attention = 2 * hidden * head_size * (heads + kv_heads)
    if config.get("kv_lora_rank"):
        head_size, attention = _latent_attention(config, hidden, heads)
    width = _size(config, "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    activation = config.get("hidden_activation") or config.get("hidden_act")
    kind = str(config.get("model_type"))
    fields: dict[str, Any] = {"dense_width": width}
    if experts := _size(config, "num_local_experts", "num_experts", "n_routed_experts", default=0):
        expert_width = _size(config, "moe_intermediate_size", default=width)
        shared = _size(config, "n_shared_experts", default=0) * expert_width
        shared = _size(config, "shared_expert_intermediate_size", default=shared)
        share = max(0.0, 1 - _size(config, "first_k_dense_replace", default=0) / layers)
        fields = {
            "dense_width": share * shared + (1 - share) * width,
            "experts": experts,
            "top_k": _size(config, "num_experts_per_tok", "experts_per_token"),
            "expert_width": expert_width,
            "expert_share": share,
        }
    return ModelShape(
        *(layers, hidden, heads, kv_heads, head_size),
        vocabulary=_size(config, "vocab_size"),
        is_tied=bool(config.get("tie_word_embeddings", True)),
        normalizes_heads=kind.startswith(("qwen3", "gemma3", "olmo")),
        attention_parameters=attention,
        mlp_matrices=3 if activation in _GATED_ACTIVATIONS or kind.startswith("gemma") else 2,
        **fields,
    )


def _latent_attention(config: _Config, hidden: int, heads: int) -> tuple[int, int]:
    """The head size and the parameters of DeepSeek's attention."""
    plain, rotary = _size(config, "qk_nope_head_dim"), _size(config, "qk_rope_head_dim")
    value, kv_rank = _size(config, "v_head_dim"), _size(config, "kv_lora_rank")
    queries = heads * (plain + rotary)
    q_rank = _size(config, "q_lora_rank", default=0)
    of_queries = q_rank * (hidden + queries) if q_rank else hidden * queries
    of_keys = hidden * (kv_rank + rotary) + kv_rank * heads * (plain + value)
    return plain + rotary, of_queries + of_keys + heads * value * hidden


def _size(config: _Config, *names: str, default: int | None = None) -> int:
    """The first of the settings that the configuration has."""
    for name in names:
        if config.get(name):
            return whole_number(name, config[name])
    if default is None:
        raise ArgumentError(f"there is no {names[0]}. Add it, if this is a language model.")
    return default
