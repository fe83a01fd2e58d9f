"""Saving and loading a GPT with its AdamW moments at TP 2, at one size and at ten times that."""

import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import layers
import parallel_state as ps

from .harness import Row, duration, on_ranks, with_peak_memory

_HIDDEN = 256
_FEW_LAYERS = 4


def run() -> Iterator[Row]:
    small, large = (_median_costs(depth) for depth in (_FEW_LAYERS, 10 * _FEW_LAYERS))
    for action in ("save", "load"):
        few_s, few_mb = small[action]
        many_s, many_mb = large[action]
        work = f"Checkpoint {action} at ten times the size"
        yield Row(
            f"{work}: time", duration(many_s), f"10 x {duration(few_s)}", 10 * few_s / many_s, 1
        )
        yield Row(
            f"{work}: peak extra memory",
            f"{many_mb:.0f} MB",
            f"10 x {few_mb:.0f} MB",
            10 * few_mb / many_mb,
            1,
        )
    few_s, _ = small["plain"]
    many_s, _ = large["plain"]
    yield Row(
        "... a plain write and fsync of as many bytes",
        duration(many_s),
        f"10 x {duration(few_s)}",
        10 * few_s / many_s,
    )


def _median_costs(depth: int) -> dict[str, list[float]]:
    samples = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            samples.append(
                {
                    action: on_ranks(2, _measure, action, depth, folder)
                    for action in ("save", "load", "plain")
                }
            )
    return {
        action: [statistics.median(s[action][i] for s in samples) for i in range(2)]
        for action in samples[0]
    }


def _measure(action: str, depth: int, folder: str) -> tuple[float, float]:
    ps.initialize_model_parallel(2)
    if action == "plain":
        return _plain_write(folder)
    function = layers.save_checkpoint if action == "save" else layers.load_checkpoint
    function(f"{folder}/warm-up", layers.LayerNorm(1))  # imports
    model = layers.GPT(256, _HIDDEN, depth, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    dist.barrier()
    return with_peak_memory(lambda: function(f"{folder}/model", model, optimizer))


def _plain_write(folder: str) -> tuple[float, float]:
    """How the machine itself scales, for comparison."""
    share = sum(file.stat().st_size for file in Path(folder, "model").rglob("*.safetensors")) // 2

    def write() -> None:
        with open(f"{folder}/plain{dist.get_rank()}", "wb", buffering=0) as file:
            file.write(bytes(share))
            os.fsync(file.fileno())

    dist.barrier()
    return with_peak_memory(write)
