"""The factor by which something has rescaled a rank's gradients since the backward pass.

Clipping by one rank's norm leaves no two copies that differ. It shows only in this factor.
"""

import math
import weakref
from collections.abc import Container

import torch
from torch.utils.hooks import RemovableHandle

from parallel_state import _torch_private
from parallel_state._sharding import is_dtensor, local
from parallel_state._validation import ceil_div

from ..._index import ModelIndex
from ..._ops import Fingerprint, gradient_of, measure, read, tolerance_for

# Of the matrices, and again of the rest: enough to tell a common factor from one for each tensor.
_SAMPLES = 6


class RescalingTracker:
    """Measures a few of a model's gradients after each backward pass, once it is started."""

    def __init__(self) -> None:
        self._parameters: list[torch.Tensor] = []
        self._before: dict[torch.Tensor, torch.Tensor] = {}
        self._measured_pass: int | None = None
        self._has_measured = False
        self._hooks: list[RemovableHandle] = []

    def start(self, index: ModelIndex) -> None:
        """Begin to measure, unless all ranks hold the whole model and can compare gradients."""
        self._stop()
        trained = [entry.tensor for entry in index.parameters if entry.tensor.requires_grad]
        if not (index.is_split or any(map(is_dtensor, trained))):
            return
        for are_matrices in (True, False):  # which often have different optimisers
            alike = [one for one in trained if (one.dim() > 1) == are_matrices]
            self._parameters += alike[:: ceil_div(len(alike), _SAMPLES) or 1]
        reference = weakref.ref(self)  # a cycle would keep the parameters' memory in use

        def hook(_parameter: torch.Tensor) -> None:
            if (tracker := reference()) is not None:
                tracker._measure_after_this_pass()

        self._hooks = [one.register_post_accumulate_grad_hook(hook) for one in self._parameters]

    def stop_after_a_pass(self) -> None:
        """Stop, unless no pass has come since `start`, which another optimiser may have called."""
        if self._has_measured:
            self._stop()

    def measure_now(self) -> None:
        """Measure the sampled gradients, which must be complete."""
        if self._parameters:
            self._before = _measure_gradients(self._parameters)
            self._has_measured = True

    def factor_of(self, parameters: Container[torch.Tensor]) -> float | None:
        """The factor by which the gradients of `parameters` have grown, if one explains all."""
        after = _measure_gradients([one for one in self._before if one in parameters])
        found = read([measures[one] for one in after for measures in (self._before, after)])
        pairs = [pair for pair in zip(found[::2], found[1::2], strict=True) if _is_usable(*pair)]
        if not pairs:
            return None
        norms = [now.norm for _, now in pairs]
        factor = sum(norms) / sum(old.norm for old, _ in pairs)
        tolerance = max(tolerance_for(one, is_weight=True) for one in after) / 2
        if any(old.scaled(factor).is_far_from(now, tolerance) for old, now in pairs):
            return None
        may_be_clipped_alone = math.isclose(min(norms), max(norms), rel_tol=2 * tolerance)
        return None if may_be_clipped_alone and factor != 1 else factor

    def _stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._parameters, self._hooks, self._has_measured = [], [], False

    @_torch_private.never_compiled
    def _measure_after_this_pass(self) -> None:
        running = _torch_private.backward_pass_id()
        if running not in (None, self._measured_pass):
            self._measured_pass = running
            # Queued from the queue, it comes after the callbacks in which DDP and FSDP2 finish.
            _torch_private.after_backward_pass(
                lambda: _torch_private.after_backward_pass(self.measure_now)
            )


def _measure_gradients(parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    return {
        parameter: measure(local(grad))
        for parameter in parameters
        if (grad := gradient_of(parameter)) is not None
        and not (grad.is_sparse or _torch_private.is_capturing(grad.device))
    }


def _is_usable(before: Fingerprint, after: Fingerprint) -> bool:
    return 0 < before.norm < math.inf and 0 < after.norm < math.inf
