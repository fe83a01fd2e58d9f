"""What one rank finds out by itself for `doctor`: its versions, device, environment and kernels."""

import importlib.metadata
import os
import platform
import re
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

import parallel_state as ps
from parallel_state._launch import is_loopback

from .._shadowed_modules import PACKAGES, find_shadows
from .records import DoctorRecord

_DISTRIBUTIONS = (
    "parallel-state",
    "numpy",
    "triton",
    "transformer-engine",
    "apex",
    "megatron-core",
    "mpi4py",
)
# The prefixes of the environment variables that are reported and compared.
_VARIABLES = (
    "CUBLAS_",
    "CUDA_",
    "FI_",
    "GLOO_",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NCCL_",
    "NUM_GPUS_PER_IB_BLOCK",
    "NVTE_",
    "OMP_NUM_THREADS",
    "PYTHONPATH",
    "PYTORCH_",
    "TORCH_DIST",
    "TORCH_NCCL_",
    "TRITON_INTERPRET",
    "UB_",
    "UCC_",
    "UCX_",
)
_PER_RANK = ("CUDA_VISIBLE_DEVICES",)
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = ("beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "wekafs")


def gather_facts(device: torch.device) -> DoctorRecord:
    """This rank's record, without the timings, which the ranks measure together."""
    launch = ps.init_distributed()
    host = socket.gethostname()
    # A script that is run from this folder has it first on its path, though this command may not.
    shadows = find_shadows(PACKAGES, [os.getcwd(), *sys.path])
    record: DoctorRecord = {
        "host": host,
        "host_is_loopback": "GLOO_SOCKET_IFNAME" not in os.environ and is_loopback(host),
        "launch": {**vars(launch), "reasons": dict(launch.reasons)},
        "versions": _versions(),
        "device": _device(device),
        "visible_gpus": torch.cuda.device_count(),
        "gpu_binding": _gpu_binding(),
        "shared_triton_cache": _shared_triton_cache() if device.type == "cuda" else None,
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_VARIABLES) and name not in _PER_RANK
        },
        "shadows": shadows,
        "backends": {},
        "kernels": {},
        "fp8": "unknown",
        "import_error": None,
        "gflops": 0.0,
        "groups": {},
    }
    _check_kernels(record, device)
    return record


def _gpu_binding() -> str | None:
    """The setting by which Slurm gives each task GPUs of its own, if there is one."""
    for name in ("SLURM_GPU_BIND", "SLURM_TRES_BIND"):
        value = os.environ.get(name, "")
        if value and (name == "SLURM_GPU_BIND" or "gpu" in value):
            return None if "none" in value else f"{name}={value}"
    if count := os.environ.get("SLURM_GPUS_PER_TASK"):
        return f"SLURM_GPUS_PER_TASK={count}"
    return None


def _shared_triton_cache() -> str | None:
    """Triton's cache folder with its file system's type, if that is a network file system."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    kind = _file_system_type(Path(os.path.realpath(folder)))
    return f"{folder} ({kind})" if kind in _NETWORK_FILE_SYSTEMS else None


def _file_system_type(path: Path) -> str | None:
    """The file system type of the innermost mount above `path`, which need not exist."""
    kinds = {}  # a later mount hides an earlier one at the same point
    with suppress(OSError):
        for line in os.fsdecode(_MOUNTS.read_bytes()).split("\n")[:-1]:
            _, escaped, kind, *_ = line.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
            kinds[Path(point)] = kind
    return next((kinds[point] for point in (path, *path.parents) if point in kinds), None)


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in _DISTRIBUTIONS:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    versions |= {"CUDA": torch.version.cuda, "NCCL": None, "GPU driver": None}
    if torch.distributed.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    with suppress(OSError):
        versions["GPU driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return versions


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU ({platform.machine()})"
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability "
        f"{gpu.major}.{gpu.minor}"
    )


def _check_kernels(record: DoctorRecord, device: torch.device) -> None:
    """Fill in which back ends load, and whether their kernels agree with torch."""
    try:
        from fp8._casts import check_products, has_fp8_cores
        from layers._backends import check_triton_kernels, choose
    except Exception as error:  # a module that shadows ours can raise anything
        record["import_error"] = f"{type(error).__name__}: {error}"
        return

    backends = record["backends"]
    for requested in ("auto", "te", "triton", "apex"):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the reason is in the report
                choice = choose(requested, device)
            backends[requested] = {"name": choice.backend.name, "reason": choice.reason}
        except ps.ParallelStateError as error:
            backends[requested] = {"name": None, "reason": str(error)}

    record["kernels"] = check_products(device)
    if backends["triton"]["name"]:
        record["kernels"] |= check_triton_kernels(device)
    record["fp8"] = "native" if has_fp8_cores(device) else "emulated"
