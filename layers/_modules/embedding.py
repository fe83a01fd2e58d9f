"""An embedding table whose rows are split among the tensor-parallel ranks."""

import torch
import torch.nn.functional as F
from typing_extensions import Unpack

from parallel_state._sharding import cut
from parallel_state._text import whole_number
from parallel_state._torch_private import reshape_result

from .._ops.chain import project
from .._ops.checks import require_all, require_indices
from .._ops.projection import Parameters, Projection
from ..mappings import (
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from .base import InitMethod, Layer
from .site import LayerOptions


class VocabParallelEmbedding(Layer):
    """Looks up tokens.

    Each rank holds `ceil(num_embeddings / TP)` rows; those past the end are padding.

    Args:
        sequence_parallel: `forward` returns, and `logits` takes, this rank's part of the first
            dimension.
    """

    weight: torch.Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        sequence_parallel: bool = False,
        init_method: InitMethod | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(options)
        self.num_embeddings = whole_number("num_embeddings", num_embeddings)
        self.embedding_dim = whole_number("embedding_dim", embedding_dim)
        self.sequence_parallel = sequence_parallel and self._site.size > 1
        self._rows = -(-num_embeddings // self._site.size)
        self._declare(
            "weight",
            cut((num_embeddings, embedding_dim), 0, [self._site.span(0, self._rows)]),
            init_method,
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The embeddings of [sequence, batch] tokens, which are the same on every TP rank."""
        size, group = self.num_embeddings, self._site.placement.group(self._site.axis)
        require_indices(f"The input of {self._label}", tokens, self.weight.device)
        rule = (
            f"is outside the vocabulary of {size}. Use 0 to {size - 1}, or a larger num_embeddings."
        )
        require_all((tokens >= 0) & (tokens < size), tokens, "token", rule)
        if group is None:
            return F.embedding(tokens, self.weight)
        rows = tokens - self._site.rank * self._rows
        elsewhere = (rows < 0) | (rows >= self._rows)
        found = F.embedding(rows.masked_fill(elsewhere, 0), self.weight).masked_fill(
            elsewhere.unsqueeze(-1), 0
        )
        if self.sequence_parallel:
            return reduce_scatter_to_sequence_parallel_region(found, group)
        return reduce_from_tensor_model_parallel_region(found, group)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """This rank's columns of `hidden @ weight.T`, for the loss.

        Never in FP8. Padding gets minus infinity.
        """
        dtype = self._check_input(hidden, self.embedding_dim, self.weight)
        group = self._site.placement.group(self._site.axis)
        projection = Projection(
            self._kernels(hidden), dtype, "column", group, self.sequence_parallel
        )
        leading = list(hidden.shape[:-1])
        if self.sequence_parallel:
            leading[0] *= self._site.size
        rows = project(
            hidden.reshape(-1, self.embedding_dim), [(projection, Parameters((self.weight,)))]
        )
        logits = reshape_result(rows, (*leading, self._rows))
        real = max(0, self.num_embeddings - self._site.rank * self._rows)
        if real < self._rows:
            logits[..., real:] = -torch.inf
        return logits

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.name!r}"
