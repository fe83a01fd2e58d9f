"""`Recorder`: hooks into torch that record the optimiser steps of an unchanged script."""

import functools
import gc
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from parallel_state import ShardSpec, current
from parallel_state._sharding import is_dtensor, local, whole

from ..._index import ModelIndex, parameters_of
from ..._modules import Layer, MoE, ProjectingLayer, holders_of, live_modules, live_optimizers
from ..._ops import gradient_of
from .routing import RoutingReplay, is_converted_mixture
from .script_local_training import LocalTraining, is_sharded, norm_of, parameters_in
from .script_matching import find_counterparts
from .script_recording import ParameterHistory, ParameterStep, Recording, ReferenceRun
from .step_record import ShardCopy, copy_of, first_of, overwrite_gradient, update_since, with_tf32

_Function = Callable[..., object]

_SECONDS_TO_WAIT = 5.0  # for another model, while only steps beyond the limit are taken


class _TrackedParameter(NamedTuple):
    """A parameter with its shard and its history. A master copy shares its parameter's."""

    parameter: torch.Tensor
    spec: ShardSpec
    history: ParameterHistory


class Recorder:
    """Records the steps of every optimiser in this process, from `install` on.

    Args:
        steps: How many steps to record of each parameter.
        reference: One process's run, or None if this is that run. Each optimiser steps on the
            reference's gradients, once the rank's own are recorded.
        on_step: Called after each step.
        on_limit: Called in place of a later step, once no other model is worth waiting for.
    """

    def __init__(
        self,
        steps: int,
        reference: ReferenceRun | None,
        on_step: Callable[[], None],
        on_limit: Callable[[], NoReturn],
    ) -> None:
        self._limit = steps
        self._reference = reference
        self._on_step = on_step
        self._on_limit = on_limit
        self._routing = RoutingReplay()
        if reference is not None:
            self._routing = RoutingReplay(reference.router_calls, reference.tolerance)
        self._recording = Recording(router_calls=self._routing.calls)
        self._tracked: dict[torch.Tensor, _TrackedParameter] = {}
        self._watched_bases: set[type] = set()
        self._stepped: set[torch.Tensor] = set()  # even by an optimiser inside another
        self._clipped_by: dict[torch.Tensor, float] = {}
        self._local = LocalTraining()
        self._waiting_since: float | None = None
        self._depth = 0  # of steps inside steps
        self._gradients: dict[torch.Tensor, ShardCopy | None] = {}  # of the step that is under way
        # A user's `step` may yet sum these tensors' gradients, and then call one of torch's.
        self._provisional: set[torch.Tensor] = set()

    def install(self) -> None:
        """Patch torch's optimisers, modules and scaler for good. No optimiser may exist yet."""
        with_hooks = Optimizer.profile_hook_step

        # A hook would not do: the gradients must be swapped after all hooks, so that the audit sees
        # the script's own, and steps that a hook takes must not count as the script's.
        def wrap(step: _Function) -> _Function:
            return self._counting_depth(with_hooks(self._recorded(step)))

        Optimizer.profile_hook_step = staticmethod(wrap)  # type: ignore[method-assign,assignment]
        update = torch.amp.GradScaler.update

        def counted_update(*args: Any, **kwargs: Any) -> None:
            self._recording.scaler_updates += 1
            update(*args, **kwargs)

        torch.amp.GradScaler.update = counted_update  # type: ignore[method-assign]
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward)
        register_module_forward_hook(self._routing.leave, always_call=True)
        torch.compiler.set_stance("force_eager")  # none of this could be traced
        warnings.filterwarnings("ignore", ".*when there are global hooks")

    def watching_clipping(self, clip: _Function) -> _Function:
        """Wrap a `clip_grad_norm_` to note its factor, since clipping hides a gradient's size."""

        @functools.wraps(clip)
        def watched(*args: Any, **kwargs: Any) -> object:
            first = args[0] if args else kwargs.pop("model" if "model" in kwargs else "parameters")
            first = first if isinstance(first, nn.Module | torch.Tensor) else list(first)
            tensors = [
                tensor
                for part in (first if isinstance(first, list) else [first])
                for tensor in (part.parameters() if isinstance(part, nn.Module) else [part])
            ]
            before = [norm_of(gradient_of(tensor)) for tensor in tensors]
            result = clip(first, *args[1:], **kwargs)
            for tensor, norm in zip(tensors, before, strict=True):
                if norm:
                    self._clipped_by[tensor] = norm_of(gradient_of(tensor)) / norm
            return result

        return watched

    def finish(self, *, has_ended: bool) -> Recording:
        """Complete the recording. `has_ended` says whether the script has run to its end."""
        for parameter, spec, history in list(self._tracked.values()):
            history.local_gradient = self._local.gradients.get(parameter, 0.0)
            if not history.steps and local(parameter).shape == history.initial[0].shape:
                now, _ = copy_of(parameter, spec)
                history.has_changed = not torch.equal(now, history.initial[0])
        recording = self._recording
        recording.has_ended = has_ended
        recording.flipped_tokens = self._routing.flipped_tokens
        recording.has_layout |= current() is not None
        if not has_ended:
            recording.waiting_optimizers = self._waiting_optimizers()
        recording.trained_by_hand = sorted(
            f"A {type(module).__name__}"
            for module in self._local.changed
            if self._tracked.keys().isdisjoint(module.parameters())
        )
        recording.has_our_layers |= bool(parameters_in(live_modules()))
        return recording

    def _waiting_optimizers(self) -> list[str]:
        return [
            type(optimizer).__name__
            for optimizer in live_optimizers()
            if any(p.requires_grad and p not in self._stepped for p in parameters_of(optimizer))
        ]

    def _should_stop(self, histories: list[ParameterHistory]) -> bool:
        """Whether to end the script, which is about to step parameters that are fully recorded."""
        later_steps = max(history.later_steps for history in histories)
        if self._reference is not None:  # that run has found out how far the script must go
            return later_steps > self._reference.later_steps
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > _SECONDS_TO_WAIT:
            return True
        # The search is slow, so it is made only at powers of two.
        if later_steps.bit_count() > 1 or not any(history.is_parallel for history in histories):
            return False
        complete = {
            k.parameter for k in self._tracked.values() if len(k.history.steps) == self._limit
        }
        return parameters_in(live_modules()) <= complete and not self._waiting_optimizers()

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if isinstance(module, MoE):
            name = module._config.name if module._config.is_named else ""
            module._routing_hook = functools.partial(self._routing.route, name)
        elif is_converted_mixture(module):
            # In low precision, values cannot tell apart two steps on the same batch.
            self._routing.enter(self._recording.steps, module, args)

    def _after_forward(self, module: nn.Module, _args: object, output: object) -> None:
        recording = self._recording
        recording.has_run_a_module = True
        if not self._tracked and (context := current()) is not None:
            recording.has_layout = True
            recording.stage = context.layout.index(context.rank, "pp")
        if isinstance(module, ProjectingLayer) and module.fp8_meta.used:
            recording.in_fp8 = True
        for parameter in module.parameters(recurse=False):
            if torch.is_grad_enabled() and parameter.requires_grad:
                recording.has_trainable_parameters = True
                recording.has_our_layers |= isinstance(module, Layer)
                self._local.watch(module, parameter)
        if isinstance(tensor := first_of(output), torch.Tensor) and not tensor.is_meta:
            recording.dtypes |= with_tf32({tensor.dtype}, on_gpu=tensor.is_cuda)
            if torch.is_autocast_enabled(tensor.device.type):
                recording.dtypes.add(torch.get_autocast_dtype(tensor.device.type))

    def _counting_depth(self, step: _Function) -> _Function:
        @functools.wraps(step)
        def counted(*args: object, **kwargs: object) -> object:
            self._depth += 1
            try:
                return step(*args, **kwargs)
            finally:
                self._depth -= 1

        return counted

    def _recorded(self, step: _Function) -> _Function:
        """Wrap an optimiser's `step` to record the gradients, after any closure, and updates."""
        package = step.__module__.partition(".")[0]

        @functools.wraps(step)
        def recorded(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
            # A fused optimiser is called even for a step that the scaler skips.
            if getattr(optimizer, "found_inf", None):
                return step(optimizer, *args, **kwargs)
            self._stepped.update(parameters_of(optimizer))
            if self._depth > 1:
                if tensors := self._provisional.intersection(parameters_of(optimizer)):
                    self._provisional -= tensors
                    self._swap_gradients({one: _gradient_seen_by(package, one) for one in tensors})
                return step(optimizer, *args, **kwargs)
            finishers: list[Callable[[], None]] = []
            closure = args[0] if args else kwargs.get("closure")

            def closure_and_begin() -> object:
                loss = closure()  # type: ignore[operator]
                if not finishers:  # LBFGS calls it many times
                    finishers.append(self._begin_step(optimizer, package))
                return loss

            if not callable(closure):
                finishers.append(self._begin_step(optimizer, package))
            elif args:
                args = closure_and_begin, *args[1:]
            else:
                kwargs["closure"] = closure_and_begin
            result = step(optimizer, *args, **kwargs)
            for finish in finishers:
                finish()
            return result

        return recorded

    @torch.no_grad()
    def _begin_step(self, optimizer: Optimizer, package: str) -> Callable[[], None]:
        """Record and replace the gradients. Returns a function that records the updates."""
        trained = [p for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None]
        gradients = {tensor: _gradient_seen_by(package, tensor) for tensor in trained}
        if untracked := [tensor for tensor in gradients if tensor not in self._tracked]:
            self._discover(untracked, type(optimizer).__name__)
        tensors = [one for one in gradients if len(self._tracked[one].history.steps) < self._limit]
        if tensors:
            self._waiting_since = None
            self._recording.later_steps = max(one.later_steps for one in self._recording.histories)
        elif histories := [self._tracked[tensor].history for tensor in gradients]:
            for history in histories:
                history.later_steps += 1
            if self._should_stop(histories):
                self._on_limit()
        is_users = package not in ("torch", "layers")
        self._provisional = set(tensors if is_users else ())
        if is_users:
            self._watch_bases(type(optimizer))
        before = {tensor: copy_of(tensor, self._tracked[tensor].spec) for tensor in tensors}
        self._swap_gradients({tensor: gradients[tensor] for tensor in tensors})

        def finish() -> None:
            for tensor in tensors:
                parameter, spec, history = self._tracked[tensor]
                update = update_since(before[tensor], tensor, spec)
                factor = self._clipped_by.pop(tensor, None) or self._clipped_by.pop(parameter, None)
                history.steps.append(ParameterStep(self._gradients.pop(tensor), update, factor))
                history.has_gradient |= history.steps[-1].gradient is not None
            self._provisional.clear()
            self._on_step()

        return finish

    def _swap_gradients(self, gradients: dict[torch.Tensor, torch.Tensor | None]) -> None:
        """Keep copies of the gradients, and put the reference's in their place."""
        reference = self._reference
        for tensor, grad in gradients.items():
            _, spec, history = self._tracked[tensor]
            own = self._gradients[tensor] = None if grad is None else copy_of(grad, spec)
            place = history.counterpart, len(history.steps)
            if reference is None or (theirs := reference.gradient(*place)) is None:
                continue
            if tensor not in self._provisional or reference.matches_gradient(own, *place):
                overwrite_gradient(grad, spec, theirs)

    def _watch_bases(self, optimizer_class: type) -> None:
        """Wrap `step` in the class's torch bases. Torch wraps only classes with instances."""
        for base in set(optimizer_class.__mro__) - {Optimizer} - self._watched_bases:
            if issubclass(base, Optimizer) and base.__module__.startswith("torch.optim."):
                self._watched_bases.add(base)
                base.step = self._counting_depth(self._recorded(base.step))  # type: ignore[method-assign,assignment]

    def _discover(self, tensors: list[torch.Tensor], optimizer_name: str) -> None:
        """Start the histories of `tensors`, and of all other parameters of their models."""
        gc.collect()
        outermost = _outermost(live_modules())
        parameters = dict.fromkeys(p for module in outermost for p in module.parameters())
        copied = self._originals_of([one for one in tensors if one not in parameters], parameters)
        wanted = {copied.get(tensor, tensor) for tensor in tensors} - self._tracked.keys()
        holders = [module for module in outermost if not wanted.isdisjoint(module.parameters())]
        # Whole models, since a part's paths would say nothing of where in the model it is.
        for model in holders_of([p for one in holders for p in one.parameters()], holders):
            self._add_model(ModelIndex(model), holders)
        self._tracked |= {master: self._tracked[original] for master, original in copied.items()}
        loose = {
            tensor: _track(tensor, whole(tensor.shape), [f"tensor {number} of {optimizer_name}"])
            for number, tensor in enumerate(tensors)
            if tensor not in self._tracked
        }
        self._recording.has_loose_tensors |= bool(loose)
        self._add_histories(loose)

    def _originals_of(
        self, tensors: list[torch.Tensor], parameters: dict[nn.Parameter, None]
    ) -> dict[torch.Tensor, torch.Tensor]:
        """For each master copy among `tensors`, the parameter that it rounds to."""
        if not tensors:
            return {}
        taken = {p for optimizer in live_optimizers() for p in parameters_of(optimizer)}
        taken |= {tracked.parameter for key, tracked in self._tracked.items() if key in taken}
        free = [p for p in parameters if p.requires_grad and p not in taken and not p.is_meta]
        originals: dict[torch.Tensor, torch.Tensor] = {}
        for tensor in tensors:
            for place, parameter in enumerate(free):
                held = local(parameter)
                if tensor.shape == parameter.shape and torch.equal(local(tensor).to(held), held):
                    originals[tensor] = free.pop(place)
                    break
        return originals

    def _add_model(self, index: ModelIndex, wrappers: list[nn.Module]) -> None:
        found: dict[torch.Tensor, _TrackedParameter] = {}
        ours = parameters_in(module for _, module in index.named_modules())
        wrapped = parameters_in(wrappers, DistributedDataParallel)
        for entry in index.entries:
            if entry.tensor in found:
                found[entry.tensor].history.names.append(entry.name)
            elif entry.is_parameter and not (entry.tensor.is_meta or entry.tensor in self._tracked):
                tracked = found[entry.tensor] = _track(entry.tensor, entry.spec, [entry.name])
                tracked.history.is_named = entry.is_named
                tracked.history.is_ours = entry.tensor in ours
                tracked.history.is_parallel = entry.tensor in wrapped or is_sharded(entry.tensor)
        if index.context is not None:
            self._recording.stage = index.coordinates.ranks["pp"]
            self._recording.layout = self._recording.layout or index.context.layout
        self._recording.in_fp8 |= any(layer.fp8_meta.used for _, layer in index.fp8_layers())
        self._add_histories(found)

    def _add_histories(self, found: dict[torch.Tensor, _TrackedParameter]) -> None:
        """Begin to track the parameters of one model, and find their counterparts."""
        model = max((history.model for history in self._recording.histories), default=0) + 1
        histories = [tracked.history for tracked in found.values()]
        for tensor, tracked in found.items():
            tracked.history.model = model
            self._recording.dtypes |= with_tf32({tensor.dtype}, on_gpu=tensor.is_cuda)
        if self._reference is not None:
            gradients = [
                None if (grad := gradient_of(tensor)) is None else copy_of(grad, tracked.spec)
                for tensor, tracked in found.items()
            ]
            taken = {history.counterpart for history in self._recording.histories}
            find_counterparts(histories, gradients, self._reference, taken)
        self._recording.histories += histories
        self._tracked |= found


def _track(tensor: torch.Tensor, spec: ShardSpec, names: list[str]) -> _TrackedParameter:
    history = ParameterHistory(names, copy_of(tensor, spec), is_frozen=not tensor.requires_grad)
    history.has_gradient = gradient_of(tensor) is not None
    return _TrackedParameter(tensor, spec, history)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """The modules that are inside no other. Of a wrapper and its module, that is the wrapper."""
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner]


def _gradient_seen_by(package: str, tensor: Any) -> torch.Tensor | None:
    """The gradient that a `step` from `package` reads. Torch's know nothing of `main_grad`."""
    if is_dtensor(tensor.grad) and tensor.grad.placements != tensor.placements:
        tensor.grad = tensor.grad.redistribute(placements=tensor.placements)  # a pending sum
    return tensor.grad if package == "torch" else gradient_of(tensor)
