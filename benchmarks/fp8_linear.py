"""An emulated FP8 linear layer, forward and backward, with current scaling."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8
import layers

from .harness import Row, on_ranks, race, versus

_SIZE = 1024


def run() -> Iterator[Row]:
    times, saved = on_ranks(None, _measure)
    yield versus("Emulated FP8 linear step, 1,024 x 1,024", times, "torchao", 1.3)
    yield Row(
        "... bytes saved for backward",
        f"{saved['ours']:,}",
        f"fp32: {saved['fp32']:,}",
        saved["fp32"] / saved["ours"],
        3,
    )


def step(model: nn.Module, x: torch.Tensor, grad: torch.Tensor) -> None:
    with fp8.autocast():  # only our layers read it
        y = model(x)
    torch.autograd.grad(y, [x, *model.parameters()], grad)


def _measure() -> tuple[dict[str, float], dict[str, int]]:
    models = {
        "ours": layers.Linear(_SIZE, _SIZE),
        "torchao": convert_to_float8_training(
            nn.Linear(_SIZE, _SIZE), config=Float8LinearConfig(emulate=True)
        ),
        "fp32": nn.Linear(_SIZE, _SIZE),
    }
    x = torch.randn(_SIZE, _SIZE, requires_grad=True)
    grad = torch.randn(_SIZE, _SIZE)
    saved = dict.fromkeys(("ours", "fp32"), 0)

    def count(name: str, tensor: torch.Tensor) -> torch.Tensor:
        saved[name] += tensor.nbytes
        return tensor

    for name in saved:
        with torch.autograd.graph.saved_tensors_hooks(partial(count, name), lambda tensor: tensor):
            step(models[name], x, grad)
    return race({name: partial(step, model, x, grad) for name, model in models.items()}, 25), saved
