"""What layers ask of a GPU: the operations' names on meta tensors, and their values on one."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fp8
import layers
import parallel_state as ps
from layers._backends.native import TorchBackend
from tests.layer_tests.cases import assert_near, draw


class Operations(TorchDispatchMode):
    """Each operation's name, with its arguments' shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(
            (
                func.overloadpacket.__name__,
                tree_map_only(torch.Tensor, lambda x: tuple(x.shape), args),
            )
        )
        return func(*args, **(kwargs or {}))

    def named(self, text):
        return [call for call in self.calls if text in call[0]]


@contextmanager
def gpu_with(kernel):
    with (
        mock.patch("torch.backends.cuda.can_use_flash_attention", return_value=kernel == "flash"),
        mock.patch("torch.backends.cuda.can_use_efficient_attention", return_value=True),
        Operations() as operations,
    ):
        yield operations


def qkv(device, dtype, groups=2):
    shapes = (24, 2, 4, 16), (56, 2, groups, 16), (56, 2, groups, 16)
    return [
        draw(*shape, seed=seed).to(device, dtype).requires_grad_()
        for seed, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_the_last_queries_of_a_causal_sequence_get_the_call_that_torchs_own_mask_makes(kernel):
    q, k, v = qkv("meta", torch.bfloat16, groups=4)
    with gpu_with(kernel) as ours:
        TorchBackend().attention(q, k, v, None, True, 0.25)
    mask = causal_lower_right(24, 56)
    with (
        mock.patch(
            "torch.nn.attention.bias.can_use_flash_attention", return_value=kernel == "flash"
        ),
        mock.patch("torch.nn.attention.bias.can_use_efficient_attention", return_value=True),
        mock.patch("torch.nn.attention.bias._validate_sdpa_input"),
        Operations() as theirs,
    ):
        F.scaled_dot_product_attention(*(x.permute(1, 2, 0, 3) for x in (q, k, v)), mask, 0.25)
    assert ours.named("attention") == theirs.named("attention") != []
    assert not ours.named("tril")


def test_kernels_without_grouped_heads_get_copies_of_them():
    q, k, v = qkv("meta", torch.bfloat16)
    with gpu_with("efficient") as operations:
        TorchBackend().attention(q, k, v, None, True, 0.0)
    assert operations.named("attention")[0][1][1] == (2, 56, 4, 16)
    with mock.patch.object(
        F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention
    ) as attention:
        TorchBackend().attention(
            q, k, v, torch.ones(24, 56, dtype=torch.bool, device="meta"), False, 0.0
        )
    assert (
        attention.call_args.args[1].shape[1] == 4 and not attention.call_args.kwargs["enable_gqa"]
    )


def test_a_query_that_sees_no_key_gets_zeros_even_from_a_kernel_that_masks_with_a_finite_number(
    monkeypatch,
):
    layer = layers.TransformerLayer(16, 16, 2, self_attn_mask_type="padding").eval()
    x, hidden = draw(4, 2, 16).float(), torch.tensor([[False, False, True, True], [True] * 4])
    expected, real = layer(x, hidden), F.scaled_dot_product_attention

    def like_cudnn(q, k, v, allowed, *args, **kwargs):
        return real(q, k, v, torch.where(allowed, 0.0, -65504.0), *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", like_cudnn)
    torch.testing.assert_close(layer(x, hidden), expected)


@pytest.mark.parametrize("mode", ["plain", "autocast", "fp8"])
def test_the_weights_of_q_k_and_v_are_not_concatenated(mode):
    projection = layers.TransformerLayer(16, 16, 2, bias=False).self_attention.layernorm_qkv
    with (
        Operations() as operations,
        torch.autocast("cpu", enabled=mode == "autocast"),
        fp8.autocast(mode == "fp8"),
    ):
        projection(torch.ones(4, 2, 16)).sum().backward()
    assert not operations.named("cat") and operations.named("mm")


def test_torchs_tools_see_each_product_of_q_k_and_v():
    projection = layers.TransformerLayer(16, 16, 2).self_attention.layernorm_qkv
    x = draw(4, 2, 16).float().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        projection(x).square().sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 8 * 16 * 48

    def keeps_products(context, operation, *args, **kwargs):
        return operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)

    contexts = partial(create_selective_checkpoint_contexts, keeps_products)
    loss = checkpoint(
        lambda x: projection(x).square().sum(), x, use_reentrant=False, context_fn=contexts
    )
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.grad)


def test_rms_norm_takes_torchs_fused_kernel():
    layer = layers.RMSNorm(16, device="meta", params_dtype=torch.bfloat16)
    with mock.patch.object(
        torch.ops.aten, "_fused_rms_norm", wraps=torch.ops.aten._fused_rms_norm
    ) as forward:
        y = layer(torch.empty(4, 16, dtype=torch.bfloat16, device="meta"))
    with Operations() as backward:
        y.backward(torch.empty_like(y))
    assert forward.call_args.args[0].dtype == torch.bfloat16
    assert backward.named("_fused_rms_norm_backward") and not backward.named("mul")


def test_dropout_is_refused_while_a_cuda_graph_is_captured():
    layer = layers.TransformerLayer(16, 16, 2)
    with (
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
    ):
        assert layer.eval()(torch.ones(4, 2, 16)).isfinite().all()
        with pytest.raises(ps.StateError, match="every replay would drop the same elements"):
            layer.train()(torch.ones(4, 2, 16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float32, 1e-4)], ids=str
)
def test_a_gpu_attends_from_the_last_queries_as_the_cpu_does(dtype, tolerance):
    def results(device, dtype):
        inputs = qkv(device, dtype)
        y = TorchBackend().attention(*inputs, None, True, 0.0)
        return y, *torch.autograd.grad(y, inputs, draw(*y.shape, seed=9).to(y))

    for found, expected in zip(results("cuda", dtype), results("cpu", torch.float64), strict=True):
        assert_near(found, expected.detach(), tolerance, "attention")
