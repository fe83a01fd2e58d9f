"""Reading booleans that are on the device, without making the host wait for the device."""

from collections.abc import Callable

import torch

from parallel_state import _torch_private
from parallel_state._torch_private import is_capturing


class HostFlags:
    """The host's copy of flags that start false and may turn true.

    Attributes:
        version: The state that `values` are of. On a GPU that is a step or two behind.
    """

    def __init__(self, count: int) -> None:
        self.values = [False] * count
        self.version: object = None
        self._pending: tuple[torch.Tensor, torch.cuda.Event, object] | None = None

    def refresh(self, compute: Callable[[], torch.Tensor], version: object) -> None:
        """Read the previous copy if it has arrived. If that is not of `version`, start another."""
        if self._pending is not None:
            copy, arrival, of_copy = self._pending
            if is_capturing() or not arrival.query():
                return
            self.values, self.version, self._pending = copy.tolist(), of_copy, None
            if of_copy == version:
                return
        flags = compute()
        if flags.is_meta or not _torch_private.are_plain_tensors(flags):
            # No values to read. On meta assume true, so that a step is counted like any later one.
            self.values, self.version = [flags.is_meta] * len(flags), None
        elif flags.is_cpu:
            self.values, self.version = flags.tolist(), version
        elif flags.is_cuda and not is_capturing(flags.device):
            copy = flags.to("cpu", non_blocking=True)
            self._pending = copy, torch.cuda.current_stream(flags.device).record_event(), version
