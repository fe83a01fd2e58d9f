"""What a meter sees of a model's passes: the sequences' length, and the waits of DDP and FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from parallel_state import _torch_private
from parallel_state._waits import waiting

from ..._index import ModelIndex
from ..._modules import DotProductAttention


class PassObserver:
    """Hooks a model during each step.

    Attributes:
        passes: The forward passes that it has seen.
        tokens: The number of tokens in the first stage's inputs.
        pairs: The pairs of a query and a key: each of those tokens times its sequence's length.
    """

    def __init__(self, index: ModelIndex) -> None:
        self._chunks = index.chunks
        self._is_first_stage = index.coordinates.ranks["pp"] == 0
        modules = [module for chunk in self._chunks for module in chunk.modules()]
        self._units = _torch_private.fsdp_units(modules)
        self._wrappers = [one for one in modules if isinstance(one, DistributedDataParallel)]
        # A model of our layers gets its share of a sequence, and a converted one gets all of it.
        own = next((one for one in modules if type(one) is DotProductAttention), None)
        self._sequence_dim = 0 if own and own.qkv_format != "bshd" else 1
        self._splits = index.coordinates.sizes["cp"] if own else 1
        self._wait = ExitStack()  # it begins in one hook, and ends in another
        self.reset()

    def reset(self) -> None:
        self.passes = self.tokens = 0
        self.pairs = 0.0

    @contextmanager
    def hooked(self) -> Iterator[None]:
        surround = partial(waiting, "FSDP2")
        with (
            _torch_private.surrounding_waits(self._units, surround),
            self._wait,
            ExitStack() as hooks,
        ):
            for chunk in self._chunks:
                hook = _EagerHook(self._after_forward)
                hooks.enter_context(chunk.register_forward_hook(hook, with_kwargs=True))
            for wrapper in self._wrappers:  # torch's broadcasts the buffers before each pass
                begin, end = _EagerHook(self._before_ddp), _EagerHook(self._end_wait)
                hooks.enter_context(wrapper.register_forward_pre_hook(begin))
                hooks.enter_context(wrapper.module.register_forward_pre_hook(end, prepend=True))
            yield

    def _before_ddp(self, *_arguments: object) -> None:
        self._wait.enter_context(waiting("DDP"))

    def _end_wait(self, *_arguments: object) -> None:
        self._wait.close()

    def _after_forward(
        self, chunk: nn.Module, args: object, kwargs: dict[str, Any], output: object
    ) -> None:
        self.passes += 1
        inputs = _torch_private.tensors_within((args, kwargs))
        if self._is_first_stage and chunk is self._chunks[0] and inputs and inputs[0].dim():
            self._note_sequences(inputs[0].shape[:2], kwargs)
        for tensor in _torch_private.tensors_within(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._at_output)

    def _note_sequences(self, shape: torch.Size, kwargs: dict[str, Any]) -> None:
        """Packed documents are taken to be equally long, since their boundaries may be on a GPU."""
        length: float = shape[min(self._sequence_dim, len(shape) - 1)] * self._splits
        for name in ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens_q"):
            if kwargs.get(name) is not None:
                length = shape.numel() * self._splits / max(1, len(kwargs[name]) - 1)
        self.tokens += shape.numel()
        self.pairs += shape.numel() * length

    def _at_output(self, _grad: torch.Tensor) -> None:
        _torch_private.after_backward_pass(self._at_end_of_pass)

    def _at_end_of_pass(self) -> None:
        """Count the pass's other callbacks as a wait: DDP and FSDP2 wait in theirs."""
        self._wait.enter_context(waiting("end of the backward pass"))
        _torch_private.after_backward_pass(self._end_wait)  # queued now, it comes last


class _EagerHook:
    """A module's hook that does nothing in compiled code, nor in a copy of the module."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: object) -> None:
        if not torch.compiler.is_compiling() and self._function is not None:
            self._function(*arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _EagerHook, ()
