"""Sending the results of passes between the ranks of a pipeline."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from parallel_state import ArgumentError
from parallel_state._runtime import as_bytes, collective_device, from_json_bytes

from .schedule import Pass
from .values import allocate, describe, tensors_in

_HEADER_BYTES = 8192  # enough for about 150 tensors


@dataclass
class _Batch:
    """The sends and receives of one tick. NCCL runs them together, so neither holds up the other.

    Attributes:
        operations: They keep the tensors that are being sent alive.
        copies: Where a tensor belongs, and where the back end receives it instead.
    """

    operations: list[dist.P2POp] = field(default_factory=list)
    works: list[Any] = field(default_factory=list)
    copies: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def start(self, operations: list[dist.P2POp]) -> None:
        if operations:
            self.operations += operations
            self.works += dist.batch_isend_irecv(operations)

    def wait(self) -> None:
        while self.works:  # Gloo would take a second wait for a second transfer
            self.works.pop().wait()
        for tensor, received in self.copies:
            tensor.copy_(received)
        self.operations.clear()
        self.copies.clear()


class Transfers:
    """This rank's sends and receives in one run of a schedule.

    Those of one tick are in flight while the next tick computes.

    Args:
        group: None without a pipeline, where nothing is sent.
        device: Where the stages compute.
        activation: A meta tensor like every result. Without it, a header describes each.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, activation: torch.Tensor | None
    ) -> None:
        self._group: Any = group
        self._device = device
        self._wire_device = device if group is None else collective_device(group)
        self._activation = activation
        self._in_flight = _Batch()
        self._arriving: list[Pass] = []
        self._received: dict[Pass, Any] = {}

    def exchange(self, results: dict[Pass, Any], arrivals: list[Pass]) -> None:
        """End a tick: start to send this rank's `results`, and to receive those of `arrivals`."""
        if not results and not arrivals:
            return
        self.finish()
        if self._activation is None:
            values = self._exchange_headers(results, arrivals)
        else:
            results = {one: self._as_activation(one, value) for one, value in results.items()}
            values = [self._empty_activation(one) for one in arrivals]

        operations = []
        for one, value in results.items():
            operations += [self._send(one, tensor) for tensor in _elements_of(value)]
        for one, value in zip(arrivals, values, strict=True):
            operations += [self._receive(one, tensor) for tensor in _elements_of(value)]
            self._received[one] = value
        self._in_flight.start(operations)
        self._arriving = arrivals

    def take(self, source: Pass) -> Any:
        """The result of another rank's pass."""
        if source in self._arriving:
            self.finish()
        return self._received.pop(source)

    def finish(self) -> None:
        self._in_flight.wait()
        self._arriving = []

    def _exchange_headers(self, results: dict[Pass, Any], arrivals: list[Pass]) -> list[Any]:
        """Empty values like those that will arrive."""
        headers = [
            torch.empty(_HEADER_BYTES, dtype=torch.uint8, device=self._wire_device)
            for _ in arrivals
        ]
        sends = [self._send(one, _header_of(one, value)) for one, value in results.items()]
        self._in_flight.start([*sends, *map(self._receive, arrivals, headers)])
        if arrivals:
            self._in_flight.wait()
        return [allocate(from_json_bytes(header), self._device) for header in headers]

    def _as_activation(self, one: Pass, value: Any) -> torch.Tensor:
        """A send of another size would fill a part of its buffer, in silence."""
        like: Any = self._activation
        if not one.is_forward:
            (grad,) = value
            return torch.zeros_like(like, device=self._device) if grad is None else grad
        expected = tuple(like.shape), like.dtype
        found: object = type(value).__name__
        if isinstance(value, torch.Tensor):
            found = tuple(value.shape), value.dtype
        if found != expected:
            raise ArgumentError(
                f"Stage {one.stage} returned {found}, but the next one receives {expected}. Leave "
                "out activation_shape, or set it and activation_dtype to what the stages return."
            )
        return value

    def _empty_activation(self, one: Pass) -> Any:
        like: Any = self._activation
        empty = torch.empty_like(like, device=self._device)
        if not one.is_forward:
            return [empty]
        is_differentiable = empty.is_floating_point() or empty.is_complex()
        return empty.requires_grad_(is_differentiable and torch.is_grad_enabled())

    def _send(self, one: Pass, tensor: torch.Tensor) -> dist.P2POp:
        wire = tensor.to(self._wire_device).contiguous()  # a send takes the memory as it lies
        return self._operation(dist.isend, wire, one.next_stage)

    def _receive(self, one: Pass, tensor: torch.Tensor) -> dist.P2POp:
        wire = tensor
        if tensor.device != self._wire_device:
            wire = torch.empty_like(tensor, device=self._wire_device)
            self._in_flight.copies.append((tensor, wire))
        return self._operation(dist.irecv, wire, one.stage)

    def _operation(self, function: Any, tensor: torch.Tensor, stage: int) -> dist.P2POp:
        flat = tensor.as_strided((tensor.numel(),), (1,))  # a lone element may have any stride
        raw = flat.view(torch.uint8)  # NCCL knows only some dtypes
        return dist.P2POp(function, raw, group=self._group, group_peer=stage % self._group.size())


def _elements_of(value: Any) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in tensors_in(value) if tensor.numel()]


def _header_of(one: Pass, value: Any) -> torch.Tensor:
    text = json.dumps(describe(value, one.stage), separators=(",", ":")).encode()
    if len(text) > _HEADER_BYTES:
        raise ArgumentError(
            f"What stage {one.stage} returned takes {len(text)} bytes to describe, and the limit "
            f"is {_HEADER_BYTES}. Stack its tensors, and put long lists of numbers into tensors."
        )
    return as_bytes(text.ljust(_HEADER_BYTES))
