"""Making an existing model parallel in place, and loading and exporting transformers' models."""

from .export import save_pretrained
from .load import from_pretrained
