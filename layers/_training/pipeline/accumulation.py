"""Gradient accumulation: how a chunk's gradients add up over the microbatches of a step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from parallel_state import _torch_private
from parallel_state._sharding import is_dtensor

from ..data_parallel import Reductions, wrappers_in

_HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass
class Accumulation:
    """One chunk's accumulation: DDP and FSDP2 reduce once, and 16-bit gradients add up in fp32.

    A backward pass that reduces ends by waiting for the reduction. On a later stage that would
    delay the input's gradient, and the stages would reduce one after another. So only the first
    stage reduces during its last backward pass, and the others do in `finish`.

    Attributes:
        frees_units: Let FSDP2 reduce in every backward pass, which frees its gradients too.
    """

    chunk: nn.Module
    microbatches: int
    is_first_stage: bool
    has_other_stages: bool
    frees_units: bool

    def __post_init__(self) -> None:
        self._has_reduced = False
        self._ddp = wrappers_in(self.chunk)
        self._units = _torch_private.fsdp_units(self.chunk.modules())
        self._held_units = [] if self.frees_units else self._units

        self._half_parameters: list[torch.Tensor] = []
        self._sums: dict[torch.Tensor, torch.Tensor] = {}
        if self.microbatches > 2 and not self._units:  # two terms are rounded once either way
            self._half_parameters = [p for p in self.chunk.parameters() if _needs_fp32_sum(p)]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surround all passes of a step, and restore FSDP2's settings afterwards."""
        self._set_units_reducing(False)
        try:
            yield
        except BaseException:
            for unit in self._units:
                _torch_private.abandon_passes(unit)
            raise
        finally:
            self._set_units_reducing(True)
            self._return_sums()

    @contextmanager
    def forward_pass(self, microbatch: int, *, is_sent: bool) -> Iterator[None]:
        """Surround a forward pass, with `no_sync` unless DDP is to reduce in the next backward."""
        with ExitStack() as stack:
            for wrapper in self._ddp:
                if microbatch < self.microbatches - 1 or self.has_other_stages:
                    stack.enter_context(wrapper.no_sync())
                if is_sent:  # DDP's copies would hide that two results are one tensor
                    stack.enter_context(_torch_private.sharing_outputs(wrapper))
            yield

    @contextmanager
    def backward_pass(self, microbatch: int, outputs: list[torch.Tensor]) -> Iterator[None]:
        """Surround the backward pass from `outputs`, which are empty if no pass will run."""
        ends_step = microbatch == self.microbatches - 1 and bool(outputs)
        if ends_step and self.is_first_stage:
            self._prepare_to_reduce()
            if self.has_other_stages:  # the forward pass ran under `no_sync`
                for wrapper in self._ddp:
                    _torch_private.reduce_in_next_backward(wrapper, outputs)
                    if (reductions := Reductions.of(wrapper)) is not None:
                        reductions.is_prepared = True
        yield
        if not ends_step:
            self.add_to_sums()

    def finish(self) -> None:
        """Reduce, unless the last backward pass has. Call it after that pass's result is sent."""
        if self._has_reduced:
            return
        self._prepare_to_reduce()
        for wrapper in self._ddp:
            if (reductions := Reductions.of(wrapper)) is not None:
                reductions.reduce(wrapper)
            else:
                _torch_private.reduce_now(wrapper)
        for unit in self._units:
            _torch_private.end_backward_pass(unit)

    def _prepare_to_reduce(self) -> None:
        self._has_reduced = True
        self._set_units_reducing(True)
        if self._ddp:  # DDP reduces what is in `.grad`
            self._return_sums()

    def _set_units_reducing(self, reduces: bool) -> None:
        for unit in self._held_units:
            unit.set_is_last_backward(reduces)
            unit.set_requires_gradient_sync(reduces, recurse=False)
            unit.set_reshard_after_backward(reduces, recurse=False)

    @torch.no_grad()
    def add_to_sums(self) -> None:
        """Move the 16-bit gradients that a pass has left into the fp32 sums."""
        for parameter in self._half_parameters:
            grad = parameter.grad
            if grad is None or grad.is_sparse or grad.dtype not in _HALF_DTYPES:
                continue
            if parameter in self._sums:
                self._sums[parameter].add_(grad)
            else:
                self._sums[parameter] = grad.float()
            parameter.grad = None

    @torch.no_grad()
    def _return_sums(self) -> None:
        """Put the fp32 sums in `.grad`, in the parameter's dtype, as optimisers and DDP need."""
        while self._sums:
            parameter, total = self._sums.popitem()
            if parameter.grad is not None:
                total += parameter.grad
            parameter.grad = total.to(parameter.dtype)


def _needs_fp32_sum(parameter: torch.Tensor) -> bool:
    if is_dtensor(parameter) or hasattr(parameter, "main_grad"):
        return False
    return parameter.requires_grad and parameter.dtype in _HALF_DTYPES
