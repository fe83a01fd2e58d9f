"""The casts of one layer's forward and backward pass, under each kind of recipe."""

from .begin import begin_call, begin_calls
from .grouped import GroupedCall
from .stateless import Fp8Call
