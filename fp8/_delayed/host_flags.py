"""Reading booleans that are on the device, without making the host wait for the device."""

import torch

from parallel_state import _torch_private
from parallel_state._torch_private import is_capturing


class HostFlags:
    """The host's copy of flags that start false and may turn true.

    On a GPU the copy is a step or two behind, so false means only "not known to be true".
    """

    def __init__(self, count: int) -> None:
        self.values = [False] * count
        self._pending: tuple[torch.Tensor, torch.cuda.Event] | None = None

    def refresh(self, flags: torch.Tensor) -> None:
        """Read the previous copy to the host if it has arrived, and start to copy `flags`."""
        if flags.is_meta or not _torch_private.are_plain_tensors(flags):
            # No values to read. On meta assume true, so that a step is counted like any later one.
            self.values = [flags.is_meta] * len(flags)
        elif flags.is_cpu:
            self.values = flags.tolist()
        elif flags.is_cuda and not is_capturing(flags.device):
            if self._pending is not None:
                copy, arrival = self._pending
                if not arrival.query():
                    return
                self.values = copy.tolist()
            copy = flags.to("cpu", non_blocking=True)
            self._pending = copy, torch.cuda.current_stream(flags.device).record_event()
