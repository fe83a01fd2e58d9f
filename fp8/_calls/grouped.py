"""`GroupedCall`: the casts of several experts' calls, made in one launch for each operand."""

from collections.abc import Callable
from dataclasses import replace

import torch

from parallel_state import _torch_private

from .._casts import (
    TILE_ROWS,
    CastConfig,
    GroupTiles,
    Quantized,
    Quantizer,
    Stack,
    converted,
    scale_for,
)
from .._delayed import Group, ask_for_gradient_histories, gradient_histories
from .delayed import DelayedCall
from .stateless import Fp8Call, Source


class GroupedCall(Fp8Call):
    """Casts each expert's rows and weight as its own call would, with its own scales and amaxes."""

    def __init__(self, calls: list[Fp8Call], tiles: GroupTiles) -> None:
        super().__init__(calls[0]._meta, calls[0].recipe)
        self._calls = calls
        self._tiles = tiles
        self._amax_slots: dict[int, torch.Tensor] = {}  # by expert, for the cast that is under way

    def input(self, product: int, group: Group) -> CastConfig:
        return self._joined([call.input(product, None) for call in self._calls], self._tiles)

    def gradient(
        self, product: int, values: Callable[[], torch.Tensor], group: Group
    ) -> CastConfig:
        calls = [call for call in self._calls if isinstance(call, DelayedCall) and call.training]
        if not calls:
            return self._joined([self._calls[0].gradient(product, values, None)], self._tiles)
        metas = [call._meta for call in calls]
        ask_for_gradient_histories(metas)
        cast = self._joined([call.gradient_by_history(product) for call in calls], self._tiles)
        known = {metas[expert].has_gradient_history(product) for expert in self._amax_slots}
        own = replace(cast, scale=None, power_of_two=True)  # as for a layer with no history
        if known == {False}:
            return own
        if cast.scale is not None and known - {True}:
            of_values = scale_for(self._tiles.amaxes(values()), own)
            cast.scale = torch.where(gradient_histories(metas)[:, product], cast.scale, of_values)
        return cast

    def cast_weight(
        self, product: int, weight: Stack, columnwise: bool, quantize: Quantizer
    ) -> Quantized:
        """The weights, which are [experts, output features, input features], as one FP8 matrix."""
        stack = converted(weight, weight[0].dtype)
        count, height, width = stack.shape
        tile = torch.arange(count * height // TILE_ROWS, device=stack.device)
        tiles = GroupTiles(tile // (height // TILE_ROWS), count)
        cast = self._joined([call.weight(product) for call in self._calls], tiles)
        cast.columnwise = columnwise
        result = quantize((stack.reshape(-1, width),), cast)
        return self.finish(product, "weight", cast, result, lambda: stack)

    def finish(
        self, product: int, operand: str, cast: CastConfig, result: Quantized, source: Source
    ) -> Quantized:
        if cast.amax is not None:
            amaxes = cast.amax.unbind()
            slots = self._amax_slots
            _torch_private.raise_each_(list(slots.values()), [amaxes[expert] for expert in slots])
        return result

    def _joined(self, casts: list[CastConfig], tiles: GroupTiles) -> CastConfig:
        if casts[0].block is not None:  # no block spans two experts
            return casts[0]
        scales = [cast.scale for cast in casts if cast.scale is not None]
        slots = {expert: cast.amax for expert, cast in enumerate(casts) if cast.amax is not None}
        self._amax_slots = slots
        return replace(
            casts[0],
            scale=torch.stack(scales) if scales else None,
            amax=next(iter(slots.values())).new_zeros(len(casts)) if slots else None,
            tiles=tiles,
        )
