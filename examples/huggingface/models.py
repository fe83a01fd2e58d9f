"""Models of five families built from `layers`, and their keys in a Hugging Face checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

import layers
import parallel_state as ps

from .checkpoint import EXPERT, Checkpoint, Source, locate

Config = dict[str, Any]


def load(model: str | Path, device: torch.device | str = "cpu") -> "Decoder":
    """This rank's shards and experts of a model, in fp32 and in evaluation mode."""
    context = ps.current()
    if context is not None and context.layout.pp * context.layout.cp > 1:
        raise ps.LayoutError(
            f"This example splits only tensors and experts, but got {context.layout}. Use pp=1 "
            "and cp=1."
        )
    checkpoint = Checkpoint(locate(model))
    families: dict[str, Callable[[Config], Decoder]] = {
        "gpt2": GPT2,
        "llama": Llama,
        "mistral": Llama,
        "mixtral": Mixtral,
        "qwen3_moe": Qwen3Moe,
    }
    with torch.device("meta"):  # so that no time goes into initial values
        decoder = families[_setting(checkpoint.config, "model_type", None, *families)](
            checkpoint.config
        )
    checkpoint.fill(decoder.to_empty(device=device), decoder.source_of)
    return decoder.eval()


class Decoder(nn.Module):
    """Takes [sequence, batch] tokens, and returns this rank's columns of the logits.

    It has no dropout.
    """

    embedding: layers.VocabParallelEmbedding
    head: layers.VocabParallelEmbedding
    #: Our names' beginnings and theirs, outside the blocks and inside one. "weight" or "bias"
    #: completes both.
    outer_names: ClassVar[dict[str, Source]]
    block_names: ClassVar[dict[str, Source]]
    block_prefix: ClassVar[str]
    body_prefix: ClassVar[str]  # of all keys but the head's

    def __init__(self, config: Config, hidden_size: int, tied_by_default: bool) -> None:
        super().__init__()
        self.vocab_size: int = config["vocab_size"]
        self.embedding = layers.VocabParallelEmbedding(
            self.vocab_size, hidden_size, name="embedding"
        )
        self.is_tied = config.get("tie_word_embeddings", tied_by_default)
        if not self.is_tied:
            self.head = layers.VocabParallelEmbedding(self.vocab_size, hidden_size, name="head")

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return (self.embedding if self.is_tied else self.head).logits(hidden)

    def source_of(self, path: str) -> Source:
        kind = "bias" if path.endswith("bias") else "weight"
        stem = path.removesuffix(kind)
        names = self.outer_names
        prefix = ""
        if path.startswith("blocks."):
            _, index, stem = stem.split(".", 2)
            names = self.block_names
            prefix = f"{self.block_prefix}.{index}."
        return Source(
            tuple(f"{prefix}{key}.{kind}" for key in names[stem].keys), names[stem].transposed
        )


class GPT2(Decoder):
    """It stores linear layers as [in, out], and Q, K and V side by side in one matrix."""

    body_prefix = "transformer"
    block_prefix = "h"
    outer_names: ClassVar = {
        "embedding.": Source(("wte",)),
        "positions.": Source(("wpe",)),
        "norm.": Source(("ln_f",)),
        "head.": Source(("lm_head",)),
    }
    block_names: ClassVar = {
        "self_attention.layernorm_qkv.layer_norm_": Source(("ln_1",)),
        "self_attention.layernorm_qkv.": Source(("attn.c_attn",), transposed=True),
        "self_attention.proj.": Source(("attn.c_proj",), transposed=True),
        "layernorm_mlp.layer_norm_": Source(("ln_2",)),
        "layernorm_mlp.fc1_": Source(("mlp.c_fc",), transposed=True),
        "layernorm_mlp.fc2_": Source(("mlp.c_proj",), transposed=True),
    }

    def __init__(self, config: Config) -> None:
        hidden = config["n_embd"]
        eps = config["layer_norm_epsilon"]
        super().__init__(config, hidden, tied_by_default=True)
        _setting(config, "activation_function", "gelu_new", "gelu_new", "gelu_pytorch_tanh")
        _setting(config, "scale_attn_weights", True, True)
        _setting(config, "scale_attn_by_inverse_layer_idx", False, False)
        self.positions = nn.Embedding(config["n_positions"], hidden)
        self.blocks = _blocks(
            [{}] * config["n_layer"],
            hidden_size=hidden,
            ffn_hidden_size=config.get("n_inner") or 4 * hidden,
            num_attention_heads=config["n_head"],
            layernorm_epsilon=eps,
            fuse_qkv_params=True,
            qkv_weight_interleaved=False,
        )
        self.norm = layers.LayerNorm(hidden, eps, name="norm")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if len(tokens) > (most := self.positions.num_embeddings):
            raise ps.ArgumentError(
                f"Got {len(tokens)} tokens, but the model has {most} positions. Pass fewer."
            )
        x = self.embedding(tokens) + self.positions.weight[: len(tokens), None]
        for block in self.blocks:
            x = block(x)
        return self.logits(self.norm(x))


class Llama(Decoder):
    """Llama 1 to 3, and the models that share their architecture, such as Mistral and SmolLM2."""

    body_prefix = "model"
    block_prefix = "layers"
    outer_names: ClassVar = {
        "embedding.": Source(("embed_tokens",)),
        "norm.": Source(("norm",)),
        "head.": Source(("lm_head",)),
    }
    block_names: ClassVar = {
        "self_attention.layernorm_qkv.layer_norm_": Source(("input_layernorm",)),
        "self_attention.layernorm_qkv.query_": Source(("self_attn.q_proj",)),
        "self_attention.layernorm_qkv.key_": Source(("self_attn.k_proj",)),
        "self_attention.layernorm_qkv.value_": Source(("self_attn.v_proj",)),
        "self_attention.proj.": Source(("self_attn.o_proj",)),
        "layernorm_mlp.layer_norm_": Source(("post_attention_layernorm",)),
        "layernorm_mlp.fc1_": Source(("mlp.gate_proj", "mlp.up_proj")),
        "layernorm_mlp.fc2_": Source(("mlp.down_proj",)),
    }

    def __init__(self, config: Config) -> None:
        hidden = config["hidden_size"]
        heads = config["num_attention_heads"]
        eps = config["rms_norm_eps"]
        super().__init__(config, hidden, tied_by_default=False)
        _setting(config, "hidden_act", "silu", "silu")
        _setting(config, "attention_bias", False, False)
        _setting(config, "mlp_bias", False, False)
        head_size = config.get("head_dim") or hidden // heads
        self.rotary = _rotary(config, head_size)
        self.blocks = _blocks(
            [self.options_of_block(config, n) for n in range(config["num_hidden_layers"])],
            hidden_size=hidden,
            ffn_hidden_size=config["intermediate_size"],
            num_attention_heads=heads,
            num_gqa_groups=config.get("num_key_value_heads"),
            kv_channels=head_size,
            window_size=_window_size(config),
            layernorm_epsilon=eps,
            normalization="RMSNorm",
            activation="swiglu",
            bias=False,
        )
        self.norm = layers.RMSNorm(hidden, eps, name="norm")

    def options_of_block(self, config: Config, index: int) -> dict[str, Any]:
        """What a family has beyond Llama's block."""
        return {}

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        angles = self.rotary(len(tokens), device=tokens.device)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, rotary_pos_emb=angles)
        return self.logits(self.norm(x))


def _with_experts(mixture: str, gate: str, up: str, down: str) -> dict[str, Source]:
    """Llama's names, with those of a mixture in place of the MLP's."""
    expert = f"{mixture}.experts.{EXPERT}"
    return Llama.block_names | {
        "pre_mlp_norm.": Source(("post_attention_layernorm",)),
        "mlp.router_": Source((f"{mixture}.gate",)),
        "mlp.fc1_": Source((f"{expert}.{gate}", f"{expert}.{up}")),
        "mlp.fc2_": Source((f"{expert}.{down}",)),
    }


class Mixtral(Llama):
    """Mistral with a mixture of experts in each block."""

    block_names: ClassVar = _with_experts("block_sparse_moe", "w1", "w3", "w2")

    def options_of_block(self, config: Config, index: int) -> dict[str, Any]:
        mixture = layers.MoE(
            config["hidden_size"],
            config["intermediate_size"],
            config["num_local_experts"],
            top_k=config["num_experts_per_tok"],
            name=f"blocks.{index}.mlp",
        )
        return {"mlp": mixture}


class Qwen3Moe(Llama):
    """It also normalises each head's queries and keys."""

    block_names: ClassVar = _with_experts("mlp", "gate_proj", "up_proj", "down_proj") | {
        "self_attention.q_norm.": Source(("self_attn.q_norm",)),
        "self_attention.k_norm.": Source(("self_attn.k_norm",)),
    }

    def options_of_block(self, config: Config, index: int) -> dict[str, Any]:
        _setting(config, "decoder_sparse_step", 1, 1)
        _setting(config, "mlp_only_layers", [], [], None)
        _setting(config, "use_sliding_window", False, False)
        mixture = layers.MoE(
            config["hidden_size"],
            config["moe_intermediate_size"],
            config.get("num_experts") or config["num_local_experts"],
            top_k=config["num_experts_per_tok"],
            normalize=config.get("norm_topk_prob", False),
            name=f"blocks.{index}.mlp",
        )
        return {
            "mlp": mixture,
            "qk_norm_type": "RMSNorm",
            "qk_norm_eps": config["rms_norm_eps"],
            "qk_norm_before_rope": True,
        }


def _blocks(options_of_each: list[dict[str, Any]], **sizes: Any) -> nn.ModuleList:
    return nn.ModuleList(
        layers.TransformerLayer(
            **sizes,
            **options,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            set_parallel_mode=True,
            name=f"blocks.{index}",
        )
        for index, options in enumerate(options_of_each)
    )


def _rotary(config: Config, head_size: int) -> layers.RotaryPositionEmbedding:
    # Since and before transformers 5.
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    kinds = "default", "linear", "llama3", "yarn"
    if _setting(rope, "rope_type", rope.get("type", "default"), *kinds) in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    base = rope.get("rope_theta") or config.get("rope_theta", 10000.0)
    return layers.RotaryPositionEmbedding(head_size, rotary_base=base, scaling=rope)


def _window_size(config: Config) -> tuple[int, int] | None:
    """Mistral's `sliding_window` counts the query's own position."""
    defaults = {"mistral": 4096, "mixtral": None}
    family = config["model_type"]
    window = config.get("sliding_window", defaults[family]) if family in defaults else None
    return None if window is None else (window - 1, 0)


def _setting(config: Config, key: str, default: object, *supported: object) -> Any:
    value = config.get(key, default)
    if value not in supported:
        raise ps.ArgumentError(
            f"config.json has {key}={value!r}, which this example does not implement. "
            f"Use a model with {' or '.join(map(repr, supported))}."
        )
    return value
