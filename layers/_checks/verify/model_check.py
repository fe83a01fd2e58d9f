"""`layers.verify`: a model's training steps on the current layout, against one process's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch

from parallel_state import ArgumentError, ParallelContext, current, manual_seed, use
from parallel_state._allow import CHECKS, allow
from parallel_state._groups import is_lone_process, peers_of, require, single_rank_context
from parallel_state._validation import whole_number
from parallel_state.rng._internal import seed_of, stream

from ..._index import Model, ModelIndex, Optimizers, optimizers_in
from .compare import Deviation, Quantity, compare_initial_values, compare_step
from .model_activations import compare_activations
from .model_trace import ModelTrace, trace_passes, trace_update
from .report import notes_on_rounding, require_match

_M = TypeVar("_M", bound=Model)


@dataclass(frozen=True)
class _UserProgram(Generic[_M]):
    """The arguments of `verify` that say what to run."""

    build: Callable[[], _M]
    run: Callable[[_M], object]
    optimizer: Callable[[_M], Optimizers] | None
    steps: int


def verify(
    build: Callable[[], _M],
    run: Callable[[_M], object],
    *,
    tolerance: float | None = None,
    optimizer: Callable[[_M], Optimizers] | None = None,
    steps: int = 1,
) -> str:
    """Check that a model computes on the current layout what it does in one process.

    Every rank calls this. Each rank builds and runs the model twice: whole, under a context of one
    rank, and then as its shard. So the whole model, its gradients and its activations must fit on
    one device, and copies of them on the host. Initial values, modules' inputs and outputs, the
    loss, the gradients and any optimiser's updates are compared. Both runs start from the same
    seeds on every rank, torch's too, and the random state is restored afterwards.

    The three functions must read sizes, ranks and groups from the accessors on each call, and must
    not use the world group. Dropout matches only inside `rng.batch`, and on shards only as
    `layers.Dropout`. A sharded parameter of your own must be declared with an `init`, or have
    Megatron's tensor-parallel attributes and initial values that do not depend on the layout.

    If `build` calls `parallelize`, both runs are converted, so the model is not compared with the
    original. Under sequence parallelism, its attention all-reduces its output in the first call and
    reduce-scatters it from then on. Run two microbatches or two steps to check both.

    Example:
        def run(model):
            loss = model(batch).sum()
            loss.backward()
            return loss

        print(layers.verify(MyModel, run))

    Args:
        build: Returns a new model, or this rank's chunks of it, for the current context. It may
            apply `data_parallel`.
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
    program = _UserProgram(build, run, optimizer, steps)
    _check_arguments(program, tolerance)
    context = current() if is_lone_process() else require("layout to verify")
    peers = peers_of(context)
    peers.agree("verify()", {"steps": steps, "optimizer": optimizer is not None})
    references: list[ModelTrace] = []
    with stream.forked(), allow(*CHECKS):  # the report says more than the audit would
        # One rank may run out of memory on the whole model, and the others must hear of it.
        peers.run(lambda: references.extend(_trace_one_process(program, context)))
        limit = references[0].default_tolerance if tolerance is None else tolerance
        traces = _trace_steps(program, seed_of(context), references, limit)
    flipped = sum(trace.routing.flipped_tokens for trace in traces)
    is_managed = all(one.fp8_meta.manager is not None for _, one in traces[0].index.fp8_layers())

    def compare() -> tuple[list[Deviation], int]:
        deviations = list(compare_initial_values(traces[0], references[0]))
        for trace, reference in zip(traces, references, strict=True):
            deviations += compare_activations(trace, reference)
            deviations += compare_step(trace, reference)
        return deviations, flipped

    def report(by_rank: list[tuple[list[Deviation], int]]) -> str:
        # They have travelled as JSON, which has made lists of them.
        deviations = [[Deviation(Quantity(*one[0]), *one[1:]) for one in own] for own, _ in by_rank]
        notes = notes_on_rounding(references[0].in_fp8, is_managed, sum(n for _, n in by_rank))
        return "\n".join(require_match(references, deviations, limit, peers.name, notes) + notes)

    return peers.run(compare, report)


def _check_arguments(program: _UserProgram[_M], tolerance: float | None) -> None:
    build, run, optimizer, steps = program.build, program.run, program.optimizer, program.steps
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
    is_valid = isinstance(tolerance, int | float) and 0 <= tolerance < math.inf
    if tolerance is not None and not is_valid:
        raise ArgumentError(
            f"tolerance={tolerance!r} is not valid. Pass a relative error of at least 0, or None."
        )


def _trace_one_process(
    program: _UserProgram[_M], context: ParallelContext | None
) -> list[ModelTrace]:
    """Trace the whole model on this rank alone, and refuse steps that leave nothing to check."""
    with use(single_rank_context(context)):
        traces = _trace_steps(program, seed_of(context), references=[], tolerance=0.0)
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


def _trace_steps(
    program: _UserProgram[_M], seed: int, references: list[ModelTrace], tolerance: float
) -> list[ModelTrace]:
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
        traces.append(trace_passes(model, partial(program.run, model), step, reference, tolerance))
        if optimizers is not None:
            trace_update(traces[-1], optimizers, reference)
    return traces
