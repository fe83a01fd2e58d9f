"""The casts of one layer's forward and backward pass, under each kind of recipe."""

from .begin import begin_call
from .stateless import Call

__all__ = ["Call", "begin_call"]
