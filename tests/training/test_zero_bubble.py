"""The zero-bubble schedule: one process's gradients, each product once, and less idle time."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fp8
import layers
import parallel_state as ps
from layers._training.pipeline import stage as stage_module
from tests.kernels.common import RECIPES
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks, run_ranks
from tests.training.common import (
    CLOSE,
    alone,
    chunks_of_gpt,
    mean_loss,
    microbatches,
    parameters_of,
    place_in,
    relative_error,
    start,
    whole_gradients,
)
from tests.training.nccl_model import recording_transfers, replay
from tests.training.test_pipeline_order import WIDTH, Block, chunks_of, square_loss

MOE = {"num_experts": 4, "shared_ffn_hidden_size": 8}


def train(schedule="zero_bubble", wrapping=None, recipe=None, **options):
    """The losses of two steps, the second's gradients, and the weights. The embedding is tied."""
    model = [layers.data_parallel(one, **(wrapping or {})) for one in chunks_of_gpt(**options)]
    pipeline = layers.Pipeline(model, mean_loss, microbatches=4, schedule=schedule)
    manager = fp8.Fp8Manager(model, recipe) if isinstance(recipe, fp8.DelayedScaling) else None
    sgd = torch.optim.SGD(parameters_of(model), lr=0.1)
    losses = []
    for step in range(2):
        sgd.zero_grad()
        with fp8.autocast(recipe is not None, recipe=recipe):
            losses.append(pipeline.step(*microbatches(step, 4), step=step))
        if manager is not None:
            manager.update()
        sgd.step()
    return losses, whole_gradients(model), layers.full_state_dict(model)


CASES = {
    "four stages": ({"pp": 4}, {}, {"dropout": 0.1}),
    "interleaved": ({"pp": 2, "vpp": 2}, {}, {"recompute": True, "dropout": 0.1}),
    "DDP with unused parameters": ({"pp": 2}, {"find_unused_parameters": True}, {}),
    "FSDP2": ({"pp": 2}, {"fsdp": True}, {"recompute": True}),
    "TP": ({"pp": 2, "tp": 2}, {}, {}),
    "SP": ({"pp": 2, "tp": 2}, {}, {"sequence_parallel": True}),
    "overlap": ({"pp": 2, "tp": 2}, {}, {"sequence_parallel": True, "tp_comm_overlap": True}),
    "CP": ({"pp": 2, "cp": 2}, {}, {}),
    "experts": ({"pp": 2, "ep": 2}, {}, {"moe": MOE}),
    "replicated experts": ({"pp": 2}, {}, {"moe": MOE, "recompute": True}),
    "sharded experts": ({"pp": 2}, {"fsdp": True}, {"moe": MOE}),
    "layers that delay anyway": ({"pp": 2}, {}, {"delay_wgrad_compute": True}),
    "no pipeline": ({"tp": 2}, {"fsdp": True}, {"delay_wgrad_compute": True}),
}


@on_ranks(4, timeout=300)
def test_it_trains_as_one_process(rank):
    for name, (sizes, wrapping, options) in CASES.items():
        start(**sizes)
        expected = alone(train, "1f1b", **options)
        found = train(wrapping=wrapping, **options)
        torch.testing.assert_close(found, expected, **CLOSE, msg=lambda why, name=name: name + why)


@on_ranks(4, timeout=300)
def test_in_fp8_it_gives_1f1bs_results(rank):
    start(pp=2, tp=2)
    for name in ("delayed", "current", "block"):
        options = {"recipe": RECIPES[name], "sequence_parallel": True, "recompute": name != "block"}
        options |= {"moe": MOE} if name == "current" else {}
        torch.testing.assert_close(train(**options), train("1f1b", **options), **CLOSE)


@on_ranks(4)
def test_16_bit_gradients_add_up_in_float32_as_under_1f1b(rank):
    start(pp=2)
    for wrapping in ({}, {"param_dtype": torch.bfloat16}):
        options = {"wrapping": wrapping, "params_dtype": torch.bfloat16}
        assert relative_error(train(**options)[1], train("1f1b", **options)[1]) < 1e-6


class Mixed(Block):
    """Our layers among torch's, one of them used twice and one under a reentrant checkpoint."""

    def __init__(self, stage):
        super().__init__(stage, [])
        self.own = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.own.load_state_dict(self.first.state_dict())

    def forward(self, x):
        x = self.own(self.first(x)) + x @ self.first.weight  # the weight has two kinds of use
        x = torch.utils.checkpoint.checkpoint(self.second, x, use_reentrant=True)
        return self.first(x).tanh()


@on_ranks(2)
def test_users_own_modules_work_and_no_product_runs_twice(rank):
    def step(schedule):
        chunks = chunks_of(Mixed, 2)
        pipeline = layers.Pipeline(chunks, square_loss, microbatches=3, schedule=schedule)
        inputs = [draw(3, 1, WIDTH, seed=seed) for seed in range(3)]
        with FlopCounterMode(display=False) as counter:
            pipeline.step(inputs, inputs)
        own = chunks[0] if place_in("pp")[1] > 1 else chunks[0][rank]
        return [one.grad for one in own.parameters()], counter.get_total_flops()

    start(pp=2)
    grads, flops = step("zero_bubble")
    torch.testing.assert_close(grads, alone(step, "1f1b")[0], **CLOSE)
    assert flops == step("1f1b")[1] > 0


@on_ranks(2)
def test_two_chunks_may_share_a_layer(rank):
    def step(schedule):
        chunks = chunks_of(lambda stage: Block(stage, []), 4)
        chunks[1].first = chunks[0].first
        inputs = [draw(3, 1, WIDTH, seed=seed) for seed in range(4)]
        layers.Pipeline(chunks, square_loss, microbatches=4, schedule=schedule).step(inputs, inputs)
        return [one.grad for one in parameters_of(chunks)]

    start(pp=2, vpp=2)
    torch.testing.assert_close(step("zero_bubble"), step("1f1b"), **CLOSE)


@pytest.mark.parametrize("microbatches", [8, 16])
def test_under_nccls_rules_the_bubble_shrinks_as_zb_h1s_formula_says(microbatches):
    forward, backward, weights = 10, 12, 6  # roughly a transformer's, in which attention has none

    def events_of(schedule, **options):
        events = []
        (chunk,) = chunks_of(lambda stage: Block(stage, []), 4)
        pipeline = layers.Pipeline(
            chunk, square_loss, microbatches=microbatches, schedule=schedule, **options
        )
        delays = schedule == "zero_bubble" and place_in("pp")[0] > 0

        def compute(time):
            return lambda *_: events.append(("compute", time))

        chunk.register_forward_hook(compute(forward))
        chunk.first.bias.register_hook(compute(backward if delays else backward + weights))
        real = stage_module.compute_wgrads
        with (
            recording_transfers(events),
            mock.patch.object(
                stage_module, "compute_wgrads", lambda x: compute(weights)() or real(x)
            ),
        ):
            inputs = [draw(3, 1, WIDTH)] * microbatches
            pipeline.step(inputs, inputs)
        return events

    def body(rank):
        start(pp=4)
        fixed = {"activation_shape": (3, 1, WIDTH)}
        return (
            events_of("1f1b", **fixed),
            events_of("zero_bubble", **fixed),
            events_of("zero_bubble"),
        )

    busy = microbatches * (forward + backward + weights)
    usual, *split = (replay(events) - busy for events in zip(*run_ranks(4, body), strict=True))
    assert usual == 3 * (forward + backward + weights)
    assert split == [3 * (forward + backward - weights)] * 2


@on_ranks(2)
def test_bad_settings_are_refused_on_every_rank(rank):
    start(pp=2)
    chunks = chunks_of(lambda stage: Block(stage, []), 2)
    with pytest.raises(ps.ArgumentError, match="schedule='zb'"):
        layers.Pipeline(chunks, square_loss, microbatches=2, schedule="zb")
    with pytest.raises(ps.AgreementError, match="schedule"):
        layers.Pipeline(chunks, square_loss, microbatches=2, schedule=("1f1b", "zero_bubble")[rank])
    chunks[0].foreign = nn.Identity()
    chunks[0].foreign.need_backward_dw = lambda: True  # as Transformer Engine's modules say it
    with pytest.raises(ps.ArgumentError, match="would get no gradients"):
        layers.Pipeline(chunks, square_loss, microbatches=2)
