"""What the ranks do together: prove and time each group, and time each device."""

import json
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from parallel_state import ParallelContext, ParallelStateError
from parallel_state._groups import role_table_of
from parallel_state._peers import collective_device, world_group

from .._job import Job
from .facts import gather_facts

_PAYLOAD_BYTES = {"cpu": 2**20, "cuda": 2**26}
_MATRIX = {"cpu": (192, torch.float32), "cuda": (4096, torch.float16)}
_COMPUTE_SECONDS = 0.5
_REPEATS = 5


class GroupFailed(ParallelStateError):
    """A collective raised."""


def examine(job: Job) -> list[dict[str, Any]] | None:
    """Every rank's record, on rank 0."""
    context = job.context
    record = gather_facts(job.device)
    record["launch"]["launcher"] = job.launcher
    context.barrier("doctor: timing the devices")
    record["gflops"] = _gflops(job.device)
    record["groups"] = _probe_groups(context)

    # Through the store: a gather would cost every rank memory, and rely on what is being examined.
    store = dist.PrefixStore("parallel_state/doctor", world_group().get_group_store())
    store.set(str(context.rank), json.dumps(record))
    context.barrier("doctor: reporting")
    if context.rank != 0:
        return None
    return [
        json.loads(text)
        for text in store.multi_get([str(rank) for rank in range(context.layout.world_size)])
    ]


def _probe_groups(context: ParallelContext) -> dict[str, dict[str, Any]]:
    """By role.

    All ranks walk the roles in one order, and roles that share a communicator share its timing.
    """
    timings: dict[dist.ProcessGroup, dict[str, Any]] = {}
    results = {}
    for name in role_table_of(context).roles:
        if name in context.roles and len(expected := context.members(name)) > 1:
            group = context.group(name)
            try:
                reached = _reached(group)
                if group not in timings:
                    timings[group] = {
                        "communicator": name,
                        "backend": str(dist.get_backend(group)),
                        **_time(group),
                    }
            except RuntimeError as error:
                raise GroupFailed(f"a collective on its {name!r} group raised: {error}") from error
            wrong = (
                None if reached == list(expected) else {"expected": expected, "reached": reached}
            )
            results[name] = {
                "first": expected[0],
                "size": len(expected),
                "wrong": wrong,
                **timings[group],
            }
    return results


def _reached(group: dist.ProcessGroup) -> list[int]:
    mine = torch.tensor([dist.get_rank()], device=collective_device(group))
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    return torch.cat(everyone).tolist()


def _time(group: dist.ProcessGroup) -> dict[str, Any]:
    device = collective_device(group)
    ranks = group.size()
    payload = _PAYLOAD_BYTES[device.type]
    latency, _ = _all_reduce(group, torch.empty(1, device=device))
    seconds, is_right = _all_reduce(group, torch.empty(payload // 4, device=device))
    # Bus bandwidth, as nccl-tests defines it, can be compared between groups of different sizes.
    rate = payload / seconds * 2 * (ranks - 1) / ranks
    return {
        "latency_us": round(latency * 1e6, 1),
        "gb_per_s": round(rate / 1e9, 4),
        "sum_is_right": is_right,
    }


def _all_reduce(group: dist.ProcessGroup, values: torch.Tensor) -> tuple[float, bool]:
    seconds = []
    for _ in range(1 + _REPEATS):
        values.fill_(1)
        started = _now(values.device)
        dist.all_reduce(values, group=group)
        seconds.append(_now(values.device) - started)
    # The first run connects.
    return statistics.median(seconds[1:]), bool((values == group.size()).all())


def _gflops(device: torch.device) -> float:
    """The rate of matrix products while all ranks are busy, as they are in training."""
    size, dtype = _MATRIX[device.type]
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    product = matrix @ matrix
    products = 0
    started = _now(device)
    while (elapsed := _now(device) - started) < _COMPUTE_SECONDS or not products:
        torch.mm(matrix, matrix, out=product)
        products += 1
    return round(2 * size**3 * products / elapsed / 1e9, 2)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
