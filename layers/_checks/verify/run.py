"""Training steps on a layout, beside the same steps in one process."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from parallel_state import (
    AgreementError,
    ArgumentError,
    ParallelContext,
    current,
    manual_seed,
    use,
)
from parallel_state._allow import CHECKS, allow
from parallel_state._groups import is_lone_process, peers_of, require, single_rank_context
from parallel_state._validation import whole_number
from parallel_state.rng._internal import seed_of, stream

from ..._index import Model, ModelIndex, Optimizers, optimizers_in
from .compare import Finding, Subject, compare, default_tolerance, subjects_of
from .routing import note_of_flips
from .trace import Trace, record
from .update import record_update
from .verdict import fp8_note, judge


class _Program(NamedTuple):
    """What the user has asked to check."""

    build: Callable[[], Model]
    run: Callable[[Any], Any]
    optimizer: Callable[[Any], Optimizers] | None
    steps: int


def verify(
    build: Callable[[], Model],
    run: Callable[[Any], Any],
    *,
    tolerance: float | None = None,
    optimizer: Callable[[Any], Optimizers] | None = None,
    steps: int = 1,
) -> str:
    """Check that a model computes on the current layout what it does in one process.

    Every rank calls this. Each rank builds and runs the model twice: whole, under a context of one
    rank, and then as its shard. So use sizes that fit on one device. Initial values, modules'
    inputs and outputs, the loss, the gradients and any optimiser's updates are compared. The random
    state is the same for both, and is restored afterwards.

    Example:
        def run(model):
            loss = model(batch).sum()
            loss.backward()
            return loss

        print(layers.verify(MyModel, run))

    Args:
        build: Returns a new model, or this rank's chunks of it, for the current context.
        run: Takes that model through one step's forward and backward passes, on this rank's part of
            a fixed batch, and leaves the gradients summed. Returns the loss of the whole batch, or
            None.
        tolerance: The largest relative error that a tensor may have. By default it suits the dtypes
            in use, and FP8.
        optimizer: Returns a new optimiser for that model, or a list. It steps after each `run`.
        steps: How often to `run` and step. More than one needs `optimizer`.

    Returns:
        A few lines that say what was compared, and the largest error.

    Raises:
        AgreementError: On every rank. It names the first tensor that differs, and the ranks.
    """
    program = _checked(_Program(build, run, optimizer, steps))
    is_valid = isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    if tolerance is not None and not is_valid:
        raise ArgumentError(
            f"tolerance={tolerance!r} is not valid. Pass a relative error of at least 0, or None."
        )
    context = current() if is_lone_process() else require("layout to verify")
    peers = peers_of(context)
    peers.agree("verify()", {"steps": steps, "optimizer": optimizer is not None})
    references: list[Trace] = []
    with stream.forked(), allow(*CHECKS):  # the verdict says more than the audit would
        # A rank may run out of memory alone.
        peers.run(lambda: references.extend(_references(program, context)))
        limit = default_tolerance(references[0]) if tolerance is None else tolerance
        traces = _traces(program, seed_of(context), references, limit)
    flipped = sum(one.flipped for trace in traces for one in trace.routings.values())
    note = ""
    if references[0].in_fp8:
        managers = [layer.fp8_meta.manager for _, layer in traces[0].index.fp8_layers()]
        note = "\n" + fp8_note(is_managed=None not in managers)

    def decide(shares: list[Any]) -> str:
        findings = [
            [Finding(Subject(*subject), *rest) for subject, *rest in share] for share, _ in shares
        ]
        notes = note + note_of_flips(sum(count for _, count in shares))
        try:
            return judge(subjects_of(references), findings, limit, peers.name) + notes
        except AgreementError as error:
            raise AgreementError(f"{error}{notes}") from None

    return peers.run(lambda: (list(compare(traces, references)), flipped), decide)


def _checked(program: _Program) -> _Program:
    build, run, optimizer, steps = program
    if isinstance(build, torch.nn.Module) or not callable(build) or not callable(run):
        raise ArgumentError(
            "verify() takes two functions, and no model: one that builds it, and one that runs it."
        )
    if optimizer is not None and (not callable(optimizer) or isinstance(optimizer, type)):
        raise ArgumentError(
            "verify() builds the model twice, so optimizer= must be a function of the model, such "
            "as lambda model: torch.optim.AdamW(model.parameters())."
        )
    if whole_number("steps", steps) > 1 and optimizer is None:
        raise ArgumentError(f"steps={steps} would repeat one step. Pass optimizer= too.")
    return program


def _references(program: _Program, context: ParallelContext | None) -> list[Trace]:
    with use(single_rank_context(context)):
        traces = _traces(program, seed_of(context), references=[], tolerance=0.0)
    if not any(grad.any() for grad, _ in traces[0].gradients.values()):
        raise ArgumentError(
            "run() left no gradient that is not zero, so half of the check could not fail. "
            "Call backward() in it, and do not clear the gradients."
        )
    updates = (update for trace in traces for update, _ in trace.updates.values())
    if program.optimizer is not None and not any(update.any() for update in updates):
        raise ArgumentError(
            "The optimiser changed no weight, so the check of its updates could not fail. Give it "
            "the parameters of the model that it is passed, and a learning rate above 0."
        )
    return traces


def _traces(program: _Program, seed: int, references: list[Trace], tolerance: float) -> list[Trace]:
    """Build and run the model, and trace each step. For one process, `references` is empty."""
    manual_seed(seed)
    model = program.build()
    if ModelIndex(model).context is not current():
        raise ArgumentError(
            "build() returned layers of another context, so the model would be compared with "
            "itself. Make new layers in every call, and leave context= out."
        )
    optimizers = None if program.optimizer is None else optimizers_in(program.optimizer(model))
    torch.manual_seed(seed)  # stages draw different amounts while they are built
    traces = []
    for step in range(program.steps):
        reference = references[step] if references else None
        traces.append(record(model, program.run, reference, tolerance))
        if optimizers is not None:
            record_update(traces[-1], optimizers, reference)
    return traces
