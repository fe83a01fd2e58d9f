"""Running the audit. Now and then it compares all that a model's ranks must have in common.

It runs from a hook before the step of every torch optimiser, which every training loop reaches.
Where no optimiser holds the model's own parameters, clipping and a pipeline's step run it instead.
The model is found among the live modules, by the optimiser's parameters. One with no layer of ours
and no declaration is audited once it has been passed to `data_parallel`, `Pipeline` or clipping.

Each rank posts a digest to the store, and then reads its neighbours'. So the later of two ranks
sees both, and nobody waits. A finding goes to the store too, and every rank raises it at the next
call that all ranks make: see `AuditChannel`. Saves and `reshard` compare the same fingerprints.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from parallel_state import ArgumentError, ParallelContext, _torch_private
from parallel_state._allow import is_allowed
from parallel_state._groups import audit_channel_of
from parallel_state._peers import AuditChannel, Finding, is_audited
from parallel_state._sharding import is_dtensor
from parallel_state.rng._internal import seed_of

from ..._index import Entry, ModelIndex, OptimizerOfMasters, parameters_of, settings_of
from ..._modules import Layer, on_parallel_declaration
from ..._ops import InputSample, gradient_of, measure, read, take_input_samples
from .audited_models import AuditedModel, StepCounter, find_chunks, known_model, model_of
from .comparison import NUMBER_OF_LAYER, DigestComparison
from .digest import SEED, Digest, Fingerprints, Scopes, exchange_digests, label_of, read_pieces
from .shard_unaware_tools import check_tools, wrappers_of

# Other settings may be an optimiser's own state, such as its rank or a count.
_SHARED_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


class _OptimizerTarget(NamedTuple):
    """The model that an optimiser trains, as found when it had that many parameter `groups`."""

    groups: int
    model: AuditedModel | None = None
    steps: StepCounter | None = None


@dataclass
class AuditRequest:
    """What an audit covers, beside the model's buffers, its inputs and its seed.

    Attributes:
        digest: This rank's so far. The audit adds the fingerprints, and the model's own settings.
        gradient_of: Gives a parameter's gradient, or None to leave it out.
        are_gradients_final: Nothing will sum the gradients any more.
        extra_parameters: Parameters that are stepped with the model's, but are not in it.
    """

    scopes: Scopes
    digest: Digest
    parameters: list[Entry]
    gradient_of: Callable[[torch.Tensor], torch.Tensor | None]
    are_gradients_final: bool
    extra_parameters: dict[str, nn.Parameter] = field(default_factory=dict)


_optimizers: weakref.WeakKeyDictionary[Optimizer, _OptimizerTarget] = weakref.WeakKeyDictionary()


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
    """Surround clipping or a pipeline's step. At its end, all ranks raise what the audit has found.

    It yields a function to call once the gradients are there, and before a collective of all ranks.

    Args:
        is_backward: The call makes the gradients, which its caller may still sum. Otherwise it
            reads them.
    """
    channel = audit_channel_of(context)
    if context is None or channel is None or _torch_private.is_capturing():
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
            scopes = Scopes(name, name)
            digest = Digest(context.rank, number, channel.calls)
            request = AuditRequest(scopes, digest, index.parameters, gradient, not is_backward)
            for check, message in compare_with_peers(channel, model, index, request):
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
    """Hook all optimisers. It is not done at import, but once a model is on several ranks."""
    _torch_private.hook_optimizers(_before_step, _after_step)


on_parallel_declaration.append(_hook_optimizers)


@_torch_private.never_compiled
def _before_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    # Inside a backward pass each parameter has its own optimiser, and most have no gradient yet.
    if _torch_private.backward_pass_id() is not None or _torch_private.is_capturing():
        return
    if optimizer not in _optimizers or _optimizers[optimizer].groups != len(optimizer.param_groups):
        _optimizers[optimizer] = _find_target(optimizer)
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
def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if optimizer in _optimizers and (steps := _optimizers[optimizer].steps) is not None:
        steps.is_stepping = False


def _find_target(optimizer: Optimizer) -> _OptimizerTarget:
    """Find the optimiser's model, if other ranks share it, and check the tools that train it."""
    groups = len(optimizer.param_groups)
    parameters = parameters_of(optimizer)
    try:
        chunks, modules = find_chunks(parameters)
        index = ModelIndex(chunks)
    except (RuntimeError, ValueError):  # no model, parts of several contexts, or lazy parameters
        return _OptimizerTarget(groups)
    context = index.context
    if context is None or (channel := audit_channel_of(context)) is None:
        return _OptimizerTarget(groups)
    wrappers = wrappers_of(index, modules)
    for finding in check_tools(context, index, optimizer, wrappers):
        if context.layout.pp > 1:  # other stages may not see it
            channel.report(finding)
        elif not is_allowed(finding.check):
            raise finding.error()
    model = model_of(index, context)
    model.is_registered |= bool(wrappers)
    steps = model.steps_on(parameters, ModelIndex(model.chunks), channel)
    return _OptimizerTarget(groups, model, steps)


def _audit_step(
    channel: AuditChannel,
    model: AuditedModel,
    steps: StepCounter,
    optimizer: Optimizer,
    has_closure: bool,
) -> None:
    index = ModelIndex(model.chunks)
    places = {parameter: place for place, parameter in enumerate(parameters_of(optimizer))}
    entries = {entry.tensor: entry for entry in index.parameters}
    digest = Digest(model.context.rank, steps.count, channel.calls, steps.first_call)
    digest.factor = model.rescaling.factor_of(places)
    digest.settings = {
        f"The optimiser's {key} for {first.name}": value
        for group in optimizer.param_groups
        if (first := next(filter(None, map(entries.get, group["params"])), None))
        for key, value in settings_of(group).items()
        if key in _SHARED_SETTINGS
    }
    request = AuditRequest(
        steps.scopes,
        digest,
        # Another optimiser may have stepped its parameters, and not yet sent them round.
        parameters=[entries[one] for one in entries if one in places or not one.requires_grad],
        gradient_of=_gradient_unless_fused,
        are_gradients_final=not has_closure and _uses_gradients_as_they_are(optimizer),
        extra_parameters={
            f"the optimiser's parameter {place}": parameter
            for parameter, place in places.items()
            if parameter not in entries and type(parameter) is nn.Parameter and not vars(parameter)
        },
    )
    for check, message in compare_with_peers(channel, model, index, request):
        channel.report(Finding(check, f"Step {steps.count}: {message}"))


def compare_with_peers(
    channel: AuditChannel, model: AuditedModel, index: ModelIndex, request: AuditRequest
) -> Iterator[Finding]:
    """Post this rank's digest and yield what differs. It waits for the device, but for no rank."""
    context = model.context
    buffers = [entry for entry in index.entries if not (entry.is_parameter or entry.is_alias)]
    entries = request.parameters + buffers
    holder = nn.ParameterDict(request.extra_parameters)  # entries do not keep a module alive
    extra = ModelIndex(holder).parameters if request.extra_parameters else []
    samples = {
        name: take_input_samples(context.group(name))
        for name in ("tp", "cp", "pp")
        if context.layout.size(name) > 1
    }
    mine = request.digest
    mine.tensors, mine.gradients, mine.inputs = _fingerprints(entries + extra, request, samples)
    mine.settings = {SEED: seed_of(context), **dict(_numbers_of_layers(index)), **mine.settings}

    mine.new = [label for label in mine.tensors if label not in model.tensors]
    earlier = [label for label in map(label_of, buffers) if label in model.tensors]
    mine.changed = [label for label in earlier if mine.tensors.get(label) != model.tensors[label]]
    model.tensors |= mine.tensors
    # Stages that were not registered together may be stepping different models.
    is_one_model = model.pipeline is not None
    peers = exchange_digests(
        channel, context, index, mine, request.scopes, stages_share_factor=is_one_model
    )
    is_final = request.are_gradients_final
    for peer in peers:
        comparison = DigestComparison(context, index, entries, extra, samples, is_final, mine, peer)
        yield from comparison.findings()


def _fingerprints(
    entries: list[Entry], request: AuditRequest, samples: dict[str, dict[str, InputSample]]
) -> list[dict[str, Fingerprints]]:
    """The fingerprints of the entries, of their gradients and of the inputs, in one transfer."""
    tensors, gradients = {}, {}
    for entry in entries:
        grad = request.gradient_of(entry.tensor) if entry.tensor.requires_grad else None
        with suppress(ArgumentError):  # a DTensor that is partial has no pieces
            if entry.tensor.layout == torch.strided and not entry.tensor.is_meta:
                tensors[label_of(entry)] = read_pieces(entry.tensor, entry, measure)
                if grad is not None:
                    gradients[label_of(entry)] = read_pieces(grad, entry, measure)
    inputs = {
        group: {key: sample.numbers for key, sample in by_key.items()}
        for group, by_key in samples.items()
    }
    kinds = tensors, gradients, inputs
    found = iter(read([one for kind in kinds for table in kind.values() for one in table.values()]))
    return [
        {label: {key: next(found) for key in table} for label, table in kind.items()}
        for kind in kinds
    ]


def _numbers_of_layers(index: ModelIndex) -> Iterator[tuple[str, str]]:
    """As settings, the numbers that key unnamed layers' initial values and dropout."""
    for chunk in range(len(index.chunks)):
        for path, module in index.modules_of(chunk):
            if isinstance(module, Layer):
                config = module._config
                if not config.is_named and config.expert_index is None:
                    yield f"{NUMBER_OF_LAYER}{chunk}:{path}", config.name


def _uses_gradients_as_they_are(optimizer: Optimizer) -> bool:
    """Whether nothing sums the gradients in the step, as a user's hook or optimiser might."""
    hooks = _torch_private.step_pre_hooks(optimizer)
    if not all(getattr(hook, "__module__", "").startswith("layers.") for hook in hooks):
        return False
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_torchs or isinstance(optimizer, OptimizerOfMasters)


def _gradient_unless_fused(parameter: torch.Tensor) -> torch.Tensor | None:
    """`grad`, unless there is a `main_grad`, whose maker sums it and may put a copy in `grad`."""
    return None if hasattr(parameter, "main_grad") else parameter.grad


def _gradient_or_zeros(parameter: torch.Tensor) -> torch.Tensor | None:
    grad = gradient_of(parameter)
    if grad is None and not is_dtensor(parameter):
        return parameter.new_zeros(()).expand_as(parameter)
    return grad
