"""The back ends: stateless kernels for the layers. Only this package imports TE, Apex or Triton."""

from .interface import (
    ACTIVATIONS,
    GATED,
    AttentionOptions,
    CrossEntropyRows,
    Norm,
    NormInputs,
    Operand,
    RowDropout,
    Slots,
    Weight,
    as_quantized,
    data_of,
    with_data,
)
from .native import Backend, at_least_float32
from .select import check_name, check_triton_kernels, choose
