"""The peaks of a rank's GPU memory, and what fills it at each.

They come from the trace of torch's allocator. Its own peaks would have to be reset for each step,
which the script would see, and they do not say what was live.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from parallel_state._validation import ceil_div

from . import stub
from .recording import MemoryPeak

_HOLDERS = torch.nn.Module, FSDPParam, Optimizer
_BLOCK_BYTES = 512  # the allocator rounds up to a multiple of it
_ALLOCATED_SIGNS = {"alloc": 1, "free_requested": -1}
_RESERVED_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


@dataclass(eq=False)
class _Allocation:
    size: int
    period: int  # in which it was made
    purpose: str | None = None  # a field of `MemoryPeak`, once its tensor has been seen
    is_freed: bool = False


class MemoryTracker:
    """Follows the allocator through periods, each of which `end_period` ends."""

    def __init__(self) -> None:
        self._live: dict[int, _Allocation] = {}  # by address
        self._allocated = self._reserved = 0
        self._period = 0
        self._at_peak: list[_Allocation] = []
        self._peak = self._peak_reserved = 0
        self._torchs_peak = 0
        self._frozen_before = gc.get_freeze_count()
        self._holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._record = torch.cuda.memory._record_memory_history
        torch.cuda.memory._record_memory_history = lambda *_args, **_kwargs: None  # the script's
        # Not at once, since the script may yet configure the allocator.
        torch.cuda._lazy_call(self._restart_trace)

    def find_holders(self) -> None:
        """Search all of Python's objects for those that hold the model's state. It is slow."""
        if gc.get_freeze_count() > self._frozen_before:  # it would miss what the script has frozen
            gc.unfreeze()
        everything = gc.get_objects()
        # By type, since some objects raise or warn when they are asked for their class.
        kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _HOLDERS)}
        self._holders.update({id(one): one for one in everything if type(one) in kinds})

    @property
    def optimizers(self) -> list[Optimizer]:
        return [holder for holder in self._holders.values() if isinstance(holder, Optimizer)]

    def add_holder(self, holder: object) -> None:
        if id(holder) not in self._holders:
            self.find_holders()

    def label_tensors(self) -> None:
        """Note which of the live allocations are weights, gradients and optimisers' state."""
        if not torch.cuda.is_initialized():
            return
        self._read_trace()
        with stub.plain_torch():
            for purpose, value in _tensors_by_purpose(list(self._holders.values())):
                for address in _addresses_of(value):
                    if allocation := self._live.get(address):
                        allocation.purpose = allocation.purpose or purpose

    def end_period(self, *, is_setup: bool = False) -> MemoryPeak:
        """The peaks since the last call."""
        if not torch.cuda.is_initialized():
            return MemoryPeak()
        self.label_tensors()
        allocated = self._peak
        # The trace lacks the ends of blocks that were too small to split off.
        torchs_peak = max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
        if torchs_peak != self._torchs_peak:
            allocated = max(allocated, torchs_peak)
        parts = Counter(other=allocated - self._peak)
        for one in self._at_peak:
            outlasts = is_setup or (one.period < self._period and not one.is_freed)
            parts[one.purpose or ("other" if outlasts else "activations")] += one.size
        peak = MemoryPeak(allocated, self._peak_reserved, **parts)

        self._period += 1
        self._torchs_peak = torchs_peak
        self._peak, self._peak_reserved = self._allocated, self._reserved
        self._at_peak = list(self._live.values())
        return peak

    def _restart_trace(self) -> None:
        self._record("all", context=None, stacks="python", clear_history=True)

    def _read_trace(self) -> None:
        entries = [one for trace in torch.cuda.memory._snapshot()["device_traces"] for one in trace]
        self._restart_trace()
        changes = (_RESERVED_SIGNS.get(one["action"], 0) * one["size"] for one in entries)
        reserved = list(accumulate(changes, initial=self._reserved))
        self._reserved, self._peak_reserved = reserved[-1], max(self._peak_reserved, *reserved)

        entries = [one for one in entries if one["action"] in _ALLOCATED_SIGNS]
        changes = (_ALLOCATED_SIGNS[one["action"]] * _block_size(one) for one in entries)
        allocated = list(accumulate(changes, initial=self._allocated))
        self._allocated, peak = allocated[-1], max(allocated)
        up_to_peak = allocated.index(peak)
        self._replay(entries[:up_to_peak])
        if peak > self._peak:
            self._peak, self._at_peak = peak, list(self._live.values())
        self._replay(entries[up_to_peak:])

    def _replay(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            if entry["action"] == "alloc":
                self._live[entry["addr"]] = _Allocation(_block_size(entry), self._period)
            elif freed := self._live.pop(entry["addr"], None):
                freed.is_freed = True


def _block_size(entry: dict[str, Any]) -> int:
    return ceil_div(entry["size"], _BLOCK_BYTES) * _BLOCK_BYTES


def _tensors_by_purpose(holders: list[Any]) -> Iterator[tuple[str, object]]:
    """Weights come first, since what else an optimiser steps is its own master copies."""
    weights: list[Any] = []
    stepped: list[Any] = []
    for holder in holders:
        fields = getattr(holder, "__dict__", {})  # its constructor may not have run
        if isinstance(holder, Optimizer):
            stepped += (p for group in fields.get("param_groups", ()) for p in group["params"])
            for value in tree_leaves(list(fields.get("state", {}).values())):
                yield "optimizer", value
        elif isinstance(holder, FSDPParam):
            weights += fields.get("sharded_param"), fields.get("_unsharded_param")
            yield "gradients", fields.get("unsharded_accumulated_grad")
        else:
            weights += fields.get("_parameters", {}).values()
    for purpose, tensors in (
        ("weights", weights),
        ("optimizer" if weights else "weights", stepped),
    ):
        for tensor in tensors:
            yield purpose, tensor
            if tensor is not None and tensor.is_leaf:
                yield "gradients", tensor.grad
                yield "gradients", getattr(tensor, "main_grad", None)


def _addresses_of(value: Any) -> Iterator[int]:
    if is_traceable_wrapper_subclass(value):  # such as a DTensor
        for name in value.__tensor_flatten__()[0]:
            yield from _addresses_of(getattr(value, name))
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(value):
        yield value.untyped_storage().data_ptr()
