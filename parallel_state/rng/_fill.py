"""Filling a shard with its slice of a whole tensor's random values."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from .._context import ParallelContext
from .._current import current
from .._dtensor import localize
from .._errors import ArgumentError
from .._placement import Placement
from .._sharding import Piece, ShardSpec, _slices, overlap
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
    """Fill `tensor`, the shard that `spec` describes, with its slice of one normal draw.

    Padding gets zeros.

    Args:
        spec: None for a whole tensor or a DTensor.
        name: Picks the values, with the seed. Calls without one are numbered.
        generator: Draw as torch would draw the whole tensor from it, and leave it where that would.
            It must be in the same state on all ranks.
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
    """Like `normal_`, with values that are uniform on [a, b)."""
    if not a <= b:
        raise ArgumentError(f"a={a!r} and b={b!r} are not a range. Pass a <= b.")

    def spread(unit: torch.Tensor) -> torch.Tensor:
        low, high = torch.tensor([a, b], dtype=tensor.dtype, device="cpu")
        # Rounding must not reach b.
        return unit.mul_(b - a).add_(a).clamp_(max=high.nextafter(low).item())

    _fill(
        tensor,
        spec,
        _source(name, generator),
        spread,
        lambda x: x.uniform_(a, b, generator=generator),
    )
    return tensor


def fill_normal(
    tensor: torch.Tensor,
    spec: ShardSpec | None,
    mean: float,
    std: float,
    source: int | torch.Generator,
) -> None:
    """`normal_`, from a key or a generator."""
    generator = None if isinstance(source, int) else source
    _fill(
        tensor,
        spec,
        source,
        lambda unit: torch.special.ndtri(unit).mul_(std).add_(mean),
        lambda x: x.normal_(mean, std, generator=generator),
    )


def initial_key(context: ParallelContext | None, name: str) -> int:
    return make_key(seed_of(context), name, "initial")


def _source(name: str | None, generator: torch.Generator | None) -> int | torch.Generator:
    if generator is None:
        return initial_key(current(), next_name(Placement()) if name is None else name)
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
    shape, pieces = spec.global_shape, spec.pieces
    if not shape and pieces:  # a scalar
        held, shape, pieces = held.view(1), (1,), (Piece((0,), (1,), (0,)),)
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
    for start in range(0, box.numel(), chunk):
        for offsets, sizes in _boxes(box.shape, start, min(start + chunk, box.numel())):
            indices = [
                torch.arange(first + offset, first + offset + size, device=box.device)
                for first, offset, size in zip(origin, offsets, sizes, strict=True)
            ]
            _view(box, offsets, sizes).copy_(
                from_unit(unit_interval_(counters(key, indices, strides)))
            )


def _fill_by_generator(
    held: torch.Tensor,
    pieces: Sequence[Piece],
    shape: Sequence[int],
    device: torch.device,
    draw: _Map,
) -> None:
    """Draw the whole tensor, a chunk at a time, and keep what falls in `pieces`."""
    total, start = math.prod(shape), 0
    while start < total:
        # A GPU's values depend on the size of the draw. A CPU's do not, unless a chunk is shorter
        # than a block.
        last = device.type != "cpu" or total - start < _CHUNK + _NORMAL_BLOCK
        stop = total if last else start + _CHUNK
        values = draw(torch.empty(stop - start, dtype=held.dtype, device=device))
        for offsets, sizes in _boxes(shape, start, stop):
            box, values = values[: math.prod(sizes)].view(sizes), values[math.prod(sizes) :]
            for piece in pieces:
                if common := overlap(offsets, sizes, piece.offsets, piece.sizes):
                    in_box, in_piece, extent = common
                    _view(held[piece.in_local], in_piece, extent).copy_(_view(box, in_box, extent))
        start = stop


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """A few boxes that cover the row-major elements from `start` to `stop`, in order."""
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within == 0 and (rows := (stop - start) // inner):
            yield [row] + [0] * (len(shape) - 1), [rows, *shape[1:]]
            start += rows * inner
        else:
            end = min(inner, stop - row * inner)
            yield from (
                ([row, *offsets], [1, *sizes]) for offsets, sizes in _boxes(shape[1:], within, end)
            )
            start = row * inner + end


def _view(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[_slices(offsets, sizes)]
