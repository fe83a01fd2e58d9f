"""Times layers beside Transformer Engine's and torch's, for `benchmarks.host`."""

import argparse
import importlib
import importlib.util
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8
import layers
from fp8._delayed import fp8_layers
from parallel_state._gpus import GPUS
from scripts._dry_run.device import NullGpu

TOKENS, HIDDEN, INNER, HEADS, KV_HEADS = 2048, 1024, 4096, 8, 2
_COMMON = {"device": "cuda", "params_dtype": torch.bfloat16, "bias": False}
_GATED = {"normalization": "RMSNorm", "activation": "swiglu"}
_BLOCK = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True}
LAYERS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "Linear": ((HIDDEN, HIDDEN), _COMMON),
    "LayerNormMLP": ((HIDDEN, INNER), _COMMON | _GATED),
    "TransformerLayer": (
        (HIDDEN, INNER, HEADS),
        _COMMON | _GATED | _BLOCK | {"num_gqa_groups": KV_HEADS},
    ),
}
_ROUNDS, _CALLS = 40, 10


class PlainMLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN)
        self.up = nn.Linear(HIDDEN, 2 * INNER, bias=False)
        self.down = nn.Linear(INNER, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class PlainLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, HIDDEN + 2 * KV_HEADS * HIDDEN // HEADS, bias=False)
        self.proj = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.mlp = PlainMLP()

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (-1, HIDDEN // HEADS)).permute(1, 2, 0, 3)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.proj(y.permute(2, 0, 1, 3).flatten(2))
        return x + self.mlp(x)


_PLAIN: dict[str, Callable[[], nn.Module]] = {
    "Linear": partial(nn.Linear, HIDDEN, HIDDEN, bias=False),
    "LayerNormMLP": PlainMLP,
    "TransformerLayer": PlainLayer,
}


class Passes:
    """A layer's forward and backward pass, inside `library.autocast`."""

    def __init__(self, layer: nn.Module, library: Any, recipe: object) -> None:
        self._layer = layer
        self._autocast = partial(library.autocast, enabled=recipe is not None, recipe=recipe)
        self._x = torch.empty(TOKENS, 1, HIDDEN, device="cuda", dtype=torch.bfloat16)
        self._grad = torch.empty_like(self._x)
        self._leaves = [self._x.requires_grad_(), *layer.parameters()]
        if isinstance(recipe, fp8.DelayedScaling):
            self._manager = fp8.Fp8Manager(layer, recipe)
            # As after a first step, which kernels that compute nothing would never complete.
            for module in fp8_layers(layer).values():
                module.fp8_meta._has_gradient_history.values = [True] * module.fp8_meta.products

    def __call__(self) -> None:
        with self._autocast():
            y = self._layer(self._x)
        y.backward(self._grad)
        for leaf in self._leaves:
            leaf.grad = None


def contenders(kind: str, recipe: str) -> dict[str, Passes]:
    """Our layer on each back end, TE's if it is installed, and in bf16 torch's."""
    sizes, options = LAYERS[kind]
    has_te = importlib.util.find_spec("transformer_engine") is not None
    ours = None if recipe == "bf16" else getattr(fp8, recipe)()
    found = {
        backend: Passes(getattr(layers, kind)(*sizes, **options, backend=backend), fp8, ours)
        for backend in ["triton", *["te"] * has_te]
    }
    if has_te:
        te = importlib.import_module("transformer_engine.pytorch")
        recipes = importlib.import_module("transformer_engine.common.recipe")
        theirs = None if recipe == "bf16" else getattr(recipes, recipe)()
        found["TE"] = Passes(getattr(te, kind)(*sizes, **options), te, theirs)
    if recipe == "bf16":
        found["torch"] = Passes(_PLAIN[kind]().to("cuda", torch.bfloat16), fp8, None)
    return found


def least_seconds(passes: dict[str, Passes]) -> dict[str, float]:
    """Each one's quickest call. They take turns, so that a busy moment costs all alike."""
    least = dict.fromkeys(passes, float("inf"))
    for _ in range(_ROUNDS):
        for name, run in passes.items():
            for _ in range(_CALLS):
                start = time.perf_counter()
                run()
                least[name] = min(least[name], time.perf_counter() - start)
    return least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("recipes", nargs="+", help="bf16, or the class of a recipe")
    args = parser.parse_args()
    null_gpu = NullGpu("none")
    null_gpu.pose_as(GPUS[args.gpu])
    # Handing the backward pass to another thread costs a model once, and not once a layer.
    torch.autograd.set_multithreading_enabled(False)
    results = [
        (kind, recipe, least_seconds(contenders(kind, recipe)))
        for kind in LAYERS
        for recipe in args.recipes
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
