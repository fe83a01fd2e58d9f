"""Cross entropy on logits whose vocabulary is split among the tensor-parallel ranks."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F

from parallel_state import ArgumentError, ParallelContext, current
from parallel_state._torch_private import (
    AutogradContext,
    are_plain_tensors,
    assert_on_device,
    is_capturing,
    works_in_place,
)
from parallel_state._validation import ceil_div, probability
from parallel_state._waits import all_reduce_max_

from .._backends import Backend, CrossEntropyRows, at_least_float32, choose
from .checks import refuse_second_derivative, require_all, require_indices
from .collectives import all_gather, all_reduce_
from .shared_inputs import shared_input


def vocab_parallel_cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    *,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    context: ParallelContext | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Each token's loss, as `F.cross_entropy(reduction="none")` gives it on the whole vocabulary.

    Example:
        losses = layers.vocab_parallel_cross_entropy(logits, targets, vocab_size=50257)

    Args:
        logits: [..., ceil(vocab_size / TP)], this rank's columns. The loss is in float32 or wider.
        target: [...], the same on every tensor-parallel rank.
        label_smoothing: The share of the target's probability that is spread over all words.
        ignore_index: A target that gets a loss of zero.
        vocab_size: The true size. It keeps padding out of the loss, and lets the width be checked.
            Without it, label smoothing looks for padding of minus infinity, and a GPU waits.
            A compiled or captured graph cannot, and refuses such padding.
        context: By default the current one.
        backend: As for the layers.
    """
    context = context or current()
    ranks = 1 if context is None else context.layout.tp
    width = logits.shape[-1]
    group = None if context is None or ranks == 1 else context.group("tp")
    if vocab_size is None:
        vocab_size = width * ranks
        if group is not None and label_smoothing > 0:  # which would spread over the padding too
            vocab_size -= _padding_of(logits, group)
    if width != (expected := ceil_div(vocab_size, ranks)):
        raise ArgumentError(
            f"The logits have {width} columns, but each of {ranks} tensor-parallel ranks holds "
            f"{expected} of vocab_size={vocab_size}. Pass this rank's shard, not the gathered "
            "logits."
        )
    if logits.shape[:-1] != target.shape:
        raise ArgumentError(
            f"The logits have shape {tuple(logits.shape)} and the target {tuple(target.shape)}. "
            "Pass one target for each row of logits."
        )
    loss = VocabLoss(
        choose(backend, logits.device).backend,
        group,
        vocab_size=vocab_size,
        smoothing=label_smoothing,
        ignore_index=ignore_index,
    )
    counted = loss.checked_target_mask(target, logits.device)
    rows = logits.reshape(-1, width)
    labels = target.flatten().long()
    if group is None and not loss.backend.has_fused_cross_entropy(rows):
        return loss.by_torch(rows, labels).view(target.shape)
    if group is None and rows.requires_grad:
        # As with torch's loss, the caller may overwrite the logits before the backward pass.
        rows = rows.clone()
    return _CrossEntropy.apply(rows, labels, counted.flatten(), loss).view(target.shape)


def _padding_of(logits: torch.Tensor, group: dist.ProcessGroup) -> int:
    """How many of the last columns, over all ranks, are all minus infinity.

    A graph cannot read that number on the host, so it refuses any: the loss would be infinite.
    """
    if not logits.numel() or logits.is_meta:
        return 0
    most = group.size() - 1
    ends = logits.detach()[..., -most:]
    own = ends.isneginf().reshape(-1, ends.shape[-1]).all(0).int()
    is_padding = all_gather(own, group).wait()[-most:]
    if are_plain_tensors(logits) and not is_capturing(logits.device):
        return int(is_padding.flip(0).cumprod(0).sum())
    assert_on_device(
        is_padding[-1] == 0,
        "The last column of the logits is minus infinity, as padding is, and in a compiled or "
        "captured graph label smoothing cannot count the padding. Pass vocab_size.",
    )
    return 0


@dataclass
class VocabLoss:
    """The settings of a vocabulary-parallel cross entropy, and the steps that both losses share."""

    backend: Backend
    group: dist.ProcessGroup | None
    vocab_size: int
    smoothing: float
    ignore_index: int

    def checked_target_mask(self, target: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Check the targets and `smoothing`, and return which targets are not ignored."""
        probability("label_smoothing", self.smoothing)
        require_indices("target", target, device)
        target = shared_input(target, self.group, "targets", "The target of the loss")
        size = self.vocab_size
        counted = target != self.ignore_index
        rule = (
            f"is outside the vocabulary of {size}. Use 0 to {size - 1}, or "
            f"ignore_index={self.ignore_index}."
        )
        require_all(~counted | (target >= 0) & (target < size), target, "target", rule)
        return counted

    def from_sums(
        self, exponentials: torch.Tensor, at_target: torch.Tensor, logit_sum: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's loss and the log of its total, from this rank's sums of shifted logits."""
        terms = [exponentials, at_target]
        if logit_sum is not None:
            terms.append(logit_sum)
        sums = torch.stack(terms)
        if self.group is not None:
            sums = all_reduce_(sums, self.group).wait()
        log_total = sums[0].log()
        losses = log_total - (1 - self.smoothing) * sums[1]
        if self.smoothing:
            losses = losses - self.smoothing / self.vocab_size * sums[2]
        return losses, log_total

    def by_torch(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Each row's loss by `F.cross_entropy`, which needs the whole vocabulary on this rank."""
        wide = at_least_float32(logits)
        return F.cross_entropy(
            wide,
            target,
            reduction="none",
            ignore_index=self.ignore_index,
            label_smoothing=self.smoothing,
        )

    def local_vocab_range(self, width: int) -> tuple[int, int]:
        """The first word of this rank's `width` columns, and how many of them are not padding."""
        first = 0 if self.group is None else self.group.rank() * width
        return first, min(width, max(0, self.vocab_size - first))

    def all_reduce_max(self, top: torch.Tensor) -> torch.Tensor:
        return all_reduce_max_(top, self.group)


class _CrossEntropy(torch.autograd.Function):
    """The cross entropy, which saves only the logits as they are and a few numbers for each row."""

    @staticmethod
    @works_in_place
    def forward(
        ctx: AutogradContext,
        logits: torch.Tensor,
        target: torch.Tensor,
        counted: torch.Tensor,
        loss: VocabLoss,
    ) -> torch.Tensor:
        first, columns = loss.local_vocab_range(logits.shape[1])
        top, exponentials, logit_sum = loss.backend.softmax_sums(
            logits[:, :columns], loss.smoothing > 0, loss.all_reduce_max
        )
        column = (target - first).clamp(0, logits.shape[1] - 1)
        is_here = column == target - first
        at_target = torch.where(is_here, logits.gather(1, column[:, None])[:, 0] - top, 0)
        losses, log_total = loss.from_sums(exponentials, at_target, logit_sum)

        ctx.loss = loss
        ctx.save_for_backward(logits, target, counted, top, log_total)
        return torch.where(counted, losses, 0)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        loss: VocabLoss = ctx.loss
        logits, target, counted, top, log_total = ctx.saved_tensors
        if loss.group is None and torch.is_grad_enabled():  # torch's own has a second derivative
            (result,) = torch.autograd.grad(
                loss.by_torch(logits, target), logits, grad, create_graph=True
            )
            return result, None, None, None
        refuse_second_derivative()
        first, columns = loss.local_vocab_range(logits.shape[1])
        rows = CrossEntropyRows(top, log_total, target - first, torch.where(counted, grad, 0))
        result = loss.backend.cross_entropy_gradient(
            logits, columns, rows, loss.smoothing, loss.vocab_size
        )
        return result, None, None, None
