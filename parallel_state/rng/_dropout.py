"""Dropout whose mask depends on each element's place in the whole batch."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from .._encoding import as_bytes
from .._groups import Coordinates, default_seed
from .._torch_private import AutogradContext, works_in_place
from .._validation import ceil_div, probability
from ._counter import counters, make_key, mix_high_
from ._stream import dropout_key

_INT64_MIN = -(2**63)
_CPU_CHUNK = 1 << 16  # elements mixed at a time: two int64 buffers of this size stay in the cache
_GPU_CHUNK = 1 << 24  # bounds the extra memory


class MaskSource:
    """Draws the masks of one place in a model where elements are dropped.

    Attributes:
        name: The layer's name, from which the keys of its masks are made.
        default_seed: The seed from when the layer was built. It serves until `manual_seed`.
    """

    def __init__(self, argument: str, p: float, name: str, coordinates: Coordinates) -> None:
        self.p = probability(argument, p)
        self.name = name
        self.default_seed = default_seed(coordinates.context) % 2**64
        self._identity = name, self.default_seed, coordinates.ranks["dp"]
        text = json.dumps(self._identity).encode()
        # Padded, so that one compiled graph serves every layer.
        self._packed = as_bytes(text.ljust(256 * ceil_div(len(text), 256))).clone()

    def draw(self, device: torch.device) -> "Mask":
        """The mask of the next call."""
        if torch.compiler.is_compiling():
            key, first = _dropout_key_op(self._packed).to(device, non_blocking=True).unbind()
            return Mask(self.p, key, first, in_batch=True)
        number, first_sample = dropout_key(*self._identity)
        return Mask(self.p, number, first_sample or 0, in_batch=first_sample is not None)


@dataclass
class Mask:
    """A mask over a whole batch, of which any part can be applied."""

    p: float
    key: int | torch.Tensor  # tensors when compiled
    first_sample: int | torch.Tensor
    in_batch: bool  # whether it was drawn inside `rng.batch`

    @property
    def threshold(self) -> int:
        """The least mixed counter, as an int64, for which an element is kept."""
        dropped_of_2_to_the_32 = int(self.p * 2**32)
        return _INT64_MIN + (dropped_of_2_to_the_32 << 32)

    @works_in_place
    def apply(
        self,
        x: torch.Tensor,
        indices: Sequence[torch.Tensor],
        strides: Sequence[int],
        sample_dim: int,
    ) -> torch.Tensor:
        """Drop elements of `x`, which has at least two dimensions.

        Args:
            indices: For each dimension, the global index of each position; for `sample_dim`, the
                local one.
            strides: Each dimension's stride in the whole batch.
        """
        if self.p == 1:
            return x * 0
        scale = 1 / (1 - self.p)
        if isinstance(self.first_sample, torch.Tensor):
            start = self.first_sample * strides[sample_dim]
            # Inductor computes `arange * stride` in 32 bits, unless a value that it cannot know
            # takes part.
            zero = self.first_sample.clamp(max=0)
            state = counters(self.key, [index + zero for index in indices], strides, start)
            # A C++ compiler assumes that a product never wraps, and would turn `a * c >= 0` into
            # a test of `a`. So the threshold is hidden from it too.
            return x * (mix_high_(state) >= self.threshold + zero) * scale
        return _Drop.apply(x, self.keep(indices, strides, sample_dim), scale)

    def keep(
        self, indices: Sequence[torch.Tensor], strides: Sequence[int], sample_dim: int
    ) -> torch.Tensor:
        """The mask as bytes, 1 where `apply` keeps an element. A compiled graph cannot call it."""
        shape = [len(index) for index in indices]
        if self.p == 1:
            return indices[0].new_zeros(shape, dtype=torch.uint8)
        start = self.first_sample * strides[sample_dim]
        rows = counters(self.key, indices[:-1], strides[:-1], start)
        columns = counters(0, indices[-1:], strides[-1:])
        return _keep(rows.view(-1, 1), columns, self.threshold).view(shape)

    def as_tensor(self) -> torch.Tensor:
        """The key and the first sample as one tensor, which a custom operator can take."""
        if isinstance(self.key, torch.Tensor) and isinstance(self.first_sample, torch.Tensor):
            return torch.stack([self.key, self.first_sample])
        return torch.tensor([self.key, self.first_sample], device="cpu")

    def seed_for(self, *shard: int) -> int:
        """The seed for torch's generator in a fused kernel that drops from this `shard`."""
        return make_key(self.key, self.first_sample, *shard)

    @contextmanager
    def seeding_torch(self, device: torch.device, *shard: int) -> Iterator[None]:
        """Seed torch's generator by this mask and `shard` in the block, for a fused kernel."""
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        before = generator.get_state()
        generator.manual_seed(self.seed_for(*shard))
        try:
            yield
        finally:
            generator.set_state(before)


class _Drop(torch.autograd.Function):
    """Applies a mask. It is saved as bytes, but multiplied in `x`'s dtype, for a CPU's speed."""

    @staticmethod
    def forward(
        ctx: AutogradContext, x: torch.Tensor, keep: torch.Tensor, scale: float
    ) -> torch.Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.saved_tensors[0].to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None


def _keep(rows: torch.Tensor, columns: torch.Tensor, threshold: int) -> torch.Tensor:
    """The mask whose counters are `rows + columns`, made a few rows at a time."""
    keep = torch.empty(len(rows), len(columns), dtype=torch.uint8, device=rows.device)
    chunk = _CPU_CHUNK if rows.is_cpu else _GPU_CHUNK
    step = max(1, chunk // max(1, len(columns)))
    buffers = rows.new_empty(2, min(step, len(rows)), len(columns))
    for part, out in zip(rows.split(step), keep.split(step), strict=True):
        state, scratch = buffers[:, : len(part)]
        torch.add(part, columns, out=state)
        out.copy_(mix_high_(state, scratch).ge_(threshold))
    return keep


@torch.library.custom_op(
    "parallel_state::dropout_key", mutates_args=("identity",), tags=[torch.Tag.cudagraph_unsafe]
)
def _dropout_key_op(identity: torch.Tensor) -> torch.Tensor:
    """`dropout_key`, hidden from the compiler.

    It claims to write to `identity`, or two calls would be merged.
    """
    key, first_sample = dropout_key(*json.loads(bytes(identity.tolist())))
    return torch.tensor([key, first_sample or 0], device="cpu")


@_dropout_key_op.register_fake
def _(identity: torch.Tensor) -> torch.Tensor:
    return identity.new_empty(2, dtype=torch.int64)
