"""Sampling the inputs that all ranks of a group must have in common, for the audit.

Only the operation that takes an input knows whether it is a shard or a copy, so each says so here.
"""

import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from parallel_state import _torch_private
from parallel_state._allow import is_allowed
from parallel_state._peers import is_audited
from parallel_state._torch_private import is_capturing

from .fingerprint import measure, tolerance_for

_MOST_SAMPLES = 4  # of each kind


class InputSample(NamedTuple):
    """The fingerprint of one input, for the audit. `numbers` is a result of `measure`."""

    name: str
    numbers: torch.Tensor
    tolerance: float


@dataclass
class _InputLog:
    """A group's inputs of one kind: how many there have been, and the latest numbered samples."""

    count: int = 0
    samples: deque[tuple[int, InputSample]] = field(
        default_factory=lambda: deque(maxlen=_MOST_SAMPLES)
    )


_inputs_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, defaultdict[str, _InputLog]] = (
    weakref.WeakKeyDictionary()
)


def shared_input(
    x: torch.Tensor, group: dist.ProcessGroup | None, kind: str, name: str
) -> torch.Tensor:
    """Declare that all ranks of `group` must have the same `x`, and return the tensor to use.

    Now and then it measures `x`, without waiting for the device.

    Args:
        kind: Inputs of one kind are counted together, and compared in their order.
        name: What an error calls it.
    """
    # One rank may evaluate on its own, but a batch is often fetched without gradients too.
    if group is None or not (torch.is_grad_enabled() or kind == "sequences"):
        return x
    if not torch.compiler.is_compiling():
        _sample(x, group, kind, name)
        return x
    # In a compiled graph a sample costs a copy, which is small only for token ids.
    return x if x.is_floating_point() else _sample_in_graph(x, group.group_name, kind, name)


def take_input_samples(group: dist.ProcessGroup) -> dict[str, InputSample]:
    """Take the samples since the last call. Only ranks with as many inputs have the same keys."""
    return {
        f"{kind} {number} of {inputs.count}": sample
        for kind, inputs in _inputs_by_group.pop(group, {}).items()
        for number, sample in inputs.samples
    }


def _sample(x: torch.Tensor, group: dist.ProcessGroup, kind: str, name: str) -> None:
    if threading.current_thread() is not threading.main_thread():  # threads keep no order
        return
    if group not in _inputs_by_group:
        _inputs_by_group[group] = defaultdict(_InputLog)
    inputs = _inputs_by_group[group][kind]
    inputs.count += 1
    if is_audited(inputs.count) and _can_measure(x) and not is_allowed("inputs"):
        sample = InputSample(name, measure(x), tolerance_for(x, is_weight=False))
        inputs.samples.append((inputs.count, sample))


def _can_measure(x: torch.Tensor) -> bool:
    if not _torch_private.are_plain_tensors(x) or x.is_meta or x.layout != torch.strided:
        return False
    # A selective checkpoint needs the same operations in its recomputation.
    return not (is_capturing(x.device) or _torch_private.in_selective_checkpoint())


@torch.library.custom_op("parallel_state::sample_input", mutates_args=())
def _sample_in_graph(x: torch.Tensor, group_name: str, kind: str, name: str) -> torch.Tensor:
    _sample(x, _torch_private.group_named(group_name), kind, name)
    return x.clone()


@_sample_in_graph.register_fake
def _(x: torch.Tensor, group_name: str, kind: str, name: str) -> torch.Tensor:
    return torch.empty_like(x)
