"""Which of torch's CUDA kernels attention gets, eagerly and compiled."""

import itertools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

import layers
from parallel_state import _torch_private
from tests.layer_tests.operations import Operations

pytestmark = pytest.mark.gpu


def heads(length, count, size=64, dtype=torch.bfloat16):
    return torch.zeros(length, 1, count, size, dtype=dtype, device="cuda")


def eager_and_compiled_kernels(attention, *tensors, **keywords):
    with Operations() as operations:
        attention(*tensors, **keywords)
    targets = []

    def record(graph, _inputs):
        targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record)
    torch.compile(attention, backend=backend, fullgraph=True)(*tensors, **keywords)
    compiled = {one.overloadpacket.__name__ for one in targets if "attention" in str(one)}
    return {name for name, _ in operations.named("attention")}, compiled


def test_our_conditions_for_flash_attention_are_torchs():
    dtypes = torch.float16, torch.bfloat16, torch.float32
    sizes = (8, 8), (64, 32), (192, 192), (264, 264)
    for dtype, (size, value_size), keys, step in itertools.product(dtypes, sizes, (0, 5), (1, 2)):
        q = heads(4, 4, size * step, dtype)[..., ::step]
        k, v = heads(keys, 2, size, dtype), heads(keys, 2, value_size, dtype)
        permuted = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        params = torch.backends.cuda.SDPAParams(*permuted, None, 0.0, False, True)
        expected = torch.backends.cuda.can_use_flash_attention(params)
        assert _torch_private.has_flash_attention(q, k, v) == expected
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert not _torch_private.has_flash_attention(*[heads(4, 2)] * 3)


@pytest.mark.parametrize("length", [200, 512])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"window_size": (15, 0)}, {"cu_seqlens": torch.tensor([0, 50, 200])}],
    ids=["grouped queries", "window", "packed"],
)
def test_a_full_graph_gets_the_kernel_that_eager_code_gets(length, keywords):
    attention = layers.DotProductAttention(4, 64, 2, backend="torch")
    tensors = heads(length, 4), heads(length, 2), heads(length, 2)
    eager, compiled = eager_and_compiled_kernels(attention, *tensors, **keywords)
    assert eager == compiled and len(eager) == 1


@pytest.fixture
def cudnn_allowed():
    was_allowed = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_allowed)


@pytest.mark.usefixtures("cudnn_allowed")
def test_cudnn_is_left_only_round_lengths_unless_the_user_chose_kernels():
    def may_use_cudnn(queries, keys):
        with _torch_private.cudnn_for_round_lengths(heads(queries, 1), heads(keys, 1)):
            return torch.backends.cuda.cudnn_sdp_enabled()

    assert not may_use_cudnn(1000, 1024) and not may_use_cudnn(1024, 1000)
    assert may_use_cudnn(512, 1024)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        assert may_use_cudnn(1000, 1000)


@pytest.mark.usefixtures("cudnn_allowed")
def test_the_layer_keeps_other_lengths_from_cudnn():
    attention = layers.DotProductAttention(4, 64, backend="torch")
    eager, compiled = eager_and_compiled_kernels(attention, *[heads(200, 4)] * 3)
    assert eager == compiled and "cudnn" not in str(eager)
    assert torch.backends.cuda.cudnn_sdp_enabled()
