"""The seed, and the counts that tell one draw from the next."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from .._context import ParallelContext
from .._errors import ArgumentError
from .._placement import Placement
from .._replay import replayable
from .._text import whole_number
from ._counter import make_key


class Stream:
    """The process's random state. Like torch's default generator, there is one."""

    def __init__(self) -> None:
        self.restart(None)

    def restart(self, seed: int | None) -> None:
        self.seed = seed
        self.calls: Counter[str] = Counter()  # dropout calls outside `batch`, by name
        # Unnamed layers built so far, by expert; each context counts its own.
        self.built: WeakKeyDictionary[object, Counter[int | None]] = WeakKeyDictionary()


@dataclass
class _Batch:
    step: int
    first_sample: int
    calls: Counter[str] = field(default_factory=Counter)


class _Thread(threading.local):
    batch: _Batch | None = None


stream = Stream()
_thread = _Thread()


def manual_seed(seed: int) -> None:
    """Seed initial values and dropout, and torch's own generators.

    Pass the same value on every rank. Unnamed layers are numbered from the start again, so the same
    code then builds the same model.
    """
    if whole_number("seed", seed, 0) >= 2**64:
        raise ArgumentError(f"seed={seed} is too large. Pass a number below 2**64.")
    stream.restart(int(seed))
    torch.manual_seed(seed)


@contextmanager
def batch(step: int, first_sample: int) -> Iterator[None]:
    """Tell dropout which samples a forward pass holds, so that masks ignore the batch's split.

    Args:
        step: The optimiser step.
        first_sample: The index, in that step's global batch, of the microbatch's first sample.
    """
    before = _thread.batch
    _thread.batch = _Batch(
        whole_number("step", step, 0), whole_number("first_sample", first_sample, 0)
    )
    try:
        yield
    finally:
        _thread.batch = before


def default_seed(context: ParallelContext | None) -> int:
    """The seed that holds until `manual_seed` is called."""
    return torch.initial_seed() if context is None or context._seed is None else context._seed


def seed_of(context: ParallelContext | None) -> int:
    return default_seed(context) if stream.seed is None else stream.seed


def next_name(placement: Placement, expert_index: int | None = None) -> str:
    """A name for an unnamed layer. Each expert counts apart, as ranks build different experts."""
    built = stream.built.setdefault(placement.context or stream, Counter())
    built[expert_index] += 1
    return f"#{placement.ranks['pp']}.{built[expert_index] - 1}"


def dropout_key(name: str, fallback_seed: int, dp_rank: int) -> tuple[int, int | None]:
    """This dropout call's key and, inside `batch`, its first sample.

    A recomputation gets the same.
    """

    def fresh() -> tuple[int, int | None]:
        seed, now = fallback_seed % 2**64 if stream.seed is None else stream.seed, _thread.batch
        if now is None:
            stream.calls[name] += 1
            return make_key(seed, name, "call", stream.calls[name], dp_rank), None
        now.calls[name] += 1
        return make_key(seed, name, "step", now.step, now.calls[name]), now.first_sample

    return replayable(name, fresh)[0]
