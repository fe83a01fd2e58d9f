"""The output layer and its cross entropy in one, so that the logits are never all in memory.

It goes through the vocabulary in chunks. Each row of the weight's gradient is then written once,
and only the small gradient of the input is summed over chunks.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from parallel_state import ArgumentError, ParallelContext, current
from parallel_state._sharding import is_dtensor
from parallel_state._torch_private import (
    AutogradContext,
    function_result,
    reshape_result,
    works_in_place,
)
from parallel_state._validation import ceil_div, whole_number

from .._backends import CrossEntropyRows, at_least_float32, choose
from .autocast import is_autocast_on, without_autocast
from .checks import refuse_second_derivative, require_all
from .collectives import all_reduce_
from .cross_entropy import VocabLoss
from .mappings import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region

# The number of logits in a chunk. A CPU wants them in its cache, and a GPU few launches.
_CPU_LOGITS = 1 << 20
_GPU_LOGITS = 1 << 26
_FEWEST_WORDS = 256  # narrower products are slow
_COMPILED_CHUNKS = 16  # a compiler unrolls the loop


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    *,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    sequence_parallel: bool = False,
    chunk_size: int | None = None,
    context: ParallelContext | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Each token's cross entropy of the logits `hidden @ weight.T`, without keeping them.

    The backward pass computes the logits again, which is one product more than the usual three.

    Example:
        losses = layers.linear_cross_entropy(hidden, embedding.weight, targets, vocab_size=50257)

    Args:
        hidden: [sequence, ..., features], the same on every tensor-parallel rank.
        weight: [ceil(vocab_size / TP), features], this rank's rows, as a `VocabParallelEmbedding`
            holds them.
        target: [sequence, ...], the same on every tensor-parallel rank.
        label_smoothing, ignore_index: As for `vocab_parallel_cross_entropy`.
        vocab_size: The true size. It is needed if the last rows are padding.
        sequence_parallel: `hidden` is this rank's part of the first dimension. `target` and the
            result are still whole.
        chunk_size: How many words' logits exist at a time. By default it suits the device.
        context: By default the current one.
        backend: As for the layers.
    """
    context = context or current()
    group = None if context is None or context.layout.tp == 1 else context.group("tp")
    dtype = _check_operands(hidden, weight)
    loss = VocabLoss(
        choose(backend, hidden.device).backend,
        group,
        vocab_size=_checked_vocab_size(vocab_size, weight, group),
        smoothing=label_smoothing,
        ignore_index=ignore_index,
    )
    counted = loss.checked_target_mask(target, hidden.device)
    hidden = hidden.to(dtype)
    if group is not None and sequence_parallel:
        hidden = gather_from_sequence_parallel_region(hidden, group=group)
    elif group is not None:
        hidden = copy_to_tensor_model_parallel_region(hidden, group)
    if hidden.shape[:-1] != target.shape:
        raise ArgumentError(
            f"hidden has shape {tuple(hidden.shape)} and the target {tuple(target.shape)}. Pass "
            "one target for each token, and sequence_parallel=True if the ranks split hidden."
        )
    rows = hidden.reshape(-1, hidden.shape[-1])
    chunk_size = _chunk_size(chunk_size, rows, len(weight))
    losses = _LinearCrossEntropy.apply(
        rows, weight, target.flatten().long(), counted.flatten(), loss, chunk_size
    )
    return reshape_result(losses, tuple(target.shape))


def _check_operands(hidden: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    """Check the operands' shapes, devices and dtypes, and return the dtype to multiply in."""
    if is_dtensor(weight):
        raise ArgumentError(
            "weight is a DTensor, as under FSDP2 outside its module's forward(). Call "
            "linear_cross_entropy() inside that forward(), where the weight is gathered."
        )
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:] or hidden.device != weight.device:
        raise ArgumentError(
            f"hidden has shape {tuple(hidden.shape)} on {hidden.device}, and weight "
            f"{tuple(weight.shape)} on {weight.device}. Pass [..., features] and [words, features] "
            "on one device."
        )
    if is_autocast_on(hidden) and hidden.dtype != torch.float64:
        return torch.get_autocast_dtype(hidden.device.type)
    if hidden.dtype != weight.dtype:
        raise ArgumentError(
            f"hidden is {hidden.dtype}, but weight is {weight.dtype}. Convert one of them, or run "
            "under torch.autocast."
        )
    return hidden.dtype


def _checked_vocab_size(
    vocab_size: int | None, weight: torch.Tensor, group: dist.ProcessGroup | None
) -> int:
    ranks = 1 if group is None else group.size()
    if vocab_size is not None:
        if len(weight) != (expected := ceil_div(whole_number("vocab_size", vocab_size), ranks)):
            raise ArgumentError(
                f"weight has {len(weight)} rows, but each of {ranks} tensor-parallel ranks holds "
                f"{expected} of vocab_size={vocab_size}. Pass this rank's shard."
            )
        return vocab_size
    if group is not None:
        # A row of padding is zeros, and would count as a word.
        is_padding = ~weight.detach()[-1:].any(1) & (group.rank() == ranks - 1)
        ends_in_padding = all_reduce_(is_padding.int(), group).wait()
        last_row = torch.full_like(ends_in_padding, len(weight) * ranks - 1)
        rule = "of the weight is zeros, as padding is. Pass vocab_size."
        require_all(ends_in_padding == 0, last_row, "row", rule)
    return len(weight) * ranks


def _chunk_size(given: int | None, rows: torch.Tensor, words: int) -> int:
    if given is not None:
        return whole_number("chunk_size", given)
    if torch.compiler.is_compiling():  # not by the tokens, so that one graph serves any number
        size = words // _COMPILED_CHUNKS
    else:
        size = (_CPU_LOGITS if rows.is_cpu else _GPU_LOGITS) // max(1, len(rows))
    return max(1, size // _FEWEST_WORDS) * _FEWEST_WORDS


def _logits_in_chunks(
    hidden: torch.Tensor, weight: torch.Tensor, loss: VocabLoss, size: int
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Each chunk's words, their weights and their logits. Padding is in no chunk."""
    _, columns = loss.local_vocab_range(len(weight))
    for start in range(0, columns, size):
        words = slice(start, min(start + size, columns))
        part = weight[words].to(hidden.dtype)
        yield words, part, loss.backend.output(hidden, (part,), None, hidden.dtype)


class _LinearCrossEntropy(torch.autograd.Function):
    """The loss, in chunks of this rank's words. It saves no logits, only two numbers for a row."""

    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        target: torch.Tensor,
        counted: torch.Tensor,
        loss: VocabLoss,
        chunk_size: int,
    ) -> torch.Tensor:
        first, columns = loss.local_vocab_range(len(weight))
        target = target - first
        zeros = at_least_float32(hidden.new_zeros(len(hidden)))
        top = torch.full_like(zeros, torch.finfo(zeros.dtype).min)  # each row's largest logit
        exponentials = at_target = logit_sum = zeros
        with without_autocast(hidden):
            for words, _, logits in _logits_in_chunks(hidden, weight, loss, chunk_size):
                width = logits.shape[1]
                sums = loss.backend.softmax_sums(logits, loss.smoothing > 0, top.maximum)
                exponentials = exponentials * (top - sums.top).exp() + sums.exponentials
                top = sums.top
                if sums.logits is not None:
                    logit_sum = logit_sum + sums.logits + width * top
                column = (target - words.start).clamp(0, width - 1)
                found = logits.gather(1, column[:, None])[:, 0]
                at_target = torch.where(column == target - words.start, found, at_target)

        own_top = top
        top = loss.all_reduce_max(own_top.clone())
        losses, log_total = loss.from_sums(
            exponentials * (own_top - top).exp(),
            torch.where((target >= 0) & (target < columns), at_target - top, 0),
            logit_sum - columns * top if loss.smoothing else None,
        )
        ctx.loss = loss
        ctx.chunk_size = chunk_size
        ctx.save_for_backward(hidden, weight, target, counted, top, log_total)
        return function_result(torch.where(counted, losses, 0))

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        hidden, weight, target, counted, top, log_total = ctx.saved_tensors
        loss: VocabLoss = ctx.loss
        backend = loss.backend
        grad = torch.where(counted, grad, 0)
        wide = torch.promote_types(hidden.dtype, torch.float32)
        of_hidden = hidden.new_zeros(hidden.shape, dtype=wide) if ctx.needs_input_grad[0] else None
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        with without_autocast(hidden):
            for words, part, logits in _logits_in_chunks(hidden, weight, loss, ctx.chunk_size):
                rows = CrossEntropyRows(top, log_total, target - words.start, grad)
                of_logits = backend.cross_entropy_gradient(
                    logits, logits.shape[1], rows, loss.smoothing, loss.vocab_size
                ).to(hidden.dtype)
                if of_hidden is not None:
                    of_hidden += backend.input_gradient(of_logits, (part,), hidden.dtype)
                if of_weight is not None:
                    of_weight[words] = backend.weight_gradient(of_logits, hidden, hidden.dtype)
        of_hidden = None if of_hidden is None else of_hidden.to(hidden.dtype)
        return of_hidden, of_weight, None, None, None, None
