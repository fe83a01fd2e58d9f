"""Running two modules on the same data, and comparing all that they compute."""

import contextlib

import torch

# The largest relative L2 error between two sound implementations.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def allow_tf32():
    """Float32 products then go to TE. Its CPU substitute does not round them."""
    torch.backends.cuda.matmul.fp32_precision = "tf32"


@torch.no_grad()
def randomize(module):
    """Initial values hide mistakes: biases are zero and gammas one. These are exact in bfloat16."""
    for parameter in module.parameters():
        parameter.copy_(
            (torch.randn(parameter.shape) * (0.15 if parameter.dim() > 1 else 0.5)).bfloat16()
        )
    return module


def step(module, x, region=None, **arguments):
    """The output and every gradient, by name. Only the forward pass runs inside `region`."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    with region or contextlib.nullcontext():
        y = module(x, **arguments)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    return {"output": y.detach(), "input": x.grad, **gradients}


def assert_same(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), name
        if name.endswith(("key_bias", "k_norm.bias")) and tolerance:
            continue  # softmax ignores it, so its gradient is rounding error
        error, size = (ours[name].double() - expected.double()).norm(), expected.double().norm()
        assert error <= tolerance * size, f"{name} is off by {error / size:.1e}"
