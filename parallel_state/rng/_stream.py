"""The seed, and the counts that tell one draw from the next."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from .._errors import ArgumentError, StateError
from .._groups import Coordinates, ParallelContext, default_seed
from .._recomputation import replayable
from .._torch_private import is_capturing
from .._validation import whole_number
from ._counter import make_key


@dataclass
class _BatchPosition:
    step: int
    first_sample: int
    calls: Counter[str] = field(default_factory=Counter)


class _DropoutThreadState(threading.local):
    batch: _BatchPosition | None = None
    counted: tuple[Mapping[str, int], dict[str, int]] | None = None  # see `counting_calls`


class RandomState:
    """The process's random state. Like torch's default generator, there is one."""

    def __init__(self) -> None:
        self.thread = _DropoutThreadState()
        self.restart(None)

    def restart(self, seed: int | None) -> None:
        self.seed = seed
        self.calls: Counter[str] = Counter()  # dropout calls outside `batch`, by name
        # Unnamed layers built so far, by expert; each context counts its own.
        self.built: WeakKeyDictionary[object, Counter[int | None]] = WeakKeyDictionary()

    def resume(self, seed: int, calls: Mapping[str, int]) -> None:
        """Take the seed and the counts of dropout calls that a checkpoint has saved."""
        self.seed = seed
        self.calls = Counter(calls)

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Count from zero in the block, and then restore this state and torch's generators."""
        before = self.seed, self.calls, self.built
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices):
            self.restart(self.seed)
            try:
                yield
            finally:
                self.seed, self.calls, self.built = before


stream = RandomState()


def manual_seed(seed: int) -> None:
    """Seed initial values and dropout, and torch's own generators.

    Unnamed layers are numbered from the start again, so the same code then builds the same model.
    Without this call, the seed is rank 0's `torch.initial_seed()` at initialisation.

    Args:
        seed: From 0 to 2**64 - 1. Pass the same value on every rank.
    """
    if whole_number("seed", seed, 0) >= 2**64:
        raise ArgumentError(f"seed={seed} is too large. Pass a number below 2**64.")
    stream.restart(int(seed))
    torch.manual_seed(seed)


@contextmanager
def batch(step: int, first_sample: int) -> Iterator[None]:
    """Tell dropout which samples a forward pass holds, so that masks ignore the batch's split.

    Inside the block, masks depend on no axis of the layout, nor on the microbatch's size. Outside
    it, each call and each data-parallel rank draws a new mask. Hidden dropout's is then still the
    same for any TP and CP, but attention uses a fused kernel where it can, whose mask is not. With
    no context there is no data-parallel rank, so equally seeded processes draw equal masks.

    Under `torch.compile`, attention always draws the invariant mask. Recomputation repeats any mask
    exactly.

    Example:
        with rng.batch(step, first_sample=dp_rank * len(samples)):
            loss = model(samples)

    Args:
        step: The optimiser step.
        first_sample: The index, in that step's global batch, of the microbatch's first sample.
    """
    before = stream.thread.batch
    stream.thread.batch = _BatchPosition(
        step=whole_number("step", step, least=0),
        first_sample=whole_number("first_sample", first_sample, least=0),
    )
    try:
        yield
    finally:
        stream.thread.batch = before


@contextmanager
def counting_calls(earlier: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Have dropouts draw as if they had been called that often before, in this forward pass.

    Gives the counts of the names in `earlier`, to which the block's calls are added.
    """
    before = stream.thread.counted
    totals = dict(earlier)
    stream.thread.counted = earlier, totals
    try:
        yield totals
    finally:
        stream.thread.counted = before


def seed_of(context: ParallelContext | None) -> int:
    return default_seed(context) if stream.seed is None else stream.seed


def next_name(coordinates: Coordinates, expert_index: int | None = None) -> str:
    """A name for an unnamed layer. Each expert counts apart, as ranks build different experts."""
    built = stream.built.setdefault(coordinates.context or stream, Counter())
    built[expert_index] += 1
    return f"#{coordinates.ranks['pp']}.{built[expert_index] - 1}"


def dropout_key(name: str, fallback_seed: int, dp_rank: int) -> tuple[int, int | None]:
    """A dropout call's key and, inside `batch`, its first sample. Recomputation repeats both."""
    if is_capturing():
        raise StateError(
            f"The dropout of {name} cannot be captured in a CUDA graph: its key is drawn on the "
            "host, so every replay would drop the same elements. Set the dropout to 0, or leave "
            "the layer out of the graph."
        )

    def fresh() -> tuple[int, int | None]:
        seed = fallback_seed if stream.seed is None else stream.seed
        earlier, totals = stream.thread.counted or ({}, {})
        if name in totals:
            totals[name] += 1
        skipped = earlier.get(name, 0)
        now = stream.thread.batch
        if now is None:
            stream.calls[name] += 1
            kind = f"call after {skipped}" if skipped else "call"
            return make_key(seed, name, kind, stream.calls[name], dp_rank), None
        now.calls[name] += 1
        return make_key(seed, name, "step", now.step, skipped + now.calls[name]), now.first_sample

    key_and_first_sample, _ = replayable(name, fresh)
    return key_and_first_sample
