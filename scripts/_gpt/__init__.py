"""The reference GPT's text and trainer, for `train`, `verify` and the GPU tests.

Those tests run where only torch is installed, so nothing here may import rich.
"""

from .data import Text
from .trainer import Trainer, build_chunks, dtype_of, micro_batch_size
