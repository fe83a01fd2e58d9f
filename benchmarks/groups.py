"""Building the groups: on one rank of a huge fake world, and on real ranks."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import parallel_state as ps
from parallel_state._groups import build_groups
from parallel_state._peers import CallLog, Proposal, RollCall

from .harness import Row, duration, fake_world, megatron, on_ranks, versus, with_peak_memory

_TP = 8
_PP = 16
_CP = 2
_LARGE = 131_072


def run() -> Iterator[Row]:
    for world in (1024, 16_384, _LARGE, 1_048_576):
        work = f"Set-up on one rank of {world:,}"
        seconds, megabytes = sorted(on_ranks(None, _fake, "ours", world) for _ in range(3))[1]
        if world > _LARGE:  # the peers would take minutes
            yield Row(work, f"{duration(seconds)}, {megabytes:.0f} MB", "")
            continue
        for peer, target in (("Megatron", 100), ("DeviceMesh", 20)):
            times = {"ours": seconds, peer: on_ranks(None, _fake, peer, world)[0]}
            yield versus(work, times, peer, target if world == _LARGE else None)
        if world == _LARGE:
            yield Row(
                "... its peak memory", f"{megabytes:.1f} MB", "limit: 30 MB", 30 / megabytes, 1
            )
            yield Row(
                "... by the public fallback",
                duration(on_ranks(None, _fake, "fallback", world)[0]),
                "",
            )
            arrivals, outcome = on_ranks(None, _agreement_cost, world)
            yield Row(
                "... the agreement: all arrivals in turn; the outcome",
                f"{duration(arrivals)}; {duration(outcome)}",
                "",
            )
    samples = [{who: on_ranks(8, _real, who) for who in ("ours", "Megatron")} for _ in range(5)]
    times = {who: statistics.median(sample[who] for sample in samples) for who in samples[0]}
    yield versus("Set-up on 8 real ranks, with the agreement", times, "Megatron", 1.5)


def _fake(who: str, world: int) -> tuple[float, float]:
    fake_world(world // 3, world)
    if who == "DeviceMesh":
        return with_peak_memory(lambda: _meshes(world))
    if who == "fallback":
        build_groups.can_build_alone = lambda: False
    initialize = _initializer(who)
    # Megatron's Gloo twins would wait for ranks that do not exist.
    return with_peak_memory(
        lambda: initialize(_TP, _PP, context_parallel_size=_CP, create_gloo_process_groups=False)
    )


def _meshes(world: int) -> None:
    """The dense axes and the products that training needs: fewer than the other two build."""
    shape = _PP, world // (_TP * _PP * _CP), _CP, _TP
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "cp", "tp"))
    for axes in (("dp", "cp"), ("cp", "tp"), ("pp", "tp"), ("dp", "tp"), ("dp", "cp", "tp")):
        mesh[axes]._flatten()


def _initializer(who: str) -> Callable[..., object]:
    return (megatron() if who == "Megatron" else ps).initialize_model_parallel


def _real(who: str) -> float:
    initialize = _initializer(who)
    dist.barrier()
    start = time.perf_counter()
    initialize(2, 2)
    dist.barrier()
    return time.perf_counter() - start


def _agreement_cost(world: int) -> tuple[float, float]:
    """One client plays every rank, so the first figure bounds the work of a real store."""
    store = dist.TCPStore("127.0.0.1", 0, 1, True)
    proposal = Proposal({"tp": "8"}, {"name": 1, "held": 12}, seed_from=0)

    class RollCallWithoutWait(RollCall):
        def _await_result(self, place: int) -> None:
            raise InterruptedError

    def arrive(rank: int) -> None:
        call = RollCallWithoutWait(CallLog(store, rank), range(world), "world", "benchmark")
        call._hold(proposal, timedelta(seconds=1))

    start = time.perf_counter()
    for rank in range(world - 1):
        with suppress(InterruptedError):
            arrive(rank)
    arrived = time.perf_counter()
    arrive(world - 1)
    return arrived - start, time.perf_counter() - arrived
