"""The reference model: a GPT with rotary positions and tied embeddings.

It uses public names alone, so it can be copied out as the start of a model of your own.
"""

import operator
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

import parallel_state as ps

from .._modules import (
    Dropout,
    InferenceParams,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    MoE,
    RMSNorm,
    RotaryPositionEmbedding,
    TransformerLayer,
    VocabParallelEmbedding,
    normal_init,
)
from .._ops import checkpoint, linear_cross_entropy, vocab_parallel_cross_entropy

_INIT_STD = 0.02
_LAYERS = (
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    MoE,
    RMSNorm,
    TransformerLayer,
    VocabParallelEmbedding,
)


class GPT(nn.Module):
    """A GPT, or under pipeline parallelism this rank's chunk of it.

    Layers that do not divide evenly go to the earlier stages, as the last also computes the logits.

    Example:
        model = layers.GPT(256, 64, num_layers=4, num_attention_heads=8)
        model.loss(model(tokens[:-1]), tokens[1:]).mean().backward()

    Args:
        vocab_size: The number of different tokens.
        hidden_size: The size of each token's activations.
        num_layers: The transformer layers of the whole model.
        num_attention_heads: The heads of each layer, over all ranks.
        ffn_hidden_size: The size inside each MLP; by default `4 * hidden_size`.
        dropout: The probability of dropout after the embedding, in attention and before each
            residual add.
        sequence_parallel: Split the sequence among the tensor-parallel ranks between the products.
        recompute: Keep only each layer's input for the backward pass.
        window_size, cp_comm_type: For attention: see `DotProductAttention`.
        moe: Makes every MLP a `MoE` with these keywords, such as `{"num_experts": 8}`.
        vp_stage: Which of this rank's chunks it is, under an interleaved schedule.
        context: By default the current one.
        options: `backend`, `device`, `params_dtype` and `tp_comm_overlap`, for every layer.
    """

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        num_layers: int,
        num_attention_heads: int,
        *,
        ffn_hidden_size: int | None = None,
        dropout: float = 0.0,
        sequence_parallel: bool = False,
        recompute: bool = False,
        window_size: tuple[int, int] | None = None,
        cp_comm_type: str | None = None,
        moe: Mapping[str, Any] | None = None,
        vp_stage: int = 0,
        context: ps.ParallelContext | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        num_layers = _whole_number("num_layers", num_layers, least=1)
        vp_stage = _whole_number("vp_stage", vp_stage, least=0)
        self.vocab_size = vocab_size
        self.recompute = recompute
        self.shared_settings = {
            "num_layers": num_layers,
            "sequence_parallel": sequence_parallel,
            "window_size": window_size,
            "moe": moe,
        }
        self._context = context or ps.current()
        self._backend = options.get("backend", "auto")
        with nullcontext() if context is None else ps.use(context):
            held = _own_layers(num_layers, vp_stage)
            self._splits = _sequence_splits(sequence_parallel)
        self.is_first = held.start == 0
        self.is_last = held.stop == num_layers
        options |= {"context": context, "sequence_parallel": sequence_parallel}

        if self.is_first or self.is_last:
            self.embedding = VocabParallelEmbedding(
                vocab_size,
                hidden_size,
                init_method=normal_init(_INIT_STD),
                name="embedding",  # equal names tie the two ends' copies
                **options,
            )
        self.layers = nn.ModuleDict()
        inner_size = ffn_hidden_size or 4 * hidden_size
        block_options: dict[str, Any] = {
            **options,
            "init_method": normal_init(_INIT_STD),
            "output_layer_init_method": normal_init(_INIT_STD / (2 * num_layers) ** 0.5),
        }
        for index in held:
            name = f"layers.{index}"
            mlp = None
            if moe is not None:
                mlp = MoE(hidden_size, inner_size, name=f"{name}.mlp", **moe, **block_options)
            self.layers[str(index)] = TransformerLayer(
                hidden_size,
                inner_size,
                num_attention_heads,
                hidden_dropout=dropout,
                attention_dropout=dropout,
                window_size=window_size,
                cp_comm_type=cp_comm_type,
                set_parallel_mode=True,
                mlp=mlp,
                name=name,
                **block_options,
            )
        self.rotary = RotaryPositionEmbedding(hidden_size // num_attention_heads)
        if self.is_last:
            self.final_norm = LayerNorm(hidden_size, name="final_norm", **options)
        if self.is_first:
            self._dropout = Dropout(
                dropout,
                name="embedding",
                sequence_parallel=sequence_parallel,
                context=context,
                backend=self._backend,
            )

    def forward(
        self,
        x: torch.Tensor,
        *,
        cu_seqlens: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        target: torch.Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> torch.Tensor:
        """This chunk's output, which on the last stage is this rank's columns of the logits.

        Args:
            x: On the first stage [sequence, batch] tokens, and elsewhere the previous one's output.
            cu_seqlens: The boundaries of documents that are packed into a batch of one, from 0 and
                in the whole sequence.
            attention_mask: True where a key is hidden, beyond the causal mask.
            target: [sequence, batch] tokens. The last stage then returns each one's loss, and never
                holds all the logits. Other stages ignore it.
            inference_params: A KV cache. The tokens are then its step's new ones, padded on the
                right to the longest sequence's.
        """
        length = new_tokens = None
        if isinstance(inference_params, InferenceParams) and inference_params.sequences:
            length, new_tokens = _longest(inference_params)
            x = self._splittable(x, new_tokens) if self.is_first else x
            target = None if target is None else self._splittable(target, new_tokens)
        if self.is_first:
            x = self._dropout(self.embedding(x))
        angles = self.rotary(length or x.shape[0] * self._splits, device=x.device)
        # A layer of the user's in place of ours need not know the keywords that are not in use.
        keywords = {
            "cu_seqlens": cu_seqlens,
            "attention_mask": attention_mask,
            "inference_params": inference_params,
        }
        given = {name: value for name, value in keywords.items() if value is not None}
        for layer in self.layers.values():
            if self.recompute:
                x = checkpoint(layer, x, rotary_pos_emb=angles, **given)
            else:
                x = layer(x, rotary_pos_emb=angles, **given)
        if not self.is_last:
            return x
        if target is None:
            y = self.embedding.logits(self.final_norm(x))
        else:
            y = linear_cross_entropy(
                self.final_norm(x),
                self.embedding.weight,
                target,
                vocab_size=self.vocab_size,
                sequence_parallel=self.embedding.sequence_parallel,
                context=self._context,
                backend=self._backend,
            )
        return y if new_tokens is None else y[:new_tokens]

    def reset_parameters(self) -> None:
        """Give every layer its initial values, as after `to_empty`."""
        for layer in (*self.layers.values(), *self.children()):
            if isinstance(layer, _LAYERS):  # a module of another kind may hold loaded weights
                layer.reset_parameters()

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Each token's cross entropy.

        Args:
            logits: The last stage's output.
            target: [sequence, batch] tokens.
        """
        return vocab_parallel_cross_entropy(
            logits,
            target,
            vocab_size=self.vocab_size,
            context=self._context,
            backend=self._backend,
        )

    def _splittable(self, tokens: torch.Tensor, new_tokens: int) -> torch.Tensor:
        """A decoding step's tokens, padded so that sequence parallelism can split them."""
        if len(tokens) != new_tokens:
            raise ps.ArgumentError(
                f"The GPT got {len(tokens)} rows of tokens, but pre_step() was told of at most "
                f"{new_tokens} new ones in a sequence. Pass the new tokens alone."
            )
        return torch.cat([tokens, tokens.new_zeros(-len(tokens) % self._splits, *tokens.shape[1:])])


def _longest(cache: InferenceParams) -> tuple[int, int]:
    """The most tokens that a sequence has after the cache's step, and the most that are new."""
    after, before = cache.sequences, cache.sequences_pre_step
    return max(after.values()), max(after[key] - before[key] for key in after)


def _own_layers(num_layers: int, vp_stage: int) -> range:
    """The numbers of the transformer layers that this chunk holds."""
    context = ps.current()
    chunks = 1
    if context is not None and context.layout.vpp is not None:
        chunks = context.layout.vpp
    if vp_stage >= chunks:
        raise ps.LayoutError(
            f"vp_stage={vp_stage}, but each rank has {chunks} chunks. Use 0 to {chunks - 1}."
        )
    ranks = _or_default(ps.get_pipeline_model_parallel_world_size, default=1)
    if num_layers < ranks * chunks:
        raise ps.LayoutError(
            f"num_layers={num_layers} cannot fill pp x vpp = {ranks * chunks} stages. "
            "Add layers, or use fewer stages."
        )
    stage = vp_stage * ranks + _or_default(ps.get_pipeline_model_parallel_rank, default=0)
    each, longer_stages = divmod(num_layers, ranks * chunks)
    start = stage * each + min(stage, longer_stages)
    count = each + 1 if stage < longer_stages else each
    return range(start, start + count)


def _sequence_splits(sequence_parallel: bool) -> int:
    """Among how many ranks a sequence is split between two layers."""
    splits = _or_default(ps.get_context_parallel_world_size, default=1)
    if sequence_parallel:
        splits *= _or_default(ps.get_tensor_model_parallel_world_size, default=1)
    return splits


def _or_default(accessor: Callable[[], int], default: int) -> int:
    """The accessor's answer, or `default` if there is no context and so nothing is sharded."""
    try:
        return accessor()
    except ps.NotInitializedError:
        return default


def _whole_number(name: str, value: int, least: int) -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or operator.index(value) < least:
        raise ps.ArgumentError(
            f"{name}={value!r} is not valid: pass a whole number that is at least {least}."
        )
    return operator.index(value)
