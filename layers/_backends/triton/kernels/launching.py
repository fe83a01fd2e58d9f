"""Launching a Triton kernel, on a GPU or in the interpreter, and sizing its grid."""

import numpy as np
import torch
import triton

# Triton reads TRITON_INTERPRET as it is imported, so a later change of the variable does not count.
IS_INTERPRETED = not isinstance(triton.language.max, triton.JITFunction)


def launch(
    kernel: triton.JITFunction, programs: int, device: torch.device, *args: object, warps: int = 4
) -> None:
    """Run `kernel` on a grid of one dimension, the only one that may exceed 65,535 programs."""
    if programs:
        run(kernel, programs, device, args, warps)


@torch.compiler.disable
def run(
    kernel: triton.JITFunction,
    programs: int,
    device: torch.device,
    args: tuple[object, ...],
    warps: int,
) -> None:
    if IS_INTERPRETED:
        with np.errstate(all="ignore"):  # a GPU does not warn of overflow either
            kernel[(programs,)](*args)
        return
    with torch.cuda.device(device):  # Triton launches on the current device, wherever the data is
        kernel[(programs,)](*args, **options(warps))


def options(warps: int) -> dict[str, int | bool]:
    """Triton's compile options. Fused multiply-adds are off, as they round once and torch twice.

    These kernels are bound by memory, and do not need them.
    """
    return {"num_warps": warps, "enable_fp_fusion": False}


def blocks(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return -(-size // block)


def block_shape(columns: int, size: int) -> tuple[int, int]:
    """The height and width, both powers of two, of a block of `size` values in rows that long."""
    width = min(1 << (columns - 1).bit_length(), size)
    return size // width, width
