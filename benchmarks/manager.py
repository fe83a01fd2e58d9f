"""What one `Fp8Manager.update` dispatches, for few layers and for many."""

from collections.abc import Iterator

import torch

import fp8
import layers

from .harness import Row, on_ranks


def run() -> Iterator[Row]:
    _, few = on_ranks(2, _count, 2)
    collectives, many = on_ranks(2, _count, 100)
    yield Row(
        "Manager update, 100 layers: tensor operations",
        str(many),
        f"2 layers: {few}",
        few / many,
        1,
    )
    yield Row("... collectives", str(collectives), "limit: 1", 1 / collectives, 1)


def _count(depth: int) -> tuple[int, int]:
    model = torch.nn.Sequential(*(layers.Linear(16, 16) for _ in range(depth)))
    manager = fp8.Fp8Manager(model, fp8.DelayedScaling())
    with fp8.autocast(recipe=manager.recipe):
        model(torch.ones(4, 16)).sum().backward()
    with torch.profiler.profile() as profile:
        manager.update()
    # An operation's own inner ones do not count, but those inside a range of ours do.
    names = [
        event.name
        for event in profile.events() or ()
        if event.cpu_parent is None or event.cpu_parent.name.startswith("parallel_state::")
    ]
    collectives = sum(name.startswith("c10d::") for name in names)
    operations = sum(name.startswith("aten::") for name in names)
    return collectives, operations
