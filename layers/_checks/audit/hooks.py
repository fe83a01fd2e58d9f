"""The audit: now and then, a comparison of all that the ranks of a model must have in common.

It runs before the step of any torch optimiser, which every training loop reaches. Where no
optimiser holds the model's own parameters, clipping and a pipeline's step run it instead.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from parallel_state import ParallelContext, _torch_private
from parallel_state._allow import is_allowed
from parallel_state._groups import audit_channel_of
from parallel_state._peers import AuditChannel, Finding, is_audited
from parallel_state._sharding import is_dtensor

from ..._index import ModelIndex, OptimizerOfMasters, parameters_of, settings_of
from ..._modules import live_modules, on_parallel_declaration
from ..._ops import gradient_of
from .models import (
    AuditedModel,
    Steps,
    has_stepped,
    known_holders,
    known_model,
    model_of,
    parallel_holders,
)
from .reading import Subject, compare_with_peers
from .shard_users import findings_of_tools, wrappers_of

# Other settings may be an optimiser's own state, such as its rank or a count.
_SHARED_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


class _Trainee(NamedTuple):
    """What an optimiser trains, as it was found when it had that many `groups`."""

    groups: int
    model: AuditedModel | None = None
    steps: Steps | None = None


_optimizers: weakref.WeakKeyDictionary[Optimizer, _Trainee] = weakref.WeakKeyDictionary()


def register_model(index: ModelIndex, *, on_all_stages: bool = False) -> None:
    """Have these chunks audited as one model, even if they hold no layer of ours."""
    if index.context is None or (channel := audit_channel_of(index.context)) is None:
        return
    _hook_optimizers()
    model = model_of(index, index.context)
    model.is_registered = True
    if on_all_stages:
        channel.ordinals["pipelines"] += 1
        model.pipeline = model.pipeline or channel.ordinals["pipelines"]


@contextmanager
def audited_call(
    chunks: list[nn.Module], context: ParallelContext | None, name: str, *, is_backward: bool
) -> Iterator[Callable[[], None]]:
    """Surrounds a call of every step. At its end, all ranks raise what the audit has found.

    It gives a function to call once the gradients are there, and before a collective of all ranks.

    Args:
        is_backward: The call makes the gradients, which its caller may still sum. Otherwise it
            reads them.
    """
    channel = audit_channel_of(context)
    if context is None or channel is None or _is_capturing():
        yield lambda: None
        return
    if (model := known_model(chunks[0], context)) is None or not model.is_registered:
        register_model(index := ModelIndex(chunks))
        model = model_of(index, context)
    number = channel.calls_by_name[name] + 1

    def audit() -> None:
        if channel.has_peers and is_audited(number) and not model.steps:
            index = ModelIndex(chunks)
            gradient = gradient_of if is_backward else _gradient_or_zeros
            subject = Subject(name, name, number, index.parameters, gradient, not is_backward)
            for check, message in compare_with_peers(channel, model, index, subject):
                channel.report(Finding(check, f"Call {number} of {name}: {message}"))
            if is_backward:  # an optimiser's first step may follow
                model.rescaling.start(index)
        if is_backward:
            model.rescaling.measure_now()
            if not model.steps:
                model.rescaling.stop_after_a_pass()

    with channel.step_call(name):
        yield audit


def _hook_optimizers() -> None:
    """Not at import, but once there is a model on several ranks."""
    _torch_private.hook_optimizers(_before_step, _after_step)


on_parallel_declaration.append(_hook_optimizers)


@_torch_private.never_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Inside a backward pass each parameter has its own optimiser, and most have no gradient yet.
    if _torch_private.backward_pass_id() is not None or _is_capturing():
        return
    if optimizer not in _optimizers or _optimizers[optimizer].groups != len(optimizer.param_groups):
        _optimizers[optimizer] = _find_trainee(optimizer)
    _, model, steps = _optimizers[optimizer]
    if model is None or steps is None or steps.is_stepping:
        return
    if (channel := audit_channel_of(model.context)) is None:
        return
    channel.before_step(steps.count + 1, model.point_of(steps), steps.last_call)
    steps.count += 1
    steps.last_call = channel.calls
    steps.is_stepping = True
    if not (channel.has_peers and model.chunks):
        return
    if is_audited(steps.count):
        has_closure = any(map(callable, (*args, *kwargs.values())))
        _audit_step(channel, model, steps, optimizer, has_closure)
    if is_audited(steps.count + 1):
        model.rescaling.start(ModelIndex(model.chunks))
    else:
        model.rescaling.stop_after_a_pass()


@_torch_private.never_compiled
def _after_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if optimizer in _optimizers and (steps := _optimizers[optimizer].steps) is not None:
        steps.is_stepping = False


def _find_trainee(optimizer: Optimizer) -> _Trainee:
    """Find its model, if other ranks have a part in that, and check the tools that train it."""
    groups = len(optimizer.param_groups)
    parameters = parameters_of(optimizer)
    chunks, others = known_holders(parameters)
    # The search is slow, and a program may make a new optimiser for every step.
    is_known = all(map(has_stepped, chunks)) and not any(
        isinstance(p, nn.Parameter) for p in others
    )
    modules = [] if is_known else live_modules()
    try:
        index = ModelIndex(chunks + parallel_holders(others, modules))
    except (RuntimeError, ValueError):  # no model, parts of several contexts, or lazy parameters
        return _Trainee(groups)
    context = index.context
    if context is None or (channel := audit_channel_of(context)) is None:
        return _Trainee(groups)
    wrappers = wrappers_of(index, modules)
    for finding in findings_of_tools(context, index, optimizer, wrappers):
        if context.layout.pp > 1:  # other stages may not see it
            channel.report(finding)
        elif not is_allowed(finding.check):
            raise finding.error()
    model = model_of(index, context)
    model.is_registered |= bool(wrappers)
    return _Trainee(groups, model, model.steps_on(parameters, ModelIndex(model.chunks), channel))


def _audit_step(
    channel: AuditChannel,
    model: AuditedModel,
    steps: Steps,
    optimizer: Optimizer,
    has_closure: bool,
) -> None:
    index = ModelIndex(model.chunks)
    places = {parameter: place for place, parameter in enumerate(parameters_of(optimizer))}
    entries = {entry.tensor: entry for entry in index.parameters}
    subject = Subject(
        steps.scope,
        steps.pipeline_scope,
        steps.count,
        # Another optimiser may have stepped its parameters, and not yet sent them round.
        parameters=[entries[one] for one in entries if one in places or not one.requires_grad],
        gradient_of=_gradient_unless_fused,
        are_gradients_final=not has_closure and _uses_gradients_as_they_are(optimizer),
        outsiders={
            f"the optimiser's parameter {place}": parameter
            for parameter, place in places.items()
            if parameter not in entries and type(parameter) is nn.Parameter and not vars(parameter)
        },
        settings={
            f"The optimiser's {key} for {first.name}": value
            for group in optimizer.param_groups
            if (first := next(filter(None, map(entries.get, group["params"])), None))
            for key, value in settings_of(group).items()
            if key in _SHARED_SETTINGS
        },
        factor=model.rescaling.factor_of(places),
        first_call=steps.first_call,
    )
    for check, message in compare_with_peers(channel, model, index, subject):
        channel.report(Finding(check, f"Step {steps.count}: {message}"))


def _uses_gradients_as_they_are(optimizer: Optimizer) -> bool:
    """Another library's optimiser may sum them in its step, and so may a hook of the user's."""
    hooks = _torch_private.step_pre_hooks(optimizer)
    if not all(getattr(hook, "__module__", "").startswith("layers.") for hook in hooks):
        return False
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_torchs or isinstance(optimizer, OptimizerOfMasters)


def _gradient_unless_fused(parameter: torch.Tensor) -> torch.Tensor | None:
    """Whoever made a `main_grad` sums it, and may hand the optimiser a copy."""
    return None if hasattr(parameter, "main_grad") else parameter.grad


def _gradient_or_zeros(parameter: torch.Tensor) -> torch.Tensor | None:
    grad = gradient_of(parameter)
    if grad is None and not is_dtensor(parameter):
        return parameter.new_zeros(()).expand_as(parameter)
    return grad


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
