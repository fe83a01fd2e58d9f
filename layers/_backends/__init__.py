"""Stateless kernels. The only place that imports a vendor's package."""

from .interface import ACTIVATIONS, GATED, Backend, CrossEntropyRows, Norm, Operand, Weight
from .native import at_least_float32
from .select import check_name, check_triton_kernels, choose

__all__ = [
    "ACTIVATIONS",
    "GATED",
    "Backend",
    "CrossEntropyRows",
    "Norm",
    "Operand",
    "Weight",
    "at_least_float32",
    "check_name",
    "check_triton_kernels",
    "choose",
]
