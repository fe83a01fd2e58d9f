"""`clip_grad_norm_` on 500 small tensors, where the bookkeeping shows."""

from collections.abc import Iterator

import torch
from torch import nn

import layers
import parallel_state as ps

from .harness import Row, on_ranks, race, versus

_TARGET = 1 / 1.2
_WIDTH = 64


def run() -> Iterator[Row]:
    for work, ranks, kind in (
        ("Clipping 500 gradients: our layers", None, layers.Linear),
        ("... torch's modules", None, nn.Linear),
        ("... our layers, on each of 2 stages", 2, layers.Linear),
    ):
        yield versus(work, on_ranks(ranks, _measure, kind), "torch", round(_TARGET, 2))


def _measure(kind: type[nn.Module]) -> dict[str, float]:
    """On two stages, torch's also reduces the norm between them, as torchtitan has it do."""
    has_stages = torch.distributed.is_initialized()
    if has_stages:
        ps.initialize_model_parallel(pipeline_model_parallel_size=2)
    model = nn.Sequential(*(kind(_WIDTH, _WIDTH) for _ in range(250)))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)

    def by_torch() -> None:
        if not has_stages:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return
        parameters = list(model.parameters())
        squares = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]) ** 2
        torch.distributed.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(parameters, 1.0, squares.sqrt())

    return race({"ours": lambda: layers.clip_grad_norm_(model, 1.0), "torch": by_torch}, 100)
