"""`checkpoint`, where Transformer Engine's programs look for it."""

from parallel_state._unimplemented import stand_ins

from ._ops import checkpoint

__all__ = ["checkpoint"]
__getattr__ = stand_ins(__name__, {"Call parallel_state.manual_seed().": "CudaRNGStatesTracker"})
