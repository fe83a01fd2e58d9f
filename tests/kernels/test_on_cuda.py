"""What only a device with a queue and an autograd thread of its own can show."""

import pytest
import torch

import fp8
import layers
from fp8._casts.trial import run_trial
from tests import null_gpu
from tests.ranks import on_ranks

from .common import RECIPES

pytestmark = pytest.mark.gpu


@pytest.mark.gpu(only="null")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", [*RECIPES, "managed"])
def test_no_recipe_waits_for_the_device_once_its_kernels_are_checked(name, backend):
    recipe = RECIPES.get(name, RECIPES["delayed"])
    model = layers.GPT(48, 32, 1, 2, dropout=0.1, recompute=True, device="cuda", backend=backend)
    manager = fp8.Fp8Manager(model, recipe) if name == "managed" else None
    pipeline = layers.Pipeline(
        model, lambda *args: model.loss(*args).sum(), microbatches=2, cache_weights=True
    )
    batches = [torch.arange(32, device="cuda").view(16, 2)] * 2
    for step in range(2):
        with null_gpu.counting_host_waits() as waits:
            with fp8.autocast(recipe is not None, recipe=recipe):
                pipeline.step(batches, batches, step=step)
            norm = layers.clip_grad_norm_(model, 1.0)
            if manager is not None:
                manager.update()
    assert not waits
    with null_gpu.counting_host_waits() as waits:
        assert norm.item() > 0
    assert waits.total() == 1


@on_ranks(1, backend=None, timeout=60)
def test_a_kernels_check_can_differentiate_while_autograds_thread_waits_for_it(rank):
    def trial():
        x = torch.ones(2, device="cuda", requires_grad=True)
        return str(torch.autograd.grad(x.sin().sum(), x)[0].device)

    x, verdicts = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: verdicts.append(run_trial(trial)))
    x.sin().sum().backward()
    assert verdicts == ["cuda:0"]
