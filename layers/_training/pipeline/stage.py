"""A pipeline stage: one chunk's forward and backward passes, in one run of a schedule."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallel_state import StateError, _torch_private

from ..._modules import Layer
from ..._ops import DelayedWgrad, WgradQueue, compute_wgrads
from .accumulation import Accumulation
from .messages import overlapped_another
from .microbatches import Microbatch
from .values import distinct_tensors, map_tensors

LossFn = Callable[[Any, Any], torch.Tensor]
_Gradients = list[torch.Tensor | None]  # one for each tensor of a value


@dataclass
class Stage:
    """A stage that runs only forward passes, for evaluation and prediction.

    Attributes:
        loss_fn: On the last stage, makes the loss from the chunk's output and the target.
    """

    chunk: nn.Module
    loss_fn: LossFn | None

    def forward(self, number: int, microbatch: Microbatch, x: object) -> object:
        """Run the chunk on `x`. Returns its output, or on the last stage the loss."""
        with microbatch.scope(), _refusing_writes_to_overlaps(x):
            output = self.chunk(x, **microbatch.kwargs)
            return output if self.loss_fn is None else self.loss_fn(output, microbatch.target)


@dataclass
class TrainingStage(Stage):
    """A stage that keeps each microbatch's graph from its forward pass until its backward pass.

    Attributes:
        wgrad_queue: Where the chunk's layers leave their weight gradients, if they do.
    """

    accumulation: Accumulation
    wgrad_queue: WgradQueue | None
    _wgrads: dict[int, list[DelayedWgrad]] = field(default_factory=dict)
    _graphs: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        layers = (one for one in self.chunk.modules() if isinstance(one, Layer))
        self._own_queues = {
            one: one._wgrad_queue for one in layers if one._wgrad_queue is not self.wgrad_queue
        }

    def forward(self, number: int, microbatch: Microbatch, x: object) -> object:
        inputs: list[torch.Tensor] = []
        hook: AbstractContextManager[object] = nullcontext()
        if not self.accumulation.is_first_stage:
            inputs = distinct_tensors(x)
            x = _writable(x)
            if units := _torch_private.fsdp_units([_torch_private.unwrapped(self.chunk)]):
                # FSDP2's own hook, which runs first, makes the inputs read-only again.
                hook = units[0].register_forward_pre_hook(_make_arguments_writable)
        forward_pass = self.accumulation.forward_pass(number, is_sent=self.loss_fn is None)
        with hook, forward_pass, self._queueing_wgrads(), _refusing_writes_to_overlaps(inputs):
            result = super().forward(number, microbatch, x)
        # Aliases are kept, since a later pass may refill the result, and give it another graph.
        self._graphs[number] = inputs, list(map(_alias, distinct_tensors(result)))
        return result

    def backward(self, number: int, grads: _Gradients | None) -> _Gradients:
        """Run a backward pass from `grads`, or None for a loss. Returns the inputs' gradients."""
        inputs, outputs = self._graphs.pop(number)
        pairs = [(outputs[0], None)] if grads is None else _with_gradients(outputs, grads)
        roots = [output for output, _ in pairs]
        with self.accumulation.backward_pass(number, roots), self._queueing_wgrads():
            if pairs:
                torch.autograd.backward(roots, [grad for _, grad in pairs])
        if self.wgrad_queue is not None:
            self._wgrads[number] = self.wgrad_queue.take()
        return [tensor.grad for tensor in inputs]

    def compute_weight_gradients(self, number: int) -> None:
        """Run the products that a microbatch's backward pass has left."""
        if delayed := self._wgrads.pop(number, None):
            compute_wgrads(delayed)
            self.accumulation.add_to_sums()

    @contextmanager
    def _queueing_wgrads(self) -> Iterator[None]:
        """Give the layers this stage's queue for one pass, as another stage may share one."""
        try:
            for layer in self._own_queues:
                vars(layer)["_wgrad_queue"] = self.wgrad_queue  # a module's `setattr` is slow
            yield
        finally:
            for layer, own in self._own_queues.items():
                vars(layer)["_wgrad_queue"] = own


class _Writable(torch.autograd.Function):
    """An identity whose result is neither a leaf nor a view, so it may be changed in place.

    A `clone` would hold each received activation twice. This shares the memory, which is safe
    because nothing reads the received tensor again, only its gradient.
    """

    @staticmethod
    def forward(ctx: _torch_private.AutogradContext, x: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(
        ctx: _torch_private.AutogradContext, grad: torch.Tensor | None
    ) -> torch.Tensor | None:
        return grad


def _writable(received: object) -> object:
    """Alias the received tensors, so that a chunk may change them in place, as in one process."""
    aliases: dict[object, torch.Tensor] = {}

    def writable(x: torch.Tensor) -> torch.Tensor:
        if not x.requires_grad:
            return x
        # Of a tensor that occurs twice, FSDP2's hook has made two views.
        base = _torch_private.base_of(x)
        key = id(x if base is None else base), x.storage_offset(), x.shape, x.stride()
        return aliases.setdefault(key, _alias(x))

    return map_tensors(writable, received)


def _alias(x: torch.Tensor) -> torch.Tensor:
    return _Writable.apply(x) if x.requires_grad else x


@contextmanager
def _refusing_writes_to_overlaps(received: object) -> Iterator[None]:
    tensors = filter(overlapped_another, distinct_tensors(received))
    versions = {tensor: _torch_private.writes_to(tensor) for tensor in tensors}
    yield
    for tensor, version in versions.items():
        if _torch_private.writes_to(tensor) != version:
            raise StateError(
                f"This stage changed its input of shape {tuple(tensor.shape)} in place. On the "
                "stage before, that shared memory with another result, which in one process would "
                "change too, but each arrives as a copy. Send one, and take the other from it here."
            )


@_torch_private.never_compiled
def _make_arguments_writable(_chunk: nn.Module, args: tuple[object, ...]) -> object:
    return _writable(args)


def _with_gradients(outputs: list[torch.Tensor], grads: _Gradients) -> list[Any]:
    """Pair outputs with their gradients. One that the next stage did not use is left out."""
    pairs = zip(outputs, grads, strict=True)
    return [(output, grad) for output, grad in pairs if output.requires_grad and grad is not None]
