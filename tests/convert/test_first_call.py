"""What a converted model's first training pass refuses."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import layers
import parallel_state as ps
from tests.ranks import on_ranks
from tests.training.common import start

from .common import (
    MLP_PLAN,
    PLAN,
    Mlp,
    PlainModel,
    gated,
    text,
    with_slope,
)


def normalizes(mlp, x):
    return mlp.down(F.normalize(mlp.up(x), dim=-1))


def drops(mlp, x):
    return mlp.down(F.dropout(mlp.up(x), 0.1, mlp.training))


def drops_at_the_end(mlp, x):
    return F.dropout(mlp.down(mlp.up(x)), 0.1, mlp.training)


@on_ranks(2)
def test_the_first_pass_refuses_what_the_plan_gets_wrong(rank):
    start(tp=2)

    def run(body, parts=1, **options):
        model = layers.parallelize(PlainModel(partial(Mlp, body, parts=parts)), MLP_PLAN, **options)
        if body in (drops, drops_at_the_end):
            model.eval()(text(8))
        return model.train()(text(8))

    with pytest.raises(ps.LayoutError, match=r"blocks.0.mlp.slope.*'blocks.\*.mlp.slope': 'repl"):
        run(with_slope)
    with pytest.raises(ps.LayoutError, match=r"blocks.0.mlp \(Mlp\) calls chunk.*packed_colwise"):
        run(gated, parts=2)
    with pytest.raises(ps.LayoutError, match=r"calls normalize\(\) across .* blocks.0.mlp.up"):
        run(normalizes)
    with pytest.raises(ps.LayoutError, match=r"blocks.0.mlp \(Mlp\) calls dropout.*nn.Dropout"):
        run(drops)
    with pytest.raises(ps.LayoutError, match=r"calls dropout"):
        run(drops_at_the_end, sequence_parallel=True)
    run(drops_at_the_end)  # every rank draws the same mask for the same tensor
    with ps.allow("conversion"):
        run(drops)


def keeps_its_heads(mlp, x):
    return mlp.down(mlp.up(x).view(*x.shape[:2], 4, 8).flatten(2))


def unpacks(mlp, x):
    return mlp.down(mlp.up(x).view(*x.shape[:2], 2, -1, 4).prod(2).flatten(2))


def reads_a_weight(mlp, x):
    return mlp.up(x) @ mlp.down.weight.T


def mixes_tokens(mix, forward, x):
    return forward(x) + mix(x)


@on_ranks(2)
def test_the_first_pass_refuses_code_that_needs_a_whole_tensor(rank):
    start(tp=2)
    for body, parts, message in (
        (keeps_its_heads, 1, r"calls view\(\) on this rank's part of .*mlp.up, which fails: shape"),
        (unpacks, 2, r"calls view\(\) across the output features of blocks.0.mlp.up"),
        (reads_a_weight, 1, r"blocks.0.mlp \(Mlp\) computes with blocks.0.mlp.down.weight"),
    ):
        model = layers.parallelize(PlainModel(partial(Mlp, body, parts=parts)), MLP_PLAN)
        with pytest.raises(ps.LayoutError, match=message):
            model(text(8))
    for mix, message in (
        (lambda x: F.pad(x, (0, 0, 1, -1)), "pad.. along the sequence"),
        (lambda x: torch.cat([x[:, 1:], x[:, :1]], 1), "__getitem__.. along the sequence"),
        (lambda x: x.square().mean(), "mean.. along the sequence"),
        (lambda x: x.cumsum(-2), "cumsum.. along the sequence"),
        (lambda x: x * torch.ones(8, 1), "part of the sequence, which fails"),
        (lambda x: F.pad(x[..., 1:], (0, 1)).softmax(-1), None),  # each token alone
    ):
        model = PlainModel()
        model.blocks[1].forward = partial(mixes_tokens, mix, model.blocks[1].forward)
        layers.parallelize(model, PLAN, sequence_parallel=True)
        with pytest.raises(ps.LayoutError, match=message) if message else nullcontext():
            model(text(8))


@on_ranks(2)
def test_a_partial_gradient_that_is_complete_is_refused(rank):
    start(tp=2)
    for plan, path, split in (
        (PLAN, "blocks.*.norm2", False),  # before a column
        (PLAN, "blocks.*.scale", False),  # after a row
        (PLAN, "positions", True),
        ({}, "blocks.1.mlp.w2", False),  # with no split layer at all
    ):
        plan = plan | {path: "replicated_with_grad_allreduce"}
        model = layers.parallelize(PlainModel(), plan, sequence_parallel=split)
        with pytest.raises(ps.LayoutError, match=f"{path}.* would multiply its grad"):
            model(text(8))
