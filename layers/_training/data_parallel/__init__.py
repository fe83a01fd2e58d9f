"""Data parallelism by torch's DDP and FSDP2, set up to sum gradients over a model's groups."""

from .averaging import warn_of_averaging
from .ddp import follow_replacements, wrappers_in
from .ddp_reductions import Reductions, join_missed_reductions
from .experts import is_summed, warn_of_repeated_tokens
from .fsdp import param_dtype_of, require_equal_passes
from .wrap import data_parallel
