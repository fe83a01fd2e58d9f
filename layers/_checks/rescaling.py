"""The factor by which something has rescaled a rank's gradients since the backward pass.

Clipping by one rank's norm leaves no two copies that differ. It shows only in this factor.
"""

import math
import weakref

import torch
from torch.utils.hooks import RemovableHandle

from fp8._casts import is_capturing
from parallel_state import _torch_private
from parallel_state._sharding import local

from .._ops import Fingerprint, gradient_of, measure, read, tolerance_for

_MOST_PARAMETERS = 8  # enough to tell one factor for all from a factor for each


class Rescaling:
    """Measures a few gradients at the end of each backward pass, until `factor` is asked for."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        trained = [one for one in parameters if one.requires_grad and one.is_leaf]
        self._parameters = trained[:: math.ceil(len(trained) / _MOST_PARAMETERS) or 1]
        self._before: dict[int, torch.Tensor] = {}
        self._measured_pass: int | None = None
        self._hooks: list[RemovableHandle] = []

    def follow_backward_passes(self) -> None:
        """Call `measure_now` after each."""
        reference = weakref.ref(self)  # a cycle would keep the parameters' memory in use

        def hook(_parameter: torch.Tensor) -> None:
            if (rescaling := reference()) is not None:
                rescaling._measure_after_this_pass()

        self._hooks = [one.register_post_accumulate_grad_hook(hook) for one in self._parameters]

    def measure_now(self) -> None:
        """The gradients are complete."""
        self._before = self._measure()

    def factor(self) -> float | None:
        """None unless one factor explains every gradient. It ends the measuring."""
        for hook in self._hooks:
            hook.remove()
        after = self._measure()
        places = [place for place in self._before if place in after]
        found = read([measures[place] for place in places for measures in (self._before, after)])
        pairs = [pair for pair in zip(found[::2], found[1::2], strict=True) if _is_usable(*pair)]
        if not pairs:
            return None
        factor = sum(now.norm for _, now in pairs) / sum(old.norm for old, _ in pairs)
        tolerance = max(tolerance_for(one, is_weight=True) for one in self._parameters) / 2
        if any(old.scaled(factor).is_far_from(now, tolerance) for old, now in pairs):
            return None
        # A single tensor may have been clipped on its own.
        return factor if len(pairs) > 1 or factor == 1 else None

    @_torch_private.never_compiled
    def _measure_after_this_pass(self) -> None:
        running = _torch_private.backward_pass_id()
        if running not in (None, self._measured_pass):
            self._measured_pass = running
            # Queued from the queue, it comes after the callbacks in which DDP and FSDP2 finish.
            _torch_private.after_backward_pass(
                lambda: _torch_private.after_backward_pass(self.measure_now)
            )

    def _measure(self) -> dict[int, torch.Tensor]:
        gradients = enumerate(map(gradient_of, self._parameters))
        return {
            place: measure(local(grad))
            for place, grad in gradients
            if grad is not None and not grad.is_sparse and not is_capturing(grad.device)
        }


def _is_usable(before: Fingerprint, after: Fingerprint) -> bool:
    return 0 < before.norm < math.inf and 0 < after.norm < math.inf
