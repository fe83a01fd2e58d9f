"""A model's FLOPs for each token: those of its matrix products, with no recomputation."""

import math
from typing import NamedTuple

from torch import nn

from parallel_state._sharding import is_expert

from ..._index import Entry, ModelIndex
from ..._modules import DotProductAttention, VocabParallelEmbedding


class StageFlops(NamedTuple):
    """One pipeline stage's FLOPs for a token, forward and backward, over all its ranks.

    Attributes:
        of_weights: Those of the products with weights.
        of_attention: Those of attention, to be multiplied by the sequence's length. A causal mask
            halves them, as in Megatron.
    """

    of_weights: float
    of_attention: float

    @classmethod
    def of(cls, index: ModelIndex) -> "StageFlops":
        modules = [module for _, module in index.named_modules()]
        top_k = next((k for one in modules if isinstance(k := getattr(one, "top_k", None), int)), 0)
        matrices = [e for e in index.entries if e.is_parameter and len(e.spec.global_shape) > 1]
        products = [entry for entry in matrices if not _is_embedding(entry)]
        if index.coordinates.ranks["pp"] == index.coordinates.sizes["pp"] - 1:
            products += _embeddings_as_heads(matrices, products)
        of_weights = sum(_flops_of(entry, top_k) for entry in products)
        return cls(of_weights, 3 * sum(map(_attention_flops, modules)))


def _is_embedding(entry: Entry) -> bool:
    return isinstance(entry.module, nn.Embedding | VocabParallelEmbedding)


def _embeddings_as_heads(matrices: list[Entry], products: list[Entry]) -> list[Entry]:
    """Our embedding gives the logits too, unless the stage has another matrix of its shape."""
    shapes = {entry.spec.global_shape for entry in products}
    ours = [entry for entry in matrices if isinstance(entry.module, VocabParallelEmbedding)]
    return [entry for entry in ours[-1:] if entry.spec.global_shape not in shapes]


def _flops_of(entry: Entry, top_k: int) -> float:
    """Two for each element in the forward pass, for the input's gradient, and for its own."""
    shape = entry.spec.global_shape
    elements = math.prod(shape)
    is_stack = is_expert(entry.spec) or entry.name.split(".")[-2:-1] == ["experts"]
    if top_k and is_stack:  # the experts come first, also in a bias
        elements = top_k * math.prod(shape[1:]) if len(shape) > 2 else 0
    return (6 if entry.tensor.requires_grad else 4) * elements


def _attention_flops(module: nn.Module) -> float:
    """In the forward pass, for one query and each token of its sequence."""
    if isinstance(module, DotProductAttention):
        width = module._heads.queries * (module._heads.size + module._value_size)
        return width if "causal" in module.attn_mask_type else 2 * width
    if isinstance(module, nn.MultiheadAttention):
        return 4 * module.embed_dim
    # Transformers' attention. Under a pipeline, that of another stage is there with no parameters.
    heads = getattr(getattr(module, "config", None), "num_attention_heads", None)
    size = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", None)
    is_here = next(module.parameters(), None) is not None
    if heads and size and hasattr(module, "is_causal") and is_here:
        width = heads * (size + getattr(module, "v_head_dim", size))
        return width if module.is_causal else 2 * width
    return 0
