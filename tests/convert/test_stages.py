"""Modules in plain torch as the stages of a pipeline."""

import copy
from functools import partial

import pytest
import torch

import layers
import parallel_state as ps
from tests.marks import slow
from tests.ranks import on_ranks
from tests.training.common import start

from .common import (
    Mlp,
    PlainModel,
    assert_gradients,
    gradients_of,
    plain,
    plain_loss,
    plain_step,
    sequential,
    text,
)


class Skips(PlainModel):
    def forward(self, ids):
        x = first = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x + first)


class Loops(PlainModel):
    def forward(self, ids):
        x = self.embedding(ids)
        for block in [*self.blocks] * 2:
            x = block(x)
        return self.head(x)


def keeps_a_loss(mlp, x):
    mlp.loss = x.square().mean()
    return plain(mlp, x)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        slow(Skips, "uses the output of embedding"),
        slow(Loops, "layers twice"),
        slow(partial(PlainModel, partial(Mlp, keeps_a_loss)), "mlp.loss looks like an auxiliary"),
    ],
)
@on_ranks(2)
def test_a_pipeline_refuses_what_its_stages_cannot_pass_on(rank, kind, message):
    start(pp=2)
    model = layers.parallelize(kind())
    if rank == 1:
        with pytest.raises(ps.StateError, match="cannot be called on its own"):
            model(text())
    with pytest.raises(ps.ParallelStateError, match=message):
        plain_step(model, text())


@on_ranks(2)
def test_all_stages_have_a_buffer_that_is_outside_the_layers(rank, tmp_path):
    def build(scale):
        model = PlainModel()
        model.register_buffer("frequencies", scale * torch.arange(4.0))
        return layers.parallelize(model)

    start(pp=2)
    layers.save_checkpoint(tmp_path, build(2))
    layers.load_checkpoint(tmp_path, model := build(0))
    assert model.frequencies.tolist() == [0, 2, 4, 6]
    assert torch.equal(layers.full_state_dict(model)["frequencies"], model.frequencies)


@on_ranks(2)
def test_a_head_that_is_registered_too_early_is_refused_without_a_backward_pass(rank):
    start(pp=2)
    model = PlainModel()
    blocks = model.blocks
    del model.blocks
    model.blocks = blocks
    pipeline = layers.Pipeline(
        layers.parallelize(model), plain_loss, microbatches=2, schedule="zero_bubble"
    )
    with pytest.raises(ps.ParallelStateError, match="uses the output of norm"):
        pipeline.predict(text().chunk(2))


@on_ranks(2)
def test_a_sequential_is_split_between_any_two_modules(rank):
    start(pp=2)
    torch.manual_seed(0)
    reference = sequential()
    model = layers.parallelize(copy.deepcopy(reference))
    x = torch.randn(4, 4)
    reference(x).square().sum().backward()
    pipeline = layers.Pipeline(model, lambda y, _: y.square().sum(), microbatches=2)
    pipeline.step(x.chunk(2), [None] * 2, step=0)
    assert [name for name, _ in model.named_parameters()] == [
        f"{2 * rank}.weight",
        f"{2 * rank}.bias",
    ]
    assert_gradients(model, gradients_of(reference))
