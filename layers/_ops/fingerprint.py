"""Fingerprints: a few numbers that stand for a tensor when ranks compare their copies of it."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from parallel_state._validation import ceil_div

from .autocast import without_autocast

_CHUNK_ELEMENTS = 2**24  # the most that are converted to float32 at a time
_CPU_TOLERANCE = 1e-4
# A GPU's kernels may add in any order, so copies that are computed apart differ in their last bits.
_GPU_WEIGHT_TOLERANCE = 2.0**-8
_GPU_RESULT_TOLERANCE = 2.0**-5


class Fingerprint(NamedTuple):
    """Three numbers that summarise a tensor. Unlike a hash, rounding changes them only a little.

    Attributes:
        projection: The dot product with a fixed pseudo-random vector, about as large as the norm.
        spread: The largest element less the smallest.
    """

    norm: float
    projection: float
    spread: float

    def is_far_from(
        self,
        other: "Fingerprint",
        tolerance: float,
        least_norm: float = 0.0,
        *,
        may_overflow: bool = True,
    ) -> bool:
        """Whether the two differ by more than `tolerance` of the larger norm, or of `least_norm`.

        Args:
            may_overflow: Accept a tensor that is not finite, as a gradient is in a skipped step.
        """
        are_finite = [all(map(math.isfinite, one)) for one in (self, other)]
        if not all(are_finite):
            return any(are_finite) and not may_overflow
        gap = max(abs(self.norm - other.norm), abs(self.projection - other.projection))
        return gap > tolerance * max(self.norm, other.norm, least_norm)

    def scaled(self, factor: float) -> "Fingerprint":
        return Fingerprint(*(factor * number for number in self))


def tolerance_of(dtype: torch.dtype, is_on_cpu: bool, *, is_weight: bool) -> float:
    """The relative difference that rounding may cause between copies of a weight, or a result."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return _CPU_TOLERANCE
    on_gpu = _GPU_WEIGHT_TOLERANCE if is_weight else _GPU_RESULT_TOLERANCE
    return max(_CPU_TOLERANCE if is_on_cpu else on_gpu, 4 * torch.finfo(dtype).eps)


def tolerance_for(tensor: torch.Tensor, *, is_weight: bool) -> float:
    """`tolerance_of` for the dtype and the device of `tensor`."""
    return tolerance_of(tensor.dtype, tensor.is_cpu, is_weight=is_weight)


@torch.no_grad()
def measure(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers of the tensor's `Fingerprint`, on its device. The host does not wait for them."""
    if not tensor.numel():
        return torch.zeros(3, dtype=torch.float32, device=tensor.device)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    rows, columns = matrix.shape
    left = _direction(rows, matrix.device, phase=2)
    right = _direction(columns, matrix.device, phase=1)
    by_row = []  # one long sum in float32 would depend on the number of threads
    with without_autocast(matrix):
        for part in map(torch.Tensor.float, matrix.split(ceil_div(_CHUNK_ELEMENTS, columns))):
            by_row.append(torch.stack([part.norm(dim=1), part @ right, part.amin(1), part.amax(1)]))
        norms, projections, lows, highs = torch.cat(by_row, dim=1)
        return torch.stack([norms.norm(), left @ projections, highs.max() - lows.min()])


def read(measures: Sequence[torch.Tensor]) -> list[Fingerprint]:
    """Bring results of `measure` to the host, in one transfer from each device."""
    numbers = {
        device: iter(torch.stack([one for one in measures if one.device == device]).tolist())
        for device in {one.device for one in measures}
    }
    return [Fingerprint(*next(numbers[one.device])) for one in measures]


def checksum(tensor: torch.Tensor) -> str:
    """A hash of the tensor's bits, computed on the host, for copies that must be exactly equal."""
    # A copy, because memory that NumPy has seen can no longer be freed by FSDP2.
    data = tensor.to("cpu", copy=True).contiguous().view(-1).view(torch.uint8)
    return hashlib.blake2b(data.numpy().data, digest_size=8).hexdigest()


@functools.lru_cache(maxsize=64)
def _direction(length: int, device: torch.device, phase: int) -> torch.Tensor:
    """Pseudo-random numbers that are equal on all ranks, and leave torch's generators alone."""
    noise = (torch.arange(length, dtype=torch.float64, device=device).square() + phase).sin()
    return (0.7 * noise + 0.5 * noise.sign()).float()  # so that no element counts for nothing
