"""`Pipeline`: training, evaluating and predicting over microbatches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

import fp8
from parallel_state import ArgumentError, LayoutError
from parallel_state._groups import failing_together, peers_of
from parallel_state._validation import one_of, whole_number

from ..._checks.audit import audited_call
from ..._convert import is_converted
from ..._index import Model, ModelIndex
from ..._ops import all_reduce_, shared_input
from ..data_parallel import param_dtype_of, warn_of_averaging
from ..gradient_sync import PipelineGradientSync
from .microbatches import (
    Keywords,
    Microbatch,
    Shapes,
    count_of,
    microbatches_of,
    require_shapes,
    with_positions,
)
from .runner import ScheduleRunner
from .schedule import SCHEDULES, check_microbatches
from .stage import LossFn
from .uneven import (
    do_experts_span_replicas,
    pipeline_counts,
    require_one_count_for_experts,
    require_one_count_in_replica,
)
from .values import tensors_in

_STEP = "Pipeline.step()"


class Pipeline:
    """Runs a rank's model chunks through a pipeline schedule, which is interleaved under `vpp`.

    The gradients are summed over the microbatches, and complete when `step` returns. With `pp=1`
    that is plain gradient accumulation. Every rank makes one.

    DDP reduces once a step, and so does FSDP2 if there are several stages. The first stage overlaps
    that with its last backward pass, and the others reduce after they have sent their last
    gradient. Gradients of 16-bit parameters add up in fp32, and are rounded at the end; under DDP,
    the first stage also rounds them before its last microbatch.

    On Gloo, an error in one stage is an `AgreementError` on all other ranks within seconds, and the
    groups are then closed. On NCCL, use the watchdog to stop the other ranks. If all ranks reject
    their arguments within 30 s of each other, the groups stay open, and you can catch the error.

    Example:
        pipeline = layers.Pipeline(model, loss_fn, microbatches=4)
        loss = pipeline.step(inputs.chunk(4, dim=1), targets.chunk(4, dim=1), step=step)
        optimizer.step()

    Args:
        model: This rank's chunk, or its `vpp` chunks in order, each after `data_parallel`. Chunk
            `v` of pipeline rank `r` is stage `v * pp + r`. As in `nn.Sequential`, a chunk's one
            argument is what the one before returned: tensors, numbers, strings and None, alone or
            in tuples, lists and dictionaries. It is copied as it is sent, so the sender may refill
            it and the receiver may change it in place, except for views that overlapped. A tensor
            that is returned twice arrives as one.
        loss_fn: Takes the last stage's output and a microbatch's target, and returns that
            microbatch's term of the loss, as one number in a tensor.
        microbatches: Their number in a step on this rank: at least `pp`, and under `vpp` a multiple
            of `pp`. Replicas may have different numbers, unless they share experts over EP.
        schedule: "1f1b", or "zero_bubble", which computes our layers' weight gradients where 1F1B
            would be idle. The layers need no flag, and all else works as under 1F1B. Later stages
            keep those products' operands for longer. Sequence parallelism repeats a gather for each
            row-parallel layer, since keeping its result would cost `tp` times the memory.
        activation_shape: If the stages always send one tensor of one shape, this spares them a
            header and a copy for each transfer, and a GPU from waiting for the host. Stages that
            share a dropout send headers all the same, so that each draws a new mask.
        activation_dtype: That tensor's dtype. By default the one that the parameters compute in.
        deferred: Sum partial gradients once a step and not in each pass, as in `GradientSync`.
        cache_weights: Cast each weight to FP8 once a step, and not once a microbatch. It costs up
            to two bytes for each element. See `fp8.cache_weights`.
    """

    def __init__(
        self,
        model: Model,
        loss_fn: LossFn,
        *,
        microbatches: int,
        schedule: str = "1f1b",
        activation_shape: Sequence[int] | None = None,
        activation_dtype: torch.dtype | None = None,
        deferred: bool = False,
        cache_weights: bool = False,
    ) -> None:
        index = ModelIndex(model)
        self._chunks = index.chunks
        self._context = index.context
        self._replica = index.coordinates.ranks["dp"]
        self._loss_fn = loss_fn
        self._caches_weights = cache_weights
        converted = is_converted(index.chunks[0])
        self._batch_dim = 0 if converted else 1
        self._repeats_logits = converted and index.coordinates.ranks["cp"] > 0
        self._has_stages = index.coordinates.sizes["pp"] > 1
        self._has_fixed_shapes = self._has_stages and activation_shape is not None
        self._shapes: Shapes | None = None

        settings: dict[str, object] = {"microbatches": microbatches, "schedule": schedule}
        with (
            index.peers("pp").agreeing("Pipeline()", settings),
            index.peers("tp_cp").agreeing("Pipeline()", dict(settings)),
        ):
            self._microbatches = whole_number("microbatches", microbatches)
            one_of("schedule", schedule, SCHEDULES)
            _check_chunks(index, self._microbatches)
            activation = None
            if self._has_stages and activation_shape is not None:
                dtype = activation_dtype or _compute_dtype(index)
                activation = torch.empty(tuple(activation_shape), dtype=dtype, device="meta")
                settings["activation_dtype"] = dtype
            elements = None if activation is None else activation.numel()
            settings["the elements of activation_shape"] = elements
        require_one_count_for_experts(index, self._microbatches, "Pipeline()")
        pipeline_counts(self._chunks[0])[self._microbatches] += 1
        self._device = index.device
        self._runner = ScheduleRunner(
            index, self._microbatches, activation, schedule == "zero_bubble"
        )
        self._sync = PipelineGradientSync(self._chunks, deferred=deferred)

    def step(
        self,
        inputs: Sequence[object],
        targets: Sequence[object],
        *,
        kwargs: Keywords | None = None,
        samples: Sequence[int] | None = None,
        step: int | None = None,
        first_sample: int | None = None,
    ) -> torch.Tensor:
        """Run the microbatches forward and backward.

        Every stage passes all lists, so that all refuse a wrong one together. A stage that does not
        read the inputs or the targets may pass meta tensors.

        Args:
            inputs: The first stage's argument for each microbatch.
            targets: What `loss_fn` gets for each microbatch.
            kwargs: For each microbatch, the keywords of every stage, such as `cu_seqlens`.
            samples: The number of samples in each microbatch. By default it is read from each
                input's first tensor, as [sequence, batch, ...], or for a model from `parallelize`
                as [batch, ...]. Used only with `step`.
            step: The optimiser step. With it, each microbatch runs inside `rng.batch`.
            first_sample: Where this rank's samples, which are consecutive, start in the global
                batch. If it is left out, each earlier replica is taken to have as many samples as
                this one. Used only with `step`.

        Returns:
            The loss, summed over the microbatches and over DP x CP: a float64 scalar, on all ranks.
        """

        def prepare() -> list[Microbatch]:
            microbatches = self._checked(self._microbatches, inputs, targets, kwargs)
            if step is None:
                return microbatches
            return with_positions(
                microbatches, step, first_sample, samples, self._replica, self._batch_dim
            )

        with (
            audited_call(self._chunks, self._context, _STEP, is_backward=True) as audit,
            self._collective_call(_STEP, prepare) as microbatches,
        ):
            self._audit_batch(microbatches[0])
            with self._sync.step(), self._weight_cache():
                losses = self._runner.train(microbatches, self._loss_fn)
            audit()
            total = self._total_loss(losses, microbatches)
        warn_of_averaging(self._chunks, with_ddp=True, stacklevel=2)
        return total

    def evaluate(
        self, inputs: Sequence[object], targets: Sequence[object], *, kwargs: Keywords | None = None
    ) -> torch.Tensor:
        """Run 1 to 65,535 microbatches forward in evaluation mode, however many a step has.

        It changes no gradient, and neither FSDP2's state nor FP8's. The ranks of a replica first
        compare their numbers of microbatches, for which the host waits.

        Args:
            inputs: As for `step`.
            targets: As for `step`.
            kwargs: As for `step`.

        Returns:
            The loss, as for `step`.
        """

        def prepare() -> list[Microbatch]:
            return self._checked(count_of(inputs, self._microbatches), inputs, targets, kwargs)

        with (
            self._collective_call("Pipeline.evaluate()", prepare) as microbatches,
            self._evaluating(),
        ):
            losses = self._runner.forward(microbatches, self._loss_fn)
            return self._total_loss(losses, microbatches)

    def predict(
        self, inputs: Sequence[object], *, kwargs: Keywords | None = None
    ) -> list[Any] | None:
        """Run microbatches forward as `evaluate` does, and return their outputs.

        Args:
            inputs: As for `step`.
            kwargs: As for `step`.

        Returns:
            On the last pipeline rank, one output for each microbatch. On the others, None.
        """

        def prepare() -> list[Microbatch]:
            count = count_of(inputs, self._microbatches)
            return microbatches_of(count, inputs, [None] * count, kwargs)

        with (
            self._collective_call("Pipeline.predict()", prepare) as microbatches,
            self._evaluating(),
        ):
            return self._runner.forward(microbatches, loss_fn=None) or None

    @contextmanager
    def _collective_call(
        self, name: str, prepare: Callable[[], list[Microbatch]]
    ) -> Iterator[list[Microbatch]]:
        """Surround a call that all ranks make, so an error reaches all. Yields `prepare()`."""
        with peers_of(self._context).step_call(name, agree_first=True):
            with self._failing_together(name, has_communicated=False):
                microbatches = prepare()
            if name != _STEP:
                self._compare_counts(name, len(microbatches))
            # Ranks may each call a different pipeline. On a GPU, checking would slow every step.
            elif self._device.type == "cpu" and len(pipeline_counts(self._chunks[0])) > 1:
                require_one_count_for_experts(ModelIndex(self._chunks), self._microbatches, name)
            with self._failing_together(name, has_communicated=True):
                yield microbatches

    def _failing_together(self, call: str, has_communicated: bool) -> AbstractContextManager[None]:
        # Ranks without a pipeline all run the same code, and may all catch the same error.
        context = self._context if self._has_stages else None
        return failing_together(context, call, has_communicated=has_communicated)

    def _compare_counts(self, call: str, count: int) -> None:
        """Refuse numbers of microbatches with which a rank would wait for ever."""
        if (context := self._context) is None:
            return
        with self._failing_together(call, has_communicated=True):
            require_one_count_in_replica(context, count)
            if not do_experts_span_replicas(context) or peers_of(context).all_equal(str(count)):
                return
        require_one_count_for_experts(ModelIndex(self._chunks), count, call)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for chunk in self._chunks for module in chunk.modules()}
        try:
            for chunk in self._chunks:
                chunk.eval()
            with torch.no_grad(), self._weight_cache():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _audit_batch(self, microbatch: Microbatch) -> None:
        """Let the audit check that the last stage's targets go with the first stage's inputs."""
        if self._context is None or not self._has_stages:
            return
        group = self._context.group("pp")
        if group.rank() in (0, group.size() - 1):
            for kind, value in (("inputs", microbatch.input), ("targets", microbatch.target)):
                if (first := next(tensors_in(value), None)) is not None:
                    shared_input(first, group, kind, _STEP)

    def _weight_cache(self) -> AbstractContextManager[None]:
        return fp8.cache_weights(self._chunks) if self._caches_weights else nullcontext()

    def _total_loss(
        self, losses: list[torch.Tensor], microbatches: list[Microbatch]
    ) -> torch.Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for loss, microbatch in zip(losses, microbatches, strict=False):  # none on earlier stages
            # With no labels, a converted model gives each CP rank the whole sequence's logits.
            if not self._repeats_logits or microbatch.kwargs.get("labels") is not None:
                total += loss.sum()
        for name in ("dp_cp", "pp"):
            if self._context is not None and self._context.size(name) > 1:
                all_reduce_(total, self._context.group(name))
        return total

    def _checked(
        self,
        count: int,
        inputs: Sequence[object],
        targets: Sequence[object],
        kwargs: Keywords | None,
    ) -> list[Microbatch]:
        microbatches = microbatches_of(count, inputs, targets, kwargs)
        if self._has_fixed_shapes:
            self._shapes = require_shapes(microbatches, self._shapes)
        return microbatches


def _check_chunks(index: ModelIndex, microbatches: int) -> None:
    expected = (index.context and index.context.layout.vpp) or 1
    if len(index.chunks) != expected:
        raise LayoutError(
            f"The layout has {expected} chunks on each rank, but got {len(index.chunks)}. Pass all "
            "of them."
        )
    for module in (one for chunk in index.chunks for one in chunk.modules()):
        if getattr(module, "need_backward_dw", bool)():  # Transformer Engine's own modules have it
            raise ArgumentError(
                f"A {type(module).__name__} has delay_wgrad_compute=True, but a pipeline can delay "
                "only this library's layers, and its weights would get no gradients. Turn it off."
            )
    check_microbatches(microbatches, index.coordinates.sizes["pp"], expected)


def _compute_dtype(index: ModelIndex) -> torch.dtype:
    if not index.entries:
        return torch.get_default_dtype()
    return param_dtype_of(index) or index.entries[0].tensor.dtype
