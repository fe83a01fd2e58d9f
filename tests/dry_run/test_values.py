"""CUDA's operators give the values of float64 on a CPU: on the null GPU, as on a real one."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import null_gpu
from tests.kernels.common import BF16, E4M3, FP32, assert_near, draw

pytestmark = pytest.mark.gpu
only_null = pytest.mark.gpu(only="null")
TOLERANCE = {FP32: 1e-5, BF16: 1e-2}


def assert_same_passes(function, shapes, dtype, reference=None):
    inputs = [draw(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]

    def passes(function, **place):
        leaves = [x.to(**place).requires_grad_() for x in inputs]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, draw(*y.shape, dtype=dtype, seed=9).to(y))

    expected = passes(reference or function, dtype=torch.float64)
    for ours, theirs in zip(passes(function, device="cuda"), expected, strict=True):
        assert_near(ours, theirs, TOLERANCE[dtype])


FUNCTIONS = {
    "numbers": lambda x, w: (0.1 * x + 2**w).where(x > -1, 0.5) % 64,
    "mask": lambda x, w: x[x > 0] * w.sum(),
    "layer_norm": lambda x, w: F.layer_norm(x, (16,), w, w),
    "rms_norm": lambda x, w: F.rms_norm(x, (16,), w, 1e-5),
    "softmax": lambda x, w: (x * w).softmax(-1, dtype=FP32) + x.log_softmax(-1, dtype=FP32),
    "linear": lambda x, w: F.linear(x, x.flatten(0, 1)[:16], w),
    "logsigmoid": lambda x, w: F.logsigmoid(x * w),
    "in place": lambda x, w: x.clone().mul_(w).add_(1),
}


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operator_and_its_gradients(name, dtype):
    assert_same_passes(FUNCTIONS[name], [(3, 8, 16), (16,)], dtype)


@pytest.mark.parametrize(
    ("backend", "dtype", "keys", "groups", "options"),
    [
        (SDPBackend.FLASH_ATTENTION, BF16, 20, 4, {"is_causal": True}),
        (SDPBackend.FLASH_ATTENTION, BF16, 28, 2, {"enable_gqa": True, "scale": 0.2}),
        (SDPBackend.EFFICIENT_ATTENTION, FP32, 28, 4, {"is_causal": True}),
        (SDPBackend.EFFICIENT_ATTENTION, FP32, 32, 4, {"attn_mask": ...}),
    ],
    ids=str,
)
def test_fused_attention(backend, dtype, keys, groups, options):
    shapes = [(2, 4, 20, 16), *[(2, groups, keys, 16)] * 2]
    if "attn_mask" in options:  # a bias, with a gradient
        shapes, options = [*shapes, (2, 4, 20, keys)], {}

    def attend(backend, *tensors):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*tensors, **options)

    assert_same_passes(partial(attend, backend), shapes, dtype, partial(attend, SDPBackend.MATH))


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_attentions_backward_pass_drops_what_its_forward_pass_did(backend):
    q = draw(1, 1, 64, 64, dtype=BF16, device="cuda") / 4
    v = torch.eye(64, dtype=BF16, device="cuda")[None, None].requires_grad_()
    with sdpa_kernel(backend):
        weights, others = (F.scaled_dot_product_attention(q, q, v, dropout_p=0.25) for _ in "ab")
    weights.backward(v.detach())
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert_near(v.grad, weights.mT, TOLERANCE[BF16])
    assert not torch.equal(weights == 0, others == 0)


@only_null  # an older GPU lacks them
def test_scaled_and_grouped_products():
    a, b = (draw(32, 64, seed=seed).to(E4M3) for seed in range(2))
    for shape in ((1, 1), (32, 1)):
        of_a, of_b = (draw(*shape, seed=seed).exp() for seed in range(2))
        operands = (x.cuda() for x in (a, b.t(), of_a, of_b.t()))
        expected = (a.double() * of_a) @ (b.double() * of_b).t()
        assert_near(torch._scaled_mm(*operands, out_dtype=BF16), expected, TOLERANCE[BF16])
    x, weights = draw(8, 16, dtype=BF16), draw(2, 24, 16, dtype=BF16, seed=1)
    ends = torch.tensor([3, 8], dtype=torch.int32, device="cuda")
    expected = torch.cat([x[:3] @ weights[0].t(), x[3:] @ weights[1].t()])
    assert_near(F.grouped_mm(x.cuda(), weights.cuda().mT, offs=ends), expected, TOLERANCE[BF16])


def test_a_result_that_only_cuda_keeps_does_no_harm():
    norm, x = torch.nn.BatchNorm1d(16).eval(), draw(3, 16)
    assert_near(norm(x), norm.cuda()(x.cuda()), 1e-5)


def test_random_values_follow_cudas_generator_and_leave_the_cpus_alone():
    torch.manual_seed(1)
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (F.dropout(torch.randn(4096, device="cuda")) for _ in range(2))
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(F.dropout(torch.randn(4096, device="cuda")), first)
    assert not torch.equal(first, second) and first.std().item() == pytest.approx(2**0.5, rel=0.1)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_every_thread_gets_values():
    found = []
    thread = threading.Thread(
        target=lambda: found.append(torch.ones(3, device="cuda").sum().item())
    )
    thread.start()
    thread.join()
    assert found == [3]


def test_a_compiled_function_gets_values():
    compiled = torch.compile(lambda x: (x.sin() * 2).sum(), fullgraph=True)
    assert_near(compiled(draw(8, device="cuda")), (draw(8).sin() * 2).sum(), 1e-5)


def take_problems():
    problems = " ".join(null_gpu.GPU.problems)
    null_gpu.GPU.problems.clear()
    return problems


@only_null
def test_a_value_that_cannot_be_computed_is_an_error():
    with pytest.raises(RuntimeError, match="the null GPU cannot do this"):
        torch.batch_norm_stats(torch.ones(2, 2, device="cuda"), 1e-5)  # it has no CPU kernel
    assert "launches a kernel whose values the null GPU cannot compute" in take_problems()


@only_null
def test_a_call_that_the_stub_does_not_know_is_an_error():
    with pytest.raises(RuntimeError, match="the null GPU cannot do this"):
        torch.cuda.profiler.start()
    assert "calls cudaProfilerStart, which the null GPU does not have" in take_problems()


@only_null
def test_cudas_own_checks_still_hold():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(80 * 2**30, dtype=torch.uint8, device="cuda")
