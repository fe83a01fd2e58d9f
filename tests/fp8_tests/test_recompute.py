"""Recomputation must give the bits of a run without it."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import fp8
import layers
import parallel_state as ps
from tests.fp8_tests.common import DELAYED, RECIPES, assert_equal, draw

CHECKPOINTS = {
    "ours": layers.checkpoint,
    "reentrant": partial(torch_checkpoint, use_reentrant=True),
    "non-reentrant": partial(torch_checkpoint, use_reentrant=False),
}


def directly(function, *args):
    return function(*args)


def train(outer, inner, mode, region_inside=False, share=True):
    """Three steps with three microbatches in flight, a frozen layer and one that runs twice."""
    ps.manual_seed(0)
    frozen, shared, last = (layers.TransformerLayer(16, 32, 2) for _ in range(3))
    model = torch.nn.ModuleList([frozen.requires_grad_(False), shared, last])
    recipe = RECIPES.get(mode, DELAYED)
    manager = fp8.Fp8Manager(model, recipe) if mode == "managed" else None
    optimizer, seen = torch.optim.SGD(shared.parameters(), 0.01), []

    def forward(x, enabled):
        def block(x):
            with fp8.autocast(enabled, recipe=recipe) if region_inside else nullcontext():
                return (shared if share else last)(inner(shared, frozen(x)))

        with nullcontext() if region_inside else fp8.autocast(enabled, recipe=recipe):
            return outer(block, x)

    for step in range(3):
        inputs = [(draw(8, 2, 16, seed=3 * step + n) * (1 + n)).requires_grad_() for n in range(3)]
        outputs = [forward(x, mode != "off" and (step, n) != (1, 1)) for n, x in enumerate(inputs)]
        for n in (1, 2, 0):
            outputs[n].square().sum().backward()
        if manager:
            manager.update()
        seen += [
            *outputs,
            *(x.grad for x in inputs),
            *(p.grad.clone() for p in shared.parameters()),
        ]
        optimizer.step()
        optimizer.zero_grad()
    return seen, model.state_dict()


@pytest.mark.parametrize("mode", ["off", "managed", *RECIPES])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_replays_scales_and_dropout(kind, mode):
    assert_equal(train(CHECKPOINTS[kind], directly, mode), train(directly, directly, mode))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_region_may_be_inside_the_checkpoint(kind):
    assert_equal(
        train(CHECKPOINTS[kind], directly, "delayed", True),
        train(directly, directly, "delayed", True),
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", CHECKPOINTS)
@pytest.mark.parametrize("inner", CHECKPOINTS)
def test_checkpoints_nest(outer, inner):
    # Nothing is shared, as nested reentrant passes add up a weight's terms in another order.
    found = train(CHECKPOINTS[outer], CHECKPOINTS[inner], "delayed", share=False)
    assert_equal(found, train(directly, directly, "delayed", share=False))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_retained_graph_replays_again(kind):
    layer, x = layers.TransformerLayer(16, 32, 2), draw(8, 2, 16).requires_grad_()
    with fp8.autocast():
        loss = CHECKPOINTS[kind](lambda x: layer(layer(x)), x).sum()
    loss.backward(retain_graph=True)
    first, x.grad = x.grad, None
    loss.backward()
    assert_equal(x.grad, first)


def test_a_recomputation_that_cannot_be_traced_raises_and_names_ours():
    model = checkpoint_by_hooks(torch.nn.Sequential(layers.Linear(16, 16)))
    model(draw(2, 16)).sum().backward()  # harmless without FP8
    with fp8.autocast():
        loss = model(draw(2, 16)).sum()
    with pytest.raises(ps.StateError, match=r"layers\.checkpoint"):
        loss.backward()
