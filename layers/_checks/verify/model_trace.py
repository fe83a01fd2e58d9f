"""Recording a step of a model for `layers.verify`, through hooks that last for that step."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from parallel_state import ArgumentError, _torch_private

from ..._convert import is_converted, is_fused
from ..._index import Model, ModelIndex
from ..._modules import DotProductAttention, MoE
from ..._ops import gradient_of
from .routing import RoutingReplay, is_converted_mixture
from .step_record import StepRecord, copy_of, first_of, overwrite_gradient, update_since, with_tf32


@dataclass
class ModelTrace(StepRecord):
    """A `StepRecord` of a model that is at hand, with the modules that gave its activations.

    Attributes:
        aliases: One process's first name of each parameter that has several, by its other names.
            A stage may hold a tied parameter under a later name only.
        is_converted: The model comes from `parallelize`, and so has [batch, sequence, ...].
        follows_convention: Any other model has [sequence, batch, ...], and `split_sequence` has
            cut its activations as one sequence.
    """

    index: ModelIndex
    routing: RoutingReplay
    aliases: dict[str, str]
    modules: dict[str, nn.Module] = field(default_factory=dict)
    is_converted: bool = False
    follows_convention: bool = True


def trace_passes(
    model: Model,
    run: Callable[[], object],
    step: int,
    reference: ModelTrace | None,
    tolerance: float,
) -> ModelTrace:
    """Call `run`, which makes the forward and backward passes of `model`, and record them.

    Args:
        reference: One process's step, or None if this is that step.
        tolerance: The relative difference in a router's scores that rounding may explain.
    """
    index = ModelIndex(model)
    index.require_unique_names()
    routing = RoutingReplay(None if reference is None else reference.routing.calls, tolerance)
    entries = [] if reference is None else reference.index.entries
    aliases = {entry.name: entry.first_name for entry in entries if entry.is_alias}
    trace = ModelTrace(index, routing, aliases, step=step)
    trace.is_converted = any(is_converted(module) for _, module in index.named_modules())
    stage = index.coordinates.ranks["pp"]
    from_earlier_stages = {label for label, tie in index.ties().items() if tie.stages[0] != stage}
    with ExitStack() as hooks:
        for chunk in range(len(index.chunks)):
            _hook_activations(trace, chunk, hooks)
        for name, module in index.named_modules():
            if isinstance(module, MoE):
                module._routing_hook = partial(routing.route, name)
                hooks.callback(setattr, module, "_routing_hook", None)
            elif is_converted_mixture(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(routing.enter, name)))
                hooks.enter_context(module.register_forward_hook(routing.leave, always_call=True))
        for entry in index.parameters:
            name = aliases.get(entry.name, entry.name)
            trace.initial[name] = copy_of(entry.tensor, entry.spec)
            if entry.tie in from_earlier_stages:
                trace.borrowed.add(name)
            if entry.tensor.requires_grad:
                note = partial(_note_gradient, trace, name)
                hooks.enter_context(entry.tensor.register_post_accumulate_grad_hook(note))
        trace.loss = _as_number(run())
    dtypes = {x.dtype for batches in trace.activations.values() for x in batches}
    dtypes |= {tensor.dtype for tensor, _ in trace.initial.values()}
    trace.dtypes = with_tf32(dtypes, on_gpu=any(entry.tensor.is_cuda for entry in index.entries))
    if not (trace.follows_convention or trace.is_converted):
        trace.activations.clear()  # they would be compared with the wrong tokens
    for entry in ModelIndex(index.chunks).parameters:
        if (grad := gradient_of(entry.tensor)) is not None:
            trace.gradients[aliases.get(entry.name, entry.name)] = copy_of(grad, entry.spec)
    trace.in_fp8 = any(layer.fp8_meta.used for _, layer in index.fp8_layers())
    return trace


@torch.no_grad()
def trace_update(
    trace: ModelTrace, optimizers: list[Optimizer], reference: ModelTrace | None
) -> None:
    """Step on the gradients of any `reference`, clear them, and add the updates to `trace`."""
    parameters = ModelIndex(trace.index.chunks).parameters
    entries = {trace.aliases.get(entry.name, entry.name): entry for entry in parameters}
    for name, entry in entries.items():
        if reference is not None and name in reference.gradients:
            overwrite_gradient(gradient_of(entry.tensor), entry.spec, reference.gradients[name])
    before = {name: copy_of(entry.tensor, entry.spec) for name, entry in entries.items()}
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
    for name, entry in entries.items():
        if entry.tensor.is_floating_point():
            trace.updates[name] = update_since(before[name], entry.tensor, entry.spec)


def _as_number(loss: object) -> float | None:
    if loss is None or isinstance(loss, int | float):
        return loss
    found = type(loss).__name__
    if isinstance(loss, torch.Tensor):
        if loss.numel() == 1:
            return loss.item()
        found = f"a tensor of shape {tuple(loss.shape)}"
    raise ArgumentError(f"run() returned {found}. Return the loss of the whole batch, or None.")


def _hook_activations(trace: ModelTrace, chunk: int, hooks: ExitStack) -> None:
    """Have one chunk's modules leave their first inputs and outputs in `trace`."""
    index = trace.index
    pipeline_ranks = index.coordinates.sizes["pp"]
    stage = chunk * pipeline_ranks + index.coordinates.ranks["pp"]
    last_stage = pipeline_ranks * len(index.chunks) - 1
    calls: Counter[tuple[str, str]] = Counter()  # in this microbatch

    def keep(side: str, name: str, module: nn.Module, *seen: object) -> None:
        """A forward hook or pre-hook. Its last argument is the module's output, or its inputs."""
        value = first_of(seen[-1])
        is_recomputed = _torch_private.backward_pass_id() is not None
        if is_recomputed or not isinstance(value, torch.Tensor):
            return
        trace.modules[name] = module
        if type(value) is torch.Tensor and value.dim():  # nothing places a DTensor or a scalar
            key = side, name, calls[side, name]
            trace.activations.setdefault(key, []).append(value.detach().to("cpu", copy=True))
        calls[side, name] += 1

    def note_packed_documents(_module: nn.Module, _args: object, kwargs: dict[str, object]) -> None:
        if kwargs.get("cu_seqlens_q") is not None and index.coordinates.sizes["cp"] > 1:
            trace.follows_convention = False

    modules = index.modules_of(chunk)
    _, root = modules[0]
    hooks.enter_context(root.register_forward_pre_hook(lambda *_: calls.clear()))
    first_names = {id(module): (name, module) for name, module in reversed(modules)}
    for name, module in first_names.values():
        if isinstance(module, DotProductAttention):
            hooks.enter_context(
                module.register_forward_pre_hook(note_packed_documents, with_kwargs=True)
            )
        if "bshd" in (vars(module).get("qkv_format"), vars(module).get("attn_input_format")):
            trace.follows_convention = False
        if next(module.parameters(), None) is None:
            continue  # its output, such as rotary angles, need not be a batch
        if is_fused(module):
            continue  # with a hook, its MLP would take another path than in training
        # Of all stages, only the ends take and give what the whole model does.
        is_stage = module is root and not name
        if not is_stage or stage == 0:
            hooks.enter_context(module.register_forward_pre_hook(partial(keep, "input", name)))
        is_summed = trace.is_converted or not _returns_partial_sum(module)
        if (not is_stage or stage == last_stage) and is_summed:
            hooks.enter_context(module.register_forward_hook(partial(keep, "output", name)))


def _returns_partial_sum(module: nn.Module) -> bool:
    """Whether this is a module of torch's, sharded so that its caller must sum the outputs."""
    summed_dims: dict[type, int] = {nn.Linear: 1, nn.Embedding: 0}
    if type(module) not in summed_dims:
        return False
    is_split = getattr(module.weight, "tensor_model_parallel", False)
    return is_split and getattr(module.weight, "partition_dim", None) == summed_dims[type(module)]


def _note_gradient(trace: ModelTrace, name: str, _: torch.Tensor) -> None:
    trace.gradient_order.pop(name, None)
    trace.gradient_order[name] = None
