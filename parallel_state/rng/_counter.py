"""SplitMix64 as a counter-based generator: element `i` of stream `key` is `mix(key + i * gamma)`.

It is written in int64 tensor operations, which wrap alike on every device and compile into one
kernel.
"""

import hashlib
import json
from collections.abc import Sequence

import torch


def signed(value: int) -> int:
    """`value` modulo 2**64, as an int64."""
    return (value + 2**63) % 2**64 - 2**63


GAMMA = signed(0x9E3779B97F4A7C15)
ROUNDS = ((30, signed(0xBF58476D1CE4E5B9)), (27, signed(0x94D049BB133111EB)))


def make_key(*parts: object) -> int:
    """The key of the stream that `parts` name. It is a hash, as sums of seeds would collide."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def counters(
    key: int | torch.Tensor,
    indices: Sequence[torch.Tensor],
    strides: Sequence[int],
    start: int | torch.Tensor = 0,
) -> torch.Tensor:
    """The unmixed state of each element of a grid, given its index and stride along each dimension.

    In a graph `start` must be a tensor. Otherwise Inductor folds the sum into an index, which
    cannot wrap.
    """
    flat = torch.zeros((), dtype=torch.int64, device=indices[0].device) + start
    for index, stride in zip(indices, strides, strict=True):
        flat = flat.unsqueeze(-1) + index * stride
    return flat * GAMMA + key


def mix_high_(state: torch.Tensor, scratch: torch.Tensor | None = None) -> torch.Tensor:
    """Mix `state` in place. SplitMix64's last step is left out: only low bits depend on it."""
    for shift, multiplier in ROUNDS:
        _xor_shift_(state, shift, scratch).mul_(multiplier)
    return state


def unit_interval_(state: torch.Tensor) -> torch.Tensor:
    """Uniform float64 values strictly between 0 and 1. Overwrites `state`."""
    mixed = _xor_shift_(mix_high_(state), 31, None)
    # The top 52 bits, which a float64 holds exactly. They are signed, so 2**51 centres them, and
    # the half keeps the result off both ends.
    top = mixed.bitwise_right_shift_(12)
    return top.double().add_(2**51 + 0.5).mul_(2.0**-52)


def _xor_shift_(state: torch.Tensor, shift: int, scratch: torch.Tensor | None) -> torch.Tensor:
    """`state ^= state >> shift`, as for unsigned numbers."""
    if scratch is None:
        shifted = state >> shift
    else:
        shifted = torch.bitwise_right_shift(state, shift, out=scratch)
    shifted.bitwise_and_(2 ** (64 - shift) - 1)  # torch's shift repeats the sign bit
    return state.bitwise_xor_(shifted)
