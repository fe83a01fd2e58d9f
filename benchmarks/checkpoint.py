"""Saving and loading a GPT with its AdamW moments, beside `torch.distributed.checkpoint`."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import layers
import parallel_state as ps

from .harness import Row, duration, on_ranks, race, versus

_HIDDEN = 512
_LAYERS = 16
_ROUNDS = 7
_PEER = "Torch's"


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        saves, loads, pauses = on_ranks(2, _measure, folder)
    yield versus("Checkpoint save", saves, _PEER, 1)
    yield versus("Checkpoint load", loads, _PEER, 1)
    work = "Pause for a save in the background"
    blocking = saves["ours"]
    ratio = blocking / pauses["ours"]
    yield Row(work, duration(pauses["ours"]), f"A blocking one: {duration(blocking)}", ratio, 4)
    yield versus(work, pauses, _PEER)


def _measure(folder: str) -> list[dict[str, float]]:
    """Under FSDP2, whose shards torch's checkpoints know."""
    ps.initialize_model_parallel()
    model = layers.data_parallel(layers.GPT(256, _HIDDEN, _LAYERS, 8), fsdp=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    ours = f"{folder}/ours"
    theirs: dict[str, Any] = {"checkpoint_id": f"{folder}/theirs"}
    own_group = dist.new_group()

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def torchs_load() -> None:
        loaded = state()
        dcp.load(loaded, **theirs)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    def ours_in_background() -> Any:
        pending: Any = layers.save_checkpoint(ours, model, optimizer, blocking=False)
        return pending.wait

    def torchs_in_background() -> Any:
        future: Any = dcp.async_save(state(), process_group=own_group, **theirs)
        return future.result

    saves = {
        "ours": lambda: layers.save_checkpoint(ours, model, optimizer),
        _PEER: lambda: dcp.save(state(), **theirs),
    }
    loads = {"ours": lambda: layers.load_checkpoint(ours, model, optimizer), _PEER: torchs_load}
    return [
        race(saves, _ROUNDS, wait=dist.barrier),
        race(loads, _ROUNDS, wait=dist.barrier),
        _pauses({"ours": ours_in_background, _PEER: torchs_in_background}),
    ]


def _pauses(starts: dict[str, Callable[[], Callable[[], object]]]) -> dict[str, float]:
    """How long the slowest rank takes to start each save. The rest of it is not timed."""
    samples: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(_ROUNDS):
        for name, start in starts.items():
            dist.barrier()
            begun = time.perf_counter()
            wait = start()
            seconds = torch.tensor(time.perf_counter() - begun)
            wait()
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            samples[name].append(seconds.item())
    return {name: statistics.median(times) for name, times in samples.items()}
