"""Tensors that tell `torch.distributed.checkpoint` (DCP) which boxes of a whole tensor they hold.

DCP asks a tensor for its boxes through three private methods. Several of its steps have no hook,
such as its check of shapes before torch 2.14, so those are recognised by their place on the stack.
"""

from __future__ import annotations

import copy
import functools
import sys
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import torch

from .._errors import ArgumentError, StateError
from .call_stack import locals_of_caller

if TYPE_CHECKING:  # DCP is slow to import
    from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem
    from torch.distributed.checkpoint.metadata import MetadataIndex

_Sizes = tuple[int, ...]

_DCP = "torch.distributed.checkpoint"
_STATE_DICT = f"{_DCP}.state_dict"
_PLANNER = f"{_DCP}.default_planner"
_STAGERS = (f"{_DCP}._state_dict_stager", "torch.distributed._state_dict_utils")
# The operations whose result keeps the mark, since each element stays in its place.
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
    """An alias of `tensor`, which DCP saves and loads as the part that `mark` describes."""
    return _set_mark(_alias(tensor), mark)


def mark_of(tensor: object) -> ShardMark | None:
    """The tensor's mark, if any. `torch.load` gives a plain tensor, but keeps the mark's fields."""
    fields = getattr(tensor, "__dict__", {})
    return ShardMark(*map(fields.__getitem__, ShardMark._fields)) if "whole_id" in fields else None


def without_mark(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as one of torch's own class, with the same memory."""
    return _alias(tensor) if isinstance(tensor, _MarkedTensor) else tensor


def wants_full_state_dict() -> bool:
    """Whether this thread is inside one of DCP's `get_*state_dict` with `full_state_dict=True`."""
    callers = (locals_of_caller(_STATE_DICT, f"_get_{x}_state_dict") for x in ("model", "optim"))
    return any(caller and caller["info"].full_state_dict for caller in callers)


def optimizers_being_read() -> tuple[torch.optim.Optimizer, ...]:
    """The optimisers of the call of DCP's `get_state_dict` that this thread is inside, if any."""
    caller = locals_of_caller(_STATE_DICT, "get_state_dict")
    return () if caller is None else caller["optimizers"]


class _MarkedTensor(torch.Tensor):
    """A tensor with a `ShardMark`. Copies and elementwise results keep it, and others are plain."""

    @classmethod
    def __torch_function__(cls, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            name = getattr(func, "__name__", "")
            if name in _ELEMENTWISE and args and (mark := mark_of(args[0])):
                is_new = result is not args[0] and "out" not in (kwargs or {})
                if is_new and _layout_of(result) == _layout_of(args[0]):
                    if name == "empty_like":  # DCP fills its boxes, and not the padding
                        result.detach().zero_()
                    _set_mark(result, mark)
            # `async_save` builds its copy of a tensor from one of these two.
            elif name == "new_empty" and _is_staging():
                result.__class__ = cls
            elif name == "copy_" and _is_staging() and (mark := mark_of(args[1])):
                _set_mark(result, mark)
        return result

    def size(self, *args: Any, **kwargs: Any) -> Any:
        """The local size, except to DCP's check of shapes, which needs the whole tensor's."""
        mark = mark_of(self)
        if mark and sys._getframe(1).f_code.co_name == "create_default_local_load_plan":
            return torch.Size(mark.global_shape)
        return super().size(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return _set_mark(copy.deepcopy(_alias(self), memo), self._own_mark())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle as a tensor of torch's own class, which loads without this library."""
        plain = _alias(self)
        vars(plain).update(self._own_mark()._asdict())
        return plain.__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, _object: object) -> list[WriteItem]:
        from torch.distributed.checkpoint import metadata, planner

        mark = self._own_mark()
        if planning := locals_of_caller(_PLANNER, "create_default_local_save_plan"):
            _refuse_unmarked_aliases(self, planning["state_dict"])
        properties = metadata.TensorProperties.create_from_tensor(_local(self))
        return [
            planner.WriteItem(
                index=_new_index(fqn, chunk.offsets, mark.whole_id),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    chunk, properties, torch.Size(mark.global_shape)
                ),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        mark = self._own_mark()
        if planning := locals_of_caller(_PLANNER, "create_default_local_load_plan"):
            _refuse_key_of_another(mark, planning)
        boxes = zip(mark.global_offsets, mark.local_sizes, strict=True)
        return [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        mark = self._own_mark()
        writing = locals_of_caller(f"{_DCP}.filesystem", "_write_files_from_queue")
        is_safetensors = writing and writing["serialization_format"].name == "SAFETENSORS"
        if is_safetensors and len(mark.global_offsets) > 1:
            raise ArgumentError(
                f"This rank holds {len(mark.global_offsets)} pieces of {index.fqn}, but torch's "
                "safetensors writer keeps only one. Save layers.full_state_dict(model) instead."
            )
        piece = mark.global_offsets.index(tuple(index.offset or ()))
        spans = zip(mark.local_offsets[piece], mark.local_sizes[piece], strict=True)
        return _local(self)[tuple(slice(start, start + size) for start, size in spans)]

    def _own_mark(self) -> ShardMark:
        return ShardMark(*(vars(self)[field] for field in ShardMark._fields))


def _set_mark(tensor: torch.Tensor, mark: ShardMark) -> torch.Tensor:
    """Mark a plain tensor or a DTensor in place. One of another subclass is left as it is."""
    if type(tensor) is torch.Tensor:
        tensor.__class__ = _MarkedTensor
    elif type(tensor).__name__ == "DTensor":
        tensor.__class__ = _dtensor_type()
    if isinstance(tensor, _MarkedTensor):
        vars(tensor).update(mark._asdict())
    return tensor


def _reduce_for_process(shard: _MarkedTensor) -> tuple[Any, ...]:
    """Pickle a tensor with its class, for the process to which `async_save` may hand it."""
    return with_mark, (_alias(shard), mark_of(shard))


ForkingPickler.register(_MarkedTensor, _reduce_for_process)


@functools.cache
def _dtensor_type() -> type[torch.Tensor]:
    """The marked class for a shard that FSDP2 has cut further. DTensor is slow to import."""
    from torch.distributed.tensor import DTensor

    kind = type("_MarkedDTensor", (_MarkedTensor, DTensor), {})
    ForkingPickler.register(kind, _reduce_for_process)
    return kind


@functools.cache
def _index_type() -> type:
    from torch.distributed.checkpoint.metadata import MetadataIndex

    class CheckedIndex(MetadataIndex):
        """An index that raises when DCP, to write only one, compares it to another tensor's."""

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

        def __reduce__(self) -> tuple[object, ...]:
            return _new_index, (self.fqn, self.offset, vars(self)["whole_id"])

    return CheckedIndex


def _new_index(fqn: str, offset: torch.Size, whole_id: str) -> MetadataIndex:
    return _index_type()(fqn, offset, whole_id=whole_id)


def _refuse_unmarked_aliases(asked: _MarkedTensor, state: dict[str, object]) -> None:
    """Refuse to save a shard that is also there unmarked, from a module that did not declare it."""
    if asked is not next(value for value in state.values() if isinstance(value, _MarkedTensor)):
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
    """Refuse a key that numbers layers or experts within this rank, and so names another's."""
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


def _layout_of(tensor: torch.Tensor) -> tuple[torch.Size, object]:
    return tensor.shape, getattr(tensor, "placements", None)


def _is_staging() -> bool:
    """Whether the operation in `__torch_function__` was called by `async_save`'s own copying."""
    return sys._getframe(2).f_globals.get("__name__") in _STAGERS
