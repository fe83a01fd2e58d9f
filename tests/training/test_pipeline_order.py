"""When a pipeline's ranks send, wait and reduce."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import layers
from layers._training.pipeline.stage import TrainingStage
from tests.layer_tests.cases import draw
from tests.marks import slow
from tests.ranks import on_ranks, run_ranks
from tests.training.common import CLOSE, alone, assert_as_alone, place_in, start
from tests.training.nccl_model import recording_transfers, replay
from tests.training.test_fsdp import WIDTH, linear, whole

FORWARD_TIME, BACKWARD_TIME = 1, 2


class Block(nn.Module):
    """Two layers, which log their passes."""

    def __init__(self, stage, events):
        super().__init__()
        self.first, self.second = (linear(f"{stage}.{n}") for n in range(2))
        self.events = events

    def forward(self, x):
        self.events.append(("compute", FORWARD_TIME))
        hidden = self.first(x).tanh()
        hidden.register_hook(lambda _: self.events.append(("compute", BACKWARD_TIME)))
        return self.second(hidden).tanh()


def chunks_of(make, stages):
    """This rank's, or in one process all the stages as one chunk."""
    rank, ranks = place_in("pp")
    blocks = [make(stage) for stage in range(rank, stages, ranks)]
    return blocks if ranks > 1 else [nn.Sequential(*blocks)]


def square_loss(y, _):
    return y.square().sum()


def events_of_a_step(stages, rows, **options):
    events = []
    chunks = chunks_of(lambda stage: Block(stage, events), stages)
    pipeline = layers.Pipeline(chunks, square_loss, microbatches=len(rows), **options)
    inputs = [draw(count, 1, WIDTH) for count in rows]
    with recording_transfers(events):
        pipeline.step(inputs, inputs)
    return events


@pytest.mark.parametrize(("pp", "vpp"), [(2, 3), (4, 2), slow(4, 1), slow(8, 2)])
def test_under_nccls_rules_headers_neither_deadlock_nor_hold_ranks_in_lockstep(pp, vpp):
    def body(rank):
        start(pp=pp, vpp=vpp)
        stages = pp * vpp
        return [
            events_of_a_step(stages, [3] * 16, activation_shape=(3, 1, WIDTH)),
            events_of_a_step(stages, [3] * 16),
            events_of_a_step(stages, [3, 1, 5, 2] * 4),
            events_of_a_step(stages, range(1, 17)),  # each is the largest so far
        ]

    fixed, equal, varying, growing = map(replay, zip(*run_ranks(pp, body), strict=True))
    print(*(f"{time / fixed - 1:.0%}" for time in (equal, varying, growing)))  # for the manual
    assert equal <= 1.02 * fixed
    assert varying <= 1.05 * fixed


class Changing(Block):
    """What it returns depends on the microbatch's length: in its sizes, dtypes and structure."""

    def forward(self, value):
        if isinstance(value, dict):
            value = value["x"] * value["odd"].sum() * value["scale"] + value["empty"].sum()
        y = super().forward(value)
        if len(y) % 2:
            return y
        return {"odd": torch.ones(3, dtype=torch.bool), "x": y, "empty": y[:0], "scale": 0.5}


@on_ranks(2)
def test_results_may_grow_shrink_and_change_their_structure(rank):
    def loss_fn(value, _):
        return square_loss(value["x"] if isinstance(value, dict) else value, None)

    def train(own_stages):
        chunks = chunks_of(lambda stage: Changing(stage, []), 4)
        pipeline = layers.Pipeline(chunks, loss_fn, microbatches=6)
        losses = []
        for rows in ([1, 2, 3, 600, 5, 700], [9, 8, 0, 1, 300, 2]):
            inputs = [draw(count, 1, WIDTH) for count in rows]
            losses.append(pipeline.step(inputs, inputs))
        blocks = [chunks[0][stage] for stage in own_stages] if len(chunks) == 1 else chunks
        return losses, [[one.grad for one in block.parameters()] for block in blocks]

    start(pp=2, vpp=2)
    assert_as_alone(train, [rank, rank + 2])


def replicated(chunk, fsdp, events):
    """The chunk after `data_parallel`, logging each reduction."""

    def reduce_bucket(group, bucket):
        events.append(("reduce", None))
        return allreduce_hook(group, bucket)

    model = layers.data_parallel(chunk, fsdp=fsdp)
    if place_in("dp")[1] > 1 and fsdp:
        model.set_all_reduce_hook(lambda _: events.append(("reduce", None)))
    elif place_in("dp")[1] > 1:
        model.register_comm_hook(model.process_group, reduce_bucket)
    return model


def train_replicas(stages, own_stages, fsdp):
    """The gradients and weights of `own_stages` after two steps, and the second one's events."""

    def logged_backward(stage, *args):
        grads = backward(stage, *args)
        events.append(("end of pass", None))
        return grads

    events = []
    backward = TrainingStage.backward
    chunks = chunks_of(lambda stage: Block(stage, []), stages)
    model = [replicated(chunk, fsdp, events) for chunk in chunks]
    pipeline = layers.Pipeline(model, square_loss, microbatches=2)
    sgd = torch.optim.SGD([one for chunk in model for one in chunk.parameters()], lr=0.1)
    replica, replicas = place_in("dp")
    for step in range(2):
        inputs = draw(3, 8, WIDTH, seed=step).chunk(replicas, 1)[replica].chunk(2, 1)
        sgd.zero_grad()
        events.clear()
        logging_passes = mock.patch.object(TrainingStage, "backward", logged_backward)
        with recording_transfers(events), logging_passes:
            pipeline.step(inputs, inputs)
        sgd.step()
    blocks = chunks if place_in("pp")[1] > 1 else [chunks[0][stage] for stage in own_stages]
    values = [(whole(one.grad), whole(one)) for block in blocks for one in block.parameters()]
    return values, [kind for kind, _ in events if kind != "wait"]


@on_ranks(4)
def test_only_the_first_stage_reduces_in_its_pass_and_the_others_send_first(rank):
    for sizes, endings in [
        ({}, [["reduce", "end of pass"]]),
        ({"pp": 2}, [["reduce", "end of pass"], ["end of pass", "batch", "reduce"]]),
        ({"pp": 2, "vpp": 2}, [["reduce", "end of pass", "reduce"], ["batch", "reduce", "reduce"]]),
    ]:
        start(**sizes)
        stage, pp = place_in("pp")
        stages = pp * sizes.get("vpp", 1)
        own_stages = range(stage, stages, pp)
        expected, _ = alone(train_replicas, stages, own_stages, fsdp=False)
        for fsdp in (False, True):
            found, events = train_replicas(stages, own_stages, fsdp)
            torch.testing.assert_close(found, expected, **CLOSE)
            assert events[-len(endings[stage]) :] == endings[stage], (sizes, fsdp, events)


@on_ranks(4)
def test_a_later_stage_calls_hooks_only_with_gradients_and_gives_an_unused_parameter_none(rank):
    def step(has_spare, **options):
        (block,) = chunks_of(lambda stage: Block(stage, []), 2)
        block.first.weight.register_hook(lambda grad: grad * 2)
        if has_spare and place_in("pp")[0] == 1:
            block.spare = nn.Parameter(torch.ones(2))
        model = layers.data_parallel(block, **options)
        inputs = [draw(3, 1, WIDTH)] * 2
        layers.Pipeline(model, square_loss, microbatches=2).step(inputs, inputs)
        return [name for name, one in block.named_parameters() if one.grad is None]

    start(pp=2)
    assert not step(has_spare=False)
    assert step(has_spare=True, find_unused_parameters=True) == ["spare"] * place_in("pp")[0]
    assert step(has_spare=True) == ["spare"] * place_in("pp")[0]
