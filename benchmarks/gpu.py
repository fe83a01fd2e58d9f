"""Our linear layer, block and experts on one GPU, against bf16, torchao and Transformer Engine.

A contender is timed only once its output and gradients agree with those of the torch back end in
bf16.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

import fp8
import layers
from fp8._casts import has_block_cores

from . import WRONG
from .harness import Row, race, versus

# Relative L2 errors from bf16. One product of E5M2 by E4M3 is off by 0.06, and a block's deepest
# gradient by 0.2.
_BF16_TOLERANCE = 0.05
_FP8_TOLERANCE = {"Linear": 0.1, "Block": 0.35, "Experts": 0.2}
_BF16 = "bf16, torch back end"
_TORCHAO = "compiled torchao"
# Each takes `fp8`, or TE's module of recipes.
_RECIPES: dict[str, Callable[[Any], Any]] = {
    "current": lambda module: module.Float8CurrentScaling(),
    "current in E4M3": lambda module: module.Float8CurrentScaling(fp8_format=module.Format.E4M3),
    "delayed": lambda module: module.DelayedScaling(),
    "block": lambda module: module.Float8BlockScaling(),
    "MXFP8": lambda module: module.MXFP8BlockScaling(),
}

_Build = Callable[..., Any]  # takes `layers` or TE, and options


@dataclass
class Contender:
    """A model, and the region in which its forward pass runs."""

    model: nn.Module
    region: Callable[[], AbstractContextManager[Any]] = nullcontext
    manager: fp8.Fp8Manager | None = None

    def step(self, x: torch.Tensor, grad: torch.Tensor) -> dict[str, torch.Tensor]:
        with self.region():
            y = self.model(x)
        weights = dict(self.model.named_parameters())
        grad_x, *grads = torch.autograd.grad(y, [x, *weights.values()], grad)
        return {"output": y, "input gradient": grad_x, **dict(zip(weights, grads, strict=True))}

    def fault(
        self,
        x: torch.Tensor,
        grad: torch.Tensor,
        expected: dict[str, torch.Tensor],
        tolerance: float,
    ) -> str | None:
        self.step(x, grad)  # delayed scales come from an earlier step
        if self.manager is not None:
            self.manager.update()
        for name, found in self.step(x, grad).items():
            if (fault := _difference(found, expected[name], tolerance)) is not None:
                return f"{name}: {fault}"
        return None


def run(
    device: str = "cuda", tokens: int = 4096, hidden: int = 8192, backend: str = "auto"
) -> Iterator[Row]:
    """The defaults are the published sizes.

    The tests pass small ones, to keep this running without a GPU.
    """
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("The gpu benchmark needs a CUDA device, and there is none.")
    on = {"device": device, "params_dtype": torch.bfloat16, "bias": False}
    draw = partial(torch.randn, tokens, device=device, dtype=torch.bfloat16)

    def linear(library: Any, **options: Any) -> Any:
        return library.Linear(hidden, 2 * hidden, **on, **options)

    def block(library: Any, **options: Any) -> Any:
        width = hidden // 2
        heads = max(4, width // 128)
        shape = {
            "num_gqa_groups": heads // 4,
            "normalization": "RMSNorm",
            "activation": "swiglu",
            "hidden_dropout": 0,
            "attention_dropout": 0,
        }
        return library.TransformerLayer(width, width * 7 // 2, heads, **shape, **on, **options)

    def experts(library: Any, **options: Any) -> Any:
        return library.MoE(hidden // 4, hidden // 8, 64, top_k=8, **on, **options)

    # An emulated recipe is for checking numbers, and not for speed.
    native = ["current", "delayed"]
    native += [n for n in ("block", "MXFP8") if has_block_cores(torch.device(device), n == "MXFP8")]
    has_peers = device == "cuda"
    label = f"Linear, {tokens:,} x {hidden:,} x {2 * hidden:,}"
    yield from _contest(label, linear, draw(1, hidden), backend, native, has_peers)
    for batch in (1, 4):  # with the first, the host may set the pace
        label = f"Block, {tokens:,} x {batch} x {hidden // 2:,}"
        yield from _contest(label, block, draw(batch, hidden // 2), backend, native, has_peers)
    label = f"Experts, {tokens:,} x 4 x {hidden // 4:,}"
    recipes = ["current", "current in E4M3"]  # torch's grouped product takes no E5M2
    yield from _contest(label, experts, draw(4, hidden // 4), backend, recipes, has_peers=False)


def _contest(
    label: str, build: _Build, x: torch.Tensor, backend: str, recipes: list[str], has_peers: bool
) -> Iterator[Row]:
    reference = Contender(build(layers, backend="torch"))
    with torch.no_grad():
        grad = torch.randn_like(reference.model(x))
    expected = reference.step(x.requires_grad_(), grad)

    def copy(library: Any, **options: Any) -> Any:
        model = build(library, **options)
        # TE's has its `_extra_state` too.
        model.load_state_dict(reference.model.state_dict(), strict=False)
        return model

    ours = _ours(copy, backend, recipes)
    peers = {_BF16: reference}
    if has_peers:
        compiled = copy(layers, backend="torch")
        compiled.compile(fullgraph=True, dynamic=False)
        ours |= _ours(copy, "triton", recipes)  # which differs if TE is installed
        ours["current, compiled"] = Contender(compiled, fp8.autocast)
        peers |= _transformer_engine(copy, recipes) | _torchao(reference.model)
    steps = {}
    for name, contender in (ours | peers).items():
        tolerance = (
            _BF16_TOLERANCE if name.startswith("bf16") else _FP8_TOLERANCE[label.partition(",")[0]]
        )
        try:
            fault = contender.fault(x, grad, expected, tolerance)
        except Exception as error:  # the others are still worth their time on a GPU
            fault = f"it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if fault is None:
            steps[name] = partial(contender.step, x, grad)
        else:
            yield Row(f"{label}: {name}", WRONG, fault)

    times = race(steps, 11, 5, torch.cuda.synchronize) if x.is_cuda else race(steps, 1)
    for name in filter(times.__contains__, ours):
        recipe = name.partition(",")[0]
        is_per_tensor_linear = label.startswith("Linear") and recipe in ("current", "delayed")
        targets = {_BF16: 1.4 if is_per_tensor_linear else None, f"{recipe}, TE": 1.0}
        if is_per_tensor_linear:
            targets[_TORCHAO] = 1.0
        for peer in filter(times.__contains__, targets):
            pair = {"ours": times[name], peer: times[peer]}
            yield versus(f"{label}: {name}", pair, peer, targets[peer])


def _ours(copy: _Build, backend: str, recipes: list[str]) -> dict[str, Contender]:
    plain = copy(layers, backend=backend)
    contenders = {f"bf16, {plain.backend}": Contender(plain)}
    for name in recipes:
        model = copy(layers, backend=backend)
        recipe = _RECIPES[name](fp8)
        manager = fp8.Fp8Manager(model, recipe) if name == "delayed" else None
        contenders[f"{name}, {model.backend}"] = Contender(
            model, partial(fp8.autocast, recipe=recipe), manager=manager
        )
    return contenders


def _transformer_engine(copy: _Build, recipes: list[str]) -> dict[str, Contender]:
    try:
        import transformer_engine.pytorch as te
        from transformer_engine.common import recipe
    except Exception as error:  # a half-installed TE raises almost anything
        print(f"Transformer Engine is left out: {error!r}", file=sys.stderr)
        return {}
    contenders = {"bf16, TE": Contender(copy(te))}
    for name in recipes:
        region = partial(te.autocast, recipe=_RECIPES[name](recipe))
        contenders[f"{name}, TE"] = Contender(copy(te), region)
    return contenders


def _torchao(reference: Any) -> dict[str, Contender]:
    if not hasattr(reference, "in_features"):  # it converts nn.Linear, and has no block
        return {}
    try:
        from torchao.float8 import convert_to_float8_training
    except Exception as error:  # as does a torchao built for another torch
        print(f"torchao is left out: {error!r}", file=sys.stderr)
        return {}
    plain = nn.Linear(reference.in_features, reference.out_features, bias=False, device="meta")
    plain.weight = nn.Parameter(reference.weight.detach().clone())
    converted = convert_to_float8_training(plain)
    converted.compile(dynamic=False)
    return {_TORCHAO: Contender(converted)}


def _difference(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    """Computed on the device, as these tensors are large. A NaN is never within the tolerance."""
    error = float(
        (found.detach().float() - expected.detach().float()).norm()
        / expected.detach().float().norm()
    )
    if error <= tolerance:
        return None
    return f"it differs from bf16 by {error:.1e}, where {tolerance:g} is allowed"
