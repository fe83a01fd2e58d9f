"""Compile the kernels for an absent GPU, and launch them into a driver that runs nothing.

Run as `python -m tests.kernels.compile_ahead 90`, without TRITON_INTERPRET. It prints a JSON line
for each.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from fp8._casts import CastKind
from layers._backends.triton import kernels, trials
from layers._backends.triton.kernels import launching
from layers._backends.triton.kernels.tiles import Output
from layers._backends.triton.trials import Trial

from .common import reuses_fp8_pairs

BF16, FP32 = (torch.bfloat16,), (torch.float32,)
CURRENT = CastKind(torch.float8_e4m3fn, columnwise=True)
DELAYED = CURRENT._replace(is_delayed=True, records=True)
BLOCKS = CURRENT._replace(block=(1, 128), power_of_two=True)
MICROSCALED = CURRENT._replace(block=(1, 32), microscaling=True)
VARIANTS = [
    *trials.examples(),
    Trial("quantize", BF16 * 3, DELAYED),
    Trial("quantize", BF16, CURRENT._replace(is_grouped=True, records=True)),
    Trial("activation", BF16, DELAYED._replace(is_grouped=True)),
    Trial("quantize", FP32, DELAYED._replace(dtype=torch.float8_e5m2, columnwise=False)),
    Trial("quantize", FP32, BLOCKS._replace(block=(128, 128))),
    Trial("quantize", BF16, MICROSCALED._replace(block=(32, 32))),
    Trial("norm", FP32 * 2 + BF16, None, has_beta=True, zero_centered=True),
    Trial("norm_backward", FP32 * 2 + BF16, has_beta=True, zero_centered=True),
    Trial("norm", BF16 * 3, BLOCKS._replace(columnwise=False)),
    Trial("dropout_add", BF16 + FP32),
    Trial("rotate", (torch.float16, torch.float32), size=128, span=64),
    *(Trial("norm", BF16 * 3, cast, has_beta=True) for cast in (CURRENT, BLOCKS, MICROSCALED)),
    *(Trial("activation", BF16, cast) for cast in (None, CURRENT, BLOCKS, MICROSCALED)),
    *(Trial("activation_backward", BF16, cast) for cast in (None, CURRENT, BLOCKS, MICROSCALED)),
    Trial("activation", BF16, DELAYED, kind="gelu"),
    Trial("activation_backward", BF16, DELAYED, kind="geglu"),
    Trial("activation_backward", BF16, DELAYED, kind="relu"),
]


def install_driver(capability, folder):
    """Triton's own CUDA driver, on a stand-in for NVIDIA's library. Returns that library."""
    library = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_name("absent_gpu.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True
    )
    library.with_name("libcuda.so").symlink_to(library)
    loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    driver = CudaDriver()
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device=None: 0
    triton.runtime.driver.set_active(driver)
    return loaded


def describe(compiled):
    """Registers, spilled bytes, and the widths in bits of global loads and stores."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    widths = {"ld": [], "st": []}
    for kind, lanes, bits in re.findall(
        r"\b(ld|st)\.global(?:\.v(\d))?\.[bfsu](\d+)", compiled.asm["ptx"]
    ):
        widths[kind].append(int(lanes or 1) * int(bits))
    return {
        "registers": registers,
        "spilled": stack,
        "loads": widths["ld"],
        "stores": widths["st"],
        "converts": "cvt.rn.satfinite" in compiled.asm["ptx"],
        "reuses_pairs": reuses_fp8_pairs(compiled.asm["ptx"]),
    }


def main(capability, folder):
    launches = ctypes.c_int.in_dll(install_driver(capability, folder), "launches")
    launching.current_gpu, launching.current_raw_stream = lambda: 0, lambda gpu: 0
    device, run = torch.device("meta"), launching.KernelLauncher.__call__
    for variant in VARIANTS:

        def report(launcher, *args, variant=variant):
            before, kernel = launches.value, launcher.kernel
            run(launcher, *args)
            compiled = launcher.compile(*args)
            casts = any(
                isinstance(argument, Output) and argument.data is not None for argument in args
            )
            facts = {"variant": repr(variant), "kernel": kernel.__name__, "casts": casts}
            print(json.dumps(facts | {"launches": launches.value - before} | describe(compiled)))

        with (
            mock.patch.object(launching.KernelLauncher, "__call__", report),
            mock.patch(
                "layers._backends.triton.kernels.producing.capability",
                return_value=divmod(capability, 10),
            ),
        ):
            cast = variant.cast and trials.config_of(variant.cast, device)
            trials.TrialRun(variant, kernels, device, cast).results()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), folder)
