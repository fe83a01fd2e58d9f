"""Compiling the stub for the installed torch, and the environment in which it replaces CUDA."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from parallel_state import ArgumentError

_SOURCE = Path(__file__).with_name("null_gpu.c")
LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")  # under which Triton and torch look for it
_REPLACED = ("libcudart", "libcublas", "libcublasLt", "libnccl")
_UNKNOWN = """int null_unknown(const char *name);
#define UNKNOWN(name) __attribute__((weak)) int name(void) { return null_unknown(#name); }
"""


class BuildError(ArgumentError):
    """Something that the stub needs is missing. The text says what to install."""


def cache_folder() -> Path:
    """The folder of the compiled stubs, and of the compilers' caches for dry runs."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "parallel-state", "null-gpu").absolute()


def environment(stub_folder: Path, *, is_simulated: bool) -> dict[str, str]:
    """The variables with which a new process runs on the null GPU.

    Args:
        is_simulated: Whether any rank or value is left out, which the library must know.
    """
    variables = dict(os.environ)
    for name in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "PARALLEL_STATE_SIMULATED"):
        variables.pop(name, None)
    if is_simulated:
        variables["PARALLEL_STATE_SIMULATED"] = "1"
    for name, first in (("LD_PRELOAD", LIBRARY), ("LD_LIBRARY_PATH", str(stub_folder))):
        variables[name] = os.pathsep.join(filter(None, [first, variables.get(name)]))
    variables.setdefault("OMP_NUM_THREADS", "1")
    # Otherwise each rank starts a pool of compilers, which can hang at exit on torch 2.11.
    variables.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    return variables | {
        "TRITON_LIBCUDA_PATH": str(stub_folder),
        # Tuning sees no times here, so its choices must never reach the caches of a real job.
        "TRITON_CACHE_DIR": str(stub_folder.parent / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(stub_folder.parent / "inductor"),
        "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
        "PYTORCH_KERNEL_CACHE_PATH": str(stub_folder),
        "CUDA_CACHE_DISABLE": "1",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's own kernels in Python need a real driver
        "NVTE_FUSED_ATTN": "0",  # there is no stub of cuDNN
        "TORCH_GLOO_LAZY_INIT": "1",  # so that Gloo never connects
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }


def build() -> Path:
    """Compile the stub unless it is cached, and return its folder."""
    _check_torch()
    inputs = [_SOURCE.read_bytes(), Path(__file__).read_bytes(), *map(bytes, _real_libraries())]
    digest = hashlib.sha256(b"\0".join(inputs)).hexdigest()[:12]
    folder = cache_folder() / f"torch-{importlib.metadata.version('torch')}-{digest}"
    if (folder / LIBRARY).exists():
        return folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            draft = Path(name)
            _compile(draft)
            for other in _OTHER_NAMES:
                (draft / other).symlink_to(LIBRARY)
            for file in (*_OTHER_NAMES, LIBRARY):  # another process may be building it too
                (draft / file).replace(folder / file)
    except OSError as error:
        raise BuildError(
            f"The null GPU cannot be built in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a "
            "folder that you can write to."
        ) from error
    return folder


def _check_torch() -> None:
    import torch

    if sys.platform != "linux":
        raise BuildError(f"A dry run needs Linux, and this is {sys.platform}.")
    if not (torch.version.cuda or "").startswith("13."):
        kind = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        raise BuildError(
            f"A dry run needs no GPU, but it needs torch's build for CUDA 13, and torch "
            f"{torch.__version__} {kind}. `pip install torch` in a new environment gives it."
        )


def _compile(folder: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    for program in (compiler[0], "nm"):
        if shutil.which(program) is None:
            raise BuildError(
                f"The null GPU is compiled at first use, but there is no `{program}` on PATH. "
                "Install a C compiler, such as gcc, or name yours in CC."
            )
    unknown = folder / "unknown.c"
    unknown.write_text(_UNKNOWN + "".join(f"UNKNOWN({name})\n" for name in sorted(_functions())))
    command = [
        *compiler,
        *("-std=gnu11", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", f"-o{folder / LIBRARY}"),
        f"-DNULL_CUDA_VERSION={_macro('cuda_runtime_api.h', 'CUDART_VERSION')}",
        f"-DNULL_CUBLAS_VERSION={_version('cublas_api.h', 'CUBLAS_VER')}",
        f"-DNULL_NCCL_VERSION={_version('nccl.h', 'NCCL')}",
        f"-I{_find('nvidia', '*/include/driver_types.h').parent}",
        # NVIDIA's wheels lack crt/, which that header includes.
        f"-I{_find('triton', 'backends/nvidia/include/crt').parent}",
        *(str(_SOURCE), str(unknown), "-ldl", "-lm", "-lpthread"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(
            f"`{compiler[0]}` could not compile the null GPU. Name a working C compiler in CC. It "
            f"said:\n{result.stderr.strip()}"
        )


def _functions() -> set[str]:
    """Every function of the libraries that the stub replaces, so that none can reach a real GPU."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", *_real_libraries()], text=True)
    names = re.findall(r" [TW] ((?:__cuda|cuda|cublas|nccl)[A-Z]\w+)", listing)
    # The driver and NVML are in no wheel.
    header = _find("nvidia", "*/include/cuda.h").read_text()
    names += re.findall(r"\b(cu[A-Z]\w+)", header)
    looked_up = _find("torch", "lib/libc10_cuda.so").read_bytes()
    names += [name.decode() for name in re.findall(rb"(?<=\0)nvml[A-Z]\w+(?=\0)", looked_up)]
    return set(names)


def _real_libraries() -> list[Path]:
    return [_find("nvidia", f"*/lib/{name}.so.*").resolve() for name in _REPLACED]


def _find(package: str, pattern: str) -> Path:
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        if paths := sorted(Path(folder).glob(pattern)):  # cu13/ comes before CUDA 12's folders
            return paths[0]
    raise BuildError(
        f"The null GPU is built from {package}/{pattern}, which is not installed. It comes with "
        "torch's wheel for CUDA: run `pip install torch` in a new environment."
    )


def _macro(header: str, name: str) -> int:
    (value,) = re.findall(
        rf"#define {name} +(\d+)", _find("nvidia", f"*/include/{header}").read_text()
    )
    return int(value)


def _version(header: str, prefix: str) -> int:
    major, minor, patch = (
        _macro(header, f"{prefix}_{part}") for part in ("MAJOR", "MINOR", "PATCH")
    )
    return major * 10000 + minor * 100 + patch
