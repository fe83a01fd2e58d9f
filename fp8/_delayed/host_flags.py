"""Reading booleans that are on the device, without making the host wait for the device."""

from collections.abc import Sequence

import torch

from parallel_state._torch_private import are_plain_tensors, is_capturing


class HostFlags:
    """The host's copy of flags that start false and may turn true.

    Attributes:
        version: The state that `values` are of. On a GPU that is a step or two behind.
    """

    def __init__(self, count: int) -> None:
        self.values = [False] * count
        self.version: object = None
        self._pending: tuple[torch.Tensor, torch.cuda.Event, object] | None = None

    def needs_copy(self, version: object) -> bool:
        """Read a copy that has arrived, and say whether to start another to learn of `version`."""
        if self._pending is not None:
            copy, arrival, of_copy = self._pending
            if is_capturing() or not arrival.query():
                return False
            self.values, self.version, self._pending = copy.tolist(), of_copy, None
        return self.version != version and not all(self.values)

    @staticmethod
    def copy(targets: Sequence[tuple["HostFlags", object]], flags: torch.Tensor) -> None:
        """Start one copy of `flags`, which has a row for each of the targets and its version."""
        if flags.is_meta or not are_plain_tensors(flags):
            # No values to read. On meta assume true, so that a step is counted like any later one.
            for target, _ in targets:
                target.values = [flags.is_meta] * flags.shape[1]
        elif flags.is_cpu:
            for (target, version), row in zip(targets, flags.tolist(), strict=True):
                target.values, target.version = row, version
        elif flags.is_cuda and not is_capturing(flags.device):
            copies = flags.to("cpu", non_blocking=True)
            arrival = torch.cuda.current_stream(flags.device).record_event()
            for (target, version), copy in zip(targets, copies, strict=True):
                target._pending = copy, arrival, version
