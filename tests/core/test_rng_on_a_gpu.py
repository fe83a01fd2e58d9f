import pytest
import torch

import layers
from parallel_state import ShardSpec, StateError, rng
from tests.fp8_tests.common import assert_equal
from tests.layer_tests.cases import draw


@pytest.mark.gpu
def test_a_gpu_draws_the_cpus_values_and_honours_its_own_generator():
    spec = ShardSpec.box((300, 70), (100, 0), (50, 70))
    found, expected = (
        rng.normal_(torch.empty(50, 70, device=d), spec, name="w").cpu() for d in ("cuda", "cpu")
    )
    torch.testing.assert_close(found, expected)
    ours, theirs = (torch.Generator("cuda").manual_seed(1) for _ in range(2))
    shard = rng.normal_(torch.empty(50, 70, device="cuda"), spec, generator=ours)
    assert_equal(shard, torch.randn(300, 70, device="cuda", generator=theirs)[100:150])
    outputs = []
    for device in ("cuda", "cpu"):
        with rng.batch(1, 0):
            layer = layers.TransformerLayer(16, 32, 2, name="a", backend="torch", device=device)
            outputs.append(layer(draw(8, 2, 16).float().to(device)).cpu())
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu(only="real")
def test_dropout_refuses_to_be_captured():
    layer, x = (
        layers.TransformerLayer(16, 32, 2, device="cuda"),
        torch.randn(8, 2, 16, device="cuda"),
    )
    layer(x)
    with pytest.raises(StateError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x)
