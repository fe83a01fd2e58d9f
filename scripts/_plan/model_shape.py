"""The sizes of a language model, read from its Hugging Face configuration."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallel_state import ArgumentError
from parallel_state._validation import whole_number

_Config = Mapping[str, Any]
_GATED_ACTIVATIONS = ("silu", "swiglu", "swish")
# A config.json leaves out what is its class's default.
_OFTEN_LEFT_OUT = ("vocab_size", "num_attention_heads", "tie_word_embeddings", "hidden_act")
_KNOWN_FAMILIES = re.compile(
    r"llama|mistral|mixtral|qwen[23](_moe)?|gemma[23]?(_text)?|phi3|olmo2?|deepseek_v[23]|gpt_oss"
)


@dataclass(frozen=True)
class ModelShape:
    """A decoder like Llama, whose MLPs may be mixtures of experts.

    Attributes:
        attention_parameters: The parameters of one layer's attention.
        dense_width: The inner size of the MLP that every token takes, as a mean over the layers.
            In a mixture it is that of the shared experts.
        mlp_matrices: Three if an MLP has a gate, and otherwise two.
        expert_share: The fraction of the layers that have experts.
        kind: Transformers' `model_type`.
        score_bytes: The bytes that transformers keeps of each attention score. They are 0, except
            with soft capping or sinks, for which it has no fused kernel.
        window: The size of the sliding window, or 0.
        window_share: The fraction of the layers that use that window.
    """

    kind: str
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
    most_positions: int | None
    caps_logits: bool
    score_bytes: int
    window: int
    window_share: float
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    expert_share: float = 0.0

    @property
    def is_known(self) -> bool:
        """Whether its family is one that the formulas are meant for."""
        return bool(_KNOWN_FAMILIES.fullmatch(self.kind))

    @property
    def dense_parameters(self) -> float:
        """The parameters of one layer, outside its experts."""
        return self.attention_parameters + self.mlp_matrices * self.hidden * self.dense_width

    @property
    def expert_parameters(self) -> float:
        """The parameters of one expert, as a mean over the layers."""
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
    config |= text_config if isinstance(text_config, dict) else {}
    if "model_type" in config and not all(map(config.__contains__, _OFTEN_LEFT_OUT)):
        config = _defaults_of(str(config["model_type"])) | config
    try:
        return _shape_of(config)
    except ArgumentError as error:
        raise ArgumentError(f"--model: in {path}, {error}") from None


def _defaults_of(kind: str) -> dict[str, Any]:
    """The family's own settings, if transformers is installed and knows it."""
    try:
        from transformers import AutoConfig

        defaults = AutoConfig.for_model(kind).to_dict()
    except (ImportError, ValueError):
        return {}
    # Such a default follows from the other sizes, which the file may change.
    is_derived = {
        "head_dim": defaults.get("head_dim", 0) * defaults.get("num_attention_heads", 0)
        == defaults.get("hidden_size"),
        "num_key_value_heads": defaults.get("num_key_value_heads")
        == defaults.get("num_attention_heads"),
    }
    return {name: value for name, value in defaults.items() if not is_derived.get(name)}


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
        fix = "Pass the path of that file"
        if isinstance(error, ImportError):
            fix += ", or run: pip install 'parallel-state[transformers]'"
        else:
            fix += ", or the model's full name there, as OWNER/NAME."
        raise ArgumentError(
            f"--model {name} is no file or folder, and its config.json could not be fetched from "
            f"the Hugging Face Hub ({reason}). {fix}"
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
        *(kind, layers, hidden, heads, kv_heads, head_size),
        vocabulary=_size(config, "vocab_size"),
        is_tied=bool(config.get("tie_word_embeddings", True)),
        normalizes_heads=kind.startswith(("qwen3", "gemma3", "olmo")),
        attention_parameters=attention,
        mlp_matrices=3 if activation in _GATED_ACTIVATIONS or kind.startswith("gemma") else 2,
        most_positions=_size(config, "max_position_embeddings", "n_positions", default=0) or None,
        caps_logits=bool(config.get("final_logit_softcapping")),
        score_bytes=8 if config.get("attn_logit_softcapping") else 2 if kind == "gpt_oss" else 0,
        window=_size(config, "sliding_window", default=0),
        window_share=_window_share(config),
        **fields,
    )


def _window_share(config: _Config) -> float:
    if isinstance(kinds := config.get("layer_types"), list) and kinds:
        return kinds.count("sliding_attention") / len(kinds)
    return float(bool(config.get("sliding_window") and config.get("use_sliding_window", True)))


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
