"""`GradScaler`: loss scaling for fp16, in which all ranks agree on whether a step overflowed."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from parallel_state import ArgumentError, _torch_private
from parallel_state._groups import peers_of
from parallel_state._sharding import local

from ..._index import Model, ModelIndex, Optimizers, optimizers_in, parameters_of
from ..._ops import gradient_of
from ..data_parallel import join_missed_reductions, require_equal_passes

# Each enabled scaler's model. On the modules, a scaler would be copied and pickled with them.
_modules_by_scaler: WeakKeyDictionary["GradScaler", WeakSet[nn.Module]] = WeakKeyDictionary()


class GradScaler(_torch_private.OpenGradScaler):
    """A `torch.amp.GradScaler` for a model on any layout: all ranks skip a step, or none does.

    Every rank makes one, and calls `unscale_`, `step` and `update` as often as the others. The
    first two also take a list of optimisers, which then all step or all skip. A stage with nothing
    to train may pass an empty list. The balancing losses of the model's experts are scaled too.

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
        for group in optimizer.param_groups:
            for parameter in group["params"]:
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


def scalers_of(modules: WeakSet[nn.Module]) -> Iterator[GradScaler]:
    """The enabled scalers of a model that has any of `modules`, the latest first."""
    for scaler, theirs in reversed(list(_modules_by_scaler.items())):
        if any(module in theirs for module in modules):
            yield scaler
