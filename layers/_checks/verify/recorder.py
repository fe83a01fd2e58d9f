"""Recording the optimiser steps of a program that knows nothing of it."""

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
from .counterparts import find_counterparts
from .parallelism import LocalTraining, is_sharded, norm_of, parameters_in
from .recording import History, Recording, Reference, Step
from .routing import Routings
from .trace import Shard, copy_of, first_of, with_tf32
from .update import set_gradient, update_since

_SECONDS_TO_WAIT = 5.0  # for another model, while only steps beyond the limit are taken


class _Known(NamedTuple):
    """What belongs to a parameter, and to any master copy of it."""

    parameter: torch.Tensor
    spec: ShardSpec
    history: History


class Recorder:
    """Watches every optimiser of this process, from `install` on.

    Args:
        steps: How many to record of each parameter.
        reference: One process's run, or None if this is that run. As in `record_update`, each
            optimiser then steps on its gradients.
        on_step: Called after each step.
        on_limit: Called in place of a later step, once no other model is worth waiting for.
    """

    def __init__(
        self,
        steps: int,
        reference: Reference | None,
        on_step: Callable[[], None],
        on_limit: Callable[[], NoReturn],
    ) -> None:
        self._limit = steps
        self._reference = reference
        self._on_step = on_step
        self._on_limit = on_limit
        self._recording = Recording()
        self._known: dict[torch.Tensor, _Known] = {}
        self._models = 0
        self._watched_bases: set[type] = set()
        self._stepped: set[torch.Tensor] = set()  # also by an optimiser inside another
        self._clipped_by: dict[torch.Tensor, float] = {}
        self._local = LocalTraining()
        self._waiting_since: float | None = None
        self._depth = 0  # of steps inside steps
        self._gradients: dict[torch.Tensor, Shard | None] = {}  # of the step that is under way
        # A user's `step` may yet sum these gradients, and then call one of torch's.
        self._provisional: set[torch.Tensor] = set()

    def install(self) -> None:
        """Call it before any optimiser is made. It cannot be undone."""
        with_hooks = Optimizer.profile_hook_step

        # No hook would do. The gradients are taken after all hooks, so that an audit sees the
        # program's own, and steps that a hook takes are not the program's.
        def wrap(step: Callable[..., Any]) -> Callable[..., Any]:
            return self._counting_depth(with_hooks(self._recorded(step)))

        Optimizer.profile_hook_step = staticmethod(wrap)  # type: ignore[method-assign,assignment]
        update = torch.amp.GradScaler.update

        def counted_update(*args: Any, **kwargs: Any) -> None:
            self._recording.scaler_updates += 1
            update(*args, **kwargs)

        torch.amp.GradScaler.update = counted_update  # type: ignore[method-assign]
        register_module_forward_pre_hook(self._before_forward)
        register_module_forward_hook(self._after_forward)
        torch.compiler.set_stance("force_eager")  # none of this could be traced
        warnings.filterwarnings("ignore", ".*when there are global hooks")

    def watching_clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        """A `clip_grad_norm_` whose factor is noted, since clipping hides a gradient's size."""

        @functools.wraps(clip)
        def watched(*args: Any, **kwargs: Any) -> Any:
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
        """What there is so far. `has_ended` says whether the program has run to its end."""
        for parameter, spec, history in list(self._known.values()):
            history.local_gradient = self._local.gradients.get(parameter, 0.0)
            if not history.steps and local(parameter).shape == history.initial[0].shape:
                now, _ = copy_of(parameter, spec)
                history.has_changed = not torch.equal(now, history.initial[0])
        recording = self._recording
        recording.has_ended = has_ended
        recording.has_layout |= current() is not None
        if not has_ended:
            recording.waiting_optimizers = self._waiting_optimizers()
        recording.trained_by_hand = sorted(
            f"A {type(module).__name__}"
            for module in self._local.changed
            if self._known.keys().isdisjoint(module.parameters())
        )
        recording.has_our_layers |= bool(parameters_in(live_modules()))
        return recording

    def _waiting_optimizers(self) -> list[str]:
        return [
            type(optimizer).__name__
            for optimizer in live_optimizers()
            if any(p.requires_grad and p not in self._stepped for p in parameters_of(optimizer))
        ]

    def _is_done(self, histories: list[History]) -> bool:
        """Whether to end the program in place of a step of these, which have had all theirs."""
        later_steps = max(history.later_steps for history in histories)
        if self._reference is not None:  # it has found out how far the program must run
            return later_steps > self._reference.later_steps
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since > _SECONDS_TO_WAIT:
            return True
        # The search is slow, so it is made only at powers of two.
        if later_steps.bit_count() > 1 or not any(history.is_parallel for history in histories):
            return False
        complete = {
            k.parameter for k in self._known.values() if len(k.history.steps) == self._limit
        }
        return parameters_in(live_modules()) <= complete and not self._waiting_optimizers()

    def _before_forward(self, module: nn.Module, _args: Any) -> None:
        if isinstance(module, MoE):
            name = module._config.name if module._config.is_named else ""
            module._routing_hook = functools.partial(self._route, name)

    def _route(self, name: str, *tensors: torch.Tensor) -> torch.Tensor:
        key = name, *(tensor.shape[1] for tensor in tensors)
        routings = self._recording.routings.setdefault(key, Routings())
        if self._reference is None:
            return routings(*tensors)
        following = Routings(self._reference.routings[key], self._reference.tolerance)
        experts = following(*tensors)
        self._recording.flipped += following.flipped
        return experts

    def _after_forward(self, module: nn.Module, _args: Any, output: Any) -> None:
        recording = self._recording
        recording.has_run_a_module = True
        if not self._known and (context := current()) is not None:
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

    def _counting_depth(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                return step(*args, **kwargs)
            finally:
                self._depth -= 1

        return counted

    def _recorded(self, step: Callable[..., Any]) -> Callable[..., Any]:
        package = step.__module__.partition(".")[0]

        @functools.wraps(step)
        def recorded(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            # A fused optimiser is called even for a step that the scaler skips.
            if getattr(optimizer, "found_inf", None):
                return step(optimizer, *args, **kwargs)
            self._stepped.update(parameters_of(optimizer))
            if self._depth > 1:
                if tensors := self._provisional.intersection(parameters_of(optimizer)):
                    self._provisional -= tensors
                    self._take({one: _gradient_seen_by(package, one) for one in tensors})
                return step(optimizer, *args, **kwargs)
            finishers: list[Callable[[], None]] = []
            closure = args[0] if args else kwargs.get("closure")

            def closure_and_begin() -> Any:
                loss = closure()  # type: ignore[misc]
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
        """Record the gradients and replace them. Returns what records the updates."""
        trained = [p for p in parameters_of(optimizer) if p.requires_grad or p.grad is not None]
        gradients = {tensor: _gradient_seen_by(package, tensor) for tensor in trained}
        if strangers := [tensor for tensor in gradients if tensor not in self._known]:
            self._discover(strangers, type(optimizer).__name__)
        tensors = [one for one in gradients if len(self._known[one].history.steps) < self._limit]
        if tensors:
            self._waiting_since = None
            self._recording.later_steps = max(one.later_steps for one in self._recording.histories)
        elif histories := [self._known[tensor].history for tensor in gradients]:
            for history in histories:
                history.later_steps += 1
            if self._is_done(histories):
                self._on_limit()
        is_users = package not in ("torch", "layers")
        self._provisional = set(tensors if is_users else ())
        if is_users:
            self._watch_bases(type(optimizer))
        before = {tensor: copy_of(tensor, self._known[tensor].spec) for tensor in tensors}
        self._take({tensor: gradients[tensor] for tensor in tensors})

        def finish() -> None:
            for tensor in tensors:
                parameter, spec, history = self._known[tensor]
                update = update_since(before[tensor], tensor, spec)
                factor = self._clipped_by.pop(tensor, None) or self._clipped_by.pop(parameter, None)
                history.steps.append(Step(self._gradients.pop(tensor), update, factor))
                history.has_gradient |= history.steps[-1].gradient is not None
            self._provisional.clear()
            self._on_step()

        return finish

    def _take(self, gradients: dict[torch.Tensor, torch.Tensor | None]) -> None:
        """Keep copies of the gradients, and put the reference's in their place."""
        reference = self._reference
        for tensor, grad in gradients.items():
            _, spec, history = self._known[tensor]
            own = self._gradients[tensor] = None if grad is None else copy_of(grad, spec)
            place = history.counterpart, len(history.steps)
            if reference is None or (theirs := reference.gradient(*place)) is None:
                continue
            if tensor not in self._provisional or reference.has_gradient(own, *place):
                set_gradient(grad, spec, theirs)

    def _watch_bases(self, optimizer_class: type) -> None:
        """Torch wraps a class's `step` only once that very class has an instance."""
        for base in set(optimizer_class.__mro__) - {Optimizer} - self._watched_bases:
            if issubclass(base, Optimizer) and base.__module__.startswith("torch.optim."):
                self._watched_bases.add(base)
                base.step = self._counting_depth(self._recorded(base.step))  # type: ignore[method-assign]

    def _discover(self, tensors: list[torch.Tensor], optimizer_name: str) -> None:
        """Start the histories of `tensors`, and of all other parameters of their models."""
        gc.collect()
        outermost = _outermost(live_modules())
        parameters = dict.fromkeys(p for module in outermost for p in module.parameters())
        copied = self._originals_of([one for one in tensors if one not in parameters], parameters)
        wanted = {copied.get(tensor, tensor) for tensor in tensors} - self._known.keys()
        holders = [module for module in outermost if not wanted.isdisjoint(module.parameters())]
        # Whole models, since a part's paths would say nothing of where in the model it is.
        for model in holders_of([p for one in holders for p in one.parameters()], holders):
            self._add_model(ModelIndex(model), holders)
        self._known |= {master: self._known[original] for master, original in copied.items()}
        loose = {
            tensor: _known(tensor, whole(tensor.shape), [f"tensor {number} of {optimizer_name}"])
            for number, tensor in enumerate(tensors)
            if tensor not in self._known
        }
        self._recording.has_loose_tensors |= bool(loose)
        self._add(loose)

    def _originals_of(
        self, tensors: list[torch.Tensor], parameters: dict[nn.Parameter, None]
    ) -> dict[torch.Tensor, torch.Tensor]:
        """The parameter of each of `tensors` that is a master copy: it rounds to that one."""
        if not tensors:
            return {}
        taken = {p for optimizer in live_optimizers() for p in parameters_of(optimizer)}
        taken |= {known.parameter for key, known in self._known.items() if key in taken}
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
        found: dict[torch.Tensor, _Known] = {}
        ours = parameters_in(module for _, module in index.named_modules())
        wrapped = parameters_in(wrappers, DistributedDataParallel)
        for entry in index.entries:
            if entry.tensor in found:
                found[entry.tensor].history.names.append(entry.name)
            elif entry.is_parameter and not (entry.tensor.is_meta or entry.tensor in self._known):
                known = found[entry.tensor] = _known(entry.tensor, entry.spec, [entry.name])
                known.history.is_named = entry.is_named
                known.history.is_ours = entry.tensor in ours
                known.history.is_parallel = entry.tensor in wrapped or is_sharded(entry.tensor)
        if index.context is not None:
            self._recording.stage = index.coordinates.ranks["pp"]
            self._recording.layout = self._recording.layout or index.context.layout
        self._recording.in_fp8 |= any(layer.fp8_meta.used for _, layer in index.fp8_layers())
        self._add(found)

    def _add(self, found: dict[torch.Tensor, _Known]) -> None:
        """The parameters of one model."""
        self._models += bool(found)
        histories = [known.history for known in found.values()]
        for tensor, known in found.items():
            known.history.model = self._models
            self._recording.dtypes |= with_tf32({tensor.dtype}, on_gpu=tensor.is_cuda)
        if self._reference is not None:
            gradients = [
                None if (grad := gradient_of(tensor)) is None else copy_of(grad, known.spec)
                for tensor, known in found.items()
            ]
            taken = {history.counterpart for history in self._recording.histories}
            find_counterparts(histories, gradients, self._reference, taken)
        self._recording.histories += histories
        self._known |= found


def _known(tensor: torch.Tensor, spec: ShardSpec, names: list[str]) -> _Known:
    history = History(names, copy_of(tensor, spec), is_frozen=not tensor.requires_grad)
    history.has_gradient = gradient_of(tensor) is not None
    return _Known(tensor, spec, history)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Those that are in no other. Of a wrapper and its module, that is the wrapper."""
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner]


def _gradient_seen_by(package: str, tensor: Any) -> torch.Tensor | None:
    """What a `step` from that package reads. Torch's know nothing of `main_grad`."""
    if is_dtensor(tensor.grad) and tensor.grad.placements != tensor.placements:
        tensor.grad = tensor.grad.redistribute(placements=tensor.placements)  # a pending sum
    return tensor.grad if package == "torch" else gradient_of(tensor)
