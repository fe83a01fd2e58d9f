"""What "auto" gives on a GPU with a vendor and Triton: our kernels around the vendor's products."""

from unittest import mock

import pytest
import torch

import fp8
import layers
import parallel_state as ps
from layers._backends import ACTIVATIONS, select
from tests.fp8_tests.common import RECIPES, draw
from tests.marks import slow

from .compare import allow_tf32, assert_same, randomize, step
from .hosts import APEX, APEX_GPU, TE, TE_GPU, on

pytest.importorskip("triton")

# A process that sees a GPU compiles kernels, and cannot interpret them on a CPU.
CPU_HOSTS = [] if torch.cuda.is_available() else TE[-1:] + APEX


def bring_triton_back():
    select._LOADERS["triton"] = ("Triton", select._load_triton)
    select._probe.cache_clear()
    select._best.cache_clear()
    select._logged_choice.cache_clear()


@pytest.mark.parametrize("name", ["off", slow("delayed"), slow("block")])
@on(CPU_HOSTS + TE_GPU + APEX_GPU)
def test_a_layer_trains_as_on_the_torch_back_end(rank, name):
    bring_triton_back()
    allow_tf32()

    def results(backend):
        torch.manual_seed(0)
        options = {
            "activation": "swiglu",
            "attention_dropout": 0,
            "name": "a",
            "device": rank.device,
        }
        layer = randomize(layers.TransformerLayer(32, 48, 2, backend=backend, **options))
        for _ in range(2):
            with ps.rng.batch(0, 0):
                found = step(
                    layer,
                    draw(9, 3, 32).to(rank.device),
                    fp8.autocast(name != "off", recipe=RECIPES.get(name)),
                )
        return layer.backend, found

    backend, found = results("auto")
    assert_same(found, results("torch")[1], 5e-3 if name == "off" else 0.1)
    if backend != "te":
        assert backend == "triton" and rank.calls["backward_affine"]
        return
    assert (
        rank.calls["layernorm_bwd"]
        and not rank.calls["quantize"]
        and not rank.calls["fp8_transpose"]
    )
    assert bool(rank.calls["generic_gemm"]) == (name != "block")


@on(CPU_HOSTS[:1] + TE_GPU)
def test_an_activation_that_te_lacks_goes_to_our_kernel(rank):
    from layers._backends.triton import kernels

    bring_triton_back()
    backend = select.choose("auto", rank.device).backend
    x = draw(4, 16).to(rank.device)
    with mock.patch.object(kernels, "activation", wraps=kernels.activation) as ours:
        for kind in ACTIVATIONS:
            backend.activation(x, kind, None)
    by_us = {call.args[1] for call in ours.call_args_list}
    by_te = {kind for kind in ACTIVATIONS if rank.calls[kind]}
    assert by_te == {"gelu", "silu", "geglu", "swiglu"}
    assert by_us == ACTIVATIONS.keys() - by_te - {"relu"}  # torch's ReLU is one kernel
