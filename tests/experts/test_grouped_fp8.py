"""FP8 experts with one cast and one grouped product for each operand, against the loop."""

import contextlib
from itertools import pairwise
from unittest import mock

import pytest
import torch

import fp8
import layers
from fp8._casts import grouped_products, trial
from layers._modules.experts import local_experts
from tests import null_gpu
from tests.fp8_tests.common import scales_by_element
from tests.kernels.common import BF16, assert_near, draw

E4M3 = fp8.Format.E4M3
PER_TENSOR = {
    "current": fp8.Float8CurrentScaling(),
    "current in E4M3": fp8.Float8CurrentScaling(fp8_format=E4M3),
    "delayed": fp8.DelayedScaling(amax_history_len=4),
    "delayed in E4M3": fp8.DelayedScaling(amax_history_len=4, fp8_format=E4M3),
}
MICROSCALED = {
    "mxfp8": fp8.MXFP8BlockScaling(),
    "tiled mxfp8": fp8.MXFP8BlockScaling(enable_2d_quantization=True),
}


def scaled_grouped_mm(a, b, of_a, of_b, *, offs, out_dtype, use_fast_accum):
    """Torch's kernel, group by group. Each group's scales lie whole after the last group's."""
    bounds = list(pairwise([0, *offs.tolist()]))
    assert a.stride(-1) == b.stride(-2) == 1 and of_a.is_contiguous() and of_b.is_contiguous()
    assert a.dtype == b.dtype == torch.float8_e4m3fn and all(end % 16 == 0 for _, end in bounds)
    is_summed_in_groups = b.dim() == 2
    left = [a[:, i:j] if is_summed_in_groups else a[i:j] for i, j in bounds]
    right = [b[i:j].t() for i, j in bounds] if is_summed_in_groups else list(b.mT)

    def scaled(matrices, scales):
        if scales.dtype == torch.float32:
            parts = scales.flatten().split([len(one) for one in matrices])
            return [x.float() * part[:, None] for x, part in zip(matrices, parts, strict=True)]
        parts = zip(
            matrices, scales.flatten().split([x.numel() // 32 for x in matrices]), strict=True
        )
        return [x.float() * scales_by_element(part, *x.shape) for x, part in parts]

    products = [x @ y.t() for x, y in zip(scaled(left, of_a), scaled(right, of_b), strict=True)]
    return (torch.stack if is_summed_in_groups else torch.cat)(products).to(out_dtype)


@contextlib.contextmanager
def on_a_cpu_as(major, kernel=scaled_grouped_mm):
    with (
        mock.patch.object(grouped_products, "capability", return_value=(major, 0)),
        mock.patch.object(torch, "_scaled_grouped_mm", side_effect=kernel) as called,
        mock.patch.dict(trial.trial_results, clear=True),
    ):
        yield called


def in_a_loop():
    return mock.patch.object(local_experts, "has_grouped_products", return_value=False)


def train(recipe, device="cpu", steps=3, managed=True, recompute=False, **options):
    """Each step's results. Expert 0 first gets tokens in the second, and expert 3 never does."""
    options |= {"params_dtype": BF16, "device": device, "name": "moe", "bias_update_rate": 0}
    layer = layers.MoE(128, 128, 4, **options)
    with torch.no_grad():  # so that experts need different scales
        layer.fc1_weight.mul_(4.0 ** torch.arange(4, device=device)[:, None, None])
    is_delayed = isinstance(recipe, fp8.DelayedScaling)
    manager = fp8.Fp8Manager(layer, recipe) if is_delayed and managed else None
    results = []
    for step in range(steps):
        layer.zero_grad()
        layer.router_bias.copy_(torch.tensor([0 if step else -9, 0, 0, -9]))
        x = draw(70, 1, 128, dtype=BF16, device=device, seed=step).requires_grad_()
        with fp8.autocast(recipe=recipe):
            y = layers.checkpoint(layer, x) if recompute else layer(x)
        y.backward(draw(70, 1, 128, dtype=BF16, device=device, seed=9) / 1000)
        layer.backward_dw()
        if manager is not None:
            manager.update()
        assert not layer.fc1_weight.grad[3].any()
        results += y, x.grad, *layer.fc1_weight.grad[:3], *layer.fc2_weight.grad[:3]
    return results + [value for key, value in layer.state_dict().items() if "fp8_meta" in key]


def assert_all_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("name", PER_TENSOR | MICROSCALED)
def test_it_computes_and_records_what_the_loop_does(name):
    recipe = (PER_TENSOR | MICROSCALED)[name]
    with on_a_cpu_as(10 if name in MICROSCALED else 9) as kernel:
        train(recipe, steps=1)  # with the trial
        kernel.reset_mock()
        found = train(recipe)
    # E5M2 gradients are multiplied in bfloat16, and their products are rounded once more.
    is_hybrid = recipe.fp8_format is fp8.Format.HYBRID
    assert kernel.call_count == 3 * (2 if is_hybrid else 6)
    assert_all_near(found, train(recipe), 0.04 if is_hybrid else 0.005)


@pytest.mark.parametrize(
    "options",
    [{"managed": False}, {"recompute": True}, {"delay_wgrad_compute": True}, {"bias": True}],
    ids=str,
)
def test_each_option_gives_what_the_loop_does(options):
    recipe = PER_TENSOR["delayed in E4M3"]
    with on_a_cpu_as(9) as kernel:
        found = train(recipe, **options)
    assert kernel.called
    assert_all_near(found, train(recipe, **options), 0.005)


def test_a_grouped_linear_is_grouped_too():
    def step():
        layer = layers.GroupedLinear(3, 64, 128, params_dtype=BF16, name="experts")
        x = draw(80, 64, dtype=BF16).requires_grad_()
        with fp8.autocast(recipe=PER_TENSOR["current in E4M3"]):
            y = layer(x, [70, 0, 10])
        y.backward(draw(80, 128, dtype=BF16, seed=1))
        return y, x.grad, *(one.grad for one in layer.parameters())

    with on_a_cpu_as(9) as kernel:
        found = step()
    assert kernel.called
    assert_all_near(found, step(), 0.005)


def test_an_overflow_stays_visible():
    layer = layers.MoE(64, 64, 4, params_dtype=BF16)
    manager = fp8.Fp8Manager(layer, PER_TENSOR["delayed"])
    layer.fc2_weight.data[:, 0, 0] = torch.inf
    with on_a_cpu_as(9), fp8.autocast(recipe=manager.recipe):
        assert layer(draw(8, 64, dtype=BF16)).isnan().all()
    assert manager.update()


@pytest.mark.parametrize(("major", "name"), [(9, "current in E4M3"), (10, "mxfp8")])
def test_a_kernel_that_reads_its_scales_otherwise_leaves_the_loop_in_place(major, name):
    def wrong(a, b, of_a, of_b, **options):
        swapped = of_b.view(torch.uint8).flip(0).view(of_b.dtype) if b.dim() == 3 else of_b
        return scaled_grouped_mm(a, b, of_a, swapped, **options)

    recipe = (PER_TENSOR | MICROSCALED)[name]
    with on_a_cpu_as(major, wrong), pytest.warns(UserWarning, match="one after another instead"):
        found = train(recipe, steps=1)
    assert_all_near(found, train(recipe, steps=1), 0)


def test_mxfp8_scales_of_summed_groups_lie_as_torchao_lays_them():
    from torchao.prototype.moe_training.kernels.mxfp8 import torch_to_blocked_2d_K_groups

    def spy(a, b, of_a, of_b, **options):
        seen.append((of_a, options["offs"]))
        return scaled_grouped_mm(a, b, of_a, of_b, **options)

    seen = []
    layer = layers.GroupedLinear(3, 128, 256, bias=False, params_dtype=BF16)
    grad = draw(768, 256, dtype=BF16) * draw(768, 1, dtype=BF16, seed=1).mul(3).exp()
    with on_a_cpu_as(10, spy), fp8.autocast(recipe=MICROSCALED["mxfp8"]):
        layer(draw(768, 128, dtype=BF16), [256, 128, 384]).backward(grad)
    found, ends = seen[-1]
    how = fp8._casts.CastConfig(torch.float8_e4m3fn, block=(1, 32), microscaling=True)
    expected, _ = torch_to_blocked_2d_K_groups(
        fp8._casts.quantize(grad.t(), how).scale_inv, ends // 32
    )
    assert torch.equal(found.view(torch.uint8).flatten(), expected.flatten()[: found.numel()])


@pytest.mark.gpu
@pytest.mark.parametrize("name", PER_TENSOR | MICROSCALED)
def test_on_a_gpu_it_agrees_with_the_loop_on_a_cpu(name):
    recipe = (PER_TENSOR | MICROSCALED)[name]
    if torch.cuda.get_device_capability()[0] != (10 if name in MICROSCALED else 9):
        pytest.skip("torch has no grouped product for this GPU and recipe")
    with mock.patch.object(torch, "_scaled_grouped_mm", wraps=torch._scaled_grouped_mm) as kernel:
        found = train(recipe, "cuda", backend="triton")
    assert kernel.called
    assert_all_near(found, train(recipe), 0.1)


@pytest.mark.gpu(only="null")
@pytest.mark.parametrize("name", ["current", "current in E4M3", "delayed"])
def test_64_experts_take_as_many_launches_as_8(name):
    def launches(experts):
        layer = layers.MoE(64, 64, experts, params_dtype=BF16, device="cuda", backend="torch")
        recipe = PER_TENSOR[name]
        manager = fp8.Fp8Manager(layer, recipe) if name == "delayed" else None
        x = draw(1024, 64, dtype=BF16, device="cuda").requires_grad_()
        totals = []
        for _ in range(4 if manager else 2):  # until the host knows that each has an amax history
            with null_gpu.counting_launches() as count:
                with fp8.autocast(recipe=recipe):
                    y = layers.checkpoint(layer, x)
                y.backward(x.detach())
                if manager is not None:
                    manager.update()
            torch.cuda.synchronize()
            totals.append(count.total())
        return totals[manager is None :]  # a first call may bring the trial

    assert launches(64) == launches(8)
    if name == "current":
        with in_a_loop():
            assert launches(16)[-1] > 1.5 * launches(8)[-1]
