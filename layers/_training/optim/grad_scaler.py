"""Loss scaling for fp16: of the main loss by `GradScaler`, and of the experts' balancing losses."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from parallel_state import ArgumentError, StateError, _torch_private
from parallel_state._groups import peers_of
from parallel_state._sharding import local

from ..._index import Model, ModelIndex, Optimizers, optimizers_in, parameters_of
from ..._ops import gradient_of, require_no_delayed_wgrads
from ..data_parallel import join_missed_reductions, require_equal_passes

# Each enabled scaler's model. On the modules, a scaler would be copied and pickled with them.
_modules_by_scaler: WeakKeyDictionary["GradScaler", WeakSet[nn.Module]] = WeakKeyDictionary()
# The chunks whose balancing losses got no factor in their last step, because none was known.
_unscaled_chunks: WeakSet[nn.Module] = WeakSet()


class GradScaler(_torch_private.OpenGradScaler):
    """A `torch.amp.GradScaler` for a model on any layout: all ranks skip a step, or none does.

    Every rank makes one, and calls `unscale_`, `step` and `update` as often as the others. The
    first two also take a list of optimisers, which then all step or all skip. A stage with nothing
    to train may pass an empty list. The balancing losses of the model's experts are scaled too.

    In a loop without `Pipeline`, call `GradientSync.finish()` before `unscale_`.

    Example:
        scaler = layers.GradScaler(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        layers.clip_grad_norm_(model, 1.0)
        scaler.step(optimizer)
        scaler.update()

    Args:
        model: A module, a list of pipeline chunks, or their DDP or FSDP2 wrappers.
        init_scale: The first scale.
        growth_factor: The scale grows by it after `growth_interval` steps without an overflow.
        backoff_factor: The scale shrinks by it after an overflow.
        growth_interval: How many steps in a row must pass without an overflow before it grows.
        enabled: False scales nothing, and skips no step.
    """

    def __init__(
        self,
        model: Model,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        index = ModelIndex(model)
        index.require_layout("GradScaler()")
        self._context = index.context
        self._model_device = index.device
        self._is_in_use = False  # between `scale` and `unscale_`
        settings: dict[str, Any] = {
            "init_scale": float(init_scale),
            "growth_factor": float(growth_factor),
            "backoff_factor": float(backoff_factor),
            "growth_interval": growth_interval,
            "enabled": enabled,
        }
        with index.peers().agreeing("GradScaler()", settings):
            index.require_memory("GradScaler()")
            super().__init__(index.device.type, **settings)
        if self.is_enabled():
            _modules_by_scaler[self] = WeakSet(module for _, module in index.named_modules())

    def scale(self, outputs: Any) -> Any:
        """Multiply a loss by the scale. Under a pipeline, only the last stage does.

        Args:
            outputs: A tensor, or an iterable of them.
        """
        self._is_in_use = True
        return super().scale(outputs)

    def unscale_(self, optimizer: Optimizers) -> None:
        """Divide the gradients by the scale, and learn whether any rank's have overflowed.

        Args:
            optimizer: An optimiser, or a list of them.
        """
        if not self.is_enabled():
            return
        optimizers = optimizers_in(optimizer)
        self._is_in_use = False
        self._start_on(self._model_device)
        parameters = [parameter for one in optimizers for parameter in parameters_of(one)]
        require_no_delayed_wgrads(parameters, "GradScaler.unscale_()")
        join_missed_reductions(self, parameters)
        for one in optimizers:
            super().unscale_(one)
        peers = peers_of(self._context)
        with peers.step_call("GradScaler.unscale_()", agree_first=True):
            require_equal_passes(parameters)
            overflow = peers.all_reduce(self._overflow_of(optimizers), dist.ReduceOp.MAX)
        self._set_overflow(optimizers, overflow)

    def step(self, optimizer: Optimizers, *args: object, **kwargs: object) -> float | None:
        """Unscale the gradients if that is still to do, and step unless they have overflowed.

        Args:
            optimizer: An optimiser, or a list of them.
            args: Passed to each optimiser's `step`.
            kwargs: Passed to each optimiser's `step`.

        Returns:
            What the last optimiser's `step` returned, or None if the step was skipped.
        """
        optimizers = optimizers_in(optimizer)
        if self.is_enabled():
            scaled = [one for one in optimizers if not self._is_unscaled(one)]
            if scaled or not (optimizers or self._is_unscaled(None)):
                self.unscale_(scaled)
        result = None
        for one in optimizers:
            result = super().step(one, *args, **kwargs)
        return result

    def _gradients_of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        gradients = []
        for parameter in parameters_of(optimizer):
            if (gradient := gradient_of(parameter)) is None:
                continue
            if gradient.dtype == torch.float16:
                raise ArgumentError(
                    "A gradient is fp16, so unscaling it would lose what scaling saved. Keep "
                    "the parameters in fp32, and use data_parallel(param_dtype=torch.float16) "
                    "or torch.autocast."
                )
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            gradients.append(local(gradient))
        return gradients


class LossScale:
    """Multiplies the gradients of a model's balancing losses by the scale of its main loss.

    Those gradients start inside the layers, so `scaler.scale(loss)` does not reach them.

    Attributes:
        is_assumed: Whether this stage, which does not compute the loss, has assumed in this step
            that the last stage uses the model's scaler.
    """

    def __init__(self, index: ModelIndex) -> None:
        self._modules = WeakSet(module for _, module in index.named_modules())
        self._chunks = [_torch_private.unwrapped(chunk) for chunk in index.chunks]
        self._is_last_stage = index.coordinates.ranks["pp"] == index.coordinates.sizes["pp"] - 1
        self._given: float | torch.Tensor | None = None
        self.is_assumed = False

    def begin_step(self, given: float | torch.Tensor | None) -> None:
        """Start a step with the user's `given` scale, or with None that of the model's scaler."""
        self._given = given
        self.is_assumed = False
        _unscaled_chunks.difference_update(self._chunks)

    def apply(self, gradient: torch.Tensor) -> torch.Tensor:
        """Scale a balancing loss's gradient. Only in backward is it known if a scaler is used."""
        if self._given is not None:
            return gradient * self._given
        scaler = self.scaler_in_use()
        if scaler is None and not self._is_last_stage:
            scaler = next(self._scalers(), None)
            self.is_assumed = scaler is not None
        if scaler is not None:
            return torch.amp.GradScaler.scale(scaler, gradient)  # does not set `_is_in_use`
        _torch_private.hook_optimizers(_refuse_torchs_scaler)
        _unscaled_chunks.update(self._chunks)
        return gradient

    def scaler_in_use(self) -> GradScaler | None:
        """The scaler that has scaled a loss on this rank, and not yet unscaled the gradients."""
        return next((scaler for scaler in self._scalers() if scaler._is_in_use), None)

    def _scalers(self) -> Iterator[GradScaler]:
        """The enabled scalers of a model that has any of these modules, the latest first."""
        for scaler, theirs in reversed(list(_modules_by_scaler.items())):
            if any(module in theirs for module in self._modules):
                yield scaler


def _refuse_torchs_scaler(optimizer: Optimizer, *_: object) -> None:
    """Raise if torch's own scaler has missed the balancing losses. Only its step reveals it."""
    if not _unscaled_chunks or not _torch_private.is_stepped_by_torchs_scaler(optimizer):
        return
    stepped = set(parameters_of(optimizer))
    if any(not stepped.isdisjoint(chunk.parameters()) for chunk in _unscaled_chunks):
        raise StateError(
            "torch.amp.GradScaler has scaled the loss but not the experts' balancing losses, so "
            "unscaling has all but erased their gradients. Use layers.GradScaler(model), or pass "
            "loss_scale=scaler.get_scale() to Balancer.step()."
        )
