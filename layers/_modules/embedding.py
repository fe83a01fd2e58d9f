"""An embedding table whose rows are split among the tensor-parallel ranks."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from typing_extensions import Unpack

from parallel_state import ArgumentError
from parallel_state._sharding import cut, equal_shares
from parallel_state._torch_private import works_in_place
from parallel_state._validation import ceil_div, whole_number

from .._ops import (
    Cut,
    Parameters,
    TensorParallel,
    gather_from_tensor_model_parallel_region,
    project,
    projection_for,
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    require_all,
    require_indices,
    shared_input,
)
from .base import Layer
from .config import LayerOptions
from .init import InitMethod


class VocabParallelEmbedding(Layer):
    """An embedding table whose rows are split among the tensor-parallel ranks.

    Each rank holds `ceil(num_embeddings / TP)` rows. Those past the end are padding.

    Example:
        embedding = layers.VocabParallelEmbedding(50257, 768, name="embedding")
        logits = embedding.logits(blocks(embedding(tokens)))
        loss = layers.vocab_parallel_cross_entropy(logits, targets, vocab_size=50257)

    Args:
        num_embeddings: The size of the whole vocabulary.
        embedding_dim: The size of each embedding.
        sequence_parallel: `forward` returns, and `logits` takes, this rank's part of the first
            dimension.
        init_method: Fills the whole table, of which each rank then keeps its rows.
        options: The keywords of every layer: see `Linear`.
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
        self._config.log_if_one_process()
        self.num_embeddings = whole_number("num_embeddings", num_embeddings)
        self.embedding_dim = whole_number("embedding_dim", embedding_dim)
        self.sequence_parallel = sequence_parallel and self._config.size > 1
        self._rows = ceil_div(num_embeddings, self._config.size)
        spans = equal_shares(self._rows, 1, self._config.size, self._config.rank)
        self._declare("weight", cut((num_embeddings, embedding_dim), 0, spans), init_method)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Look up the embeddings of `tokens`.

        Args:
            tokens: [sequence, batch], the same on every tensor-parallel rank.
        """
        group = self._config.group()
        require_indices(f"The input of {self._label}", tokens, self.weight.device)
        found = look_up_own_rows(
            tokens, partial(_look_up, table=self.weight), self.num_embeddings, group, self._label
        )
        if group is not None and self.sequence_parallel:
            found = reduce_scatter_to_sequence_parallel_region(found, group)
        elif group is not None:
            found = reduce_from_tensor_model_parallel_region(found, group)
        return Cut.propagate(tokens, found)

    @works_in_place
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Compute this rank's columns of the logits, `hidden @ weight.T`. They never use FP8.

        The columns of padding are minus infinity.

        Args:
            hidden: [sequence, batch, embedding_dim].
        """
        dtype = self._check_input(hidden, self.embedding_dim, self.weight)
        group = self._config.group()
        parallel = TensorParallel(group, self.sequence_parallel, self._config.tp_comm_overlap)
        projection = projection_for("column", parallel)(self._backend_for(hidden), dtype)
        leading = list(hidden.shape[:-1])
        if self.sequence_parallel:
            leading[0] *= self._config.size
        logits = project(
            hidden, [(projection, Parameters((self.weight,)))], leading, self._queue_for_wgrads()
        )
        real = max(0, self.num_embeddings - self._config.rank * self._rows)
        if real < self._rows:
            logits[..., real:] = -torch.inf
        return logits

    def gather_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Gather the whole vocabulary's logits, without padding, on every tensor-parallel rank.

        They are for sampling, or for a loss that every one of those ranks computes alike.

        Example:
            next_token = embedding.gather_logits(embedding.logits(hidden))[-1].argmax(-1)

        Args:
            logits: This rank's columns, as `logits` gives them.
        """
        if logits.dim() == 0 or logits.shape[-1] != self._rows:
            raise ArgumentError(
                f"{self._label} holds {self._rows} columns of the logits on this rank, but got "
                f"shape {tuple(logits.shape)}. Pass what its logits() returns."
            )
        group = self._config.group()
        if group is None:
            return logits
        padded = gather_from_tensor_model_parallel_region(logits, group)
        return padded[..., : self.num_embeddings].contiguous()

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.name!r}"


def look_up_own_rows(
    tokens: torch.Tensor,
    look_up: Callable[[torch.Tensor], torch.Tensor],
    size: int,
    group: dist.ProcessGroup | None,
    label: str,
) -> torch.Tensor:
    """This rank's term of the embeddings: zeros for the tokens whose rows are on other ranks.

    Args:
        look_up: Takes indices into this rank's rows.
        size: The size of the whole vocabulary.
    """
    rule = f"is outside the vocabulary of {size}. Use 0 to {size - 1}, or a larger num_embeddings."
    require_all((tokens >= 0) & (tokens < size), tokens, "token", rule)
    if group is None:
        return look_up(tokens)
    tokens = shared_input(tokens, group, "tokens", f"The input of {label}")
    held = ceil_div(size, group.size())
    rows = tokens - group.rank() * held
    elsewhere = (rows < 0) | (rows >= held)
    return look_up(rows.masked_fill(elsewhere, 0)).masked_fill(elsewhere.unsqueeze(-1), 0)


def _look_up(rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """`F.embedding`, through float32 where a CPU trains a 16-bit table.

    A CPU adds up a row's gradient in the table's dtype, and bfloat16 stops growing at 256 tokens.
    """
    is_trained = table.requires_grad and torch.is_grad_enabled()
    if table.is_cpu and table.dtype.itemsize == 2 and is_trained:
        return F.embedding(rows, table.float()).to(table.dtype)
    return F.embedding(rows, table)
