"""Transformer Engine's real binaries on the null GPU: their host code accepts all our calls.

Their kernels write nothing, so no value is compared. `./run matrix` builds them.
"""

import importlib.util

import pytest

from tests.dry_run.command import dry_run, on_the_null_gpu

pytestmark = [
    on_the_null_gpu,
    pytest.mark.skipif(
        importlib.util.find_spec("transformer_engine") is None,
        reason="needs Transformer Engine, which `./run matrix` builds",
    ),
]

SCRIPT = """
import collections, functools, sys, warnings
import torch, transformer_engine.pytorch, transformer_engine_torch as extension
import fp8, layers, parallel_state as ps

calls = collections.Counter()
def count(name, kernel, *args, **kwargs):
    calls[name] += 1
    return kernel(*args, **kwargs)
for name in ("generic_gemm", "quantize", "layernorm_fwd", "rmsnorm_bwd", "swiglu", "dgelu"):
    setattr(extension, name, functools.partial(count, name, getattr(extension, name)))

if "alone" in sys.argv:  # so that its own casts run
    layers._backends.select._LOADERS["triton"] = "Triton", lambda: "Triton is not installed"
device = ps.init_distributed().device
ps.initialize_model_parallel(2, use_fp8=True)
warnings.filterwarnings("error", module="layers|fp8")  # as of a fallback
recipes = None, fp8.DelayedScaling(), fp8.Float8CurrentScaling(), fp8.Float8BlockScaling()
llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": 2}
llama |= {"tp_comm_overlap": "alone" not in sys.argv, "delay_wgrad_compute": True}
for recipe in recipes:
    for options in ({}, llama):
        layer = layers.TransformerLayer(
            512, 1024, 4, set_parallel_mode=True, sequence_parallel=True, fuse_qkv_params=True,
            params_dtype=torch.bfloat16, device=device, backend="te", **options,
        )
        x = torch.zeros(128, 2, 512, dtype=torch.bfloat16, device=device, requires_grad=True)
        before = calls["generic_gemm"]
        with fp8.autocast(recipe is not None, recipe=recipe):
            y = layer(x)
        y.sum().backward()
        layer.backward_dw()
        assert layer.backend == "te" and all(p.grad is not None for p in layer.parameters())
        print(type(recipe).__name__, calls["generic_gemm"] - before)
print(*sorted(calls))
"""


@pytest.mark.parametrize("casts", ["alone", "under Triton"])
def test_a_parallel_block_trains_on_its_kernels_in_every_recipe(tmp_path, casts):
    (tmp_path / "train.py").write_text(SCRIPT)
    shown, report = dry_run(tmp_path, "--world", 2, "--values", "none", "train.py", casts)
    assert not report["problems"]
    is_alone = casts == "alone"
    assert f"dgelu generic_gemm layernorm_fwd {'quantize ' * is_alone}rmsnorm_bwd swiglu" in shown
    # Four linear layers have three products each, and overlap cuts two of them in two.
    lines = shown.splitlines()
    for recipe in ("NoneType", "DelayedScaling", "Float8CurrentScaling"):
        counts = lines.count(f"{recipe} 12"), lines.count(f"{recipe} 20")
        assert counts == ((4, 0) if is_alone else (2, 2)), recipe
    assert lines.count("Float8BlockScaling 0") == 4  # those products are torch's
