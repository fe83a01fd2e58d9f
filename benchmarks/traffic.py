"""The launches and bytes of one forward and backward pass, on the path that a GPU takes.

It needs no GPU. The pass runs on meta tensors. Each torch operation that is not a view or an
allocation counts as one launch, and so does each of our Triton kernels. A launch moves each of its
tensor arguments and results once.
"""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp8
import layers
from layers._backends import select
from layers._backends.native import Backend
from layers._backends.triton import trials
from layers._backends.triton.backend import TritonBackend
from layers._backends.triton.kernels import launching, producing

_ALLOCATIONS = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
}
_IGNORE_FIRST_ARGUMENT = {
    "full_like",
    "zeros_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "fill_",
    "zero_",
    "copy_",
}
_OPTIONS: dict[str, Any] = {"device": "meta", "params_dtype": torch.bfloat16, "bias": False}
_TOKENS = 4096
_CURRENT = fp8.Float8CurrentScaling()
_DELAYED = fp8.DelayedScaling()


@dataclass
class Count:
    launches: int = 0
    gigabytes: float = 0.0

    def add(self, tensors: list[torch.Tensor]) -> None:
        self.launches += 1
        self.gigabytes += sum(map(_bytes_of, tensors)) / 1e9


class Line(NamedTuple):
    work: str
    traffic: Count
    target: tuple[int, float] | None = None  # launches and gigabytes

    @property
    def meets_target(self) -> bool:
        launches, gigabytes = self.target or (math.inf, math.inf)
        return self.traffic.launches <= launches and self.traffic.gigabytes <= gigabytes


def show() -> None:
    print("| Forward and backward | Launches | GB | Target |\n|---|---|---|---|")
    for line in lines():
        work, count, target = line
        verdict = "met" if line.meets_target else "**missed**"
        goal = "" if target is None else f"{target[0]}, {target[1]:g} GB: {verdict}"
        print(f"| {work} | {count.launches} | {count.gigabytes:.2f} | {goal} |", flush=True)


def lines() -> Iterator[Line]:
    yield from _linear()
    yield from _layer()


def _linear(inputs: int = 8192, outputs: int = 16384) -> Iterator[Line]:
    def count(recipe: Any, backend: str = "triton") -> Count:
        return _count(
            layers.Linear(inputs, outputs, **_OPTIONS), (_TOKENS, inputs), recipe, backend
        )

    counts = [
        ("bf16", count(None), None),
        ("current", count(_CURRENT), (14, 2.4)),
        ("managed delayed", count(_DELAYED), (10, 1.9)),
        ("blocks", count(fp8.Float8BlockScaling()), None),
        ("MXFP8", count(fp8.MXFP8BlockScaling()), None),
        ("current, torch back end", count(_CURRENT, "torch"), None),
    ]
    if importlib.util.find_spec("torchao"):
        from torchao.float8 import convert_to_float8_training

        plain = nn.Linear(inputs, outputs, bias=False, device="meta", dtype=torch.bfloat16)
        theirs = _count(convert_to_float8_training(plain), (_TOKENS, inputs), None, "torch")
        counts.append(("current, eager torchao", theirs, None))
    return _lines_of("Linear", counts)


def _layer(
    hidden: int = 4096, ffn: int = 14336, heads: int = 32, groups: int = 8
) -> Iterator[Line]:
    angles = layers.RotaryPositionEmbedding(hidden // heads)(_TOKENS, device=torch.device("meta"))
    options = {
        "num_gqa_groups": groups,
        "normalization": "RMSNorm",
        "activation": "swiglu",
        **_OPTIONS,
    }

    def count(recipe: Any, backend: str = "triton", fuse_qkv_params: bool = True) -> Count:
        layer = layers.TransformerLayer(
            hidden, ffn, heads, fuse_qkv_params=fuse_qkv_params, **options
        )
        return _count(layer, (_TOKENS, 1, hidden), recipe, backend, rotary_pos_emb=angles)

    counts = [
        ("bf16", count(None), (50, 6.5)),
        ("current", count(_CURRENT), None),
        ("managed delayed", count(_DELAYED), (70, 7.0)),
        ("managed delayed, Q, K and V apart", count(_DELAYED, fuse_qkv_params=False), None),
        ("bf16, torch back end", count(None, "torch"), None),
        ("managed delayed, torch back end", count(_DELAYED, "torch"), None),
    ]
    return _lines_of("Layer", counts)


def _lines_of(model: str, counts: list[tuple[str, Count, Any]]) -> Iterator[Line]:
    return (Line(f"{model}, {work}", count, target) for work, count, target in counts)


def _count(
    model: nn.Module, shape: tuple[int, ...], recipe: Any, backend: str, **arguments: Any
) -> Count:
    """The second pass, so that no state is being made.

    A manager's update, once a step, is left out.
    """
    manager = fp8.Fp8Manager(model, recipe) if recipe is _DELAYED else None
    for _ in range(2):
        model.zero_grad()
        x = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
        with counting(backend) as count:
            with fp8.autocast(recipe is not None, recipe=recipe):
                y = model(x, **arguments)
            y.backward(torch.empty_like(y))
    del manager
    return count


@contextmanager
def counting(backend: str) -> Iterator[Count]:
    """Send meta tensors down a GPU's path, and count what they meet."""
    count = Count()
    with on_a_gpus_path(backend, count), _TorchOperations(count):
        yield count


@contextmanager
def on_a_gpus_path(backend: str, count: Count) -> Iterator[None]:
    """Have meta tensors take the kernels that a GPU would. `count` gets those torch cannot see."""

    def launch(_launcher: launching.KernelLauncher, *args: object) -> None:
        count.add(_tensors_in(args))

    def fused_rms_norm(
        x: torch.Tensor, gamma: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One CUDA kernel, which torch breaks into eight on other devices."""
        results = torch.empty_like(x), x.new_empty(len(x), 1, dtype=torch.float32)
        count.add([x, gamma, *results])
        return results

    kernels = TritonBackend(Backend(), "triton", strict=True) if backend == "triton" else Backend()
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(select, "_logged_choice", return_value=select.Choice(kernels, "")),
            mock.patch.object(trials, "fault_of", return_value=None),
            mock.patch.object(launching.KernelLauncher, "__call__", launch),
            mock.patch("fp8._casts.products.has_fp8_cores", return_value=True),
            mock.patch("fp8._casts.block_products.can_multiply", return_value=True),
            mock.patch.object(producing, "capability", return_value=(9, 0)),
            mock.patch("parallel_state._torch_private.fused_rms_norm", fused_rms_norm),
            mock.patch.object(F, "scaled_dot_product_attention", _flash_attention),
        ):
            stack.enter_context(patch)
        yield


class _TorchOperations(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()
        self._count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            # Torchao's subclass goes first, so that the operations under it are counted.
            return NotImplemented
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        written = _tensors_in(
            result[:2] if name == "_scaled_dot_product_flash_attention" else result
        )
        if written and not func.is_view and name not in _ALLOCATIONS:
            read = _tensors_in(args[1:] if name in _IGNORE_FIRST_ARGUMENT else args)
            read += _tensors_in([value for key, value in kwargs.items() if key != "out"])
            self._count.add(read + written)
        return result


def _flash_attention(
    q: Any, k: Any, v: Any, mask: None, dropout: float, causal: bool, **_: Any
) -> Any:
    """Without a GPU, torch would choose its fallback, which keeps every score."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal)[0]


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [
        value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_meta
    ]


def _bytes_of(x: torch.Tensor) -> int:
    """A broadcast dimension counts once."""
    return (
        math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
        * x.element_size()
    )
