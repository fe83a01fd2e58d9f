"""`GlobalBatchSampler`: batches that depend only on a seed and the step, on any layout."""

import hashlib
import itertools
from collections.abc import Iterator

from torch.utils.data import Sampler

from ._errors import ArgumentError, LayoutError
from ._groups import ParallelContext, current, is_lone_process, require
from ._validation import whole_number

_ROUNDS = 6
_LEAST_HALF_BITS = 3  # with fewer, some orders of a small dataset would be far likelier than others


class GlobalBatchSampler(Sampler[list[int]]):
    """Yields this replica's consecutive share of each global batch, epoch after epoch, for ever.

    The epochs form one stream of samples, which is cut into global batches. So no sample is dropped
    or added, and a batch may span two epochs. The sampler has no state and never communicates.

    Example:
        sampler = GlobalBatchSampler(len(dataset), 64, first_step=steps_done)
        loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler)

    Args:
        size: The number of samples in the dataset.
        global_batch_size: The samples of all replicas in one step: a multiple of their number.
        seed: Chooses each epoch's order. It must be the same on all ranks.
        shuffle: False takes the samples in order.
        first_step: The number of steps already taken. Every iteration starts after them.
        context: By default the current one, or if there is none yet, that at each `iter()`.
    """

    def __init__(
        self,
        size: int,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        first_step: int = 0,
        context: ParallelContext | None = None,
    ) -> None:
        self._size = whole_number("size", size)
        self._batch_size = whole_number("global_batch_size", global_batch_size)
        self._seed = whole_number("seed", seed, least=0)
        self._shuffle = shuffle
        self._first_step = whole_number("first_step", first_step, least=0)
        if not isinstance(context, ParallelContext | None):
            raise ArgumentError(
                f"context={context!r} is not valid. Pass a ParallelContext, or leave it out."
            )
        context = context or current()
        self._share = None if context is None else self._share_in(context)

    def __iter__(self) -> Iterator[list[int]]:
        share = self._share or range(self._batch_size)
        if self._share is None and not is_lone_process():
            share = self._share_in(require("data-parallel group of a GlobalBatchSampler"))
        starts = itertools.count(self._first_step * self._batch_size, self._batch_size)
        return ([self._sample_at(start + place) for place in share] for start in starts)

    def _share_in(self, context: ParallelContext) -> range:
        """This replica's places in a global batch."""
        replicas = context.layout.dp
        count, left_over = divmod(self._batch_size, replicas)
        if left_over:
            raise LayoutError(
                f"global_batch_size={self._batch_size} cannot be shared equally among "
                f"dp={replicas} replicas. Make it a multiple of {replicas}."
            )
        first = count * context.layout.index(context.rank, "dp")
        return range(first, first + count)

    def _sample_at(self, position: int) -> int:
        epoch, place = divmod(position, self._size)
        return _permuted(place, self._size, f"{self._seed} {epoch}") if self._shuffle else place


def _permuted(index: int, size: int, key: str) -> int:
    """Where the `key`'s permutation of `range(size)` takes `index`. Resumed runs rely on it.

    It is a Feistel network, applied until the result is in range. Unlike `torch.randperm`, that
    needs no memory for a corpus of billions, and cannot change with a release of torch.
    """
    half_bits = max(_LEAST_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    half = 1 << half_bits
    while True:
        left, right = divmod(index, half)
        for number in range(_ROUNDS):
            digest = hashlib.blake2b(f"{key} {number} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest, "little")) % half
        index = left * half + right
        if index < size:
            return index
