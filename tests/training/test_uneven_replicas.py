"""Replicas with different numbers of microbatches, or different branches, beside one process."""

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from tests import null_gpu
from tests.ranks import on_ranks, run_ranks
from tests.training.common import CLOSE, alone, place_in, start
from tests.training.test_fsdp import (
    OPTIONS,
    WIDTH,
    Block,
    Net,
    both,
    linear,
    sample,
    state_of,
)

STAGES = 4


class Stage(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.stem, self.block = linear(f"{number}.stem"), Block(f"{number}.block")
        self.spare = Block(f"{number}.spare")  # a unit that never runs

    def forward(self, x, *, branch):
        return self.block(self.stem(x), branch)


class Chain(nn.Sequential):
    def forward(self, x, **keywords):
        for stage in self:
            x = stage(x, **keywords)
        return x


def loss_of(y, _=None):
    return y.square().sum()


def batch_of(counts, replicas):
    """The inputs and keywords of those replicas. Only the last has a use for one branch."""
    pairs = [(replica, n) for replica in replicas for n in range(counts[replica])]
    inputs = [sample(10 * replica + n) for replica, n in pairs]
    return inputs, [{"branch": int(pair == (len(counts) - 1, 0))} for pair in pairs]


def train_alone(counts_by_step, own_stages, replica):
    model = Chain(*map(Stage, range(STAGES)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.5)
    results = []
    for counts in counts_by_step:
        optimizer.zero_grad()
        batch = zip(*batch_of(counts, range(len(counts))), strict=True)
        loss = sum(loss_of(model(x, **keywords)) for x, keywords in batch)
        outputs = [
            model(x, **k).detach() for x, k in zip(*batch_of(counts, [replica]), strict=True)
        ]
        loss.backward()
        optimizer.step()
        results.append(
            (loss.detach(), loss.detach(), outputs if STAGES - 1 in own_stages else None)
        )
    return results, [state_of(model[stage]) for stage in own_stages]


def stages_by_chunk():
    """The numbers of the stages in each of this rank's chunks."""
    rank, pp = place_in("pp")
    chunks = pp * (ps.current().layout.vpp or 1)
    size = STAGES // chunks
    return [range(n * size, (n + 1) * size) for n in range(rank, chunks, pp)]


def assert_trains_as_alone(counts_by_step, options):
    """Each replica makes a pipeline only for a count that it has not had before."""
    replica, _ = place_in("dp")
    by_chunk = stages_by_chunk()
    chunks = [Chain(*map(Stage, numbers)) for numbers in by_chunk]
    model = [layers.data_parallel(chunk, units=Block, **options) for chunk in chunks]
    optimizer = torch.optim.SGD(nn.ModuleList(model).parameters(), 0.01, weight_decay=0.5)
    pipelines, results = {}, []
    for counts in counts_by_step:
        inputs, kwargs = batch_of(counts, [replica])
        if len(inputs) not in pipelines:
            pipelines[len(inputs)] = layers.Pipeline(model, loss_of, microbatches=len(inputs))
        pipeline = pipelines[len(inputs)]
        optimizer.zero_grad()
        outputs = pipeline.predict(inputs, kwargs=kwargs)
        held_out = pipeline.evaluate(inputs, inputs, kwargs=kwargs)
        results.append((pipeline.step(inputs, inputs, kwargs=kwargs), held_out, outputs))
        optimizer.step()
    found = results, [state_of(stage) for chunk in chunks for stage in chunk]
    expected = alone(train_alone, counts_by_step, [n for one in by_chunk for n in one], replica)
    torch.testing.assert_close(found, expected, **CLOSE, msg=lambda text: f"{options}: {text}")


@on_ranks(2)
def test_two_replicas(rank):
    start()
    assert_trains_as_alone([(1, 1), (3, 1), (1, 2)], {"fsdp": True})


@pytest.mark.slow
@on_ranks(4, timeout=300)
@pytest.mark.parametrize(
    ("sizes", "counts_by_step"),
    [
        ({}, [(1, 3, 2, 1), (2, 1, 2, 1)]),
        ({"instances": 2}, [(1, 2, 3, 1), (2, 2, 1, 1)]),
        ({"instances": 4}, [(1, 2, 3, 1)]),
        ({"pp": 2}, [(2, 5), (3, 2)]),
        ({"pp": 2, "instances": 2}, [(4, 2)]),
        ({"pp": 2, "vpp": 2}, [(2, 4), (6, 4)]),
    ],
    ids=str,
)
def test_any_layout_and_option(rank, sizes, counts_by_step):
    start(**sizes)
    for options in OPTIONS:
        assert_trains_as_alone(counts_by_step, options)


def evaluated(counts_by_call, options):
    """The loss, and the last stage's outputs, for each call's numbers of microbatches."""
    replica, replicas = place_in("dp")
    chunks = [Chain(*map(Stage, numbers)) for numbers in stages_by_chunk()]
    model = [layers.data_parallel(chunk, **options) for chunk in chunks]
    pipeline = layers.Pipeline(model, loss_of, microbatches=4)
    results = []
    for counts in counts_by_call:
        inputs, kwargs = batch_of(counts, range(replica, len(counts), replicas))
        loss = pipeline.evaluate(inputs, inputs, kwargs=kwargs)
        results.append((loss, pipeline.predict(inputs, kwargs=kwargs)))
        pipeline.step(inputs[:1] * 4, inputs[:1] * 4, kwargs=kwargs[:1] * 4)  # a step still works
    return results


@on_ranks(4, timeout=300)
def test_evaluation_takes_any_number_of_microbatches(rank):
    for sizes in ({"pp": 4}, {"pp": 2, "vpp": 2}, {}):
        replicas = start(**sizes).layout.dp
        calls = [counts[:replicas] for counts in ((1, 1, 1, 1), (5, 1, 2, 1), (3, 4, 3, 7))]
        expected = alone(evaluated, calls, {})
        (stage, stages), (replica, _) = place_in("pp"), place_in("dp")
        for options in ({}, {"fsdp": True, "units": Block}):
            for counts, found, (loss, outputs) in zip(
                calls, evaluated(calls, options), expected, strict=True
            ):
                own = outputs[sum(counts[:replica]) : sum(counts[: replica + 1])]
                wanted = loss, own if stage == stages - 1 else None
                torch.testing.assert_close(found, wanted, **CLOSE)


@pytest.mark.parametrize("sizes", [{"tp": 4}, {"cp": 2, "pp": 2}])
def test_parts_of_one_replica_must_evaluate_as_many_microbatches(sizes):
    def body(rank):
        start(**sizes)
        pipeline = layers.Pipeline(nn.Identity(), loss_of, microbatches=2)
        for inputs in ([], torch.ones(3, 2), {"x": 1}, iter([1])):
            with pytest.raises(ps.ArgumentError, match=r"got 0 inputs|\[inputs\], if it is one"):
                pipeline.predict(inputs)
        is_last = ps.is_pipeline_last_stage()
        assert pipeline.predict(torch.tensor([7.0, 8.0])) == ([7, 8] if is_last else None)
        with pytest.raises(ps.AgreementError, match=r"\[0, 1, 2, 3\] have \[1, 1, 1, 2\] micro"):
            pipeline.predict([torch.ones(3)] * (1 + (rank == 3)))

    run_ranks(4, body)


@on_ranks(4)
def test_a_replica_predicts_without_waiting_for_the_others(rank):
    start(pp=2)
    pipeline = layers.Pipeline(nn.Identity(), loss_of, microbatches=2)
    for _ in range(1 + ps.get_data_parallel_rank()):
        outputs = pipeline.predict([torch.tensor(7.0)])
    assert outputs == ([7] if ps.is_pipeline_last_stage() else None)
    torch.distributed.barrier()


def mixture_gradients(counts, options):
    replica, replicas = place_in("dp")
    moe = layers.MoE(WIDTH, 8, 4, name="moe", params_dtype=torch.float64)
    model = layers.data_parallel(nn.Sequential(linear("stem"), moe), **options)
    inputs, _ = batch_of(counts, range(replica, len(counts), replicas))
    loss = layers.Pipeline(model, loss_of, microbatches=len(inputs)).step(inputs, inputs)
    return loss, layers.clip_grad_norm_(model, float("inf"))


@on_ranks(4)
def test_only_ranks_that_share_experts_need_one_number(rank):
    start(ep=2)
    for options in ({}, {"fsdp": True}):
        found = mixture_gradients((1, 1, 2, 2), options)
        torch.testing.assert_close(found, alone(mixture_gradients, (1, 1, 2, 2), {}), **CLOSE)
        with pytest.raises(ps.AgreementError, match=r"\[2, 3\] have \[1, 2\] microbatches"):
            mixture_gradients((1, 1, 1, 2), options)

    model = layers.data_parallel(layers.MoE(WIDTH, 8, 4, name="moe"))
    pipelines = [layers.Pipeline(model, loss_of, microbatches=count) for count in (1, 2)]
    with pytest.raises(ps.AgreementError, match="each other's experts"):
        pipelines[rank % 2].predict([torch.ones(3, WIDTH)] * (1 + rank % 2))


def steps_in_bfloat16(rank, device, instances):
    """The gradient norms of ordinary steps and of one that is not, and an ordinary one's waits."""

    def norm_after(counts, steps):
        inputs = [x.float().to(device) for x in batch_of(counts, [rank])[0]]
        pipeline = layers.Pipeline(model, loss_of, microbatches=len(inputs))
        for _ in range(steps):
            model.zero_grad()
            with null_gpu.counting_host_waits() as waits:
                pipeline.step(inputs, inputs)
        return layers.clip_grad_norm_(model, float("inf")).item(), set(waits)

    start(instances=instances)
    model = Net(lambda net, x: both(net, x, branch)).float().to(device)
    model = layers.data_parallel(model, units=Block, param_dtype=torch.bfloat16)
    for block in (model.first, model.second):
        block.branches[1].requires_grad_(False)
    branch = 0
    ordinary, waits = norm_after((2, 2), steps=5)  # the audit may look at the first four
    model.requires_grad_()
    branch = rank
    uneven, _ = norm_after((1, 3), steps=1)
    return [ordinary, uneven], waits


@pytest.mark.gpu
@pytest.mark.parametrize("instances", [1, 2])
def test_on_nccl_an_ordinary_step_does_not_wait_for_the_device(instances):
    expected, _ = run_ranks(2, steps_in_bfloat16, "cpu", instances)[0]
    for norms, waits in run_ranks(2, steps_in_bfloat16, "cuda", instances, backend="nccl"):
        assert norms == pytest.approx(expected, rel=0.05)
        assert not waits
