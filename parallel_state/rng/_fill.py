"""Filling a shard with its slice of a whole tensor's random values."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from .._errors import ArgumentError
from .._groups import Coordinates, ParallelContext, current
from .._sharding import Box, Piece, ShardSpec, localize, plan_transfers
from ._counter import counters, make_key, unit_interval_
from ._stream import next_name, seed_of

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)
_Map = Callable[[torch.Tensor], torch.Tensor]

# Elements drawn at a time. Torch's CPU `normal_` works in blocks of 16, so this must be a multiple
# of that.
_CHUNK = 1 << 18
_NORMAL_BLOCK = 16


def normal_(
    tensor: _Tensor,
    spec: ShardSpec | None = None,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    name: str | None = None,
    generator: torch.Generator | None = None,
) -> _Tensor:
    """Fill a shard with its slice of one normal draw of the whole tensor, and return it.

    It never communicates. By default each value is computed from its index, with SplitMix64, so the
    time is that of the shard and the extra memory is bounded.

    Example:
        spec = ShardSpec.box(global_shape=(10, 4), offsets=(7, 0), sizes=(3, 4))
        shard = rng.normal_(torch.empty(3, 4), spec, std=0.02, name="router.weight")

    Args:
        tensor: The shard. Its padding gets zeros.
        spec: Where it lies in the whole. None for a whole tensor or a DTensor.
        mean: The mean of the distribution.
        std: Its standard deviation.
        name: Picks the values, with the seed. Calls without one are numbered.
        generator: Draw as torch would draw the whole tensor from it, and leave it where that would.
            It must be in the same state on all ranks. This takes the whole tensor's time, and on a
            GPU its memory.
    """
    if not std >= 0:
        raise ArgumentError(f"std={std!r} is not valid. Pass a standard deviation of 0 or more.")
    fill_normal(tensor, spec, mean, std, _source(name, generator))
    return tensor


def uniform_(
    tensor: _Tensor,
    spec: ShardSpec | None = None,
    a: float = 0.0,
    b: float = 1.0,
    *,
    name: str | None = None,
    generator: torch.Generator | None = None,
) -> _Tensor:
    """Fill a shard with its slice of one uniform draw of the whole tensor, and return it.

    Args:
        tensor: The shard. Its padding gets zeros.
        spec: Where it lies in the whole. None for a whole tensor or a DTensor.
        a: The least value.
        b: The bound that all values are below.
        name: Picks the values, with the seed. Calls without one are numbered.
        generator: Draw from it as torch would draw the whole tensor, as in `normal_`.
    """
    if not a <= b:
        raise ArgumentError(f"a={a!r} and b={b!r} are not a range. Pass a <= b.")

    def spread(unit: torch.Tensor) -> torch.Tensor:
        low, high = torch.tensor([a, b], dtype=tensor.dtype, device="cpu")
        largest = high.nextafter(low).item()  # rounding must not reach b
        return unit.mul_(b - a).add_(a).clamp_(max=largest)

    _fill(
        tensor,
        spec,
        _source(name, generator),
        from_unit=spread,
        draw=lambda x: x.uniform_(a, b, generator=generator),
    )
    return tensor


def fill_normal(
    tensor: torch.Tensor,
    spec: ShardSpec | None,
    mean: float,
    std: float,
    source: int | torch.Generator,
) -> None:
    """Fill a shard as `normal_` does, from a stream's key or from a generator."""
    generator = None if isinstance(source, int) else source
    _fill(
        tensor,
        spec,
        source,
        from_unit=lambda unit: torch.special.ndtri(unit).mul_(std).add_(mean),
        draw=lambda x: x.normal_(mean, std, generator=generator),
    )


def initial_key(context: ParallelContext | None, name: str) -> int:
    return make_key(seed_of(context), name, "initial")


def _source(name: str | None, generator: torch.Generator | None) -> int | torch.Generator:
    if generator is None:
        return initial_key(current(), next_name(Coordinates()) if name is None else name)
    if name is not None:
        raise ArgumentError(
            f"name={name!r} and generator= would each pick the values. Pass one of them."
        )
    return generator


def _fill(
    tensor: torch.Tensor,
    spec: ShardSpec | None,
    source: int | torch.Generator,
    from_unit: _Map,
    draw: _Map,
) -> None:
    if not tensor.is_floating_point():
        raise ArgumentError(
            f"A tensor of {tensor.dtype} cannot hold random reals. Use a floating-point dtype."
        )
    held, spec = localize(tensor, spec)
    if held.is_meta:
        return
    shape = spec.global_shape
    pieces = spec.pieces
    if not shape and pieces:  # a scalar
        held = held.view(1)
        shape = (1,)
        pieces = (Piece((0,), (1,), (0,)),)
    held.zero_()
    if isinstance(source, int):
        for piece in pieces:
            _fill_by_counter(held[piece.in_local], piece.offsets, shape, source, from_unit)
    else:
        _fill_by_generator(held, pieces, shape or (1,), source.device, draw)


def _fill_by_counter(
    box: torch.Tensor, origin: Sequence[int], shape: Sequence[int], key: int, from_unit: _Map
) -> None:
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    chunk = _CHUNK if box.is_cpu else 64 * _CHUNK
    for part in Box.covering(box.shape).blocks(chunk):
        indices = [
            torch.arange(span.start, span.stop, device=box.device)
            for span in part.shifted(origin).slices
        ]
        unit = unit_interval_(counters(key, indices, strides))
        box[part.slices].copy_(from_unit(unit))


def _fill_by_generator(
    held: torch.Tensor,
    pieces: Sequence[Piece],
    shape: Sequence[int],
    device: torch.device,
    draw: _Map,
) -> None:
    """Draw the whole tensor, a chunk at a time, and keep what falls in `pieces`."""
    total = math.prod(shape)
    start = 0
    while start < total:
        # A GPU's values depend on the size of the draw. A CPU's do not, unless a chunk is shorter
        # than a block.
        last = device.type != "cpu" or total - start < _CHUNK + _NORMAL_BLOCK
        stop = total if last else start + _CHUNK
        values = draw(torch.empty(stop - start, dtype=held.dtype, device=device))
        boxes = list(_boxes(shape, start, stop))
        drawn = values.split([box.numel for box in boxes])
        for transfer in plan_transfers(boxes, [piece.box for piece in pieces]):
            source = drawn[transfer.source].view(boxes[transfer.source].sizes)
            target = held[pieces[transfer.target].in_local]
            target[transfer.in_target.slices].copy_(source[transfer.in_source.slices])
        start = stop


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """A few boxes that cover the row-major elements from `start` to `stop`, in order."""
    row_shape = tuple(shape[1:])
    row_size = math.prod(row_shape)
    while start < stop:
        row, within = divmod(start, row_size)
        whole_rows = (stop - start) // row_size if within == 0 else 0
        if whole_rows:
            yield Box((row, *[0] * len(row_shape)), (whole_rows, *row_shape))
            start += whole_rows * row_size
        else:
            end = min(row_size, stop - row * row_size)
            for box in _boxes(row_shape, within, end):
                yield Box((row, *box.offsets), (1, *box.sizes))
            start = row * row_size + end
