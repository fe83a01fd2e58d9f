"""Small collectives for bookkeeping. Nothing is pickled."""

import hashlib
import json
from typing import Any, cast

import torch
import torch.distributed as dist


def world_group() -> dist.ProcessGroup:
    """Torch's default group, for callers that know that it is up."""
    return cast(dist.ProcessGroup, dist.group.WORLD)


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """Where a tensor must be for a collective on `group`."""
    if "nccl" in dist.get_backend_config(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def all_reduce_anywhere(tensor: torch.Tensor, op: Any, group: dist.ProcessGroup) -> torch.Tensor:
    """`tensor` reduced over `group`, also if it is on a CPU and that is NCCL's.

    May overwrite it.
    """
    wire = tensor if tensor.is_cuda else tensor.to(collective_device(group))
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
    mine = _padded_to_longest(text, group)
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(parts, mine, group)
    return [from_json_bytes(part) for part in parts]


def gather_json(value: Any, group: dist.ProcessGroup) -> list[Any] | None:
    """Every member's `value`, on the first member."""
    mine = _padded_to_longest(json.dumps(value).encode(), group)
    if group.rank() != 0:
        dist.gather(mine, None, group=group, group_dst=0)
        return None
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.gather(mine, parts, group=group, group_dst=0)
    return [from_json_bytes(part) for part in parts]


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


def _padded_to_longest(text: bytes, group: dist.ProcessGroup) -> torch.Tensor:
    device = collective_device(group)
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    return as_bytes(text.ljust(int(longest))).to(device)
