"""The one place from which kernels are launched."""

from typing import Any

import numpy as np
import torch
import triton

# Triton reads TRITON_INTERPRET as it is imported, so a later change of the variable does not count.
IS_INTERPRETED = not isinstance(triton.language.max, triton.JITFunction)


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, warps: int = 4) -> None:
    """Run `kernel` on a grid of one dimension, the only one that may exceed 65,535 programs."""
    if programs:
        run(kernel, programs, device, args, warps)


@torch.compiler.disable
def run(
    kernel: Any, programs: int, device: torch.device, args: tuple[Any, ...], warps: int
) -> None:
    if IS_INTERPRETED:
        with np.errstate(all="ignore"):  # a GPU overflows without a word, too
            kernel[(programs,)](*args)
        return
    with torch.cuda.device(device):  # Triton launches on the current device, wherever the data is
        kernel[(programs,)](*args, **options(warps))


def options(warps: int) -> dict[str, Any]:
    """Fused multiply-adds are off, because they round once where torch rounds twice.

    These kernels are bound by memory, and do not need them.
    """
    return {"num_warps": warps, "enable_fp_fusion": False}


def blocks(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return -(-size // block)


def power_of_two(size: int, limit: int) -> int:
    """The smallest power of two that holds `size`, up to `limit`."""
    return min(1 << (size - 1).bit_length(), limit)
