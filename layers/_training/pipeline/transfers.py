"""Point-to-point transfers: sending the results of passes between the ranks of a pipeline."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from parallel_state import ArgumentError
from parallel_state._peers import collective_device
from parallel_state._waits import waiting

from .messages import HEADER_BYTES, message_bytes, pack, read_header, unpack
from .schedule import Pass, Tick

_Buffers = dict[Pass, torch.Tensor]  # by the pass whose result they hold
_Link = tuple[int, bool]  # the sender's rank, and whether it sends forward


class Transfers(ABC):
    """This rank's sends and receives in one run of a schedule.

    The transfers of one tick are in flight while the next tick computes.

    Args:
        group: The pipeline group, or None with one stage, where nothing is sent.
        device: Where the stages compute.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group = group
        self._ranks = 1 if group is None else group.size()
        self._device = device
        self._group_device = device if group is None else collective_device(group)
        self._operations: list[dist.P2POp] = []  # they keep the tensors that are in flight alive
        self._works: list[dist.Work] = []
        self._arriving: set[Pass] = set()
        self._received: dict[Pass, list[torch.Tensor]] = defaultdict(list)

    def exchange(self, results: dict[Pass, object], tick: Tick) -> None:
        """End a tick: start to send this rank's `results`, and to receive the tick's arrivals."""
        if results or tick.arrivals:
            self.finish()
            sends = {one: self._send_buffer(one, value) for one, value in results.items()}
            self._start(sends, {one: self._receive_buffer(one) for one in tick.arrivals})

    def complete(self, due: list[Pass]) -> None:  # noqa: B027, since only some have anything to do
        """Start the transfers of any parts still missing from the results that are `due` next."""

    @abstractmethod
    def take(self, source: Pass) -> Any:
        """Wait for the result of another rank's pass, and return it."""

    def finish(self) -> None:
        """Wait for all that is in flight. On NCCL, the stream waits and the host does not."""
        if self._works:
            with waiting("send and recv", self._group):
                while self._works:  # each only once: on Gloo, a second wait awaits another transfer
                    self._works.pop().wait()
        self._operations.clear()
        self._arriving.clear()

    @abstractmethod
    def _send_buffer(self, one: Pass, value: object) -> torch.Tensor:
        """A contiguous tensor on the group's device, for the `value` that a pass returned."""

    @abstractmethod
    def _receive_buffer(self, one: Pass) -> torch.Tensor:
        """An empty tensor for a pass's result, of the size of its sender's `_send_buffer`."""

    def _start(self, sends: _Buffers, receives: _Buffers) -> None:
        """Start the transfers in one batch, so that on NCCL no send holds up a receive."""
        operations = [self._operation(dist.isend, x, one.next_stage) for one, x in sends.items()]
        for one, buffer in receives.items():
            operations.append(self._operation(dist.irecv, buffer, one.stage))
            self._received[one].append(buffer)
            self._arriving.add(one)
        if operations := [operation for operation in operations if operation.tensor.numel()]:
            self._operations += operations
            self._works += dist.batch_isend_irecv(operations)

    def _wait_for(self, source: Pass) -> None:
        if source in self._arriving:
            self.finish()

    def _operation(
        self, function: Callable[..., dist.Work | None], tensor: torch.Tensor, stage: int
    ) -> dist.P2POp:
        flat = tensor.as_strided((tensor.numel(),), (1,))  # a lone element may have any stride
        raw = flat.view(torch.uint8)  # NCCL knows only some dtypes
        return dist.P2POp(function, raw, group=self._group, group_peer=stage % self._ranks)


class FixedShapeTransfers(Transfers):
    """Transfers with no header: every result is one tensor like the meta tensor `activation`."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, activation: torch.Tensor
    ) -> None:
        super().__init__(group, device)
        self._activation = activation

    def take(self, source: Pass) -> object:
        self._wait_for(source)
        (buffer,) = self._received.pop(source)
        tensor = buffer.to(self._device)
        if not source.is_forward:
            return [tensor]
        is_differentiable = tensor.is_floating_point() or tensor.is_complex()
        return tensor.requires_grad_(is_differentiable and torch.is_grad_enabled())

    def _send_buffer(self, one: Pass, value: Any) -> torch.Tensor:
        if one.is_forward:
            self._check(one, value)
        else:
            (value,) = value
            if value is None:
                return torch.zeros_like(self._activation, device=self._group_device)
        # Always a copy: the stage may refill its tensor while this is in flight.
        return self._receive_buffer(one).copy_(value.detach())

    def _receive_buffer(self, one: Pass) -> torch.Tensor:
        return torch.empty_like(self._activation, device=self._group_device)

    def _check(self, one: Pass, value: object) -> None:
        """Refuse a result unlike `activation`, which would fill a part of its buffer in silence."""
        expected = tuple(self._activation.shape), self._activation.dtype
        found: object = type(value).__name__
        if isinstance(value, torch.Tensor):
            found = tuple(value.shape), value.dtype
        if found != expected:
            raise ArgumentError(
                f"Stage {one.stage} returned {found}, but the next one receives {expected}. Leave "
                "out activation_shape, or set it and activation_dtype to what the stages return."
            )


class DynamicShapeTransfers(Transfers):
    """Transfers of results of any shape, each as a message whose header describes it.

    A receive needs a size, but a rank that read each header on arrival would wait for its sender in
    every tick. So both ends keep a capacity: the largest message so far from that rank in that
    direction. A result's tick sends exactly so many bytes, with padding if need be. The header is
    read when the result is due, and any overflow is sent then, in a second batch of that tick.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        super().__init__(group, device)
        self._capacities: dict[_Link, int] = defaultdict(lambda: HEADER_BYTES)
        self._overflows: dict[Pass, tuple[int, torch.Tensor]] = {}  # message size, and rest
        self._values: dict[Pass, object] = {}  # from their headers, not yet filled

    def complete(self, due: list[Pass]) -> None:
        sends: _Buffers = {}
        receives: _Buffers = {}
        for one in due:
            if one in self._received:
                self._wait_for(one)
                (first_part,) = self._received[one]
                self._values[one] = read_header(first_part, self._device)
                size = message_bytes(self._values[one])
                if (missing := size - len(first_part)) > 0:
                    receives[one] = self._empty_bytes(missing)
                self._raise_capacity(one, size)
            elif one in self._overflows:
                size, sends[one] = self._overflows.pop(one)
                self._raise_capacity(one, size)
        self._start(sends, receives)

    def take(self, source: Pass) -> object:
        self._wait_for(source)
        parts = self._received.pop(source)
        value = self._values.pop(source)
        unpack(parts[0] if len(parts) == 1 else torch.cat(parts), value)
        return value

    def _send_buffer(self, one: Pass, value: object) -> torch.Tensor:
        capacity = self._capacities[self._link_of(one)]
        message = pack(value, one.stage, capacity, self._group_device)
        if len(message) > capacity:
            self._overflows[one] = len(message), message[capacity:]
        return message[:capacity]

    def _receive_buffer(self, one: Pass) -> torch.Tensor:
        return self._empty_bytes(self._capacities[self._link_of(one)])

    def _raise_capacity(self, one: Pass, size: int) -> None:
        """Grow a link's capacity when `one` is due. Before that, only the sender knows `size`."""
        link = self._link_of(one)
        self._capacities[link] = max(self._capacities[link], size)

    def _link_of(self, one: Pass) -> _Link:
        return one.stage % self._ranks, one.is_forward

    def _empty_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._group_device)
