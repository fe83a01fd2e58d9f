"""The loss scale of a step, which the experts' balancing losses must be multiplied by too.

Their gradients start inside the layers, so `scaler.scale(loss)` does not reach them.
"""

from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from parallel_state import StateError, _torch_private

from ..._index import ModelIndex, parameters_of
from .grad_scaler import GradScaler, scalers_of

# The chunks whose balancing losses got no factor in their last step, because none was known.
_unscaled_chunks: WeakSet[nn.Module] = WeakSet()


class LossScale:
    """Multiplies the gradients of a model's balancing losses by the scale of its main loss.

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
            scaler = next(scalers_of(self._modules), None)
            self.is_assumed = scaler is not None
        if scaler is not None:
            return torch.amp.GradScaler.scale(scaler, gradient)  # does not set `_is_in_use`
        _torch_private.hook_optimizers(_refuse_torchs_scaler)
        _unscaled_chunks.update(self._chunks)
        return gradient

    def scaler_in_use(self) -> GradScaler | None:
        """The scaler that has scaled a loss on this rank, and not yet unscaled the gradients."""
        return next((scaler for scaler in scalers_of(self._modules) if scaler._is_in_use), None)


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
