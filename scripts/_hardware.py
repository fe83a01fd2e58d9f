"""The model of a cluster that `plan` and `dry-run` share: what takes memory and time."""

import argparse
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from parallel_state._gpus import GIB, GPUS, Gpu

from . import _flags

GPUS_PER_HOST = 8  # as in null_gpu.c

# Memory outside torch's allocator, as users of A100s and H100s have reported it to NCCL.
CONTEXT_BYTES = GIB // 2
COMMUNICATOR_BYTES = 6 * GIB // 10
PEER_BYTES = 4 * GIB // 10  # for each GPU of the same host that a communicator sends to directly

# The share of a peak rate that real work reaches.
_PRODUCT_EFFICIENCY = 2 / 3
_ATTENTION_EFFICIENCY = 1 / 3
_MEMORY_EFFICIENCY = 0.8
_NVLINK_EFFICIENCY = 0.75
_NETWORK_EFFICIENCY = 0.9

_KERNEL_SECONDS = 2e-6  # even if it does nothing
_COLLECTIVE_SECONDS = 10e-6  # likewise
_HOP_SECONDS = 5e-6  # for each further host in a ring

HOST_COPY_BANDWIDTH = 25e9  # in bytes a second, between the host and a GPU


class KernelCost(NamedTuple):
    """The work of a kernel.

    Attributes:
        moved_bytes: What it reads and writes.
        flops: The operations of its matrix products.
        precision: A key of `Gpu.flops`.
    """

    moved_bytes: float
    flops: float = 0.0
    precision: str = "bf16"
    is_attention: bool = False


def kernel_seconds(gpu: Gpu, cost: KernelCost) -> float:
    """A kernel takes the longer of the times for its bytes and for its products."""
    efficiency = _ATTENTION_EFFICIENCY if cost.is_attention else _PRODUCT_EFFICIENCY
    computing = cost.flops / (efficiency * gpu.flops.get(cost.precision, gpu.flops["bf16"]))
    moving = cost.moved_bytes / (_MEMORY_EFFICIENCY * gpu.memory_bandwidth)
    return _KERNEL_SECONDS + max(computing, moving)


class Link(NamedTuple):
    """The bandwidth and latency of a ring through some ranks."""

    bandwidth: float
    latency: float

    @classmethod
    def between(cls, gpu: Gpu, ranks: Collection[int], per_host: int = GPUS_PER_HOST) -> "Link":
        by_host = Counter(rank // per_host for rank in ranks)
        bandwidth = _NVLINK_EFFICIENCY * gpu.nvlink_bandwidth
        if len(by_host) > 1:  # NCCL runs a ring through the network card of each of the ranks
            cards = min(by_host.values())
            bandwidth = min(bandwidth, cards * _NETWORK_EFFICIENCY * gpu.network_bandwidth)
        return cls(bandwidth, _COLLECTIVE_SECONDS + (len(by_host) - 1) * _HOP_SECONDS)

    def seconds(self, sent_bytes: float) -> float:
        return self.latency + sent_bytes / self.bandwidth


def add_gpu_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--gpu", type=str.lower, choices=GPUS, default="h100", help="the GPU (default: h100)"
    )
    group.add_argument(
        "--memory",
        type=_flags.bounded(float, 1, 4096),
        metavar="GIB",
        help="its memory, if that is not the usual (default: "
        + ", ".join(f"{gpu.memory // GIB} on {gpu.name}" for gpu in GPUS.values())
        + ")",
    )


def gpu_of(name: str, memory_gib: float | None) -> Gpu:
    """The GPU that --gpu and --memory ask for."""
    gpu = GPUS[name]
    return gpu if memory_gib is None else gpu._replace(memory=int(memory_gib * GIB))
