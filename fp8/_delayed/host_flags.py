"""Reading booleans that are on the device, without waiting for it."""

import torch

from parallel_state import _torch_private

from .._casts import is_capturing


class HostFlags:
    """The host's copy of flags that start false and may turn true.

    On a GPU the copy is a step or two behind, so false means only "not known to be true".
    """

    def __init__(self, count: int) -> None:
        self.values = [False] * count
        self._under_way: tuple[torch.Tensor, torch.cuda.Event] | None = None

    def refresh(self, flags: torch.Tensor) -> None:
        """Take the last copy if it has arrived, and start one of `flags`."""
        if flags.is_meta or not _torch_private.are_plain_tensors(flags):
            # There are no values. Whoever counts operations wants those of an ordinary step.
            self.values = [flags.is_meta] * len(flags)
        elif flags.is_cpu:
            self.values = flags.tolist()
        elif flags.is_cuda and not is_capturing(flags.device):
            if self._under_way is not None:
                copy, arrival = self._under_way
                if not arrival.query():
                    return
                self.values = copy.tolist()
            copy = flags.to("cpu", non_blocking=True)
            self._under_way = copy, torch.cuda.current_stream(flags.device).record_event()
