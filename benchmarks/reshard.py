"""A GPT's weights from TP 2 to two whole copies, beside a gather and Megatron's refit."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

import layers
import parallel_state as ps

from .harness import Row, megatron, on_ranks, peak_tensor_megabytes, race, versus, without_cuda

_HIDDEN = 512
_LAYERS = 16
_FEW_LAYERS = 4
_GATHER = "A gather and a load"


def run() -> Iterator[Row]:
    times = on_ranks(2, _times)
    for work, ours in (("Reshard, again", times["ours"]), ("... with planning", times["first"])):
        yield versus(work, times | {"ours": ours}, _GATHER, 3)
    yield versus("Reshard, again", times, "Megatron", 1)
    planning = {"ours": times["first"], "Megatron": times["its first"]}
    yield versus("... with planning", planning, "Megatron", 1)
    few, many = (on_ranks(2, _memory, depth) for depth in (_FEW_LAYERS, 10 * _FEW_LAYERS))
    work = f"... its extra memory with {10 * _FEW_LAYERS} layers"
    yield Row(work, f"{many:.1f} MB", f"{_FEW_LAYERS} layers: {few:.1f} MB", few / many, 0.99)


def _models(depth: int) -> list[Any]:
    contexts = [ps.create_context(ps.Layout(2, tp=tp)) for tp in (2, 1)]
    models = []
    for seed, context in enumerate(contexts):
        ps.manual_seed(seed)
        models.append(layers.GPT(256, _HIDDEN, depth, 8, context=context))
    return models


def _times() -> dict[str, float]:
    without_cuda()
    source, target = _models(_LAYERS)
    for model in (source, target):  # what Megatron asks of a model; our parameters have its marks
        model.config = SimpleNamespace(num_moe_experts=None)
        model.pg_collection = model._context.process_group_collection()
    for shard, whole in zip(source.parameters(), target.parameters(), strict=True):
        whole.partition_dim = shard.partition_dim  # Megatron's layers name it at TP 1 too

    def refit() -> None:
        megatron("resharding.refit").swap_model_weights(source, target, "gloo")

    def first_refit() -> None:
        target._cached_reshard_plan = None
        refit()

    contenders: dict[str, Callable[[], object]] = {
        "ours": layers.reshard(source, target),
        "first": lambda: layers.reshard(source, target),
        _GATHER: lambda: layers.load_full_state_dict(target, layers.full_state_dict(source)),
        "Megatron": refit,
        "its first": first_refit,
    }
    whole = layers.full_state_dict(source)
    for contender in contenders.values():
        for parameter in target.parameters():
            parameter.detach().zero_()
        contender()
        torch.testing.assert_close(layers.full_state_dict(target), whole, rtol=0, atol=0)
    return race(contenders, 11, wait=dist.barrier)


def _memory(depth: int) -> float:
    source, target = _models(depth)
    # The profiler misses what Gloo's threads free, which varies from run to run.
    return min(peak_tensor_megabytes(lambda: layers.reshard(source, target)) for _ in range(3))
