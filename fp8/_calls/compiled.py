"""The casts of delayed scaling under an `Fp8Manager`, inside one compiled graph.

The graph holds the casts. The state stays outside it, behind two operations that the compiler
cannot see into: one reads a layer's scales, and one records an amax. They run with the graph, so
they change the state as an eager call does, and a recomputation gets its first run's scales.
"""

from collections.abc import Callable

import torch

from parallel_state import StateError, _torch_private
from parallel_state._recomputation import replayable

from .._autocast import Region, Scope, thread
from .._casts import CastConfig, Quantized
from .._delayed import COLUMNS_PER_PRODUCT, Fp8Meta, Group, meta_of
from .._recipes import gradient_dtype
from .delayed import BaseDelayedCall, DelayedCall, column_of
from .stateless import FORWARD_DTYPE, Source


class CompiledDelayedCall(BaseDelayedCall):
    """The casts of one call of a managed layer, as traced. It reads all its scales at once."""

    def __init__(self, meta: Fp8Meta, region: Region, training: bool, x: torch.Tensor) -> None:
        super().__init__(meta, region.recipe)
        has_tokens = x.numel() > 0
        self._records_forward = has_tokens and (training or region.calibrating)
        self._records_backward = has_tokens and training
        self._forward_scales, self._backward_scales = _read_scales(
            meta.handle, meta.products, bool(self._records_forward), x.device
        )

    def gradient(
        self, product: int, values: Callable[[], torch.Tensor], group: Group
    ) -> CastConfig:
        if not self._records_backward:
            return self._without_history(group)
        # The graph chooses the scale. A Python branch would compile it again after the first step.
        scale = self._backward_scales[column_of(product, "gradient")]
        scale = self._scale_or_own(scale, values(), group)
        return CastConfig(gradient_dtype(self.recipe), scale, amax=torch.zeros_like(scale))

    def finish(
        self, product: int, operand: str, cast: CastConfig, result: Quantized, source: Source
    ) -> Quantized:
        if cast.amax is not None:
            scale_inv = _record_amax(
                result.scale_inv, self._meta.handle, product, operand, cast.amax
            )
            result = Quantized(result.data, scale_inv)
        return super().finish(product, operand, cast, result, source)

    def _forward(self, column: int) -> CastConfig:
        scale = self._forward_scales[column]
        amax = torch.zeros_like(scale) if self._records_forward else None
        return CastConfig(FORWARD_DTYPE, scale, amax)


@torch.library.custom_op(
    "parallel_state::read_fp8_scales", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _read_scales(
    handle: torch.Tensor, products: int, records: bool, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Begin a layer's call, and return copies of its forward scales and its `gradient_scales`."""
    meta = meta_of(handle)
    if meta is None or meta.manager is None:
        raise StateError(
            "A compiled layer has lost its Fp8Manager. Keep a reference to it while the model runs."
        )
    recipe = meta.manager.recipe

    def first_run() -> torch.Tensor:
        # A region that was entered inside the graph is not set on the thread at run time.
        group = None if thread.region is None else thread.region.group
        region = Region(recipe, casts=True, calibrating=False, group=group)
        meta.used = True
        DelayedCall(
            meta, region, thread.scope or Scope(), training=records, has_tokens=True, device=device
        )
        return meta["scaling_fwd"].scale.clone()  # a recomputation may follow their update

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
    scale_inv: torch.Tensor, handle: torch.Tensor, product: int, operand: str, amax: torch.Tensor
) -> torch.Tensor:
    """Raise the amax that a layer has recorded for an operand to at least `amax`.

    It returns `scale_inv` for the product to use, so that the compiler cannot drop it.
    """
    meta = meta_of(handle)
    is_recomputed = operand != "gradient" and _torch_private.backward_pass_id() is not None
    if meta is not None and not is_recomputed:
        scaling = meta["scaling_bwd" if operand == "gradient" else "scaling_fwd"]
        scaling.amax_history[0, column_of(product, operand)].clamp_(min=amax)
        scaling.ran = True
    return scale_inv.clone()


@_record_amax.register_fake
def _(scale_inv: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty_like(scale_inv)
