"""The insides of torch's gradient scaler and of its optimisers."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode


class OpenGradScaler(torch.amp.GradScaler):
    """A `GradScaler` whose subclass lists the gradients, and may decide that they overflowed."""

    def _gradients_of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        """The optimiser's gradients as dense local tensors, to unscale in place."""
        raise NotImplementedError

    def _start_on(self, device: torch.device) -> None:
        """Make the scale. Torch waits for `scale()`, which only the last pipeline stage calls."""
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(device)

    def _is_unscaled(self, optimizer: Optimizer | None) -> bool:
        return self._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY

    def _overflow_of(self, optimizers: Sequence[Optimizer]) -> torch.Tensor:
        """A scalar that is above 0 if `unscale_` found a gradient that is not finite."""
        scale: Any = self._scale
        overflow = torch.zeros_like(scale)
        for optimizer in optimizers:
            for found in self._found_inf_per_device(optimizer).values():
                overflow += found.to(scale.device)
        return overflow

    def _set_overflow(self, optimizers: Sequence[Optimizer], overflow: torch.Tensor) -> None:
        """Have `step` and `update` go by `overflow`. With no optimiser, it is kept under None."""
        for key in list(map(id, optimizers)) or [id(None)]:
            state = self._per_optimizer_states[key]
            # A fused optimiser skips its step for exactly 1.
            state["found_inf_per_device"] = {overflow.device: overflow.clamp(max=1)}
            state["stage"] = OptState.UNSCALED

    def _unscale_grads_(
        self,
        optimizer: Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        alike = defaultdict(list)
        for gradient in self._gradients_of(optimizer):
            alike[gradient.device, gradient.dtype].append(gradient)
        found = {device: found_inf.to(device, copy=True) for device, _ in alike}
        for (device, _), gradients in alike.items():
            factor = inv_scale.to(device)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found[device], factor)
        return found


@functools.cache
def hook_optimizers(
    before: Callable[..., None], after: Callable[..., None] | None = None, *, is_first: bool = False
) -> None:
    """Register hooks before and after the step of every optimiser. A repeated call does nothing.

    Args:
        is_first: `before` runs ahead of the hooks that are registered already.
    """
    handle = register_optimizer_step_pre_hook(before)
    if is_first:
        _global_optimizer_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    if after is not None:
        register_optimizer_step_post_hook(after)


def step_pre_hooks(optimizer: Optimizer) -> list[Callable[..., object]]:
    """The hooks that run before the optimiser's step: the global ones, and its own."""
    return [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]


class NoCollectivesMode(TorchDispatchMode):
    """A context manager in which a collective raises instead of waiting for other ranks."""

    def __torch_dispatch__(
        self, operation: torch._ops.OpOverload, _types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if "c10d" in operation.namespace:
            raise RuntimeError(f"{operation} needs other ranks")
        return operation(*args, **(kwargs or {}))
