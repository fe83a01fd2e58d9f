"""Which operations the layers ask of torch."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fp8
import layers
import parallel_state as ps
from layers._backends.native import Backend
from tests.layer_tests.cases import draw
from tests.layer_tests.operations import Operations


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


def test_a_layer_still_counts_its_writes_and_restores_autocast():
    layer = layers.Linear(16, 16, fuse_wgrad_accumulation=True)
    main_grad = layer.weight.main_grad = torch.zeros(16, 16)
    x = draw(4, 16).float()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        assert torch.is_autocast_enabled("cpu") and (2 * y).requires_grad
        y.sum().backward()
    assert main_grad._version > 0
    # Autocast would have rounded the product to bfloat16.
    torch.testing.assert_close(main_grad, x.bfloat16().float().sum(0).expand(16, 16))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_an_mlp_frees_its_second_products_inputs_before_the_first_ones_gradients(retain_graph):
    saved, alive = [], []

    def pack(x):
        if x.shape == (4, 24):
            saved.append(weakref.ref(x))
        return x

    def input_gradient(*args, real=Backend.input_gradient):
        alive.append(sum(one() is not None for one in saved))
        return real(*args)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        y = layers.LayerNormMLP(16, 24)(torch.ones(4, 16))
    with mock.patch.object(Backend, "input_gradient", input_gradient):
        y.sum().backward(retain_graph=retain_graph)
    assert alive == [2, 2 * retain_graph]


def test_a_tensor_subclass_sees_only_operations_that_autograd_has_decomposed():
    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

        def __init__(self, inner):
            self.inner = inner

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            assert not func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"), func
            args = tree_map_only(Wrapper, lambda x: x.inner, args)
            return tree_map_only(torch.Tensor, Wrapper, func(*args, **(kwargs or {})))

    layer, x = layers.Linear(16, 16), draw(4, 16).float()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(Wrapper(x)).inner, layer(x))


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


@pytest.mark.gpu
def test_rms_norm_takes_torchs_fused_kernel():
    layer = layers.RMSNorm(16, device="cuda", params_dtype=torch.bfloat16, backend="torch")
    with mock.patch.object(torch, "_fused_rms_norm", wraps=torch._fused_rms_norm) as forward:
        y = layer(torch.ones(4, 16, dtype=torch.bfloat16, device="cuda"))
    with Operations() as backward:
        y.backward(torch.ones_like(y))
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
