"""The names of `rng` that the rest of the library uses. Its `__init__` has the users' names."""

from ._counter import GAMMA, ROUNDS, signed
from ._dropout import Mask, MaskSource
from ._fill import fill_normal, initial_key
from ._stream import counting_calls, manual_seed, next_name, seed_of, stream
