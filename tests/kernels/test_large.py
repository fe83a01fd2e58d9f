"""Tensors of more than 2**31 elements, whose last rows a 32-bit offset would miss.

A GPU runs every program. The interpreter runs only the last few, so the rest of the memory is never
touched.
"""

import pytest
import torch
from triton.runtime import interpreter

from fp8._casts.cast import Quantized
from layers._backends.interface import CrossEntropyRows, Norm, NormInputs, RowDropout, Slots
from layers._backends.triton import kernels
from layers._backends.triton.kernels import launching
from parallel_state.rng._dropout import Mask
from tests import null_gpu

from .common import (
    BF16,
    E4M3,
    TOLERANCE,
    TORCH,
    assert_near,
    assert_same_bits,
    draw,
    on_each_device,
    quantizer,
)

COLUMNS = 256
TAIL = 16  # the rows that are checked
ROWS = 2**31 // COLUMNS + 128


@pytest.fixture
def large(device, monkeypatch):
    """A matrix that ends in random rows."""
    if device == "cuda":
        if null_gpu.GPU:
            pytest.skip("needs a real GPU")
        if torch.cuda.mem_get_info()[0] < 20 * 2**30:
            pytest.skip("needs 20 GiB of free GPU memory")
        x = torch.zeros(ROWS, COLUMNS, dtype=BF16, device=device)
    else:
        run_only_the_last_programs(monkeypatch)
        x = torch.empty(ROWS, COLUMNS, dtype=BF16)
    x[-128:] = draw(128, COLUMNS, dtype=BF16, device=device)
    yield x
    del x
    torch.cuda.empty_cache()


def run_only_the_last_programs(monkeypatch, count=16):
    run, builder = launching.KernelLauncher.__call__, interpreter.interpreter_builder

    def run_last(launcher, *args):
        def set_index(x, y, z):
            builder.grid_idx = (launcher.programs - count + x, y, z)

        monkeypatch.setattr(builder, "set_grid_idx", set_index)
        run(launching.KernelLauncher(launcher.kernel, count, torch.device("cpu"), 4), *args)

    monkeypatch.setattr(launching.KernelLauncher, "__call__", run_last)
    # A copy of each onto itself.
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)


@on_each_device
@pytest.mark.parametrize("name", ["delayed", "1 x 32"])
def test_casts(device, large, name):
    found = kernels.quantize(large, quantizer(name, device))
    expected = TORCH.quantize(large[-128:].cpu(), quantizer(name, "cpu"))
    assert_same_bits(found.data[-128:], expected.data)
    assert_same_bits(found.columnwise.data[-128:], (expected.columnwise or expected).data)
    if found.block is not None:
        assert_same_bits(found.plain_scale_inv()[-128:], expected.scale_inv)


@on_each_device
def test_the_transpose(device, large):
    data = large.view(E4M3)
    assert_same_bits(kernels.column_major(Quantized(data, None)).data[-TAIL:], data[-TAIL:])


@on_each_device
def test_norms(device, large):
    others = draw(COLUMNS, dtype=BF16, device=device), None, Norm(1e-5, False)

    def results(backend, x):
        inputs = NormInputs(x, *others)
        y, mean, rstd = backend.norm(inputs, BF16, None)
        return y[-TAIL:], backend.norm_backward(y, inputs, mean, rstd)[0][-TAIL:]

    for ours, theirs in zip(results(kernels, large), results(TORCH, large[-TAIL:]), strict=True):
        assert_near(ours, theirs, TOLERANCE[BF16])


@on_each_device
def test_activations(device, large):
    y = kernels.activation(large, "swiglu", None)
    assert_near(y[-TAIL:], TORCH.activation(large[-TAIL:], "swiglu", None), TOLERANCE[BF16])
    expected = TORCH.activation_backward(y[-TAIL:], large[-TAIL:], "swiglu", None)
    assert_near(
        kernels.activation_backward(y, large, "swiglu", None)[-TAIL:], expected, TOLERANCE[BF16]
    )


@on_each_device
def test_dropout(device, large):
    x, mask, positions = large[:, None], Mask(0.5, 7, 1, True), torch.arange(ROWS, device=device)
    expected = TORCH.dropout_add(x[-TAIL:], x[-TAIL:], RowDropout(mask, positions[-TAIL:], ROWS))
    assert_same_bits(kernels.dropout_add(x, x, RowDropout(mask, positions, ROWS))[-TAIL:], expected)


@on_each_device
def test_rotary_positions(device, large):
    x = large.view(ROWS // 128, 1, 128, COLUMNS)
    cos, sin = (
        draw(1, 1, 1, COLUMNS, device=device, seed=seed).expand(len(x), 1, 1, -1) for seed in (1, 2)
    )
    expected = TORCH.rotate(x[-1:], cos[-1:], sin[-1:])
    assert_near(kernels.rotate(x, cos, sin)[-1, 0, -TAIL:], expected[0, 0, -TAIL:], TOLERANCE[BF16])


@on_each_device
def test_the_sum_of_experts_rows(device, large):
    numbers = torch.arange(ROWS, device=device)
    slots, weights = Slots(numbers, numbers[:, None]), torch.full((ROWS, 1), 2.0, device=device)
    assert_same_bits(kernels.sum_slots(large, slots, weights)[-TAIL:], 2 * large[-TAIL:])
    of_rows, of_weights = kernels.sum_slots_backward(large, large, slots, weights)
    assert_same_bits(of_rows[-TAIL:], 2 * large[-TAIL:])
    assert_near(of_weights[-TAIL:, 0], large[-TAIL:].float().square().sum(1), 1e-5)


@on_each_device
def test_cross_entropy(device, large):
    def results(backend, logits):
        top, total, _ = backend.softmax_sums(logits, False, lambda top: top)
        rows = CrossEntropyRows(top, total.log(), torch.ones_like(top).long(), torch.ones_like(top))
        return total[-TAIL:], backend.cross_entropy_gradient(logits, COLUMNS, rows, 0.0, COLUMNS)[
            -TAIL:
        ]

    for ours, theirs in zip(results(kernels, large), results(TORCH, large[-TAIL:]), strict=True):
        assert_near(ours, theirs, TOLERANCE[BF16])
