"""Programs that are odd but right. The audit lets each pass, with one process's weights."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.optim import SGD, AdamW

import layers
import parallel_state as ps
from tests.ranks import on_ranks
from tests.training.auditing import pipeline_of, with_gradients
from tests.training.common import (
    assert_as_alone,
    backward,
    gpt,
    mean_loss,
    microbatches,
    norm_of,
    own_batch,
    place_in,
    start,
)

DOUBLE = {"params_dtype": torch.float64}


def trained(model, passes, optimizer=None, after_step=lambda: None):
    """The whole weights after the first audits, and a step more."""
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    for step in range(5):
        passes(step)
        optimizer.step()
        after_step()
        model.zero_grad()
    return layers.full_state_dict(model)


def sum_gradients(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=ps.get_data_parallel_group())


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def sums_its_own_gradients_after_a_pipelines_step():
    model = gpt()
    step = pipeline_of(model)
    return trained(model, lambda number: (step(number), sum_gradients(model.parameters())))


def sums_them_in_a_hook_of_the_optimiser():
    model = gpt(1)
    optimizer = SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: sum_gradients(model.parameters()))
    return trained(model, partial(backward, model), optimizer)


def sums_them_in_the_optimisers_step():
    class Summing(SGD):
        def step(self):
            sum_gradients(self.param_groups[0]["params"])
            super().step()

    model = gpt(1)
    if dist.get_rank() == 0:
        SGD(model.parameters())  # from now on the base class calls the hooks too
    return trained(model, partial(backward, model), Summing(model.parameters(), 0.1))


def sums_them_in_a_closure():
    model = gpt(1)
    optimizer = SGD(model.parameters(), 0.1)

    def closure(step):
        model.zero_grad()
        backward(model, step)
        sum_gradients(model.parameters())

    for step in range(5):
        backward(model, step)  # which leaves gradients that differ
        optimizer.step(partial(closure, step))
    return layers.full_state_dict(model)


def has_constant_tokens_and_sums_its_own_gradients():
    model = gpt(1)
    replica, replicas = place_in("dp")
    tokens = torch.ones(4, 3 if replicas == 1 else 1 + replica, dtype=torch.long)

    def passes(_):
        mean_loss(model(tokens), tokens).backward()
        sum_gradients(model.parameters())

    return trained(model, passes)


def averages_gradients_and_takes_a_mean_loss():
    model = gpt(1)
    _, replicas = place_in("dp")
    wrapper = nn.parallel.DistributedDataParallel(model, process_group=ps.get_data_parallel_group())

    def passes(step):
        inputs, targets = own_batch(step)
        (mean_loss(wrapper(inputs), targets) * replicas).backward()

    return trained(model, passes)


def has_a_zero_redundancy_optimiser():
    model = layers.data_parallel(gpt(1))
    group = ps.get_data_parallel_group()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), SGD, group, lr=0.1, momentum=0.9)
    return trained(model, partial(backward, model), optimizer)


def steps_its_own_share_and_sends_it_round():
    model = layers.data_parallel(gpt(1))
    replica, replicas = place_in("dp")
    owners = {one: place % replicas for place, one in enumerate(model.parameters())}

    def passes(step):
        backward(model, step)
        for parameter in (one for one, owner in owners.items() if owner != replica):
            parameter.grad = None

    def send_round():
        for parameter, owner in owners.items():
            dist.broadcast(parameter.data, group=ps.get_data_parallel_group(), group_src=owner)

    return trained(model, passes, after_step=send_round)


def steps_master_copies():
    model = gpt()
    masters = [nn.Parameter(parameter.detach()) for parameter in model.parameters()]
    step = pipeline_of(model)

    def passes(number):
        step(number)
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.clone()
        sum_gradients(masters)

    return trained(model, passes, SGD(masters, 0.1))


def has_one_rank_fit_models_of_its_own():
    def fit_probes():
        for probe in (nn.Linear(2, 2), copy.deepcopy(plain)) if dist.get_rank() == 0 else ():
            optimizer = AdamW(probe.parameters())
            for _ in range(3):
                sum(parameter.square().sum() for parameter in probe.parameters()).backward()
                optimizer.step()

    plain = gpt(1)
    fit_probes()
    model = layers.data_parallel(plain)
    return trained(model, partial(backward, model), after_step=fit_probes)


def has_one_rank_fit_a_copy_and_sums_its_own_gradients():
    model = gpt(1)
    if dist.get_rank() == 0:
        probe = copy.deepcopy(model)
        backward(probe, seed=9)
        SGD(probe.parameters(), 0.5).step()
    return trained(model, lambda step: (backward(model, step), sum_gradients(model.parameters())))


def seeds_each_rank_apart_for_sampling():
    model = layers.data_parallel(gpt(1))
    ps.manual_seed(dist.get_rank())
    return trained(model, partial(backward, model))


def has_a_sparse_buffer():
    model = layers.data_parallel(gpt(1))
    wrapped = getattr(model, "module", model)

    def passes(step):
        wrapped.register_buffer("graph", torch.eye(3).to_sparse_csr())
        backward(model, step)

    return trained(model, passes, after_step=lambda: delattr(wrapped, "graph"))


def starts_a_sharded_weight_as_zeros():
    model = layers.Linear(4, 4, parallel_mode="column", name="linear", **DOUBLE)
    nn.init.zeros_(model.weight)
    return trained(
        model, lambda step: (model(randn(3, 4, seed=step)) - 1).square().sum().backward()
    )


def scales_the_loss_for_two_optimisers():
    model = gpt()
    scaler = layers.GradScaler(model, init_scale=16)
    pipeline = layers.Pipeline(
        model, lambda *given: scaler.scale(mean_loss(*given)), microbatches=2
    )
    optimizers = [SGD([p for p in model.parameters() if p.dim() == dim], 0.1) for dim in (1, 2)]
    for step in range(5):
        pipeline.step(*microbatches(step, 2))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return layers.full_state_dict(model)


def has_a_classifier_of_which_each_replica_holds_a_part():
    model = layers.data_parallel(gpt(1))
    part = nn.Parameter(randn(3, seed=dist.get_rank()))

    def passes(step):
        backward(model, step)
        part.square().sum().backward()

    return trained(model, passes, SGD([*model.parameters(), part], 0.1))


def evaluates_other_data_on_each_rank():
    model = layers.Linear(4, 4, parallel_mode="column", name="linear", **DOUBLE)

    def passes(step):
        with torch.no_grad():
            model(randn(2, 4, seed=dist.get_rank()))
        if dist.get_rank() == 0:
            model(randn(2, 4, seed=99))
        model(randn(2, 4, seed=step)).square().sum().backward()

    return trained(model, passes)


def has_shards_that_repeat():
    rows = randn(1, 4).expand(4, 4)
    loaded = layers.Linear(4, 4, parallel_mode="column", name="loaded", **DOUBLE)
    layers.load_full_state_dict(loaded, {"weight": rows, "bias": torch.zeros(4)})
    fill = lambda weight: weight.copy_(rows)  # noqa: E731
    built = layers.Linear(4, 4, parallel_mode="column", init_method=fill, name="built", **DOUBLE)
    model = nn.ModuleList([loaded, built])
    x = randn(2, 4)
    return trained(model, lambda _: sum(one(x).square().sum() for one in model).backward())


def keeps_its_heads_slopes_in_a_buffer():
    model = gpt(1)
    model.register_buffer("slopes", randn(2, seed=place_in("tp")[0]))
    weights = trained(model, partial(backward, model))
    return {name: weight for name, weight in weights.items() if name != "slopes"}


def clips_each_element():
    model = gpt(1)
    clip = partial(nn.utils.clip_grad_value_, clip_value=1e-3)
    return trained(model, lambda step: (backward(model, step), clip(model.parameters())))


def clips_each_tensor_alone():
    model = gpt()
    step = pipeline_of(model)

    def passes(number):
        step(number)
        for parameter in model.parameters():
            nn.utils.clip_grad_norm_(parameter, 1e-3)

    return trained(model, passes)


def two_stages():
    """Their layers start as copies."""
    stage, stages = place_in("pp")
    parts = [layers.Linear(4, 4, name=name, **DOUBLE) for name in "ab"]
    for part in parts:
        part.weight.data.copy_(randn(4, 4))
    return nn.Sequential(*(parts if stages == 1 else [parts[stage]]))


def has_an_optimiser_on_one_stage():
    model = two_stages()
    pipeline = layers.Pipeline(model, lambda y, _: y.square().mean(), microbatches=2)
    last = [one for layer in model if layer.name == "b" for one in layer.parameters()]
    optimizer = SGD(last, 0.1) if last else None
    for step in range(5):
        pipeline.step(randn(2, 3, 4, seed=step), [None] * 2)
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()
    return layers.full_state_dict(model)


def passes_placeholders(placeholder):
    model = two_stages()
    pipeline = layers.Pipeline(
        model, lambda y, target: (y - target).square().mean(), microbatches=2
    )
    stage, stages = place_in("pp")

    def passes(step):
        inputs, targets = randn(2, 2, 3, 4, seed=step)
        pipeline.step(
            inputs if stage == 0 else placeholder(targets),
            targets if stage == stages - 1 else placeholder(inputs),
        )

    return trained(model, passes)


PROGRAMS = {
    "dp": [
        sums_its_own_gradients_after_a_pipelines_step,
        sums_them_in_a_hook_of_the_optimiser,
        sums_them_in_the_optimisers_step,
        sums_them_in_a_closure,
        has_constant_tokens_and_sums_its_own_gradients,
        averages_gradients_and_takes_a_mean_loss,
        has_a_zero_redundancy_optimiser,
        steps_its_own_share_and_sends_it_round,
        steps_master_copies,
        has_one_rank_fit_models_of_its_own,
        has_one_rank_fit_a_copy_and_sums_its_own_gradients,
        seeds_each_rank_apart_for_sampling,
        has_a_sparse_buffer,
        has_a_classifier_of_which_each_replica_holds_a_part,
    ],
    "tp": [
        evaluates_other_data_on_each_rank,
        has_shards_that_repeat,
        keeps_its_heads_slopes_in_a_buffer,
        starts_a_sharded_weight_as_zeros,
        clips_each_element,
        has_a_zero_redundancy_optimiser,
    ],
    "pp": [
        clips_each_tensor_alone,
        scales_the_loss_for_two_optimisers,
        has_an_optimiser_on_one_stage,
        steps_master_copies,
        partial(passes_placeholders, torch.zeros_like),
        partial(passes_placeholders, partial(torch.empty_like, device="meta")),
    ],
}


@pytest.mark.parametrize("axis", PROGRAMS)
@on_ranks(2)
def test_it_trains_as_one_process(rank, axis):
    for program in PROGRAMS[axis]:
        start(**({} if axis == "dp" else {axis: 2}))
        assert_as_alone(program)
    ps.destroy_model_parallel()


@on_ranks(2)
def test_gradients_that_are_not_yet_summed_on_purpose(rank):
    context = start(tp=2)
    norm = parallelize_module(nn.LayerNorm(2), context.device_mesh("tp"), SequenceParallel())
    pipeline = layers.Pipeline(norm, lambda y, _: y.to_local().sum(), microbatches=1)
    pipeline.step([torch.ones(1, 3, 2)], [None])
    assert norm.bias.grad.placements[0].is_partial()

    start()
    model = layers.data_parallel(gpt())
    with model.no_sync():
        pipeline_of(model)(0)
    backward(model)
    assert norm_of(model) > 0


@on_ranks(2)
def test_ranks_may_clip_different_experts(rank):
    start(ep=2)
    experts = [layers.Linear(1, 1, expert_index=2 * rank + n) for n in range(2)]
    with_gradients(nn.ModuleList(experts))
    for step in range(8):
        idle = int(step == 4 and rank == 0)
        assert norm_of(experts[idle:]).item() == pytest.approx((6 if step == 4 else 8) ** 0.5)
