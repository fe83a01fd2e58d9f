"""The factor on a step's loss, which the balancing losses must get too.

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
    """Gives a model's balancing losses the factor that its own loss has.

    Attributes:
        is_assumed: In this step, a stage that does not compute the loss has applied a scaler.
    """

    def __init__(self, index: ModelIndex) -> None:
        self._modules = WeakSet(module for _, module in index.named_modules())
        self._chunks = [_torch_private.unwrapped(chunk) for chunk in index.chunks]
        self._is_last_stage = index.coordinates.ranks["pp"] == index.coordinates.sizes["pp"] - 1
        self._given: float | torch.Tensor | None = None
        self.is_assumed = False

    def begin_step(self, given: float | torch.Tensor | None) -> None:
        """`given` is the user's factor. With None, it is that of the model's `GradScaler`."""
        self._given = given
        self.is_assumed = False
        _unscaled_chunks.difference_update(self._chunks)

    def apply(self, gradient: torch.Tensor) -> torch.Tensor:
        """In the backward pass, when a scaler has shown whether it is in use."""
        if self._given is not None:
            return gradient * self._given
        scaler = self.scaler_in_use()
        if scaler is None and not self._is_last_stage:
            scaler = next(scalers_of(self._modules), None)
            self.is_assumed = scaler is not None
        if scaler is not None:
            return torch.amp.GradScaler.scale(scaler, gradient)  # which does not count as a use
        _torch_private.hook_optimizers(_refuse_torchs_scaler)
        _unscaled_chunks.update(self._chunks)
        return gradient

    def scaler_in_use(self) -> GradScaler | None:
        """The one that has scaled a loss on this rank, and not yet unscaled the gradients."""
        return next((scaler for scaler in scalers_of(self._modules) if scaler._is_in_use), None)


def _refuse_torchs_scaler(optimizer: Optimizer, *_: object) -> None:
    """It knows no model, and shows itself only here, when the gradients are already mixed."""
    if not _unscaled_chunks or not _torch_private.is_stepped_by_torchs_scaler(optimizer):
        return
    stepped = set(parameters_of(optimizer))
    if any(not stepped.isdisjoint(chunk.parameters()) for chunk in _unscaled_chunks):
        raise StateError(
            "torch.amp.GradScaler has scaled the loss but not the experts' balancing losses, so "
            "unscaling has all but erased their gradients. Use layers.GradScaler(model), or pass "
            "loss_scale=scaler.get_scale() to Balancer.step()."
        )
