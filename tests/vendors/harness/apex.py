"""Apex's two CUDA extensions, with their signatures, their rules and no device guard."""

import importlib.machinery
import importlib.util
import sys

import torch

from . import device, norms
from .device import require

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def install(folder, norms=True, accumulation=True):
    """Lay out an `apex` package in `folder`, with the extensions that it was built with."""
    (folder / "apex/normalization").mkdir(parents=True)
    for package in ("apex", "apex/normalization"):
        (folder / package / "__init__.py").touch()
    sys.path.insert(0, str(folder))
    if norms:
        _extension(
            "fused_layer_norm_cuda",
            forward_affine,
            backward_affine,
            rms_forward_affine,
            rms_backward_affine,
        )
    if accumulation:
        _extension("fused_weight_gradient_mlp_cuda", wgrad_gemm_accum_fp32, wgrad_gemm_accum_fp16)


def forward_affine(x, shape, gamma, beta, eps, /):
    _check(shape, x, gamma, beta)
    y, mean, rstd = norms.forward(x, gamma, beta, eps)
    return _launched(x, y.to(x.dtype), mean, rstd)


def rms_forward_affine(x, shape, gamma, eps, /):
    _check(shape, x, gamma)
    y, _, rstd = norms.forward(x, gamma, None, eps)
    return _launched(x, y.to(x.dtype), rstd)


def backward_affine(grad, mean, rstd, x, shape, gamma, beta, eps, memory_efficient, /):
    _check(shape, x, gamma, beta, grad)
    require(not memory_efficient, "with memory_efficient, x is the output")
    return _launched(
        x, *(result.to(x.dtype) for result in norms.backward(grad, x, gamma, mean, rstd))
    )


def rms_backward_affine(grad, rstd, x, shape, gamma, eps, memory_efficient, /):
    _check(shape, x, gamma, grad)
    require(not memory_efficient, "with memory_efficient, x is the output")
    return _launched(
        x, *(result.to(x.dtype) for result in norms.backward(grad, x, gamma, None, rstd))
    )


def wgrad_gemm_accum_fp32(x, grad, total, /):
    require(total.dtype == torch.float32, "a float32 total")
    _accumulate(x, grad, total)


def wgrad_gemm_accum_fp16(x, grad, total, /):
    require(total.dtype == x.dtype and x.dtype.itemsize == 2, "a total in the operands' 16 bits")
    _accumulate(x, grad, total)


def _accumulate(x, grad, total):
    _check(total.shape[1:], x, grad)
    require(total.is_contiguous(), "a contiguous total")
    total.copy_(total + _launched(x, grad.float().T @ x.float())[0])


def _check(shape, x, *others):
    require(x.numel() > 0 and x.shape[1:] == tuple(shape), "at least one row of the given shape")
    require(
        x.dtype in _FLOATS and all(other.dtype == x.dtype for other in others),
        "one dtype, and not float64",
    )
    require(all(tensor.is_contiguous() for tensor in (x, *others)), "contiguous operands")


def _launched(x, *results):
    return [
        result if device.is_current(x.device) else torch.zeros_like(result) for result in results
    ]


def _extension(name, *functions):
    sys.modules[name] = module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, None)
    )
    vars(module).update({function.__name__: function for function in functions})
