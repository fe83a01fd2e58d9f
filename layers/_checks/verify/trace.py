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

from parallel_state import ArgumentError, ShardSpec, _torch_private
from parallel_state._sharding import localize

from ..._index import Model, ModelIndex
from ..._modules import DotProductAttention, MoE
from ..._ops import gradient_of
from .routing import Routings

Shard = tuple[torch.Tensor, ShardSpec]
# "input" or "output", the module's name, and which of its calls in a microbatch.
Point = tuple[str, str, int]


@dataclass(kw_only=True)
class Record:
    """A rank's parameters in one step. Tensors are copies on the CPU."""

    initial: dict[str, Shard] = field(default_factory=dict)
    # Later stages' copies of tied weights. Training starts from the first stage's values.
    borrowed: set[str] = field(default_factory=set)
    gradients: dict[str, Shard] = field(default_factory=dict)
    updates: dict[str, Shard] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)  # that the step has computed in
    in_fp8: bool = False


@dataclass
class Trace(Record):
    """The same, with what the model has computed on the way."""

    index: ModelIndex
    # By microbatch.
    activations: dict[Point, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))
    modules: dict[str, nn.Module] = field(default_factory=dict)
    loss: float | None = None
    # Parameters, in the order that their gradients end.
    finished: dict[str, None] = field(default_factory=dict)
    routings: dict[str, Routings] = field(default_factory=dict)  # of each `MoE`
    # Whether activations are [sequence, batch, ...], cut by `split_sequence` as one sequence.
    follows_convention: bool = True

    @property
    def aliases(self) -> dict[str, str]:
        """The first name of each parameter that has several, by its others."""
        return {entry.name: entry.first_name for entry in self.index.entries if entry.is_alias}


def record(
    model: Model, run: Callable[[Any], Any], reference: Trace | None, tolerance: float
) -> Trace:
    """Call `run(model)` and watch it.

    Args:
        reference: One process's step, or None if this is that step.
        tolerance: The relative difference in a router's scores that rounding may explain.
    """
    # A stage may hold a tied parameter under a later name only.
    aliases = {} if reference is None else reference.aliases
    index = ModelIndex(model)
    index.require_unique_names()
    trace = Trace(index)
    stage = index.coordinates.ranks["pp"]
    from_earlier_stages = {label for label, tie in index.ties().items() if tie.stages[0] != stage}
    with ExitStack() as hooks:
        for chunk in range(len(index.chunks)):
            _watch(trace, chunk, hooks)
        for name, module in index.named_modules():
            if isinstance(module, MoE):
                theirs = None if reference is None else reference.routings.get(name, Routings())
                module._routing_hook = trace.routings[name] = Routings(theirs, tolerance)
                hooks.callback(setattr, module, "_routing_hook", None)
        for entry in index.parameters:
            name = aliases.get(entry.name, entry.name)
            trace.initial[name] = copy_of(entry.tensor, entry.spec)
            if entry.tie in from_earlier_stages:
                trace.borrowed.add(name)
            if entry.tensor.requires_grad:
                note = partial(_note_finished, trace, name)
                hooks.enter_context(entry.tensor.register_post_accumulate_grad_hook(note))
        trace.loss = _as_number(run(model))
    dtypes = {x.dtype for batches in trace.activations.values() for x in batches}
    dtypes |= {tensor.dtype for tensor, _ in trace.initial.values()}
    trace.dtypes = with_tf32(dtypes, on_gpu=any(entry.tensor.is_cuda for entry in index.entries))
    if not trace.follows_convention:  # they would be compared with the wrong tokens
        trace.activations.clear()
    for entry in ModelIndex(index.chunks).parameters:
        if (grad := gradient_of(entry.tensor)) is not None:
            trace.gradients[aliases.get(entry.name, entry.name)] = copy_of(grad, entry.spec)
    trace.in_fp8 = any(layer.fp8_meta.used for _, layer in index.fp8_layers())
    return trace


def with_tf32(dtypes: set[torch.dtype], *, on_gpu: bool) -> set[torch.dtype]:
    """`dtypes`, and float16 if products are computed in TF32, which has its ten bits."""
    in_tf32 = on_gpu and torch.float32 in dtypes and _torch_private.allows_tf32()
    return dtypes | {torch.float16} if in_tf32 else dtypes


def _as_number(loss: object) -> float | None:
    if loss is None or isinstance(loss, int | float):
        return loss
    found = type(loss).__name__
    if isinstance(loss, torch.Tensor):
        if loss.numel() == 1:
            return loss.item()
        found = f"a tensor of shape {tuple(loss.shape)}"
    raise ArgumentError(f"run() returned {found}. Return the loss of the whole batch, or None.")


def _watch(trace: Trace, chunk: int, hooks: ExitStack) -> None:
    index = trace.index
    pipeline_ranks = index.coordinates.sizes["pp"]
    stage = chunk * pipeline_ranks + index.coordinates.ranks["pp"]
    last_stage = pipeline_ranks * len(index.chunks) - 1
    calls: Counter[tuple[str, str]] = Counter()  # in this microbatch

    def keep(side: str, name: str, module: nn.Module, *seen: Any) -> None:
        """A hook. The last thing that it is shown is the inputs, or the output."""
        value = first_of(seen[-1])
        is_recomputed = _torch_private.backward_pass_id() is not None
        if is_recomputed or not isinstance(value, torch.Tensor):
            return
        trace.modules[name] = module
        if type(value) is torch.Tensor and value.dim():  # nothing places a DTensor or a scalar
            point = side, name, calls[side, name]
            trace.activations[point].append(value.detach().to("cpu", copy=True))
        calls[side, name] += 1

    def note_cut(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.get("cu_seqlens_q") is not None and index.coordinates.sizes["cp"] > 1:
            trace.follows_convention = False

    modules = index.modules_of(chunk)
    _, root = modules[0]
    hooks.enter_context(root.register_forward_pre_hook(lambda *_: calls.clear()))
    first_names = {id(module): (name, module) for name, module in reversed(modules)}
    for name, module in first_names.values():
        if isinstance(module, DotProductAttention):
            hooks.enter_context(module.register_forward_pre_hook(note_cut, with_kwargs=True))
        if "bshd" in (vars(module).get("qkv_format"), vars(module).get("attn_input_format")):
            trace.follows_convention = False
        if next(module.parameters(), None) is None:
            continue  # what it gives, such as rotary angles, need not be a batch
        # Of all stages, only the ends take and give what the whole model does.
        is_stage = module is root and not name
        if not is_stage or stage == 0:
            hooks.enter_context(module.register_forward_pre_hook(partial(keep, "input", name)))
        if (not is_stage or stage == last_stage) and not _gives_a_term(module):
            hooks.enter_context(module.register_forward_hook(partial(keep, "output", name)))


def first_of(values: Any) -> Any:
    return values[0] if isinstance(values, tuple | list) and values else values


def _gives_a_term(module: nn.Module) -> bool:
    """Whether this is a module of torch's, sharded so that its caller must sum the outputs."""
    summed_dims: dict[type, int] = {nn.Linear: 1, nn.Embedding: 0}
    if type(module) not in summed_dims:
        return False
    is_split = getattr(module.weight, "tensor_model_parallel", False)
    return is_split and getattr(module.weight, "partition_dim", None) == summed_dims[type(module)]


def _note_finished(trace: Trace, name: str, _: torch.Tensor) -> None:
    trace.finished.pop(name, None)
    trace.finished[name] = None


def copy_of(tensor: torch.Tensor, spec: ShardSpec) -> Shard:
    """This rank's elements on the CPU. A sparse gradient is made dense, so it can be sliced."""
    held, spec = localize(tensor, spec)
    return held.to("cpu", copy=True).to_dense(), spec
