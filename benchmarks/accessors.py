"""Every rank, size and stage accessor that Megatron has."""

import statistics
import timeit
from collections.abc import Iterator

import torch

import parallel_state as ps

from .harness import Row, fake_world, megatron, on_ranks, versus


def run() -> Iterator[Row]:
    times, count = on_ranks(None, _measure)
    yield versus(
        f"{count} rank, size and stage accessors (geometric mean); all compile whole",
        times,
        "Megatron",
        5,
    )


def _measure() -> tuple[dict[str, float], int]:
    fake_world(5, 16)
    modules = {"ours": ps, "Megatron": megatron()}
    for module in modules.values():
        module.initialize_model_parallel(
            2, 2, context_parallel_size=2, create_gloo_process_groups=False
        )
    names = [
        name
        for name in dir(modules["Megatron"])
        if name.startswith(("get_", "is_")) and name.endswith(("_rank", "_world_size", "_stage"))
    ]
    torch.compile(
        lambda x: x + sum(getattr(ps, n)() or 0 for n in names), fullgraph=True, backend="eager"
    )(torch.ones(1))
    each = [
        {
            who: min(timeit.repeat(getattr(module, name), number=20_000, repeat=15)) / 20_000
            for who, module in modules.items()
        }
        for name in names
    ]
    means = {who: statistics.geometric_mean(times[who] for times in each) for who in modules}
    return means, len(names)
