"""The products that a GPU computes natively, against their emulation."""

import pytest
import torch

import fp8
import layers
import parallel_state as ps
from fp8 import _matmul
from tests.fp8_tests.common import RECIPES, draw


def outputs_and_gradients(recipe, tokens, device="cpu", dtype=torch.float32, widths=(24, 40)):
    layer = layers.Linear(*widths, name="fc", backend="torch", device=device, params_dtype=dtype)
    torch.nn.init.ones_(layer.bias)
    x = draw(tokens, widths[0]).to(device, dtype).requires_grad_()
    with fp8.autocast(recipe=recipe):
        y = layer(x)
    y.backward(draw(tokens, widths[1], seed=1).to(y))
    return [tensor.cpu() for tensor in (y, x.grad, layer.weight.grad, layer.bias.grad, *layer.state_dict().values())]


@pytest.mark.parametrize("tokens", [0, 1, 15, 17, 32])
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_the_gpu_path_obeys_cudas_rules_and_equals_the_emulation(name, tokens, monkeypatch):
    expected, calls, real = outputs_and_gradients(RECIPES[name], tokens), [], torch._scaled_mm

    def strict(left, right, *args, **kwargs):  # what torch's CUDA kernel checks and its CPU kernel does not
        assert left.stride(1) == 1 and right.stride(0) == 1 and not right.shape[0] % 16 and not right.shape[1] % 16
        assert torch.float8_e4m3fn in (left.dtype, right.dtype) and kwargs["bias"] is None
        calls.append(left.shape)
        return real(left, right, *args, **kwargs)

    monkeypatch.setattr(torch, "_scaled_mm", strict)
    monkeypatch.setattr(_matmul, "has_fp8_cores", lambda device: True)
    torch.testing.assert_close(outputs_and_gradients(RECIPES[name], tokens), expected, rtol=1e-5, atol=1e-5)
    assert len(calls) == (3 if tokens else 0)


def test_operands_that_cuda_would_refuse_are_refused_here():
    square = torch.zeros(16, 16).to(torch.float8_e5m2)
    with pytest.raises(ps.ArgumentError, match="column-major"):
        _matmul.check_cuda_rules(square, square)
    with pytest.raises(ps.ArgumentError, match="at most one operand may be E5M2"):
        _matmul.check_cuda_rules(square, square.t())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [0, 17, 256])
@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_agrees_with_the_cpu(name, tokens):
    found, expected = (
        outputs_and_gradients(RECIPES[name], tokens, d, torch.bfloat16, (64, 96)) for d in ("cuda", "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
