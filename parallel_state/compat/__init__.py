"""Replacements for the `parallel_state` modules of other libraries."""

from . import apex
from ._deepspeed import deepspeed_mpu
from ._megatron import install_as_megatron

__all__ = ["apex", "deepspeed_mpu", "install_as_megatron"]
