"""One chunk's forward and backward passes, in one run of a schedule."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from parallel_state import StateError, _torch_private

from .accumulation import Accumulation
from .microbatches import Microbatch
from .values import distinct_tensors, map_tensors, overlapped_another

LossFn = Callable[[Any, Any], torch.Tensor]
_Gradients = list[torch.Tensor | None]  # one for each tensor of a value


class Stage:
    """Runs a chunk forward.

    Args:
        loss_fn: On the last stage, it makes the result from the chunk's output and the target.
    """

    def __init__(self, chunk: nn.Module, loss_fn: LossFn | None) -> None:
        self._chunk = chunk
        self._loss_fn = loss_fn

    def forward(self, number: int, microbatch: Microbatch, x: Any, *, is_received: bool) -> Any:
        """The chunk's output, or on the last stage the loss."""
        with microbatch.scope(), _refusing_writes_to_overlaps(x):
            output = self._chunk(x, **microbatch.kwargs)
            return output if self._loss_fn is None else self._loss_fn(output, microbatch.target)


class TrainingStage(Stage):
    """Keeps each microbatch's graph from its forward pass until its backward pass."""

    def __init__(
        self, chunk: nn.Module, loss_fn: LossFn | None, accumulation: Accumulation
    ) -> None:
        super().__init__(chunk, loss_fn)
        self._accumulation = accumulation
        self._graphs: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}

    def forward(self, number: int, microbatch: Microbatch, x: Any, *, is_received: bool) -> Any:
        inputs: list[torch.Tensor] = []
        hook: AbstractContextManager[Any] = nullcontext()
        if is_received:
            inputs = distinct_tensors(x)
            x = _writable(x)
            if units := _torch_private.fsdp_units([_torch_private.unwrapped(self._chunk)]):
                # FSDP2's own hook, which runs first, makes the inputs read-only again.
                hook = units[0].register_forward_pre_hook(_make_arguments_writable)
        forward_pass = self._accumulation.forward_pass(number, is_sent=self._loss_fn is None)
        with hook, forward_pass, _refusing_writes_to_overlaps(inputs):
            result = super().forward(number, microbatch, x, is_received=is_received)
        # As new tensors, since a later pass may refill the result, and give it another graph.
        self._graphs[number] = inputs, list(map(_alias, distinct_tensors(result)))
        return result

    def backward(self, number: int, grads: _Gradients | None) -> _Gradients:
        """From the gradients of the result, or None for a loss, those of what was received."""
        inputs, outputs = self._graphs.pop(number)
        pairs = [(outputs[0], None)] if grads is None else _with_gradients(outputs, grads)
        roots = [output for output, _ in pairs]
        with self._accumulation.backward_pass(number, roots):
            if pairs:
                torch.autograd.backward(roots, [grad for _, grad in pairs])
        return [tensor.grad for tensor in inputs]


class _Writable(torch.autograd.Function):
    """An identity whose result is neither a leaf nor a view, so it may be changed in place.

    A `clone` would hold each received activation twice. This shares the memory, which is safe
    because nothing reads the received tensor again, only its gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        return grad


def _writable(received: Any) -> Any:
    """In one process these are another module's results, which a chunk may change in place."""
    aliases: dict[Any, torch.Tensor] = {}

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
def _refusing_writes_to_overlaps(received: Any) -> Iterator[None]:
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
def _make_arguments_writable(_chunk: nn.Module, args: tuple[Any, ...]) -> Any:
    return _writable(args)


def _with_gradients(outputs: list[torch.Tensor], grads: _Gradients) -> list[Any]:
    """An output that the next stage did not use has none, as in one process."""
    pairs = zip(outputs, grads, strict=True)
    return [(output, grad) for output, grad in pairs if output.requires_grad and grad is not None]
