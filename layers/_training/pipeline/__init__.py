"""Training steps over microbatches and pipeline stages."""

from .pipeline import Pipeline
from .schedule import check_microbatches
