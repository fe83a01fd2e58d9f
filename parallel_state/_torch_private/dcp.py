"""Tensors that tell `torch.distributed.checkpoint` (DCP) which boxes of a whole tensor they hold.

DCP asks a tensor for its boxes through three private methods. Several of its steps have no hook,
such as its check of shapes before torch 2.14, so those are recognised by their place on the stack.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, StateError

_Sizes = tuple[int, ...]

_DCP = "torch.distributed.checkpoint"
_STAGERS = (f"{_DCP}._state_dict_stager", "torch.distributed._state_dict_utils")
# Each element of their result lies where the argument's does.
_ELEMENTWISE = frozenset(
    {"clone", "contiguous", "detach", "empty_like", "zeros_like", "cpu", "cuda", "pin_memory"}
    | {"to", "bfloat16", "double", "float", "half", "add", "sub", "mul", "div", "lerp"}
)


class ShardMark(NamedTuple):
    """Where a local tensor lies in the whole model. It holds only what `weights_only=True` loads.

    The fields are attributes of the tensor. The first four are torch's `CheckpointableTensor`.

    Attributes:
        whole_name: The whole tensor's name, if it is the same on every layout, or else "".
        whole_id: Differs between two ranks that mean different whole tensors by one key.
    """

    global_shape: _Sizes
    global_offsets: tuple[_Sizes, ...]
    local_offsets: tuple[_Sizes, ...]
    local_sizes: tuple[_Sizes, ...]
    whole_name: str
    whole_id: str
    stage_and_ep_rank: tuple[int, int]


def with_mark(tensor: torch.Tensor, mark: ShardMark) -> torch.Tensor:
    """A tensor with the same memory, which DCP saves and loads as that part of a whole."""
    return _mark(_alias(tensor), mark)


def mark_of(tensor: object) -> ShardMark | None:
    """Also of a plain tensor that `torch.load` has made of a marked one."""
    fields = getattr(tensor, "__dict__", {})
    return ShardMark(*map(fields.__getitem__, ShardMark._fields)) if "whole_id" in fields else None


def without_mark(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of torch's own class, with the same memory."""
    return _alias(tensor) if isinstance(tensor, _Shard) else tensor


def wants_full_state_dict() -> bool:
    """Whether this thread is inside one of DCP's `get_*state_dict` with `full_state_dict=True`."""
    callers = (_caller("state_dict", f"_get_{kind}_state_dict") for kind in ("model", "optim"))
    return any(caller and caller["info"].full_state_dict for caller in callers)


def optimizers_being_read() -> tuple[Any, ...]:
    """Those that DCP's `get_state_dict` will read after the model, if this thread is inside it."""
    caller = _caller("state_dict", "get_state_dict")
    return () if caller is None else caller["optimizers"]


def called_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


class _Shard(torch.Tensor):
    """A marked tensor. Copies and elementwise arithmetic keep the mark; other results are plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            name = getattr(func, "__name__", "")
            if name in _ELEMENTWISE and args and (mark := mark_of(args[0])):
                is_new = result is not args[0] and "out" not in (kwargs or {})
                if is_new and _layout_of(result) == _layout_of(args[0]):
                    if name == "empty_like":  # DCP fills its boxes, and not the padding
                        result.detach().zero_()
                    _mark(result, mark)
            # `async_save` builds its copy of a tensor from one of these two.
            elif name == "new_empty" and _is_staging():
                result.__class__ = cls
            elif name == "copy_" and _is_staging() and (mark := mark_of(args[1])):
                _mark(result, mark)
        return result

    def size(self, *args: Any, **kwargs: Any) -> Any:
        mark = mark_of(self)
        if mark and sys._getframe(1).f_code.co_name == "create_default_local_load_plan":
            return torch.Size(mark.global_shape)
        return super().size(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _mark(copy.deepcopy(_alias(self), memo), self._mark())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a tensor of torch's own class, which loads without this library."""
        plain = _alias(self)
        vars(plain).update(self._mark()._asdict())
        return plain.__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, _object: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        mark = self._mark()
        if planning := _caller("default_planner", "create_default_local_save_plan"):
            _refuse_unmarked_aliases(self, planning["state_dict"])
        properties = metadata.TensorProperties.create_from_tensor(_local(self))
        return [
            planner.WriteItem(
                index=_index_type()(fqn, chunk.offsets, whole_id=mark.whole_id),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    chunk, properties, torch.Size(mark.global_shape)
                ),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        mark = self._mark()
        if planning := _caller("default_planner", "create_default_local_load_plan"):
            _refuse_key_of_another(mark, planning)
        boxes = zip(mark.global_offsets, mark.local_sizes, strict=True)
        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        mark = self._mark()
        writing = _caller("filesystem", "_write_files_from_queue")
        is_safetensors = writing and writing["serialization_format"].name == "SAFETENSORS"
        if is_safetensors and len(mark.global_offsets) > 1:
            raise ArgumentError(
                f"This rank holds {len(mark.global_offsets)} pieces of {index.fqn}, but torch's "
                "safetensors writer keeps only one. Save layers.full_state_dict(model) instead."
            )
        piece = mark.global_offsets.index(tuple(index.offset))
        spans = zip(mark.local_offsets[piece], mark.local_sizes[piece], strict=True)
        return _local(self)[tuple(slice(start, start + size) for start, size in spans)]

    def _mark(self) -> ShardMark:
        return ShardMark(*(vars(self)[field] for field in ShardMark._fields))


def _mark(tensor: torch.Tensor, mark: ShardMark) -> torch.Tensor:
    """In place. A tensor of some other subclass is left as it is."""
    if type(tensor) is torch.Tensor:
        tensor.__class__ = _Shard
    elif type(tensor).__name__ == "DTensor":
        tensor.__class__ = _dtensor_type()
    if isinstance(tensor, _Shard):
        vars(tensor).update(mark._asdict())
    return tensor


def _reduce_for_process(shard: _Shard) -> tuple[Any, ...]:
    """`async_save` may hand the state dict to another process, which must know the boxes too."""
    return with_mark, (_alias(shard), mark_of(shard))


ForkingPickler.register(_Shard, _reduce_for_process)


@functools.cache
def _dtensor_type() -> type[torch.Tensor]:
    """For a shard that FSDP2 has cut further. DTensor is slow to import."""
    from torch.distributed.tensor import DTensor

    kind = type("_DTensorShard", (_Shard, DTensor), {})
    ForkingPickler.register(kind, _reduce_for_process)
    return kind


@functools.cache
def _index_type() -> type:
    from torch.distributed.checkpoint.metadata import MetadataIndex

    class Index(MetadataIndex):
        """DCP writes one of several equal indices, so comparing them is the moment to refuse."""

        def __new__(cls, *args: Any, whole_id: str | None = None, **kwargs: Any) -> Any:
            # What DCP derives from an index is stored, and must load without this library.
            return MetadataIndex(*args, **kwargs) if whole_id is None else super().__new__(cls)

        def __init__(self, fqn: str, offset: torch.Size, *, whole_id: str) -> None:
            super().__init__(fqn, offset)
            vars(self)["whole_id"] = whole_id

        def __eq__(self, other: Any) -> bool:
            is_equal = (self.fqn, self.offset) == (other.fqn, other.offset)
            ours = vars(self)["whole_id"]
            if is_equal and (theirs := vars(other).get("whole_id", ours)) != ours:
                raise ArgumentError(
                    f"The key {self.fqn!r} means {ours} on one rank and {theirs} on another, and "
                    "torch.distributed.checkpoint would keep only one. Use "
                    "layers.save_checkpoint(), or give them different keys."
                )
            return is_equal

        __hash__ = MetadataIndex.__hash__

        def __reduce__(self) -> tuple[Any, ...]:
            return _index, (self.fqn, self.offset, vars(self)["whole_id"])

    return Index


def _index(fqn: str, offset: torch.Size, whole_id: str) -> Any:
    return _index_type()(fqn, offset, whole_id=whole_id)


def _refuse_unmarked_aliases(asked: _Shard, state: dict[str, Any]) -> None:
    """A module that shares a shard without declaring it gives an unmarked tensor."""
    if asked is not next(value for value in state.values() if isinstance(value, _Shard)):
        return  # once for each save
    keys: dict[tuple[int, torch.Size], str] = {}  # of the shards, by their memory
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    for key, tensor in sorted(tensors.items(), key=lambda item: mark_of(item[1]) is None):
        local, mark = _local(tensor), mark_of(tensor)
        if type(local) is not torch.Tensor or local.layout != torch.strided or not local.data_ptr():
            continue
        memory = local.data_ptr(), local.shape
        if mark is None and memory in keys:
            raise ArgumentError(
                f"{key} is the same shard as {keys[memory]}, but would be saved as a replica. "
                "Declare it in its own module too, or use layers.save_checkpoint()."
            )
        if mark is not None and tensor.shape != mark.global_shape:
            keys[memory] = key


def _refuse_key_of_another(mark: ShardMark, planning: dict[str, Any]) -> None:
    """A rank's first layer or expert has the key that the checkpoint gives the model's first."""
    given, name = planning["fqn"].split("."), mark.whole_name.split(".")
    # A tied weight is another case: it has the name of its first use.
    is_renumbered = all(
        own == whole or (own.isdigit() and whole.isdigit() and int(own) < int(whole))
        for own, whole in zip(given[::-1], name[::-1], strict=False)
    )
    key = ".".join(given[: -len(name)] + name)
    is_stored = key in planning["metadata"].state_dict_metadata
    if is_renumbered and is_stored and key not in planning["state_dict"]:
        raise StateError(  # DCP would replace the message of a ValueError
            f"This rank's {planning['fqn']!r} is the checkpoint's {key!r}, but would get the "
            "values of another tensor. Keep layers and experts in an nn.ModuleDict, under their "
            "numbers in the whole model."
        )


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return _alias(getattr(tensor, "_local_tensor", tensor))


def _layout_of(tensor: Any) -> tuple[Any, Any]:
    return tensor.shape, getattr(tensor, "placements", None)


def _is_staging() -> bool:
    return sys._getframe(2).f_globals.get("__name__") in _STAGERS


def _caller(module: str, function: str) -> dict[str, Any] | None:
    """The variables of that function of DCP, if this thread is inside it."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals["__name__"] == f"{_DCP}.{module}":
            return frame.f_locals
        frame = frame.f_back
    return None
