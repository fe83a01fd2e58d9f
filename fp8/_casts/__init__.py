"""Matrices in FP8: casting them, multiplying them, and measuring and caching their casts."""

from .block_products import capability, check_products, has_block_cores
from .cache import Quantizer, WeightCache
from .cast import (
    FLOAT32_MAX,
    TILE_ROWS,
    CastConfig,
    CastKind,
    GroupTiles,
    Quantized,
    Stack,
    amax_of,
    amax_of_stack,
    as_stack,
    converted,
    dequantize,
    nan_unless_finite,
    quantize,
    scale_for,
)
from .cast_stats import CastStats, LayerMonitor, count_cast
from .grouped_products import (
    PaddedGroups,
    group_alignment,
    grouped_matmul,
    grouped_weight_gradient,
    has_grouped_products,
)
from .layouts import MX_TILE
from .products import ALIGNMENT, aligned, has_fp8_cores, matmul
from .trial import difference, run_trial
