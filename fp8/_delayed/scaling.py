"""Delayed scaling's arithmetic: from this step's amaxes to the next step's scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from parallel_state import _torch_private

from .._casts import FLOAT32_MAX, Stack
from .._recipes import DelayedScaling

NOT_RUN = -1.0  # loses to every real amax in a MAX reduction


@dataclass(eq=False)
class ScalingState:
    """One layer's amax history and scales, forward or backward, in Transformer Engine's layout.

    Each product has three forward columns (input, weight, output) or two backward ones (output
    gradient, input gradient). Row 0 collects the present amaxes, and the last row is the newest
    finished one.
    """

    amax_history: torch.Tensor
    scale: torch.Tensor
    ran: bool = False  # since the last update

    @classmethod
    def fresh(cls, history_len: int, columns: int, device: torch.device) -> ScalingState:
        with torch.inference_mode(False):  # it will be updated outside that mode
            history = torch.zeros(history_len, columns, dtype=torch.float32, device=device)
            return cls(history, history.new_ones(columns))

    def __post_init__(self) -> None:
        self._viewed: tuple[object, object] = None, None

    def columns(self) -> tuple[Stack, Stack]:
        """Each column's scale and present amax. The views are kept, as they are slow to make."""
        if self._viewed[0] is not self.scale or self._viewed[1] is not self.amax_history:
            self._viewed = self.scale, self.amax_history
            with torch.inference_mode(False):
                self._columns = self.scale.unbind(), self.amax_history[0].unbind()
        return self._columns

    def has_history(self) -> torch.Tensor:
        """For each column, whether an amax has set its scale. Zero and infinite amaxes do not."""
        return (self.scale != 1) | self.amax_history[1:].any(0)


class ScalingTable:
    """Several `ScalingState`s side by side, so that a few operations update any number of them."""

    def __init__(self, scalings_with_limits: Sequence[tuple[ScalingState, float]]) -> None:
        scalings, self._limits = zip(*scalings_with_limits, strict=True)
        self.scalings: Sequence[ScalingState] = scalings
        device = scalings[0].scale.device
        self._widths = [scaling.scale.shape[0] for scaling in scalings]
        self.history = torch.cat([scaling.amax_history.to(device) for scaling in scalings], dim=1)
        self.scale = torch.cat([scaling.scale.to(device) for scaling in scalings])
        self._column_limits = self._per_column(np.array(self._limits, np.float32))
        self.views = list(
            zip(self.history.split(self._widths, 1), self.scale.split(self._widths), strict=True)
        )

    def share(self) -> None:
        """Make the layers' state views of this table, so that an update needs no copy back."""
        for scaling, views in zip(self.scalings, self.views, strict=True):
            scaling.amax_history, scaling.scale = views

    def copy_back(self) -> None:
        """Write this table into the layers' own state, in two launches for any number of them."""
        histories = [scaling.amax_history for scaling in self.scalings]
        if all(
            history.is_contiguous() and history.device == self.scale.device for history in histories
        ):
            torch.split_with_sizes_copy(self.history, self._widths, 1, out=histories)
        else:  # of a model on several devices, or views of a past manager's table
            _torch_private.copy_each_(histories, [history for history, _ in self.views])
        scales = [scaling.scale for scaling in self.scalings]
        _torch_private.copy_each_(scales, [scale for _, scale in self.views])

    def is_shared(self) -> bool:
        pairs = zip(self.scalings, self.views, strict=True)
        return all(scaling.scale is scale for scaling, (_, scale) in pairs)

    def collect(self) -> torch.Tensor:
        """Each column's amax since the last update, or `NOT_RUN` if its layer was idle."""
        amax = self.history[0].nan_to_num(math.inf, math.inf)
        ran = self._per_column(np.array([scaling.ran for scaling in self.scalings]))
        return torch.where(ran | (amax > 0), amax, NOT_RUN)

    def advance(self, amax: torch.Tensor, recipe: DelayedScaling) -> None:
        """Roll `amax` into the history and set the scales.

        A column that was idle or has overflowed keeps its history and its scale.
        """
        moves = (amax >= 0) & amax.isfinite()
        self.history[0] = torch.where(moves, amax, 0.0)
        if callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo is not None:
            # A user's function sees one layer at a time, as in TE. It gets copies, as it may write.
            layers = zip(self.views, self._limits, strict=True)
            scales = [
                _next_scale(history.clone(), scale.clone(), limit, recipe)
                for (history, scale), limit in layers
            ]
            scale = torch.cat(scales)
        else:
            scale = _next_scale(self.history, self.scale, self._column_limits, recipe)
        self.scale.copy_(torch.where(moves & (scale > 0) & scale.isfinite(), scale, self.scale))
        self.history.copy_(torch.where(moves, self.history.roll(-1, 0), self.history))
        self.history[0] = 0
        for scaling in self.scalings:
            scaling.ran = False

    def _per_column(self, values: np.typing.ArrayLike) -> torch.Tensor:
        on_host = torch.from_numpy(np.repeat(values, self._widths))
        return on_host.to(self.scale.device, non_blocking=True)


def _next_scale(
    history: torch.Tensor, scale: torch.Tensor, limit: float | torch.Tensor, recipe: DelayedScaling
) -> torch.Tensor:
    choose = recipe.amax_compute_algo
    if callable(choose):
        amax = choose(history)
    elif choose == "max":
        amax = history.amax(0)
    else:
        amax = history[0]
    if recipe.scaling_factor_compute_algo is not None:
        return recipe.scaling_factor_compute_algo(amax, scale, limit, recipe).expand_as(scale)
    # The order of operations is that of TE's Python, to the last bit.
    proposed = (amax.reciprocal() * limit / 2.0**recipe.margin).clamp(max=FLOAT32_MAX)
    return torch.where(amax > 0, proposed, scale)
