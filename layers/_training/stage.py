"""A pipeline stage that knows which microbatch it runs. Importing torch's pipelining is slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage

from parallel_state import ArgumentError, _torch_private


class Stage(PipelineStage):
    """Runs each forward pass inside its microbatch's scope, and checks what it is about to send.

    Args:
        activation: A meta tensor like those that pass between stages.
        scope_of: Takes the number of a microbatch.
    """

    def __init__(
        self,
        chunk: nn.Module,
        number: int,
        count: int,
        device: torch.device,
        activation: torch.Tensor,
        group: dist.ProcessGroup | None,
        scope_of: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        # With shapes given, torch skips a probing pass that would feed garbage to amax histories.
        # The first stage's input and the last one's output are never sent, so any shape serves.
        example = activation.clone().requires_grad_()
        super().__init__(
            chunk, number, count, device, input_args=example, output_args=example, group=group
        )
        _torch_private.skip_shape_checks(self)
        self._activation = tuple(activation.shape), activation.dtype
        self._scope_of = scope_of

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._scope_of(fwd_chunk_id):
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_maybe_with_nosync(*args, **kwargs)
        if self.is_last:
            return output
        found: object = type(output).__name__
        if isinstance(output, torch.Tensor):
            found = tuple(output.shape), output.dtype
        if found != self._activation:
            raise ArgumentError(
                f"Stage {self.stage_index} returned {found}, but the next one receives "
                f"{self._activation}. Set activation_shape and activation_dtype to what the stages "
                "return."
            )
        return output.contiguous()  # a send takes the memory as it lies
