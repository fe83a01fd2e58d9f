"""The reference model: a GPT with rotary positions and tied embeddings."""

from typing import Any

import torch
from torch import nn

from parallel_state._context import ParallelContext
from parallel_state._errors import LayoutError
from parallel_state._placement import Placement
from parallel_state._text import whole_number

from .._ops.cross_entropy import vocab_parallel_cross_entropy
from .._ops.recompute import checkpoint
from .._ops.rotary import RotaryPositionEmbedding
from .base import Layer, Normal
from .embedding import VocabParallelEmbedding
from .norm import LayerNorm
from .transformer import HiddenDropout, TransformerLayer


class GPT(nn.Module):
    """This pipeline rank's chunk `vp_stage` of the model; without a pipeline, all of it.

    The first stage takes [sequence, batch] tokens, and the last returns this rank's columns of the
    logits. Layers that do not divide evenly go to the earlier stages, as the last also computes the
    logits.

    Args:
        recompute: Keep only each layer's input for the backward pass.
        options: `backend`, `device` and `params_dtype`, for every layer.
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
        vp_stage: int = 0,
        context: ParallelContext | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._placement = placement = Placement(context)
        self.vocab_size, self.recompute = vocab_size, recompute
        self._splits = placement.sizes["cp"] * (placement.sizes["tp"] if sequence_parallel else 1)
        held = _own_layers(whole_number("num_layers", num_layers), placement, vp_stage)
        self.is_first, self.is_last = held.start == 0, held.stop == num_layers
        options |= {"context": context, "sequence_parallel": sequence_parallel}

        if self.is_first or self.is_last:  # equal names tie the two ends' copies
            self.embedding = VocabParallelEmbedding(
                vocab_size, hidden_size, init_method=Normal(0.02), name="embedding", **options
            )
            self._dropout = HiddenDropout(
                "dropout", dropout, self.embedding._site, sequence_parallel
            )
        self.layers = nn.ModuleDict()
        for index in held:
            self.layers[str(index)] = TransformerLayer(
                hidden_size,
                ffn_hidden_size or 4 * hidden_size,
                num_attention_heads,
                hidden_dropout=dropout,
                attention_dropout=dropout,
                set_parallel_mode=True,
                init_method=Normal(0.02),
                output_layer_init_method=Normal(0.02 / (2 * num_layers) ** 0.5),
                name=f"layers.{index}",
                **options,
            )
        self.rotary = RotaryPositionEmbedding(hidden_size // num_attention_heads)
        if self.is_last:
            self.final_norm = LayerNorm(hidden_size, name="final_norm", **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            x = self._dropout(self.embedding(x), self.training)
        angles = self.rotary(x.shape[0] * self._splits, device=x.device)
        for layer in self.layers.values():
            x = (
                checkpoint(layer, x, rotary_pos_emb=angles)
                if self.recompute
                else layer(x, rotary_pos_emb=angles)
            )
        return self.embedding.logits(self.final_norm(x)) if self.is_last else x

    def reset_parameters(self) -> None:
        """Give every layer its initial values, as after `to_empty`."""
        for layer in (*self.layers.values(), *self.children()):
            if isinstance(layer, Layer):
                layer.reset_parameters()

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Each token's cross entropy."""
        backend = next(
            module for module in self.modules() if isinstance(module, Layer)
        )._site.backend
        return vocab_parallel_cross_entropy(
            logits,
            target,
            vocab_size=self.vocab_size,
            context=self._placement.context,
            backend=backend,
        )


def _own_layers(layers: int, placement: Placement, vp_stage: int) -> range:
    ranks, context = placement.sizes["pp"], placement.context
    chunks = (context and context.layout.vpp) or 1
    if whole_number("vp_stage", vp_stage, 0) >= chunks:
        raise LayoutError(
            f"vp_stage={vp_stage}, but each rank has {chunks} chunks. Use 0 to {chunks - 1}."
        )
    if layers < ranks * chunks:
        raise LayoutError(
            f"num_layers={layers} cannot fill pp x vpp = {ranks * chunks} stages. Add layers, or "
            "use fewer stages."
        )
    stage, (each, extra) = vp_stage * ranks + placement.ranks["pp"], divmod(layers, ranks * chunks)
    start = stage * each + min(stage, extra)
    return range(start, start + each + (stage < extra))
