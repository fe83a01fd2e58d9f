"""Cross entropy on logits whose vocabulary is split among the tensor-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state._context import ParallelContext
from parallel_state._current import current
from parallel_state._errors import ArgumentError

from .checks import refuse_second_derivative, require_all, require_indices
from .collectives import all_reduce_


def vocab_parallel_cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    *,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    context: ParallelContext | None = None,
) -> torch.Tensor:
    """Each token's loss, as `F.cross_entropy(reduction="none")` gives it on the whole vocabulary.

    Args:
        logits: [..., ceil(vocab_size / TP)], this rank's columns. The loss is in float32 or wider.
        target: [...], the same on every tensor-parallel rank.
        vocab_size: The true size. It keeps padding out of the loss, and lets the width be checked.
        context: By default the current one.
    """
    context = context or current()
    ranks, width = 1 if context is None else context.layout.tp, logits.shape[-1]
    vocab_size = width * ranks if vocab_size is None else vocab_size
    if width != (expected := -(-vocab_size // ranks)):
        raise ArgumentError(
            f"The logits have {width} columns, but each of {ranks} tensor-parallel ranks holds {expected} of "
            f"vocab_size={vocab_size}. Pass this rank's shard, not the gathered logits."
        )
    if logits.shape[:-1] != target.shape:
        raise ArgumentError(
            f"The logits have shape {tuple(logits.shape)} and the target {tuple(target.shape)}. "
            "Pass one target for each row of logits."
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing={label_smoothing!r} is not valid. Pass a number from 0 to 1.")
    require_indices("target", target, logits.device)
    counted = target != ignore_index
    rule = f"is outside the vocabulary of {vocab_size}. Use 0 to {vocab_size - 1}, or ignore_index={ignore_index}."
    require_all(~counted | (target >= 0) & (target < vocab_size), target, "target", rule)

    rows, labels = logits.reshape(-1, width), target.flatten().long()
    if context is None or ranks == 1:
        loss = F.cross_entropy(
            _widen(rows), labels, reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
        )
    else:
        loss = _ShardedCrossEntropy.apply(
            rows, labels, counted.flatten(), label_smoothing, vocab_size, context.group("tp")
        )
    return loss.view(target.shape)


class _ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: torch.Tensor,
        target: torch.Tensor,
        counted: torch.Tensor,
        smoothing: float,
        vocab_size: int,
        group: dist.ProcessGroup,
    ) -> torch.Tensor:
        width = logits.shape[1]
        first = group.rank() * width
        real = _widen(logits[:, : max(0, vocab_size - first)])  # the rest is padding
        top = real.amax(1) if real.shape[1] else real.new_full(target.shape, -torch.inf)
        dist.all_reduce(top, dist.ReduceOp.MAX, group)
        shifted = real - top[:, None]

        column = (target - first).clamp(0, width - 1)[:, None]
        is_here = (target >= first) & (target < first + width)
        terms = [shifted.exp().sum(1), torch.where(is_here, logits.gather(1, column)[:, 0] - top, 0)]
        sums = all_reduce_(torch.stack([*terms, shifted.sum(1)] if smoothing else terms), group).wait()
        log_total = sums[0].log()
        loss = log_total - (1 - smoothing) * sums[1]
        if smoothing:
            loss = loss - smoothing / vocab_size * sums[2]

        ctx.smoothing, ctx.vocab_size, ctx.real_width = smoothing, vocab_size, real.shape[1]
        ctx.save_for_backward(logits, top, log_total, column, is_here, counted)
        return torch.where(counted, loss, 0)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        logits, top, log_total, column, is_here, counted = ctx.saved_tensors
        result = (logits - top[:, None]).sub_(log_total[:, None]).exp_().sub_(ctx.smoothing / ctx.vocab_size)
        result.scatter_add_(1, column, is_here[:, None].to(result.dtype) * (ctx.smoothing - 1))
        result[:, ctx.real_width :] = 0
        return result.mul_(torch.where(counted, grad, 0)[:, None]), None, None, None, None, None


def _widen(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
