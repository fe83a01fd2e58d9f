"""One step on a layout, beside the same step in one process."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from parallel_state._context import ParallelContext
from parallel_state._current import current, is_lone_process, require, use
from parallel_state._errors import AgreementError, ArgumentError
from parallel_state._groups import Communicators
from parallel_state._layout import Layout
from parallel_state._options import Options
from parallel_state._roles import RoleTable
from parallel_state.rng._stream import manual_seed, seed_of, stream

from .._checkpoint.together import Ranks
from .._training.inventory import Inventory, Model
from .compare import Finding, Subject, compare, default_tolerance, subjects_of
from .trace import Trace, record
from .verdict import fp8_note, judge


def verify(
    build: Callable[[], Model], run: Callable[[Any], Any], *, tolerance: float | None = None
) -> str:
    """Check that a model computes on the current layout what it does in one process.

    Every rank calls this. Each rank builds and runs the model twice: whole, under a context of one
    rank, and then as its shard. So use sizes that fit on one device. Initial values, modules'
    inputs and outputs, the loss and the gradients are compared. The random state is the same for
    both, and is restored afterwards.

    Args:
        build: Returns a new model, or this rank's chunks of it, for the current context.
        run: Takes that model through one step's forward and backward passes, on this rank's part of
            a fixed batch, and leaves the gradients summed. Returns the loss of the whole batch, or
            None.
        tolerance: For a tensor's relative error. By default it suits the dtypes in use, and FP8.

    Returns:
        A few lines that say what was compared, and the largest error.

    Raises:
        AgreementError: On every rank. It names the first tensor that differs, and the ranks.
    """
    if isinstance(build, torch.nn.Module) or not callable(build) or not callable(run):
        raise ArgumentError(
            "verify() takes two functions, and no model: one that builds it, and one that runs it."
        )
    if tolerance is not None and not (
        isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    ):
        raise ArgumentError(
            f"tolerance={tolerance!r} is not valid. Pass a relative error of at least 0, or None."
        )
    context = current() if is_lone_process() else require("layout to verify")
    seed, ranks, references = seed_of(context), Ranks(Inventory(torch.nn.Module())), []
    with _random_state_kept():
        # A rank may run out of memory alone.
        ranks.step(lambda: references.append(_reference(build, run, context)))
        trace = _trace(build, run, seed)
    (reference,) = references
    limit = default_tolerance(reference) if tolerance is None else tolerance
    managed = all(layer.fp8_meta.manager is not None for _, layer in trace.inventory.fp8_layers)
    note = f"\n{fp8_note(managed)}" if reference.in_fp8 else ""

    def decide(shares: list[Any]) -> str:
        findings = [
            [Finding(Subject(*subject), *rest) for subject, *rest in share] for share in shares
        ]
        try:
            return judge(subjects_of(reference), findings, limit, ranks.name) + note
        except AgreementError as error:
            raise AgreementError(f"{error}{note}") from None

    return ranks.step(lambda: list(compare(trace, reference)), decide)


def _reference(
    build: Callable[[], Model], run: Callable[[Any], Any], context: ParallelContext | None
) -> Trace:
    with use(_alone(context)):
        reference = _trace(build, run, seed_of(context))
    if not any(grad.any() for grad, _ in reference.gradients.values()):
        raise ArgumentError(
            "run() left no gradient that is not zero, so half of the check could not fail. "
            "Call backward() in it, and do not clear the gradients."
        )
    return reference


def _alone(context: ParallelContext | None) -> ParallelContext:
    """A context of this rank alone.

    It borrows a group of one, so that a framework's own collectives run too.
    """
    single = [
        axis
        for axis in ("cp", "ep", "pp", "tp", "dp")
        if context and context.layout.size(axis) == 1
    ]
    if context is None or context._offline or not single:
        return ParallelContext.offline(Layout(1), 0)
    table = RoleTable(Layout(1), Options(), [context._global_rank])
    communicators = Communicators(table, Options(), 0)
    communicators.by_role = dict.fromkeys([*table.roles, *table.aliases], context.group(single[0]))
    return ParallelContext(communicators, 0, context._seed)


def _trace(build: Callable[[], Model], run: Callable[[Any], Any], seed: int) -> Trace:
    manual_seed(seed)
    model = build()
    if Inventory(model).context is not current():
        raise ArgumentError(
            "build() returned layers of another context, so the model would be compared with "
            "itself. Make new layers in every call, and leave context= out."
        )
    torch.manual_seed(seed)  # stages draw different amounts while they are built
    return record(model, run)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    before = stream.seed, stream.calls, stream.built
    with torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    ):
        try:
            yield
        finally:
            stream.seed, stream.calls, stream.built = before
