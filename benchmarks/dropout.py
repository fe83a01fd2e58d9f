"""Layout-invariant dropout, forward and backward, on 4M elements."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

import layers

from .harness import Row, on_ranks, race, versus


def run() -> Iterator[Row]:
    yield versus("Layout-invariant dropout, 4M elements", on_ranks(None, _measure), "F.dropout", 1)


def _measure() -> dict[str, float]:
    x = torch.randn(1024, 4, 1024, requires_grad=True)
    grad = torch.randn(1024, 4, 1024)
    ours = layers.Dropout(0.1)
    contenders = {
        "ours": lambda: torch.autograd.grad(ours(x), x, grad),
        "F.dropout": lambda: torch.autograd.grad(F.dropout(x, 0.1), x, grad),
    }
    return race(contenders, 25)
