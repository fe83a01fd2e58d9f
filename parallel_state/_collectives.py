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
    device = collective_device(group)
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    parts = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(parts, mine, group)
    return [json.loads(part.cpu().numpy().tobytes()) for part in parts]
