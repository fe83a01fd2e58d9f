"""What the `parallel_state` logger says of back ends, and of kernels that fall back."""

import logging

import pytest
import torch

import layers
from layers._backends import select
from layers._backends.triton import backend as triton_backend
from layers._backends.triton import kernels
from parallel_state._log import log_once

from .common import TORCH, draw, interpreted


@pytest.fixture
def logged(caplog):
    """Gives the messages that hold some text, in a process that has logged nothing yet."""
    log_once.cache_clear()
    select._logged_choice.cache_clear()
    caplog.set_level(logging.INFO, "parallel_state")
    return lambda text: [message for message in caplog.messages if text in message]


def attend(length, value_size=8, **arguments):
    attention = layers.DotProductAttention(2, (8, value_size))
    sizes = 8, 8, value_size
    return attention(*(draw(length, 1, 2, size) for size in sizes), **arguments)


def test_the_back_end_of_each_kind_of_device_is_logged_once(logged):
    for device in ("cpu", "meta", "cpu"):
        layers.LayerNorm(4, device=device)(torch.ones(2, 4, device=device))
    assert logged("back end") == [
        "Layers on cpu devices use the torch back end: Transformer Engine, Triton and Apex serve "
        "CUDA devices only.",
        "Layers on meta devices use the torch back end: meta tensors have no values to compute.",
    ]


def test_each_back_end_that_is_passed_over_is_logged_with_its_reason(logged, monkeypatch):
    monkeypatch.setattr(select, "_probe", lambda name: f"{name} is broken")
    monkeypatch.setattr(select, "_best", select._best.__wrapped__)
    with pytest.warns(UserWarning, match="fall back to the torch back end"):
        select.choose("auto", torch.device("cuda", 1))
    (message,) = logged("Layers on cuda devices use the torch back end")
    assert all(f"{name} is broken" in message for name in ("te", "apex", "triton"))


@interpreted
def test_a_kernel_that_fails_its_check_is_logged(logged, monkeypatch):
    backend = triton_backend.TritonBackend(TORCH, "triton", strict=False)
    monkeypatch.setattr(kernels, "activation", lambda x, *_: x)
    with pytest.warns(UserWarning, match="failed its check"):
        backend.activation(draw(4, 16), "swiglu", None)
    (message,) = logged("kernel activation failed its check on cpu")
    assert "The torch back end takes its place" in message


def test_a_kernel_that_is_first_needed_in_a_cuda_graph_is_logged(logged, monkeypatch):
    backend = triton_backend.TritonBackend(TORCH, "triton", strict=True)
    monkeypatch.setattr(triton_backend, "is_capturing", lambda device: True)
    for _ in range(2):
        backend.activation(draw(4, 16), "swiglu", None)
    assert len(logged("kernel activation cannot be checked")) == 1


@pytest.mark.parametrize(
    ("arguments", "fallback"),
    [
        ({"value_size": 4}, "torch's unfused kernel"),
        ({"window_size": (2, 0)}, "torch's kernel with a bias"),
        ({"window_size": (2, 0), "value_size": 4}, "plain products"),
    ],
)
def test_attention_logs_each_fallback_once(logged, arguments, fallback):
    attend(8)
    assert not logged("falls back")
    for length in (8, 16):
        attend(length, **arguments)
    (message,) = logged("falls back")
    assert fallback in message


def test_short_attention_with_dropout_logs_its_mask(logged):
    attention = layers.DotProductAttention(2, 8, attention_dropout=0.5, name="attention")
    attention(*[draw(8, 1, 2, 8)] * 3, cu_seqlens=torch.tensor([0, 3, 8]))
    assert len(logged("falls back to a mask in memory")) == 1


def test_traced_code_logs_nothing_and_stays_one_graph(logged):
    attention = layers.DotProductAttention(2, (8, 4))
    compiled = torch.compile(attention, backend="eager", fullgraph=True)
    compiled(*(draw(8, 1, 2, size) for size in (8, 8, 4)))
    assert not logged("back end") + logged("falls back")
