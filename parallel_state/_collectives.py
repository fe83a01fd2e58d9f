"""Small collectives for bookkeeping. Nothing is pickled."""

import json
from typing import Any

import torch
import torch.distributed as dist


def collective_device(group: dist.ProcessGroup) -> torch.device:
    """Where a tensor must be for a collective on `group`."""
    if "nccl" in dist.get_backend_config(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def all_gather_json(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Every member's `value`, in group order. A group of None is this process alone."""
    text = json.dumps(value).encode()
    if group is None or group.size() == 1 or dist.get_backend(group) == "fake":
        return [json.loads(text) for _ in range(1 if group is None else group.size())]
    mine = _padded_to_longest(text, group)
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(parts, mine, group)
    return [from_json_bytes(part) for part in parts]


def gather_json(value: Any, group: dist.ProcessGroup) -> list[Any] | None:
    """Every member's `value`, on the first member."""
    mine = _padded_to_longest(json.dumps(value).encode(), group)
    parts = [torch.empty_like(mine) for _ in range(group.size())] if group.rank() == 0 else None
    dist.gather(mine, parts, group=group, group_dst=0)
    return None if parts is None else [from_json_bytes(part) for part in parts]


def as_bytes(text: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def from_json_bytes(data: torch.Tensor) -> Any:
    return json.loads(data.cpu().numpy().tobytes())


def _padded_to_longest(text: bytes, group: dist.ProcessGroup) -> torch.Tensor:
    device = collective_device(group)
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    return as_bytes(text.ljust(int(longest))).to(device)
