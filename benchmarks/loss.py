"""The fused output layer and loss beside the two apart, forward and backward."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import layers

from .harness import Row, on_ranks, peak_tensor_megabytes, race, versus

WORDS = 128_000
# Tokens and features. The longer is narrower, to save time.
_SHAPES = ((1_600, 256), (4_000, 64))


def run() -> Iterator[Row]:
    for tokens, features in _SHAPES:
        memory, times = on_ranks(None, _measure, tokens, features)
        work = f"Loss over {WORDS:,} words, {tokens:,} x {features}"
        ours, unfused = memory.values()
        yield Row(
            f"{work}: memory", f"{ours:,.0f} MB", f"Unfused: {unfused:,.0f} MB", unfused / ours, 5
        )
        yield versus(f"{work}: time", times, "Unfused", 0.71)


def contenders(hidden: torch.Tensor, weight: torch.Tensor) -> dict[str, Callable[[], Any]]:
    target = torch.randint(len(weight), hidden.shape[:1], device=hidden.device)

    def passes(losses: torch.Tensor) -> Any:
        return losses, *torch.autograd.grad(losses.sum(), (hidden, weight))

    return {
        "ours": lambda: passes(layers.linear_cross_entropy(hidden, weight, target)),
        "Unfused": lambda: passes(
            layers.vocab_parallel_cross_entropy(F.linear(hidden, weight), target)
        ),
    }


def _measure(tokens: int, features: int) -> tuple[dict[str, float], dict[str, float]]:
    hidden = torch.randn(tokens, features, requires_grad=True)
    weight = (torch.randn(WORDS, features) / features**0.5).requires_grad_()
    both = contenders(hidden, weight)
    return {name: peak_tensor_megabytes(call) for name, call in both.items()}, race(both, 3)
