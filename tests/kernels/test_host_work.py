"""What a layer asks of the host, in exact counts. `benchmarks.host` has the times."""

import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves

import fp8
import layers
from layers._backends.triton import kernels, trials
from layers._backends.triton.kernels import launching
from tests.layer_tests.operations import Operations

from .common import BF16, RECIPES, TORCH, assert_same_cast, draw, quantizer

GATED = {"normalization": "RMSNorm", "activation": "swiglu"}
BLOCK = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True, "num_gqa_groups": 1}
LAYERS = {
    "Linear": ((512, 512), {}),
    "LayerNormMLP": ((512, 512), GATED),
    "TransformerLayer": ((512, 512, 4), GATED | BLOCK),
}
# Launches, torch's operations with their views and allocations, and calls of our own functions.
BUDGETS = {
    "Linear": {
        "off": (3, 13, 80),
        "delayed": (10, 24, 200),
        "current": (12, 25, 170),
        "block": (7, 32, 180),
        "mxfp8": (6, 25, 180),
    },
    "LayerNormMLP": {
        "off": (10, 26, 150),
        "delayed": (21, 42, 330),
        "current": (26, 46, 300),
        "block": (16, 60, 330),
        "mxfp8": (14, 46, 310),
    },
    "TransformerLayer": {
        "off": (25, 81, 370),
        "delayed": (48, 113, 770),
        "current": (59, 123, 700),
        "block": (39, 151, 750),
        "mxfp8": (35, 123, 720),
    },
}


def work_of(kind, name):
    """The three counts of one forward and backward pass, down a GPU's path on meta tensors."""
    from benchmarks import traffic

    def count_call(frame, event, _argument):
        is_ours = frame.f_globals.get("__name__", "").startswith(
            ("layers", "fp8", "parallel_state")
        )
        # Comprehensions are calls only before Python 3.12.
        counts["calls"] += event == "call" and is_ours and not frame.f_code.co_name.startswith("<")

    counts, recipe = Counter(), RECIPES[name]
    sizes, options = LAYERS[kind]
    layer = getattr(layers, kind)(*sizes, **options, bias=False, device="meta", params_dtype=BF16)
    manager = fp8.Fp8Manager(layer, recipe) if name == "delayed" else None
    x = torch.empty(512, 1, 512, dtype=BF16, device="meta", requires_grad=True)

    def step():
        with fp8.autocast(recipe is not None, recipe=recipe):
            y = layer(x)
        y.backward(x.detach())
        layer.zero_grad()
        x.grad = None

    with traffic.counting("triton") as count:
        step()
        before = count.launches
        with Operations() as operations:
            step()
        launches = count.launches - before
    with traffic.on_a_gpus_path("triton", traffic.Count()):
        step()
        sys.setprofile(count_call)
        try:
            step()
        finally:
            sys.setprofile(None)
    del manager
    return launches, len(operations.calls), counts["calls"]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_pass_keeps_to_its_launches_operations_and_calls(kind, name):
    launches, operations, calls = work_of(kind, name)
    most = BUDGETS[kind][name]
    assert launches == most[0]
    assert operations <= most[1]
    assert calls <= most[2]


@pytest.mark.gpu
def test_a_planned_launch_asks_triton_nothing_and_follows_alignment():
    memory = draw(64 * 128 + 8, dtype=BF16, device="cuda")
    aligned, shifted = (memory[start : start + 64 * 128].view(64, 128) for start in (8, 1))
    launching.plans.clear()
    for x, is_new in ((aligned, True), (aligned.clone(), False), (shifted, True), (shifted, False)):
        with mock.patch.object(
            triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run
        ) as through_triton:
            found = kernels.quantize(x, quantizer("delayed", "cuda"))
        assert through_triton.called == is_new
        assert_same_cast(found, TORCH.quantize(x.cpu(), quantizer("delayed", "cpu")))


def test_no_kernels_plan_holds_a_tensor(monkeypatch):
    monkeypatch.setattr(launching.KernelLauncher, "__call__", lambda *_: None)
    launching.plans.clear()
    meta = torch.device("meta")
    for trial in trials.examples():
        cast = trial.cast and trials.config_of(trial.cast, meta)
        trials.TrialRun(trial, kernels, meta, cast).results()
    held = tree_leaves([(key, vars(plan)) for key, plan in launching.plans.items()])
    assert len(launching.plans) > 10 and not any(map(torch.is_tensor, held))


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(launching, "_MOST_PLANS", 8)
    monkeypatch.setattr(launching.KernelLauncher, "__call__", lambda *_: None)
    launching.plans.clear()
    for rows in range(1, 30):
        x = torch.empty(rows, 32)
        kernels.quantize(x, quantizer("current", "cpu"))
        assert sys.getrefcount(x) == 2 and 0 < len(launching.plans) <= 8
