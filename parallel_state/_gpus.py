"""The GPUs that the meter, `plan` and `dry-run` know, by NVIDIA's data sheets. Needs no torch."""

import re
from typing import NamedTuple

GIB = 2**30


class Gpu(NamedTuple):
    """A GPU in its SXM form, eight to a host. Rates are peaks per second, without sparsity.

    Attributes:
        memory: The bytes that CUDA offers, which are fewer than the data sheet's.
        shared_memory: The bytes of shared memory in one multiprocessor.
        flops: By precision. FP8 is emulated in bf16 where it is missing.
        nvlink_bandwidth: In one direction, to the other GPUs of the host.
        network_bandwidth: In one direction, with a network card for each GPU as in a DGX.
    """

    name: str
    major_capability: int
    multiprocessors: int
    memory: int
    shared_memory: int
    flops: dict[str, float]
    memory_bandwidth: float
    nvlink_bandwidth: float
    network_bandwidth: float


_AMPERE = {"fp32": 19.5e12, "tf32": 156e12, "bf16": 312e12}
_HOPPER = {"fp32": 67e12, "tf32": 495e12, "bf16": 989e12, "fp8": 1979e12}
_BLACKWELL = {"fp32": 75e12, "tf32": 1100e12, "bf16": 2250e12, "fp8": 4500e12}
GPUS = {
    "a100": Gpu("A100", 8, 108, 79 * GIB, 164 << 10, _AMPERE, 2.04e12, 300e9, 25e9),
    "h100": Gpu("H100", 9, 132, 79 * GIB, 228 << 10, _HOPPER, 3.35e12, 450e9, 50e9),
    "h200": Gpu("H200", 9, 132, 139 * GIB, 228 << 10, _HOPPER, 4.8e12, 450e9, 50e9),
    "b200": Gpu("B200", 10, 148, 178 * GIB, 228 << 10, _BLACKWELL, 7.7e12, 900e9, 50e9),
}


def gpu_called(device_name: str) -> Gpu | None:
    """The GPU that CUDA gives this name, or None. Hopper's slower PCIe and NVL cards give None."""
    words = set(re.split(r"\W+", device_name.upper()))
    gpu = next((gpu for gpu in GPUS.values() if gpu.name in words), None)
    return None if gpu and gpu.major_capability == 9 and words & {"PCIE", "NVL"} else gpu
