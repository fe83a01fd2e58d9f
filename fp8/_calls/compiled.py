"""Managed delayed scaling inside one compiled graph.

The graph holds the casts. The state stays outside it, behind two operations that the compiler
cannot see into: one reads a layer's scales, and one records an amax. They run with the graph, so
they keep the same books as an eager call, and a checkpoint's tape replays them.
"""

from collections.abc import Callable

import torch

from parallel_state import StateError, _torch_private
from parallel_state._recomputation import replayable

from .._autocast import Region, Scope, thread
from .._casts import CastConfig, Quantized
from .._delayed import COLUMNS_PER_PRODUCT, Fp8Meta, Group, meta_of
from .._recipes import DelayedScaling, gradient_dtype
from .delayed import (
    DelayedCall,
    cast_without_history,
    check_recipe,
    check_shards_share_a_scale,
    column_of,
    scale_or_own,
)
from .stateless import FORWARD_DTYPE, Fp8Call, Source


class CompiledDelayedCall(Fp8Call):
    """One call of a managed layer, as the compiler traces it.

    Both directions' scales are read as it begins.
    """

    recipe: DelayedScaling

    def __init__(self, meta: Fp8Meta, region: Region, training: bool, x: torch.Tensor) -> None:
        super().__init__(meta, region.recipe)
        check_recipe(meta, region.recipe)
        has_tokens = x.numel() > 0
        self._records_forward = has_tokens and (training or region.calibrating)
        self._records_backward = has_tokens and training
        self._forward_scales, self._backward_scales = _read_scales(
            meta.handle, meta.products, bool(self._records_forward), x.device
        )

    def input(self, product: int, group: Group) -> CastConfig:
        check_shards_share_a_scale(self.recipe, group)
        return _cast_config(
            FORWARD_DTYPE, self._forward_scales[column_of(product, "input")], self._records_forward
        )

    def weight(self, product: int) -> CastConfig:
        return _cast_config(
            FORWARD_DTYPE, self._forward_scales[column_of(product, "weight")], self._records_forward
        )

    def gradient(self, product: int, values: Callable[[], torch.Tensor]) -> CastConfig:
        if not self._records_backward:
            return cast_without_history(self.recipe)
        # The choice stays in the graph, which would otherwise be compiled again after a step.
        scale = self._backward_scales[column_of(product, "gradient")]
        scale = scale_or_own(scale, values(), self.recipe)
        return _cast_config(gradient_dtype(self.recipe), scale, records=True)

    def finish(
        self, product: int, operand: str, cast: CastConfig, result: Quantized, source: Source
    ) -> Quantized:
        if cast.amax is not None:
            scale_inv = _record_amax(
                self._meta.handle, product, operand, cast.amax, result.scale_inv
            )
            result = Quantized(result.data, scale_inv)
        return super().finish(product, operand, cast, result, source)


def _cast_config(dtype: torch.dtype, scale: torch.Tensor, records: bool) -> CastConfig:
    return CastConfig(dtype, scale, torch.zeros_like(scale) if records else None)


@torch.library.custom_op(
    "parallel_state::read_fp8_scales", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _read_scales(
    handle: torch.Tensor, products: int, records: bool, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of a layer's forward scales and of its `gradient_scales`."""
    meta = meta_of(handle)
    if meta is None or meta.manager is None:
        raise StateError(
            "A compiled layer has lost its Fp8Manager. Keep a reference to it while the model runs."
        )

    def first_run() -> torch.Tensor:
        # A region that was entered inside the graph has left no trace on the thread.
        group = None if thread.region is None else thread.region.group
        region = Region(meta.manager.recipe, casts=True, calibrating=False, group=group)
        meta.used = True
        call = DelayedCall(
            meta,
            region,
            thread.scope or Scope(),
            training=records,
            has_tokens=True,
            device=device,
            copy_scales=True,
        )
        return call.forward_scales

    forward_scales, _ = replayable((meta, "compiled"), first_run)
    # The graph may overwrite what it is given.
    return forward_scales.clone(), meta.gradient_scales()


@_read_scales.register_fake
def _(
    handle: torch.Tensor, products: int, records: bool, device: torch.device
) -> tuple[torch.Tensor, ...]:
    widths = COLUMNS_PER_PRODUCT.values()
    return tuple(
        torch.empty(products * width, dtype=torch.float32, device=device) for width in widths
    )


@torch.library.custom_op(
    "parallel_state::record_fp8_amax", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _record_amax(
    handle: torch.Tensor, product: int, operand: str, amax: torch.Tensor, scale_inv: torch.Tensor
) -> torch.Tensor:
    """Raise an operand's amax.

    It passes `scale_inv` on to the product, so that the compiler cannot drop it.
    """
    meta = meta_of(handle)
    is_recomputed = operand != "gradient" and _torch_private.backward_pass_id() is not None
    if meta is not None and not is_recomputed:
        scaling = meta["scaling_bwd" if operand == "gradient" else "scaling_fwd"]
        scaling.amax_history[0, column_of(product, operand)].clamp_(min=amax)
        scaling.ran = True
    return scale_inv.clone()


@_record_amax.register_fake
def _(
    handle: torch.Tensor, product: int, operand: str, amax: torch.Tensor, scale_inv: torch.Tensor
) -> torch.Tensor:
    return torch.empty_like(scale_inv)
