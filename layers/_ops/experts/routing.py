"""Routing: from a router's logits to each token's experts and their weights."""

from dataclasses import dataclass

import torch

from parallel_state._torch_private import AutogradContext

_TINY = 1e-20  # keeps a sum of sigmoids that has underflowed from dividing by zero


@dataclass(frozen=True)
class RouterScoring:
    """Scores and chooses experts by these arguments of `MoE`. Tensors have a row for each token."""

    top_k: int
    score_function: str
    normalize: bool
    scaling_factor: float
    num_groups: int
    group_top_k: int
    group_score_experts: int

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(1) if self.score_function == "softmax" else logits.sigmoid()

    def probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        """The scores, normalised to add up to one over all experts."""
        return scores if self.score_function == "softmax" else _normalized(scores)

    def choose(self, scores: torch.Tensor) -> torch.Tensor:
        """Each token's experts as [tokens, top_k], the best first."""
        if self.group_top_k < self.num_groups:
            by_group = scores.unflatten(1, (self.num_groups, -1))
            group_scores = by_group.topk(self.group_score_experts).values.sum(2)
            is_closed = torch.ones_like(group_scores, dtype=torch.bool)
            is_closed.scatter_(1, _best(group_scores, self.group_top_k), False)
            scores = by_group.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
        return _best(scores, self.top_k)

    def weights(self, scores: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """The [tokens, top_k] weights by which the results of `experts` are multiplied."""
        weights = scores.gather(1, experts)
        if self.normalize:
            weights = _normalized(weights)
        return weights if self.scaling_factor == 1 else weights * self.scaling_factor


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The columns of each row's `count` best scores. Unlike in `topk`, the first wins a tie."""
    if not scores.is_cpu:
        return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    # A CPU sorts 64 scores in the time of 30 searches for the best.
    remaining = scores.clamp(min=torch.finfo(scores.dtype).min)
    chosen = []
    for _ in range(count):
        chosen.append(remaining.max(1, keepdim=True).indices)
        remaining.scatter_(1, chosen[-1], -torch.inf)
    return torch.cat(chosen, 1)


def _normalized(scores: torch.Tensor) -> torch.Tensor:
    return scores / (scores.sum(1, keepdim=True) + _TINY)


def with_loss(x: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
    """Return `x`, such that any backward pass through it also backpropagates the scalar `loss`.

    An auxiliary loss from the middle of a model then need not travel to the last pipeline stage.
    """
    return _WithLoss.apply(x, loss)


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return grad, grad.new_ones(())
