"""Our FP8 linear layer and block on one GPU, against bf16, and torchao and Transformer Engine where present."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

import fp8
import layers

from .harness import Row, race, versus

_Step = Callable[[], object]
_Region = Callable[[], AbstractContextManager[Any]]


def run(device: str = "cuda", tokens: int = 4096, hidden: int = 8192) -> Iterator[Row]:
    """The defaults are the published sizes. The tests pass small ones, to keep this running without a GPU."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("The gpu benchmark needs a CUDA device, and there is none.")
    wait = torch.cuda.synchronize if device == "cuda" else object
    on = {"device": device, "params_dtype": torch.bfloat16}
    x = torch.randn(tokens, 1, hidden, device=device, dtype=torch.bfloat16, requires_grad=True)
    models: dict[str, Callable[..., nn.Module]] = {
        f"linear, {tokens:,} x {hidden:,} x {2 * hidden:,}": lambda library, **options: library.Linear(
            hidden, 2 * hidden, bias=False, **on, **options
        ),
        f"block, {tokens:,} x {hidden:,}": lambda library, **options: library.TransformerLayer(
            hidden, 2 * hidden, max(1, hidden // 128), hidden_dropout=0, attention_dropout=0, **on, **options
        ),
    }
    for label, build in models.items():
        ours = {"as chosen": build(layers), "torch": build(layers, backend="torch")}
        steps = {f"{name} ({model.backend})": _step(model, x, fp8.autocast) for name, model in ours.items()}
        peers = {"bf16": _step(ours["as chosen"], x, nullcontext)}
        if device == "cuda":
            steps["torch, compiled"] = _step(torch.compile(ours["torch"], fullgraph=True), x, fp8.autocast)
            peers |= _vendors(build, x, label.startswith("linear"))
        times = race(steps | peers, 10, 5, wait)
        for name in steps:
            for peer in peers:
                target = 1.4 if peer == "bf16" and label.startswith("linear") else None
                yield versus(f"FP8 {label}: {name}", {"ours": times[name], peer: times[peer]}, peer, target)


def _step(model: Any, x: torch.Tensor, region: _Region) -> _Step:
    def step() -> object:
        with region():
            y = model(x)
        return torch.autograd.grad(y, [x, *model.parameters()], y.detach())

    return step


def _vendors(build: Callable[..., nn.Module], x: torch.Tensor, is_linear: bool) -> dict[str, _Step]:
    peers = {}
    try:
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import Float8CurrentScaling

        peers["TE"] = _step(build(te), x, partial(te.autocast, recipe=Float8CurrentScaling()))
    except Exception as error:  # a half-installed TE raises almost anything
        print(f"Transformer Engine is left out: {error!r}", file=sys.stderr)
    if is_linear:  # torchao converts nn.Linear, and has no block
        from torchao.float8 import convert_to_float8_training

        plain = nn.Linear(x.shape[-1], 2 * x.shape[-1], bias=False, device=x.device, dtype=x.dtype)
        peers["torchao, compiled"] = _step(torch.compile(convert_to_float8_training(plain)), x, nullcontext)
    return peers
