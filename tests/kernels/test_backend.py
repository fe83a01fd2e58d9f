"""Layers on the Triton back end, and the check of each kernel at its first use."""

import collections
import contextlib
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fp8
import layers
import parallel_state as ps
from layers._backends import select
from layers._backends.triton import kernels, trials
from layers._backends.triton.backend import TritonBackend
from layers._backends.triton.kernels import launching
from layers._backends.triton.trials import check_kernels
from tests.layer_tests import cases
from tests.ranks import on_ranks
from tests.vendors.compare import assert_same, randomize, step

from .common import BF16, FP32, RECIPES, TORCH, draw, interpreted, on_each_device

LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": 2}
GPT = {"zero_centered_gamma": True, "qk_norm_type": "LayerNorm"}


def block(backend, device="cpu", **options):
    torch.manual_seed(0)
    layer = layers.TransformerLayer(
        64, 128, 4, attention_dropout=0, name="a", backend=backend, device=device, **options
    )
    return randomize(layer)


def two_steps(layer, x, recipe, autocast=False):
    """The second step's results, by when delayed scaling has found its scales."""
    angles = layers.RotaryPositionEmbedding(16)(32, device=x.device)
    manager = fp8.Fp8Manager(layer, recipe) if isinstance(recipe, fp8.DelayedScaling) else None
    for index in range(2 if manager else 1):
        with contextlib.ExitStack() as region:
            region.enter_context(ps.rng.batch(index, 0))
            region.enter_context(torch.autocast(x.device.type, BF16, enabled=autocast))
            results = step(
                layer, x, fp8.autocast(recipe is not None, recipe=recipe), rotary_pos_emb=angles
            )
        if manager:
            manager.update()
    return results | {
        name: state for name, state in layer.state_dict().items() if "fp8_meta" in name
    }


@pytest.fixture
def launches(monkeypatch):
    """How often each kernel is launched for a layer, and not for its trial."""
    counts, run, fault_of = (
        collections.Counter(),
        launching.KernelLauncher.__call__,
        trials.fault_of,
    )

    def count(launcher, *args):
        counts[launcher.kernel.__name__] += 1
        run(launcher, *args)

    def uncounted(*args):
        before = counts.copy()
        fault = fault_of(*args)
        counts.clear()
        counts.update(before)
        return fault

    monkeypatch.setattr(launching.KernelLauncher, "__call__", count)
    monkeypatch.setattr(trials, "fault_of", uncounted)
    return counts


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize(
    ("style", "name"),
    [*(("llama", name) for name in RECIPES), ("gpt", "off"), ("gpt", "delayed"), ("gpt", "block")],
)
def test_a_layer_trains_as_on_the_torch_back_end(device, style, name, launches):
    options = {"llama": LLAMA, "gpt": GPT}[style]
    x = draw(32, 2, 64, device=device)
    expected = two_steps(block("torch", device, **options), x, RECIPES[name])
    assert not launches
    found = two_steps(block("triton", device, **options), x, RECIPES[name])
    # A last bit of float32 can tip a value to the next FP8 number, and later casts amplify that.
    assert_same(found, expected, 1e-5 if name == "off" else 0.06)
    assert (
        launches["_dropout_add"]
        and launches["_rotate"]
        and bool(launches["_cast"]) == (name != "off")
    )


@on_each_device
@pytest.mark.parametrize("name", ["off", "delayed"])
def test_under_autocast(device, name):
    x = draw(32, 2, 64, device=device)
    found, expected = (
        two_steps(block(b, device, **LLAMA), x, RECIPES[name], True) for b in ("triton", "torch")
    )
    assert_same(found, expected, 0.02 if name == "off" else 0.12)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "off"])
@on_ranks(2)
def test_sequence_parallel_linears_are_exactly_torchs(rank, name):
    ps.initialize_model_parallel(2, use_fp8=True)

    def results(backend):
        options = {"sequence_parallel": True, "backend": backend}
        model = torch.nn.Sequential(
            layers.Linear(48, 96, parallel_mode="column", name="0", **options),
            layers.Linear(96, 48, parallel_mode="row", name="1", **options),
        )
        for _ in range(2):
            found = step(
                model, draw(21, 2, 48, seed=rank) * (rank + 1), fp8.autocast(recipe=RECIPES[name])
            )
        return found | model.state_dict()

    # Equal bytes, multiplied from another layout, may be summed in another order.
    assert_same(results("triton"), results("torch"), 1e-6)


@pytest.mark.slow
@interpreted
@on_ranks(2, timeout=400)
def test_every_layer_and_mode_matches_the_dense_model(rank):
    ps.initialize_model_parallel(2)
    cases.check_all("triton", FP32)


@on_each_device
@pytest.mark.parametrize("name", RECIPES)
def test_no_tokens(device, name):
    layer = layers.LayerNormMLP(32, 64, activation="swiglu", backend="triton", device=device)
    results = step(
        layer, draw(0, 2, 32, device=device), fp8.autocast(name != "off", recipe=RECIPES[name])
    )
    assert results["output"].shape == (0, 2, 32) and not any(
        value.any() for value in results.values()
    )


@on_each_device
def test_what_the_kernels_cannot_take_goes_to_torch(device, launches):
    x = draw(32, 2, 64, dtype=torch.float64, device=device)
    found, expected = (
        two_steps(block(b, device, params_dtype=x.dtype), x, None) for b in ("triton", "torch")
    )
    assert_same(found, expected, 1e-12)
    assert not launches

    angles = draw(32, 1, 1, 16, device=device).requires_grad_()
    block("triton", device, hidden_dropout=0)(
        x.float(), rotary_pos_emb=angles
    ).square().sum().backward()
    assert angles.grad.any()


@on_each_device
@pytest.mark.usefixtures("lenient")
def test_only_the_layouts_that_will_be_multiplied_are_written(device, monkeypatch):
    layer = layers.Linear(32, 32, backend="triton", device=device)
    x = draw(16, 32, device=device).requires_grad_()
    casts, real = [], kernels.quantize
    monkeypatch.setattr(trials, "fault_of", lambda *_: None)
    monkeypatch.setattr(
        kernels, "quantize", lambda x, cast: casts.append(cast.columnwise) or real(x, cast)
    )
    with fp8.autocast():
        with torch.no_grad():
            layer(x)
        layer(x.detach())
        layer.requires_grad_(False)(x)
    assert casts == [False, False, True, False, False, True]


@interpreted
def test_a_compiled_layer_takes_torchs_operations(launches):
    layer, x = layers.LayerNormMLP(32, 64, activation="swiglu", backend="triton"), draw(16, 32)
    found = step(torch.compile(layer, fullgraph=True, backend="aot_eager"), x)["input"]
    assert not launches
    torch.testing.assert_close(found, step(layer, x)["input"])


@interpreted
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_gets_operations_that_it_can_see(pre_dispatch, launches):
    layer = layers.LayerNormMLP(32, 64, activation="swiglu", backend="triton").requires_grad_(False)
    graph = make_fx(lambda x: layer(x), pre_dispatch=pre_dispatch)(draw(16, 32))
    assert not launches
    torch.testing.assert_close(graph(draw(16, 32, seed=1)), layer(draw(16, 32, seed=1)))


@interpreted
def test_an_activations_gradient_is_written_in_fp8_unless_a_bias_needs_it(launches):
    # Two weights, and twice each gradient that no other kernel casts: it has no history yet.
    for bias, casts in ((False, 4), (True, 6)):
        layer = layers.LayerNormMLP(32, 64, activation="swiglu", bias=bias, backend="triton")
        launches.clear()
        step(layer, draw(16, 32), fp8.autocast(recipe=RECIPES["delayed"]))
        assert launches["_cast"] == casts


@pytest.mark.slow
@on_each_device
def test_every_kernel_passes_its_check(device):
    faults = check_kernels(torch.device(device))
    assert len(faults) == 10 and not any(faults.values()), faults


def off_by_a_tenth(result):
    if isinstance(result, tuple):
        return type(result)([off_by_a_tenth(result[0]), *result[1:]])
    if isinstance(result, torch.Tensor):
        return result * 1.1
    result.scale_inv = result.scale_inv * 1.1
    return result


def planted(backend):
    return lambda name, _: select.Choice(TORCH if name == "torch" else backend, "planted")


@pytest.fixture
def lenient(monkeypatch):
    """Makes backend="triton" give what "auto" gives on a GPU."""
    backend = TritonBackend(TORCH, "triton", strict=False)
    monkeypatch.setattr(select, "_logged_choice", planted(backend))


@interpreted
@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    "kernel",
    [
        "quantize",
        "norm",
        "norm_backward",
        "activation",
        "activation_backward",
        "dropout_add",
        "rotate",
    ],
)
def test_a_planted_wrong_kernel_is_dropped_with_one_warning(kernel, monkeypatch):
    real, x = getattr(kernels, kernel), draw(32, 2, 64)
    recipe = RECIPES["current" if kernel == "quantize" else "off"]
    monkeypatch.setattr(kernels, kernel, lambda *args: off_by_a_tenth(real(*args)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = two_steps(block("triton", **LLAMA), x, recipe)
    (message,) = (
        str(warning.message) for warning in caught if "Triton kernel" in str(warning.message)
    )
    assert f"kernel {kernel} failed its check on cpu: it differs from torch by" in message
    assert_same(
        found, two_steps(block("torch", **LLAMA), x, recipe), 1e-5 if recipe is None else 0.06
    )


@interpreted
@pytest.mark.parametrize(
    "flaw", ["one byte", "the transpose", "the amax", "a hidden NaN", "a crash"]
)
def test_the_check_of_a_cast_misses_nothing(flaw, monkeypatch):
    real = kernels.quantize

    def flawed(parts, cast):
        if flaw == "a crash":
            raise RuntimeError("ptxas died\nof an illegal instruction")
        result = real(
            tuple(part.nan_to_num() for part in parts) if flaw == "a hidden NaN" else parts, cast
        )
        if flaw == "the amax":
            cast.amax.mul_(1 + 2**-20)
        elif flaw != "a hidden NaN":
            (result if flaw == "one byte" else result.columnwise).data.view(torch.uint8)[
                -1, -1
            ] ^= 1
        return result

    monkeypatch.setattr(kernels, "quantize", flawed)
    fault = trials.fault_of(trials.examples()[1], torch.device("cpu"))
    # In full, since a flaw that crashed by mistake would be reported too, and may name torch.
    reports = {
        "a crash": "RuntimeError: of an illegal instruction",
        "a hidden NaN": "its NaNs and infinities are not where torch's are",
    }
    assert reports.get(flaw, "it differs from torch by") in fault


@interpreted
def test_a_wrong_kernel_is_an_error_when_triton_was_named(monkeypatch):
    strict = TritonBackend(TORCH, "triton", strict=True)
    monkeypatch.setattr(select, "_logged_choice", planted(strict))
    real = kernels.cross_entropy_gradient
    monkeypatch.setattr(kernels, "cross_entropy_gradient", lambda *args: -real(*args))
    with pytest.raises(ps.StateError, match="cross_entropy failed its check.*Pass backend='auto'"):
        layers.vocab_parallel_cross_entropy(draw(2, 8), torch.tensor([0, 1]), backend="triton")


@interpreted
@pytest.mark.usefixtures("lenient")
def test_a_check_runs_once_and_disturbs_nothing(monkeypatch):
    seen, real = [], trials.fault_of
    monkeypatch.setattr(trials, "fault_of", lambda *args: seen.append(args) or real(*args))
    layer, x = block("triton", **LLAMA), draw(32, 2, 64).requires_grad_()
    before = torch.get_rng_state()
    for _ in range(2):
        with ps.rng.batch(0, 0):
            layers.checkpoint(layer, x).sum().backward()  # which counts the tensors that are saved
    assert len(seen) == len(set(seen)) >= 5 and torch.equal(torch.get_rng_state(), before)


def test_triton_hands_every_kernel_to_its_base():
    """One that it inherited would run in torch, even where Transformer Engine is the base."""
    public = {name for name in vars(type(TORCH)) if not name.startswith("_")}
    asked_of_the_base_alone = {"name", "has_fused_norm", "has_fused_activation"}
    assert public - asked_of_the_base_alone <= {
        *vars(TritonBackend),
        *vars(TritonBackend(TORCH, "", True)),
    }
