"""Small collectives for bookkeeping. Nothing is pickled."""

import hashlib
import json
from typing import Any, cast

import torch
import torch.distributed as dist

from .._checks import ceil_div
from . import step_calls

_MOST_BYTES = 2**22  # in one value of the store, whose server takes 8 MiB


def world_group() -> dist.ProcessGroup:
    """Torch's default group, for callers that know that it is up."""
    return cast(dist.ProcessGroup, dist.group.WORLD)


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """Where a tensor must be for a collective on `group`."""
    if "nccl" in dist.get_backend_config(group):
        return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def all_reduce_anywhere(tensor: torch.Tensor, op: Any, group: dist.ProcessGroup) -> torch.Tensor:
    """`tensor` reduced over `group`, also if it is on a CPU and that is NCCL's.

    May overwrite it.
    """
    wire = tensor if tensor.is_cuda else tensor.to(collective_device(group))
    if wire.is_cpu and step_calls.may_be_abandoned():
        step_calls.wait_for(dist.all_reduce(wire, op, group, async_op=True))
    else:
        dist.all_reduce(wire, op, group)
    return wire.to(tensor.device)


def is_same_on_all(text: str, group: dist.ProcessGroup) -> bool:
    """Whether every member has the same `text`. Only a digest is sent. Waits for the host."""
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "big")
    extremes = torch.tensor([digest, -digest], device="cpu")
    highest, negated_lowest = all_reduce_anywhere(extremes, dist.ReduceOp.MAX, group).tolist()
    return highest == -negated_lowest


def all_gather_json(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every member's `value`, in group order. A group of None is this process alone."""
    text = json.dumps(value).encode()
    if group is None:
        return [json.loads(text)]
    if group.size() == 1 or dist.get_backend(group) == "fake":
        return [json.loads(text) for _ in range(group.size())]
    mine = _padded(text, group)
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(parts, mine, group)
    return [from_json_bytes(part) for part in parts]


def broadcast_json(value: Any, group: dist.ProcessGroup, source: int = 0) -> Any:
    """The `value` of that member."""
    text = json.dumps(value).encode() if group.rank() == source else b""
    data = _padded(text, group)
    dist.broadcast(data, group=group, group_src=source)
    return from_json_bytes(data)


def gather_json(value: Any, group: dist.ProcessGroup) -> list[Any] | None:
    """Every member's `value`, on the first member."""
    text = json.dumps(value).encode()
    longest = _longest(text, group)
    if collective_device(group).type != "cpu":
        # NCCL's gather would connect the first member to every other, when memory is fullest.
        return _gather_through_store(text, longest, group)
    mine = as_bytes(text.ljust(longest))
    if group.rank() != 0:
        dist.gather(mine, None, group=group, group_dst=0)
        return None
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.gather(mine, parts, group=group, group_dst=0)
    return [from_json_bytes(part) for part in parts]


def _gather_through_store(text: bytes, longest: int, group: dist.ProcessGroup) -> list[Any] | None:
    """The reduction that gave `longest` has waited for the last gather's keys to be deleted."""
    parts = ceil_div(longest, _MOST_BYTES)
    store = group.get_group_store()

    def keys_of(member: int) -> list[str]:
        return [f"parallel_state/gather/{member}/{part}" for part in range(parts)]

    if group.rank() != 0:
        for part, key in enumerate(keys_of(group.rank())):
            # A blank keeps the value from being empty, and JSON ignores it at the end.
            piece: Any = text[part * _MOST_BYTES : (part + 1) * _MOST_BYTES] or b" "
            store.set(key, piece)
        return None
    texts = [text]
    for member in range(1, group.size()):
        texts.append(b"".join(store.multi_get(keys_of(member))))
        for key in keys_of(member):
            store.delete_key(key)
    return list(map(json.loads, texts))


def dtype_name(dtype: torch.dtype) -> str:
    """How JSON gives a dtype."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def as_bytes(text: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def from_json_bytes(data: torch.Tensor) -> Any:
    return json.loads(data.cpu().numpy().tobytes())


def _padded(text: bytes, group: dist.ProcessGroup) -> torch.Tensor:
    """As long as the longest member's, and ready for a collective."""
    return as_bytes(text.ljust(_longest(text, group))).to(collective_device(group))


def _longest(text: bytes, group: dist.ProcessGroup) -> int:
    length = torch.tensor(len(text), device="cpu")
    return int(all_reduce_anywhere(length, dist.ReduceOp.MAX, group))
