"""Making a user's own model parallel in place, and reading and writing transformers' folders."""

from .export import save_pretrained
from .load import from_pretrained
from .marks import is_converted, is_converted_experts, is_default_unit, is_fused
from .parallelize import parallelize
