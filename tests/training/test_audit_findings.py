"""What the audit finds, and what it lets pass."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD
from torch.utils.data import DistributedSampler

import layers
import parallel_state as ps
from tests.ranks import on_ranks
from tests.training.auditing import finding, mlp, pipeline_of, train, with_gradients
from tests.training.common import (
    backward,
    gpt,
    mean_loss,
    norm_of,
    start,
    tokens_of,
)


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@on_ranks(4)
def test_it_names_the_tensor_the_axis_and_the_ranks(rank):
    for sizes, axis, culprits, ranks in [
        ({"tp": 2}, "tp", (1, 3), "(0-1|2-3)"),
        ({"tp": 2}, "dp", (2, 3), "(0, 2|1, 3)"),
        ({"cp": 2}, "cp", (1, 3), "(0-1|2-3)"),
        ({}, "dp", (3,), "2-3"),
    ]:
        for check, what, said in [
            ("weights", "data", "Copies of final_norm.bias differ"),
            ("gradients", "grad", "The gradient of final_norm.bias differs"),
        ]:
            start(**sizes)
            model = with_gradients(gpt(1))
            if rank in culprits:
                getattr(model.final_norm.bias, what)[3] += 0.1
            SGD(model.parameters(), 0.1).step()
            with finding(check, f"Step 1: {said} along {axis}, on ranks {ranks}"):
                layers.full_state_dict(model)


@on_ranks(2)
def test_a_model_is_found_after_gc_freeze_and_a_new_group_is_checked(rank):
    start(tp=2)
    layer = with_gradients(mlp())
    gc.freeze()
    optimizer = torch.optim.Adafactor([layer.layer_norm_weight])
    optimizer.step()
    optimizer.add_param_group({"params": [layer.fc1_weight]})
    with finding("optimizer", "Adafactor"):
        optimizer.step()
    assert gc.get_freeze_count()


@on_ranks(2)
def test_ranks_of_a_replica_that_read_different_batches(rank):
    def own_tokens(step):
        (number, *_) = DistributedSampler(range(8), seed=step)
        return tokens_of(number)

    start(tp=2)
    model = gpt(1, sequence_parallel=True)
    with finding("inputs", "The input of VocabParallelEmbedding.* along tp.*DistributedSampler"):
        train(model, lambda step: model(own_tokens(step)[1:]).sum().backward())
    start(tp=2)
    model = gpt(1)
    with finding("inputs", "The target of the loss differs along tp"):
        train(model, lambda n: mean_loss(model(tokens_of(n)[1:]), own_tokens(n)[1:]).backward())
    start(tp=2)
    layer = mlp()
    with finding("inputs", "The input of LayerNormMLP mlp differs along tp"):
        train(layer, lambda _: layer(randn(4, 2, 8, seed=rank)).sum().backward())
    start(tp=2)
    layer = mlp("scattered", sequence_parallel=True)
    scatter = layers.mappings.scatter_to_sequence_parallel_region
    with finding("inputs", "The sequence that is scattered differs along tp"):
        train(layer, lambda _: layer(scatter(randn(4, 2, 8, seed=rank))).sum().backward())

    start(cp=2)
    model = layers.data_parallel(gpt(1))
    with finding("inputs", r"split_sequence\(\) differs along cp"):
        train(model, lambda n: model(layers.split_sequence(own_tokens(n)[1:])).sum().backward())

    start(pp=2)
    model = gpt()
    pipeline = layers.Pipeline(model, mean_loss, microbatches=2)

    def passes(step):
        tokens = own_tokens(step)
        pipeline.step(tokens[:-1].chunk(2, 1), tokens[1:].chunk(2, 1))

    with finding("inputs", r"Pipeline.step\(\) differ along pp"):
        train(model, passes)

    start(cp=2)
    model = layers.data_parallel(gpt(1))
    cut = torch.no_grad(lambda step: layers.split_sequence(own_tokens(step)[1:]))
    if rank == 0:
        cut(0)  # which leaves the first step's inputs out
    with finding("inputs", r"Step 2: .*split_sequence\(\) differs along cp"):
        train(model, lambda step: model(cut(step)).sum().backward())


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_model_that_reads_different_tokens(rank):
    start(tp=2)
    embedding = layers.VocabParallelEmbedding(11, 4, name="words")
    model = torch.compile(embedding, backend="aot_eager", fullgraph=True)
    optimizer = SGD(model.parameters(), 0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with finding("inputs", "The input of VocabParallelEmbedding words differs along tp"):
        train(model, lambda _: model(tokens_of(rank)).sum().backward(), optimizer=optimizer)


@on_ranks(2)
def test_gradients_that_each_rank_rescales_by_its_own_norm(rank):
    def clipped(model, passes):
        return lambda step: (passes(step), nn.utils.clip_grad_norm_(model.parameters(), 1e-3))

    start(pp=2)
    model = gpt()
    with finding("rescaling", r"Step 1: .* along pp.*layers.clip_grad_norm_\(\)"):
        train(model, clipped(model, pipeline_of(model)))

    start(tp=2)  # in which no gradient has a copy
    model = layers.Linear(8, 8, parallel_mode="column", name="linear")
    passes = clipped(model, lambda n: model(randn(4, 8, seed=n)).square().sum().backward())
    with finding("rescaling", "along tp"):
        train(model, passes)
        layers.full_state_dict(model)

    start()
    model = layers.data_parallel(gpt(1), fsdp=True)

    def passes(step):
        backward(model, step)
        for parameter in model.parameters():
            parameter.grad.to_local().div_(3 + rank)

    with finding("rescaling", "multiplied by 0.3333 and 0.25 on ranks 0-1, along dp"):
        train(model, passes)


@on_ranks(2)
def test_settings_that_differ(rank):
    for sizes in ({"tp": 2}, {"pp": 2}, {}):
        start(**sizes)
        ps.manual_seed(rank)
        with finding("settings", "The seed is 0 and 1 on ranks 0-1"):
            norm_of(with_gradients(gpt()))

    start()
    for make in (
        lambda m: SGD(m.parameters(), 0.5),
        lambda m: layers.WholeTensorOptimizer(m, SGD, lr=0.5),
    ):
        model = layers.data_parallel(gpt(1), fsdp=True)
        optimizer = make(model)
        optimizer.param_groups[0]["lr"] /= 1 + rank
        with finding("settings", "lr for embedding.weight is 0.5 and 0.25"):
            train(model, optimizer=optimizer)

    model = layers.data_parallel(gpt(1), fsdp=True)
    optimizer = SGD(model.parameters(), 0.1)
    with finding("settings", "One of ranks 0-1 has skipped a step"):
        for step in range(8):
            backward(model, step)
            norm_of(model)
            if (step, rank) != (1, 1):
                optimizer.step()


@on_ranks(2)
def test_buffers_that_each_rank_updates_alone(rank):
    start()
    parts = layers.Linear(8, 8, name="linear"), nn.BatchNorm1d(8)
    model = layers.data_parallel(nn.Sequential(*parts))
    with finding("buffers", "buffer 1.running_mean differ along dp.*SyncBatchNorm"):
        train(model, lambda _: model(randn(4, 8, seed=rank)).square().sum().backward())

    moe = layers.MoE(8, 8, 4, bias_update_rate=0.1, name="moe")
    model = layers.data_parallel(moe)
    balancer = layers.Balancer(model)

    def passes(step):
        with balancer.step(16):
            model(randn(8, 1, 8, seed=2 * step + rank)).square().sum().backward()
        if rank == 0:
            balancer.update()

    with finding("buffers", r"moe.router_bias differ along dp.*Balancer.update\(\)"):
        train(model, passes)


@on_ranks(2)
def test_parameters_whose_gradients_nobody_sums(rank):
    start(pp=2)
    model = with_gradients(gpt())
    model.embedding.weight.grad *= 1 + rank
    with finding("gradients", "embedding.weight differs along pp.*GradientSync"):
        norm_of(model)

    start(tp=2)
    model = gpt(sequence_parallel=True)
    model.gain = nn.Parameter(torch.ones((), dtype=torch.float64))
    model.final_norm.register_forward_hook(lambda _, args, y: y * model.gain)
    with finding("gradients", "gain differs along tp.*partial_grad=True"):
        train(model)

    start()
    model = layers.data_parallel(mlp())
    weight = nn.Parameter(torch.ones(3))
    optimizer = SGD([*model.parameters(), weight], 0.1)
    with finding("gradients", r"parameter 6, of shape \(3,\), differs along dp.*not in the model"):
        train(
            model,
            lambda _: (weight.sum() * model(randn(4, 8, seed=rank)).sum()).backward(),
            optimizer=optimizer,
        )


class Sign(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-9})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["lr"] * parameter.grad.sign()


@on_ranks(2)
def test_another_librarys_optimiser_is_audited_once_the_weights_part(rank):
    start()
    model = gpt(1)
    with finding("gradients", "Step [2-4]: The gradient of .* differs along dp"):
        train(model, optimizer=Sign(model.parameters()))
        layers.full_state_dict(model)


@on_ranks(2)
def test_master_copies_are_audited_from_the_pipeline(rank):
    start()
    model = gpt(1)
    masters = [nn.Parameter(parameter.detach()) for parameter in model.parameters()]
    step = pipeline_of(model)

    def passes(number):
        step(number)
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad, None

    with finding("gradients", r"Call 2 of Pipeline.step\(\): The gradient of .* along dp"):
        train(model, passes, optimizer=SGD(masters, 0.1))


@on_ranks(2)
def test_tools_that_take_a_shard_for_the_whole(rank):
    start(tp=2)
    model = gpt(1)
    torch.manual_seed(0)
    nn.init.normal_(model.embedding.weight)
    model.layers["0"].layernorm_mlp.fc1_weight.data.normal_()
    with finding("equal_shards", "shards of layers.0.layernorm_mlp.fc1_weight.*torch.nn.init"):
        train(model)

    world = dist.init_device_mesh("cpu", (2,))
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=world)):
        with finding("wrapper", r"same tensor on ranks 0-1.*along tp.*data_parallel\(\)"):
            train(with_gradients(wrap(mlp())), lambda _: None)

    layer = with_gradients(mlp())
    before = layer.fc1_weight.clone()
    with finding("optimizer", r"only a shard of fc._weight.*WholeTensorOptimizer\(model, Muon"):
        torch.optim.Muon([layer.fc1_weight, layer.fc2_weight]).step()
    assert torch.equal(layer.fc1_weight, before)

    start(pp=2)
    stage = nn.parallel.DistributedDataParallel(mlp(f"stage{rank}"))
    train(with_gradients(stage), lambda _: None, steps=1)
    with finding("wrapper", "along pp"):
        layers.full_state_dict(stage)


@on_ranks(2)
def test_last_bits_and_overflows_pass(rank):
    start()
    model = layers.data_parallel(gpt(params_dtype=torch.float32))
    backward(model)
    torch.manual_seed(rank)
    for parameter in model.parameters():
        parameter.grad *= 1 + 1e-6 * torch.randn_like(parameter)
    assert norm_of(model).isfinite()
    parameter.grad[0] = torch.inf if rank else 1
    assert not norm_of(model).isfinite()


@on_ranks(4)
def test_copies_on_a_mesh_of_the_users_are_compared(rank):
    start()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    model = fully_shard(layers.Linear(2, 2), mesh=mesh)
    layers.check_replicas(model)
    model.weight.detach().to_local().add_(rank == 3)
    with pytest.raises(ps.AgreementError, match="weight: rank 1 against rank 3"):
        layers.check_replicas(model)


class Choice(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([torch.ones(2), torch.ones(2)])

    def forward(self, number):
        return self.weights[number].sum()


@on_ranks(2)
def test_replicas_that_use_different_parameters_under_torchs_fully_shard(rank):
    context = start()
    model = fully_shard(Choice(), mesh=context.device_mesh("dp_cp"))
    model(rank).backward()
    with finding("gradients", "weights.0 has a gradient on only one of ranks 0-1"):
        norm_of(model)
