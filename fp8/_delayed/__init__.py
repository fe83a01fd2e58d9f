"""One forward and backward pass under delayed scaling, eager or compiled."""

from .call import DelayedCall
from .compiled import CompiledDelayedCall

__all__ = ["CompiledDelayedCall", "DelayedCall"]
