"""Transformers' stacked experts, split over EP and expert TP. The router stays the model's own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from parallel_state import LayoutError, _torch_private
from parallel_state._sharding import with_item

from .._backends import choose
from .._modules import (
    Boundaries,
    Experts,
    LayerConfig,
    RouterTokens,
    bias_term,
    count_slots,
    dispatch_groups,
    equal_share_spec,
)
from .._ops import Dispatch, is_autocast_on
from . import transformers_private
from .conversion import Conversion, PlannedShard
from .marks import mark
from .operations import Forward
from .plan import Styles


def _stacked_experts(conversion: Conversion) -> list[nn.Module]:
    return list(filter(transformers_private.is_stacked_experts, conversion.paths))


def router_layers(conversion: Conversion) -> Iterator[nn.Module]:
    """The modules that choose or weigh experts. FP8 would change their choices."""
    for module in conversion.paths:
        children = dict(module.named_children())
        if "experts" in children:
            for name, child in children.items():
                if name.endswith(("gate", "router")):
                    yield from child.modules()


def unstyle_experts(conversion: Conversion, styles: Styles) -> None:
    """Drop what the plan says of stacked experts, since the layout says how they are split."""
    stacks = _stacked_experts(conversion)
    for target in list(styles):
        if (target[0] if isinstance(target, tuple) else target) in stacks:
            del styles[target]


def plan_experts(conversion: Conversion) -> None:
    stacks = _stacked_experts(conversion)
    others = [m for m, path in conversion.paths.items() if path.rpartition(".")[2] == "experts"]
    if conversion.sizes["ep"] > 1 and others and not stacks:
        raise LayoutError(
            f"{conversion.name_of(others[0])} is a {type(others[0]).__name__}, but ep="
            f"{conversion.sizes['ep']} can split only experts that use transformers' "
            "use_experts_implementation. Use ep=1, or build them with layers.MoE."
        )
    for stack in stacks:
        if _can_take(conversion, stack):
            _plan_stack(conversion, stack)


def _can_take(conversion: Conversion, stack: Any) -> bool:
    """Whether we can compute the stack's products. If not, it must be able to stay as it is."""
    problem = None
    if stack.has_post_expert_norm:
        problem = "a norm inside each expert"
    elif transformers_private.is_adapter_wrapper(conversion.parents[stack]):
        problem = "an adapter on its experts"
    if problem and (conversion.sizes["ep"] > 1 or stack in conversion.on_own_tokens):
        raise LayoutError(
            f"{conversion.name_of(stack)} has {problem}, and so must stay whole. Use ep=1 and "
            "sequence_parallel=False."
        )
    return problem is None


def _plan_stack(conversion: Conversion, stack: Any) -> None:
    up = _up_name(stack)
    parts = 2 if stack.has_gate and stack.is_concatenated else 1
    outputs, inputs = (2, 1) if stack.is_transposed else (1, 2)
    splits = {up: (outputs, parts), "down_proj": (inputs, 1)}
    if stack.has_bias:
        splits |= {f"{up}_bias": (1, parts), "down_proj_bias": (None, 1)}  # type: ignore[dict-item]

    config = conversion.layer_config(stack, stack.down_proj.device)
    label = conversion.name_of(stack)
    count = config.share(f"{label}: num_experts", len(stack.down_proj), "ep")
    config.share(f"{label}: intermediate_size", stack.down_proj.shape[inputs], "etp")
    for name, (dim, parts) in splits.items():
        shape = with_item(getattr(stack, name).shape, 0, count)
        if dim is not None:
            shape = with_item(shape, dim, shape[dim] // conversion.sizes["etp"])
        spec = equal_share_spec(shape, conversion.coordinates, dim, parts, expert_dim=0)
        conversion.shards[stack, name] = PlannedShard(spec, dim, expert_dim=0)
    if stack not in conversion.elsewhere:
        conversion.edit(stack, partial(_add_fp8_state, config, count))
    conversion.override(stack, partial(_forward, config, stack in conversion.on_own_tokens))


def _up_name(stack: Any) -> str:
    return "gate_up_proj" if stack.has_gate else "up_proj"


def _add_fp8_state(config: LayerConfig, count: int, stack: nn.Module) -> None:
    mark(stack, "experts")
    for name in ("up_experts", "down_experts"):
        stack.add_module(name, Experts(config.child(name), count).train(stack.training))


@_torch_private.never_compiled  # its shapes depend on the routing
def _forward(
    config: LayerConfig, on_own_tokens: bool, stack: Any, _: Forward, /, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """The stack's `forward`, on [tokens, hidden] and the [tokens, top_k] experts and weights."""
    given = [*args, *kwargs.values()]
    tokens, *routing = (
        RouterTokens(one, config, on_own_tokens, None, Boundaries()) for one in given
    )
    x = tokens.own_rows()
    chosen, weights = (one.own_rows() for one in routing)
    count = len(stack.up_experts)
    total = count * config.coordinates.sizes["ep"]
    if tokens.is_padding is not None:
        chosen = chosen.masked_fill(tokens.is_padding[:, None], total)
    ranks = dispatch_groups(config.coordinates, count)
    needs_grad = torch.is_grad_enabled() and x.requires_grad
    dispatch = Dispatch.of(chosen, count_slots(chosen, total), ranks, needs_grad)
    backend = choose("auto", x.device).backend

    def multiply(experts: Experts, rows: torch.Tensor, name: str, bias: Any) -> torch.Tensor:
        weight = getattr(stack, name)
        operands = weight.mT if stack.is_transposed else weight, bias
        return experts.apply_to(rows, dispatch.groups, [operands], backend)

    up = _up_name(stack)
    up_bias = getattr(stack, f"{up}_bias") if stack.has_bias else None
    down_bias = bias_term(stack.down_proj_bias if stack.has_bias else None, config.coordinates)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast_on(x) else x.dtype
    inner = multiply(stack.up_experts, dispatch.to_experts(x.to(dtype), backend), up, up_bias)
    inner = transformers_private.activate(stack, inner).to(dtype)
    results = multiply(stack.down_experts, inner, "down_proj", down_bias)
    return tokens.all_rows(dispatch.from_experts(results, weights, backend)).to(x.dtype)
