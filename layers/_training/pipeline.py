"""Training steps over microbatches and pipeline stages, on torch's schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fp8
from parallel_state import _torch_private, rng
from parallel_state._collectives import collective_device
from parallel_state._errors import ArgumentError, LayoutError, ParallelStateError
from parallel_state._text import whole_number

from .gradient_sync import StepSync
from .inventory import Inventory, Model

_Batches = Sequence[torch.Tensor]


class Pipeline:
    """Runs a rank's chunks through 1F1B, or interleaved 1F1B under `vpp`.

    With `pp=1` it accumulates gradients. Gradients are summed over the microbatches, and complete
    when `step` returns. Every rank makes one.

    Args:
        model: This rank's chunk, or its `vpp` chunks in order, each after `data_parallel`. Chunk
            `v` of pipeline rank `r` is stage `v * pp + r`. A chunk takes one tensor and returns
            one.
        loss_fn: From the last stage's output and a microbatch's target to its term of the loss.
        activation_shape: Of the tensor that this rank's stages send and receive for one microbatch.
        activation_dtype: By default that of the parameters.
        deferred: As for `GradientSync`.
        cache_weights: Cast each weight to FP8 once a step, and not once a microbatch. It costs up
            to two bytes for each element. See `fp8.cache_weights`.
    """

    def __init__(
        self,
        model: Model,
        loss_fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        *,
        microbatches: int,
        activation_shape: Sequence[int] | None = None,
        activation_dtype: torch.dtype | None = None,
        deferred: bool = False,
        cache_weights: bool = False,
    ) -> None:
        inventory = Inventory(model)
        self._chunks, self._context, self._loss_fn = inventory.chunks, inventory.context, loss_fn
        self._ranks, self._rank = inventory.placement.sizes["pp"], inventory.placement.ranks["pp"]
        self._microbatches = whole_number("microbatches", microbatches)
        self._caches_weights = cache_weights
        expected = (self._context and self._context.layout.vpp) or 1
        if len(self._chunks) != expected:
            raise LayoutError(
                f"The layout has {expected} chunks on each rank, but got {len(self._chunks)}. Pass "
                "all of them."
            )
        check_microbatches(microbatches, self._ranks, expected)
        group = inventory.placement.group("pp")
        # For a stage without parameters.
        device = None if group is None else collective_device(group)
        like = inventory.entries[0].tensor if inventory.entries else torch.empty(0, device=device)
        self._device, self._shapes = like.device, None
        self._schedule: Any = None
        if self._ranks > 1:
            if activation_shape is None:
                raise ArgumentError(
                    f"pp={self._ranks} needs activation_shape, the shape of what one stage sends "
                    "the next."
                )
            self._activation = torch.empty(
                tuple(activation_shape), dtype=activation_dtype or like.dtype, device="meta"
            )
            self._schedule = self._build_schedule(group)
        self._sync = StepSync(self._chunks, deferred=deferred)

    def step(
        self, inputs: _Batches, targets: _Batches, *, step: int | None = None, first_sample: int = 0
    ) -> torch.Tensor:
        """Run the microbatches forward and backward, and return the loss of the global batch.

        Every stage passes both lists, so that all refuse a wrong shape together. A stage that does
        not read them may pass meta tensors.

        Args:
            inputs: The first stage's input for each microbatch, as [sequence, batch, ...].
            step: With it, each microbatch runs inside `rng.batch`.
            first_sample: Where this rank's samples, which are consecutive, start in the global
                batch.
        """
        self._check_batches(inputs, targets)
        with self._sync.step(), self._watching(inputs, step, first_sample), self._weight_cache():
            losses = self._run(inputs, targets, train=True)
        return self._total(losses)

    @torch.no_grad()
    def evaluate(self, inputs: _Batches, targets: _Batches) -> torch.Tensor:
        """The loss that `step` would give, in evaluation mode and with no backward pass."""
        self._check_batches(inputs, targets)
        modes = [(module, module.training) for chunk in self._chunks for module in chunk.modules()]
        try:
            for chunk in self._chunks:
                chunk.eval()
            with self._watching(inputs, None, 0), self._weight_cache():
                return self._total(self._run(inputs, targets, train=False))
        finally:
            for module, training in modes:
                module.training = training

    def _weight_cache(self) -> AbstractContextManager[None]:
        return fp8.cache_weights(self._chunks) if self._caches_weights else nullcontext()

    def _build_schedule(self, group: dist.ProcessGroup | None) -> Any:
        from torch.distributed import pipelining  # slow to import

        total = self._ranks * len(self._chunks)
        # With shapes given, torch skips a probing pass that would feed garbage to amax histories.
        # The first stage's input and the last one's output are never sent, so any shape serves for
        # them.
        example = self._activation.clone().requires_grad_()
        stages: list[Any] = [
            pipelining.PipelineStage(
                chunk,
                index * self._ranks + self._rank,
                total,
                self._device,
                example,
                example,
                group=group,
            )
            for index, chunk in enumerate(self._chunks)
        ]
        for stage in stages:
            _torch_private.skip_shape_checks(stage)  # `_check_activation` checks what is sent
        if len(stages) == 1:
            return pipelining.Schedule1F1B(
                stages[0], self._microbatches, self._loss_of, scale_grads=False
            )
        return pipelining.ScheduleInterleaved1F1B(
            stages, self._microbatches, self._loss_of, scale_grads=False
        )

    def _run(self, inputs: _Batches, targets: _Batches, train: bool) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        if self._schedule is None:
            (chunk,) = self._chunks
            for index, (x, target) in enumerate(zip(inputs, targets, strict=True)):
                waits = isinstance(chunk, DistributedDataParallel) and index < len(inputs) - 1
                with chunk.no_sync() if waits else nullcontext():  # type: ignore[operator]
                    losses.append(self._loss_fn(chunk(x), target))
                    if train:
                        losses[-1].backward()
            return losses
        # Torch cuts the first dimension into microbatches.
        args = (torch.cat(list(inputs)),) if self._rank == 0 else ()
        stacked = torch.stack(list(targets)) if self._rank == self._ranks - 1 else None
        try:
            (self._schedule.step if train else self._schedule.eval)(
                *args, target=stacked, losses=losses, return_outputs=False
            )
        except RuntimeError as error:
            # Torch buries it under a dump of the arguments.
            if isinstance(error.__cause__, ParallelStateError):
                raise error.__cause__ from None
            raise
        return losses

    def _loss_of(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self._loss_fn(output, target.squeeze(0))

    def _total(self, losses: list[torch.Tensor]) -> torch.Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for loss in losses:
            total += loss.detach().sum()
        for name in ("dp_cp", "pp"):
            if self._context is not None and len(self._context._members[name]) > 1:
                dist.all_reduce(total, group=self._context.group(name))
        return total

    def _check_batches(self, inputs: _Batches, targets: _Batches) -> None:
        if not len(inputs) == len(targets) == self._microbatches:
            raise ArgumentError(
                f"The pipeline has {self._microbatches} microbatches, but got {len(inputs)} inputs "
                f"and {len(targets)} targets. Pass one of each for every microbatch."
            )
        if self._schedule is None:
            return
        shapes = [
            (tuple(x.shape), tuple(target.shape)) for x, target in zip(inputs, targets, strict=True)
        ]
        expected = self._shapes or shapes[0]
        for index, found in enumerate(shapes):
            if found != expected:
                raise ArgumentError(
                    f"Microbatch {index} has input and target shapes {found}, but the stages' "
                    f"buffers are for {expected}. Pad it to those, or make a new Pipeline for the "
                    "new shape."
                )
        self._shapes = expected  # type: ignore[assignment]

    @contextmanager
    def _watching(self, inputs: _Batches, step: int | None, first_sample: int) -> Iterator[None]:
        """Put each chunk's forward passes into `rng.batch`, and check their output."""
        starts = [first_sample]
        for x in inputs if step is not None else ():
            starts.append(starts[-1] + x.shape[1])
        running = ExitStack()

        def before(calls: Iterator[int], chunk: nn.Module, args: Any) -> None:
            if step is not None:
                running.enter_context(rng.batch(step, starts[next(calls)]))

        def after(stage: int, chunk: nn.Module, args: Any, output: Any) -> torch.Tensor | None:
            running.close()
            if stage == self._ranks * len(self._chunks) - 1:
                return None
            self._check_activation(stage, output)
            return output.contiguous()  # a send takes the memory as it lies

        with running, ExitStack() as hooks:
            for index, chunk in enumerate(self._chunks):
                hooks.enter_context(chunk.register_forward_pre_hook(partial(before, count())))
                hooks.enter_context(
                    chunk.register_forward_hook(partial(after, index * self._ranks + self._rank))
                )
            yield

    def _check_activation(self, stage: int, output: Any) -> None:
        expected = tuple(self._activation.shape), self._activation.dtype
        found = (
            (tuple(output.shape), output.dtype)
            if isinstance(output, torch.Tensor)
            else type(output).__name__
        )
        if found != expected:
            raise ArgumentError(
                f"Stage {stage} returned {found}, but the next one receives {expected}. "
                "Set activation_shape and activation_dtype to what the stages return."
            )


def check_microbatches(microbatches: int, ranks: int, chunks: int) -> None:
    """Refuse a count that torch's schedule cannot run."""
    if microbatches < ranks or (chunks > 1 and microbatches % ranks):
        rule = f"a multiple of {ranks}" if chunks > 1 else f"at least {ranks}"
        raise LayoutError(
            f"{microbatches} microbatches cannot keep pp={ranks} busy: its schedule needs {rule}. "
            "Use smaller microbatches, or a larger batch."
        )
