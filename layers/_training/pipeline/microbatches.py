"""The microbatches of one call of a `Pipeline`, made from its arguments and checked."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import torch

from parallel_state import ArgumentError, rng
from parallel_state._validation import whole_number

from .values import copy_of, tensors_in

_MOST_MICROBATCHES = 2**16 - 1  # FSDP2's replicas tell each other their number in 16 bits

_T = TypeVar("_T")
Keywords = Sequence[Mapping[str, object]]
Shapes = tuple[tuple[int, ...] | None, ...]  # of an input and its target, where these are tensors


class Microbatch(NamedTuple):
    """One microbatch. `position` is its step and its first sample in the global batch, if known."""

    input: object
    target: object
    kwargs: Mapping[str, object]
    position: tuple[int, int] | None = None

    def scope(self) -> AbstractContextManager[None]:
        """The `rng.batch` in which its forward passes run, if its position is known."""
        return nullcontext() if self.position is None else rng.batch(*self.position)


def count_of(inputs: object, usual: int) -> int:
    """The number of microbatches in `inputs`, for a call that takes any."""
    # Only its length tells a stack of microbatches from one that was not put in a list.
    is_one_tensor = isinstance(inputs, torch.Tensor) and inputs.shape[:1] != (usual,)
    if is_one_tensor or isinstance(inputs, Mapping) or not isinstance(inputs, Sized):
        raise ArgumentError(
            f"inputs is a {type(inputs).__name__}. Pass a list with an item for each microbatch: "
            "[inputs], if it is one."
        )
    if not 0 < len(inputs) <= _MOST_MICROBATCHES:
        raise ArgumentError(
            f"The pipeline got {len(inputs)} inputs, but a call takes 1 to {_MOST_MICROBATCHES:,} "
            "microbatches. Split the call, or pad it."
        )
    return len(inputs)


def microbatches_of(
    count: int, inputs: Sequence[object], targets: Sequence[object], kwargs: Keywords | None
) -> list[Microbatch]:
    if not len(inputs) == len(targets) == count:
        raise ArgumentError(
            f"The call has {count} microbatches, but got {len(inputs)} inputs and "
            f"{len(targets)} targets. Pass one of each for every microbatch."
        )
    if kwargs is None:
        kwargs = [{}] * count
    _require_list("kwargs", kwargs, count, "one dictionary for each", Mapping)
    columns = map(_contiguous, _items(inputs)), map(_contiguous, _items(targets)), _items(kwargs)
    return [Microbatch(*fields) for fields in zip(*columns, strict=True)]


def with_positions(
    microbatches: list[Microbatch],
    step: int,
    first_sample: int | None,
    samples: Sequence[int] | None,
    replica: int,
    batch_dim: int,
) -> list[Microbatch]:
    """`microbatches`, each with its step and its first sample in the global batch."""
    if samples is None:
        samples = [_count_samples(one.input, batch_dim) for one in microbatches]
    _require_list("samples", samples, len(microbatches), "the number of samples in each")
    step = whole_number("step", step, least=0)
    sizes = [whole_number(f"samples[{n}]", size, least=0) for n, size in enumerate(samples)]
    if first_sample is None:
        first_sample = replica * sum(sizes)
    first_sample = whole_number("first_sample", first_sample, least=0)
    starts = itertools.accumulate(sizes, initial=first_sample)
    pairs = zip(microbatches, list(starts), strict=False)
    return [one._replace(position=(step, start)) for one, start in pairs]


def require_shapes(microbatches: list[Microbatch], expected: Shapes | None) -> Shapes:
    """Refuse a microbatch whose shapes differ from earlier ones'. Returns the common shapes."""
    shapes = [(_shape_of(one.input), _shape_of(one.target)) for one in microbatches]
    expected = expected or shapes[0]
    for number, found in enumerate(shapes):
        if found != expected:
            raise ArgumentError(
                f"Microbatch {number} has input and target shapes {found}, but the stages' buffers "
                f"are for {expected}. Leave out activation_shape, and the shapes may change."
            )
    return expected


def _items(values: Sequence[_T]) -> Iterable[_T]:
    """The items of `values`. Those made on demand are copied, as they may share one buffer."""
    if isinstance(values, list | tuple | torch.Tensor):
        return values
    return (copy_of(value, detach=False) for value in values)


def _contiguous(value: object) -> object:
    """Make a tensor contiguous. A slice of a batch is not, but losses call `target.view(-1)`."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.contiguous()
    return value


def _shape_of(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _count_samples(value: object, batch_dim: int) -> int:
    first = next(tensors_in(value), None)
    if first is None or first.dim() <= batch_dim:
        found = "no tensor" if first is None else f"a tensor of shape {tuple(first.shape)}"
        raise ArgumentError(
            f"With step=, dropout must know each microbatch's samples, but an input has {found} "
            "where [sequence, batch, ...] would say. Pass samples=, with the number in each."
        )
    return first.shape[batch_dim]


def _require_list(name: str, values: object, count: int, items: str, kind: type = object) -> None:
    """Refuse an argument unless it has one item of that `kind` for each microbatch."""
    shown = f"a {type(values).__name__}"
    if isinstance(values, Sequence):
        if len(values) == count and all(isinstance(one, kind) for one in values):
            return
        shown += f" of {len(values)}"
    raise ArgumentError(
        f"{name} is {shown}, but the call has {count} microbatches. Pass a list with {items}."
    )
