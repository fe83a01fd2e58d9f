"""What the ranks do together for `doctor`: check and time each group, and time each device."""

import argparse
import json
import statistics
import time

import torch
import torch.distributed as dist

from parallel_state import ParallelContext
from parallel_state._groups import role_table_of
from parallel_state._peers import collective_device, world_group

from .._job import Job
from .._processes import RankFailed
from . import findings, terminal
from .facts import gather_facts
from .records import GroupProbe, GroupTiming

_PAYLOAD_BYTES = {"cpu": 2**20, "cuda": 2**26}
_MATRIX = {"cpu": (192, torch.float32), "cuda": (4096, torch.float16)}
_COMPUTE_SECONDS = 0.5
_REPEATS = 5


def examine(flags: argparse.Namespace, job: Job) -> int:
    """One rank's part in `doctor`. Rank 0 prints the report, and returns the job's status."""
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
        return 0  # the job's status is the highest of any rank
    keys = [str(rank) for rank in range(context.layout.world_size)]
    records = [json.loads(text) for text in store.multi_get(keys)]
    report = findings.report(records, context.layout, strict=flags.strict)
    if flags.json:
        print(json.dumps(report))
    else:
        terminal.show(report, context.layout)
    return 0 if report["ok"] else 1


def _probe_groups(context: ParallelContext) -> dict[str, GroupProbe]:
    """Check the members of this rank's group for each role, and time it.

    All ranks walk the roles in one order, and roles that share a communicator share its timing.
    """
    timings: dict[dist.ProcessGroup, GroupTiming] = {}
    probes: dict[str, GroupProbe] = {}
    for name in role_table_of(context).roles:
        if name in context.roles and len(expected := list(context.members(name))) > 1:
            group = context.group(name)
            try:
                reached = _reached(group)
                if group not in timings:
                    timings[group] = _time(group, name)
            except RuntimeError as error:
                raise RankFailed(f"a collective on its {name!r} group raised: {error}") from error
            wrong = None if reached == expected else {"expected": expected, "reached": reached}
            probes[name] = {
                "first": expected[0],
                "size": len(expected),
                "wrong": wrong,
                **timings[group],
            }
    return probes


def _reached(group: dist.ProcessGroup) -> list[int]:
    """The global ranks that an all-gather on `group` really reaches."""
    mine = torch.tensor([dist.get_rank()], device=collective_device(group))
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    return torch.cat(everyone).tolist()


def _time(group: dist.ProcessGroup, role: str) -> GroupTiming:
    device = collective_device(group)
    ranks = group.size()
    payload = _PAYLOAD_BYTES[device.type]
    latency, _ = _all_reduce(group, torch.empty(1, device=device))
    seconds, is_right = _all_reduce(group, torch.empty(payload // 4, device=device))
    # Bus bandwidth, as nccl-tests defines it, can be compared between groups of different sizes.
    rate = payload / seconds * 2 * (ranks - 1) / ranks
    return {
        "communicator": role,
        "backend": str(dist.get_backend(group)),
        "latency_us": round(latency * 1e6, 1),
        "gb_per_s": round(rate / 1e9, 4),
        "sum_is_right": is_right,
    }


def _all_reduce(group: dist.ProcessGroup, values: torch.Tensor) -> tuple[float, bool]:
    """The median seconds of an all-reduce of `values`, and whether its sum is right."""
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
