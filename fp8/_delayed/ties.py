"""Sharing the amaxes of a layer that several pipeline stages hold, so its scales stay equal."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from parallel_state._peers import collective_device

from .amax_reduction import reduce_max
from .scaling import NOT_RUN
from .state import COLUMNS_PER_PRODUCT, Fp8Meta


def share_amaxes(layers: Sequence[tuple[int, Fp8Meta | None]], group: dist.ProcessGroup) -> None:
    """Give all copies of each layer the largest of their present amaxes, before their update.

    Args:
        layers: Each tied layer's number of products, and its state if this rank has a copy.
    """
    widths = [products * count for products, _ in layers for count in COLUMNS_PER_PRODUCT.values()]
    scalings = [
        None if meta is None else getattr(meta, direction)
        for _, meta in layers
        for direction in COLUMNS_PER_PRODUCT
    ]
    device = next((one.scale.device for one in scalings if one), collective_device(group))
    own = torch.full([sum(widths)], NOT_RUN, dtype=torch.float32, device=device)
    for scaling, amax in zip(scalings, own.split(widths), strict=True):
        if scaling is not None:
            amax.copy_(scaling.amax_history[0])
    largest = reduce_max(own, group, "GradientSync.finish()")
    for scaling, amax in zip(scalings, largest.split(widths), strict=True):
        if scaling is not None:
            scaling.amax_history[0] = amax
            # A copy may be idle while another is not, so only the shared amaxes say what ran.
            scaling.ran = False
    for _, meta in layers:
        if meta is not None:
            meta.has_unshared_amaxes = False
