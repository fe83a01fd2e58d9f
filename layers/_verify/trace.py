"""Recording what one step computes, in the order in which it does."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from parallel_state import _torch_private
from parallel_state._dtensor import localize
from parallel_state._errors import ArgumentError
from parallel_state._sharding import ShardSpec

from .._training.inventory import Inventory, Model, at_rest, gradient_of

Shard = tuple[torch.Tensor, ShardSpec]
# "input" or "output", the module's name, and which of its calls in a microbatch.
Point = tuple[str, str, int]


@dataclass
class Trace:
    """One rank's step. Tensors are copies on the CPU."""

    inventory: Inventory
    initial: dict[str, Shard] = field(default_factory=dict)
    # By microbatch.
    activations: dict[Point, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))
    modules: dict[str, nn.Module] = field(default_factory=dict)
    loss: float | None = None
    gradients: dict[str, Shard] = field(default_factory=dict)
    # Parameters, in the order that their gradients end.
    finished: dict[str, None] = field(default_factory=dict)
    in_fp8: bool = False


def record(model: Model, run: Callable[[Any], Any]) -> Trace:
    """Call `run(model)` and watch it."""
    inventory = at_rest(model)
    inventory.require_unique_names()
    trace, parameters = Trace(inventory), inventory.parameters()
    trace.initial = {entry.name: _copy(entry.tensor, entry.spec) for entry in parameters}
    with ExitStack() as hooks:
        for index, modules in enumerate(inventory.modules):
            _watch(trace, modules, index, hooks)
        for entry in parameters:
            if entry.tensor.requires_grad:
                hooks.enter_context(
                    entry.tensor.register_post_accumulate_grad_hook(
                        partial(_note, trace, entry.name)
                    )
                )
        loss = run(model)
    if not (
        loss is None
        or isinstance(loss, int | float)
        or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
    ):
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, torch.Tensor)
            else type(loss).__name__
        )
        raise ArgumentError(f"run() returned {found}. Return the loss of the whole batch, or None.")
    trace.loss = loss.item() if isinstance(loss, torch.Tensor) else loss
    for entry in at_rest(model).parameters():
        if (grad := gradient_of(entry.tensor)) is not None:
            trace.gradients[entry.name] = _copy(grad, entry.spec)
    trace.in_fp8 = any(layer.fp8_meta.used for _, layer in inventory.fp8_layers)
    return trace


def _watch(
    trace: Trace, modules: list[tuple[str, nn.Module]], chunk: int, hooks: ExitStack
) -> None:
    inventory, calls = trace.inventory, Counter[tuple[str, str]]()
    stages = inventory.placement.sizes["pp"]
    stage = chunk * stages + inventory.placement.ranks["pp"]

    def keep(side: str, name: str, module: nn.Module, *seen: Any) -> None:
        values = seen[-1]
        if _torch_private.backward_pass_id() is not None:  # a recomputation
            return
        if isinstance(
            value := values[0] if isinstance(values, tuple | list) and values else values,
            torch.Tensor,
        ):
            trace.modules[name] = module
            # No convention places a DTensor or a scalar.
            if type(value) is torch.Tensor and value.dim():
                trace.activations[side, name, calls[side, name]].append(
                    value.detach().to("cpu", copy=True)
                )
            calls[side, name] += 1

    root = modules[0][1]
    hooks.enter_context(root.register_forward_pre_hook(lambda *_: calls.clear()))
    for name, module in {id(module): (name, module) for name, module in reversed(modules)}.values():
        # What it gives, such as rotary angles, need not be a batch.
        if next(module.parameters(), None) is None:
            continue
        # Of all stages, only the ends take and give what the whole model does.
        is_stage = module is root and not name
        if not is_stage or stage == 0:
            hooks.enter_context(module.register_forward_pre_hook(partial(keep, "input", name)))
        if (not is_stage or stage == stages * len(inventory.chunks) - 1) and not _gives_a_term(
            module
        ):
            hooks.enter_context(module.register_forward_hook(partial(keep, "output", name)))


def _gives_a_term(module: nn.Module) -> bool:
    """Whether this is a module of torch's, sharded so that its caller must sum the outputs."""
    summed_dims: dict[type, int] = {nn.Linear: 1, nn.Embedding: 0}
    if type(module) not in summed_dims or not getattr(
        module.weight, "tensor_model_parallel", False
    ):
        return False
    return getattr(module.weight, "partition_dim", None) == summed_dims[type(module)]


def _note(trace: Trace, name: str, _: torch.Tensor) -> None:
    trace.finished.pop(name, None)
    trace.finished[name] = None


def _copy(tensor: torch.Tensor, spec: ShardSpec) -> Shard:
    held, spec = localize(tensor, spec)
    return held.to("cpu", copy=True), spec
