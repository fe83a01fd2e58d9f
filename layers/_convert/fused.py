"""Our fused RMS norm and gated MLP, in place of modules that a probe shows to compute the same.

A probe runs a copy of the module on a small input on the CPU. Names and classes say too little:
one family's MLP clamps its gate, and another's norm stores its weight minus one.
"""

import copy
import inspect
import itertools
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from parallel_state import _torch_private

from .._backends import GATED, Norm, choose, data_of
from .._ops import Normalize, Parameters, project, shared_input
from .blocks import Block, GatheredBlock
from .conversion import Conversion
from .linear import ConvertedLinear
from .marks import mark
from .operations import Forward, one_operation
from .plan import LINEAR_STYLES, LinearStyle, Styles
from .tensor_parallel import is_plain_linear

_SCALES = (1e-3, 1.0, 100.0)  # of a probe's three tokens: the small shows eps, the large a clamp
_OUTER, _INNER = 6, 10  # the sizes of a probed MLP


class GatedMlp(NamedTuple):
    """The names of an MLP's linear layers. `inputs` is the gate and the value, or one for both."""

    inputs: tuple[str, ...]
    output: str
    activation: str


def find_gated_mlps(conversion: Conversion, styles: Styles) -> dict[nn.Module, GatedMlp]:
    """Find the gated MLPs that are whole or split throughout, and restyle the latter.

    A plan may gather a joint gate and value, since it cannot know that the halves are such.
    """
    found = {}
    for module in conversion.paths:
        if (mlp := _as_gated_mlp(module)) is None:
            continue
        *inputs, output = (getattr(module, name) for name in (*mlp.inputs, mlp.output))
        modes = [LINEAR_STYLES.get(styles.get(one, ""), LinearStyle()).mode for one in inputs]
        output_mode = LINEAR_STYLES.get(styles.get(output, ""), LinearStyle()).mode
        if set(modes) == {"column"} and output_mode == "row":
            styles |= dict.fromkeys(inputs, "packed_colwise" if len(inputs) == 1 else "colwise")
            styles[output] = "rowwise"
        elif any(one in styles for one in (module, *inputs, output)):
            continue
        found[module] = mlp
    return found


def plan_fusions(
    conversion: Conversion, mlps: Mapping[nn.Module, GatedMlp], blocks: Mapping[nn.Module, Block]
) -> None:
    for module, mlp in mlps.items():
        sequence_parallel = isinstance(blocks.get(module), GatheredBlock)
        conversion.override(module, partial(_mlp_forward, mlp, sequence_parallel))
        for name in (*mlp.inputs, mlp.output):
            conversion.edit(getattr(module, name), partial(mark, kind="fused"))
    for module in conversion.paths:
        if module not in conversion.elsewhere and (norm := _as_rms_norm(module)) is not None:
            conversion.override(module, partial(_norm_forward, norm))


def _mlp_forward(
    mlp: GatedMlp,
    sequence_parallel: bool,
    module: nn.Module,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    linears = [getattr(module, name) for name in (*mlp.inputs, mlp.output)]
    is_hooked = any(map(_torch_private.has_hooks, module.children()))
    if is_hooked or any(type(one) is not ConvertedLinear for one in linears):
        return forward(*args, **kwargs)  # the user has changed one since
    (x,) = *args, *kwargs.values()
    return fused_mlp(x, linears, mlp.activation, sequence_parallel)


@one_operation
def fused_mlp(
    x: torch.Tensor, linears: list[ConvertedLinear], activation: str, sequence_parallel: bool
) -> torch.Tensor:
    """The MLP as in `LayerNormMLP`. Gate and value are one product, with the gate's FP8 state."""
    gate, *values, down = linears
    gate._check_width_and_device(x, gate.in_features, gate.weight)
    first, of_gate = gate.product(x, gate.parallel_mode, sequence_parallel)
    if not sequence_parallel:
        shared_input(
            x,
            gate._config.group() if gate.parallel_mode else None,
            "activations",
            f"The input of {gate.name}",
        )
    parts = [of_gate, *(value.operands() for value in values)]
    biases = [part.bias for part in parts if part.bias is not None]
    joined = Parameters(
        tuple(part.weight[0] for part in parts), torch.cat(biases) if biases else None
    )
    second, of_down = down.product(x, down.parallel_mode, sequence_parallel)
    second.activation = activation
    return project(x, [(first, joined), (second, of_down)], x.shape[:-1], gate._queue_for_wgrads())


def _norm_forward(norm: Norm, module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    (x,) = *args, *kwargs.values()
    if x.shape[-1:] != module.weight.shape or x.dtype != module.weight.dtype:
        return forward(x)  # which may broadcast, and has its own rule for the result's dtype
    return fused_norm(x, module.weight, norm)


@one_operation
def fused_norm(x: torch.Tensor, weight: torch.Tensor, norm: Norm) -> torch.Tensor:
    backend = choose("auto", x.device).backend
    rows = Normalize.apply(x.reshape(-1, len(weight)), weight, None, norm, backend)
    return _torch_private.reshape_result(rows, tuple(x.shape))


def _as_gated_mlp(module: nn.Module) -> GatedMlp | None:
    linears = {
        name: child
        for name, child in module.named_children()
        if isinstance(child, nn.Linear) and is_plain_linear(child)
    }
    of_linears = {parameter for one in linears.values() for parameter in one.parameters()}
    if (
        len(linears) not in (2, 3)
        or set(module.parameters()) != of_linears
        or not _can_probe(module)
    ):
        return None
    generator = torch.Generator().manual_seed(0)
    x = _probe_input(_OUTER, torch.float64, generator)
    for *inputs, output in itertools.permutations(linears):
        first, last = linears[inputs[0]], linears[output]
        joined = sum(linears[name].out_features for name in inputs)
        kinds = {(linears[name].weight.shape, linears[name].bias is None) for name in inputs}
        if (
            joined != 2 * last.in_features
            or len(kinds) > 1
            or first.in_features != last.out_features
        ):
            continue
        shapes = dict.fromkeys(inputs, (2 * _INNER // len(inputs), _OUTER))
        shapes[output] = _OUTER, _INNER
        small = {
            parameter: _random(shapes[name][: parameter.dim()], x.dtype, generator)
            for name, linear in linears.items()
            for parameter in linear.parameters()
        }

        def linear(name: str, x: torch.Tensor, small: Any = small) -> torch.Tensor:
            return F.linear(x, small[linears[name].weight], small.get(linears[name].bias))

        results = _results_of_copy(module, small, x)
        inner = torch.cat([linear(name, x) for name in inputs], -1)[0]
        for activation in GATED:
            activated = data_of(
                choose("torch", x.device).backend.activation(inner, activation, None)
            )
            if _all_close(results, linear(output, activated)[None], tolerance=1e-9):
                return GatedMlp(tuple(inputs), output, activation)
    return None


def _as_rms_norm(module: Any) -> Norm | None:
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_vector = list(shapes) == ["weight"] and len(shapes["weight"]) == 1
    if not is_vector or not isinstance(eps, float) or not _can_probe(module):
        return None
    generator = torch.Generator().manual_seed(0)
    weight = _random(shapes["weight"], torch.float32, generator)
    x = _probe_input(len(weight), torch.float32, generator)
    results = _results_of_copy(module, {module.weight: weight}, x)
    for zero_centered in (False, True):
        expected = F.rms_norm(x, weight.shape, weight + zero_centered, eps)
        if _all_close(results, expected, tolerance=1e-5):
            return Norm(eps, zero_centered)
    return None


def _can_probe(module: nn.Module) -> bool:
    """Whether the module's result depends only on one input and its parameters."""
    inside = list(module.modules())
    is_patched = any(map(_torch_private.has_hooks, inside[1:])) or "forward" in vars(module)
    has_state = any(isinstance(one, nn.Dropout) for one in inside) or list(module.buffers())
    return not (is_patched or has_state) and len(inspect.signature(module.forward).parameters) == 1


def _random(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cpu", generator=generator)


def _probe_input(size: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    scales = torch.tensor(_SCALES, dtype=dtype, device="cpu")
    return _random((1, len(scales), size), dtype, generator) * scales[:, None]


@torch.no_grad()
def _results_of_copy(
    module: nn.Module, values: Mapping[Any, torch.Tensor], x: torch.Tensor
) -> list[object]:
    """The outputs in training and in evaluation of a copy that has these parameters' `values`."""
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # it is some other module, then
        memo = {id(parameter): nn.Parameter(value) for parameter, value in values.items()}
        copied = copy.deepcopy(module, memo)
        return [copied.train(mode).forward(x.clone()) for mode in (True, False)]
    return [None]


def _all_close(results: list[object], expected: torch.Tensor, tolerance: float) -> bool:
    """Whether each result is `expected`, by the relative error of each token."""
    return all(
        isinstance(result, torch.Tensor)
        and result.shape == expected.shape
        and bool(((result - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
        for result in results
    )
