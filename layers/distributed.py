"""`checkpoint`, where Transformer Engine's programs look for it."""

from parallel_state._unimplemented import stand_ins

from ._ops import checkpoint
from ._te_functions import NAMES_BY_ADVICE

__all__ = ["checkpoint"]
__getattr__ = stand_ins(__name__, NAMES_BY_ADVICE)
