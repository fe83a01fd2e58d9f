"""Ranks that hold copies of a parameter must compute its gradient alike, to the last bit."""

import pytest
import torch

import layers
from tests.layer_tests.operations import Operations


def gradients(device, tokens):
    moe = layers.MoE(64, 32, 4, bias=True, device=device, name="moe")
    x = torch.randn(tokens, 1, 64, generator=torch.Generator().manual_seed(0)).to(device)
    return torch.autograd.grad(moe(x).square().sum(), list(moe.parameters()))


def test_no_gradient_takes_the_operation_that_cuda_sums_with_atomics():
    with Operations() as operations:
        gradients("cpu", 8)
    assert operations.named("index_select") and not operations.named("index_add")


@pytest.mark.gpu
def test_the_gradients_repeat_exactly():
    for first, second in zip(gradients("cuda", 2048), gradients("cuda", 2048), strict=True):
        assert torch.equal(first, second)
