"""The CPU in the role of a GPU that is not the current one."""

import contextlib

import torch

from layers._backends import select, vendor

_current = [torch.device("cuda", 0)]


def hide_triton():
    """The vendor's own kernels then run."""
    select._LOADERS["triton"] = ("Triton", lambda: "Triton is not installed")


def install(triton=False):
    if not triton:
        hide_triton()
    vendor.DEVICE_TYPE = "cpu"
    vendor.current_gpu = lambda: 0  # torch's build for CUDA would ask the driver
    torch.cuda.device = _make_current


def is_current(device):
    return _current[-1] == device


@contextlib.contextmanager
def _make_current(device):
    _current.append(torch.device(device))
    try:
        yield
    finally:
        _current.pop()


def require(condition, rule):
    """A rule of the real kernel, which would raise or, worse, read the wrong memory."""
    if not condition:
        raise RuntimeError(f"The real kernel demands this: {rule}")


def vjp(function, grad, x):
    # A layer calls its kernels below autograd, which a real one has no use for.
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(key, False):
        x = x.detach().float().requires_grad_()
        y = function(x)
        return torch.autograd.grad(y, x, grad.float().reshape(y.shape))[0]
