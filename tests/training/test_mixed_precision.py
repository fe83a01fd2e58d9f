"""16-bit compute with fp32 masters, and loss scaling, beside loops written by hand."""

import copy

import pytest
import torch
from torch import nn

import fp8
import layers
import parallel_state as ps
from parallel_state._sharding import local
from tests.ranks import on_ranks
from tests.training.common import (
    alone,
    backward,
    chunks_of_gpt,
    gpt,
    mean_loss,
    microbatches,
    parameters_of,
    relative_error,
    start,
    tokens_of,
    whole_gradients,
)

FLOAT = {"params_dtype": torch.float32}


def gradients_by_hand():
    """A bf16 copy of the model, on one sample at a time, with the sums in fp32."""
    model = gpt(4, **FLOAT).bfloat16()
    sums = {name: torch.zeros(p.shape) for name, p in model.named_parameters()}
    for tokens in tokens_of(0).split(1, dim=1):
        mean_loss(model(tokens[:-1]), tokens[1:]).backward()
        for name, parameter in model.named_parameters():
            sums[name] += parameter.grad
        model.zero_grad()
    return sums


@pytest.mark.slow
@on_ranks(4)
def test_mixed_precision_on_any_layout(rank):
    # Where no product is split, only the order of fp32 sums differs.
    for sizes, reshards, tolerance in [
        ({}, True, 1e-6),
        ({"instances": 2}, False, 1e-6),
        ({"pp": 2, "vpp": 2}, False, 1e-6),
        ({"tp": 2}, True, 3e-2),
        ({"cp": 2, "pp": 2}, True, 3e-2),
    ]:
        context = start(**sizes)
        options = {"param_dtype": torch.bfloat16, "reshard_after_forward": reshards}
        model = [layers.data_parallel(chunk, **options) for chunk in chunks_of_gpt(**FLOAT)]
        count = 8 // context.layout.dp
        layers.Pipeline(model, mean_loss, microbatches=count).step(*microbatches(0, count))
        shards = context.layout.dp * context.layout.cp // sizes.get("instances", 1)
        for parameter in parameters_of(model):
            assert parameter.dtype == parameter.grad.dtype == torch.float32
            assert len(local(parameter)) <= -(-len(parameter) // shards)
        found, expected = whole_gradients(model), alone(gradients_by_hand)
        assert relative_error(found, expected) < 3e-2, sizes
        del expected["embedding.weight"]  # whose two terms the copy adds in bf16
        assert relative_error(found, expected) < tolerance, sizes


@on_ranks(2)
def test_without_resharding_a_step_gathers_and_reduces_each_unit_once(rank):
    def transfers(reshards):
        model = layers.data_parallel(
            gpt(**FLOAT), param_dtype=torch.bfloat16, reshard_after_forward=reshards
        )
        pipeline = layers.Pipeline(model, mean_loss, microbatches=4)
        with torch.profiler.profile() as profile:
            pipeline.step(*microbatches(0, 4))
        names = [event.name for event in profile.events() if event.name.startswith("c10d::_")]
        return [sum(kind in name for name in names) for kind in ("allgather", "reduce_scatter")]

    start()
    assert transfers(reshards=False) == [3, 3]
    assert transfers(reshards=True) == [4 * 5, 4 * 3]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always = layers.Linear(4, 4, name="always")
        self.late = layers.Linear(4, 4, name="late")

    def forward(self, x, *, uses_both):
        return self.late(self.always(x)) if uses_both else self.always(x)


@on_ranks(2)
def test_a_parameter_that_only_the_last_microbatch_uses(rank):
    def gradients(**options):
        model = layers.data_parallel(Branches(), **options)
        pipeline = layers.Pipeline(model, lambda y, _: y.float().square().sum(), microbatches=2)
        kwargs = [{"uses_both": False}, {"uses_both": True}]
        pipeline.step([torch.ones(3, 4)] * 2, [None] * 2, kwargs=kwargs)
        return whole_gradients(model)

    start()
    found = gradients(param_dtype=torch.bfloat16, reshard_after_forward=False)
    assert relative_error(found, {name: 2 * g for name, g in alone(gradients).items()}) < 2e-2


@on_ranks(2)
def test_units_are_the_users_choice(rank):
    from torch.distributed.fsdp import FSDPModule

    def units_of(**options):
        model = layers.data_parallel(Branches(), fsdp=True, **options)
        return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]

    start()
    assert units_of() == [""]
    assert units_of(units=layers.Linear) == ["", "always", "late"]
    with pytest.raises(ps.ArgumentError, match="neither a module of this model"):
        units_of(units=[nn.ReLU()])
    tied = Branches()
    tied.late.weight = tied.always.weight
    with pytest.raises(ps.ArgumentError, match="lie in two of FSDP2's units"):
        layers.data_parallel(tied, fsdp=True, units=[tied.late])


@on_ranks(2)
def test_a_container_that_fsdp2_cannot_take_is_refused_before_any_sharding(rank):
    class Chain(nn.ModuleList):
        def forward(self, x):
            return self[0](x)

    def shard(model):
        return layers.data_parallel(model, fsdp=True, units=layers.Linear)

    def assert_refused(model, reason):
        with pytest.raises(ps.ArgumentError, match=reason):
            shard(model)
        assert type(model[0]) is layers.Linear

    start()
    assert_refused(nn.ModuleList([layers.Linear(4, 4)]), "ModuleList has no forward")
    chain = Chain([layers.Linear(4, 4)])
    if torch.__version__ < "2.12":
        assert_refused(chain, "Chain is a ModuleList or ModuleDict")
    else:
        x = torch.ones(2, 4)
        expected = chain(x)
        torch.testing.assert_close(shard(chain)(x), expected)


@on_ranks(2)
def test_mixed_precision_with_fp8_resumes_to_the_bit(rank, tmp_path):
    recipe = fp8.DelayedScaling(amax_history_len=4)

    def train(steps, *, loads=False, saves=False, evaluates=False):
        model = layers.data_parallel(gpt(**FLOAT), param_dtype=torch.bfloat16)
        manager = fp8.Fp8Manager(model, recipe)
        pipeline = layers.Pipeline(model, mean_loss, microbatches=2, cache_weights=True)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        if loads:
            layers.load_checkpoint(tmp_path, model, optimizer)
        for step in steps:
            with fp8.autocast(recipe=recipe):
                pipeline.step(*microbatches(step, 2))
                if evaluates:
                    pipeline.evaluate(*microbatches(9, 2))
            manager.update()
            optimizer.step()
            optimizer.zero_grad()
        if saves:
            layers.save_checkpoint(tmp_path, model, optimizer)
        return layers.full_state_dict(model)

    start()
    expected = train(range(4))
    train(range(2), saves=True, evaluates=True)
    torch.testing.assert_close(train(range(2, 4), loads=True), expected, rtol=0, atol=0)


def test_evaluate_leaves_fp8_state_alone():
    model = gpt(**FLOAT)
    pipeline = layers.Pipeline(model, mean_loss, microbatches=2)
    with fp8.autocast(recipe=fp8.DelayedScaling()):
        pipeline.step(*microbatches(0, 2))
    before = copy.deepcopy(layers.full_state_dict(model))
    with fp8.autocast(recipe=fp8.DelayedScaling()):
        pipeline.evaluate(*microbatches(1, 2))
    assert any("amax" in name for name in before)
    torch.testing.assert_close(layers.full_state_dict(model), before, rtol=0, atol=0)


def test_mixed_precision_keeps_rotary_angles_and_small_updates():
    model = layers.data_parallel(gpt(1, params_dtype=torch.bfloat16), param_dtype=torch.bfloat16)
    seen = []
    model.layers["0"].register_forward_hook(
        lambda _, args, kwargs, y: seen.extend([kwargs["rotary_pos_emb"].dtype, y.dtype]),
        with_kwargs=True,
    )
    backward(model)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert seen == [torch.float32, torch.bfloat16]
    assert 0 < (layers.full_state_dict(model)["final_norm.weight"] - 1).abs().max() < 2**-9


def test_bf16_parameters_add_up_many_microbatches_in_fp32():
    linear = layers.Linear(1, 1, bias=False, params_dtype=torch.bfloat16)
    pipeline = layers.Pipeline(linear, lambda y, _: y.sum(), microbatches=512)
    pipeline.step([torch.ones(1, 1, dtype=torch.bfloat16)] * 512, [None] * 512)
    assert linear.weight.grad.item() == 512  # bf16 stops counting at 256
    linear.zero_grad()
    terms = torch.tensor([256, 1, 1], dtype=torch.bfloat16).view(3, 1, 1)
    layers.Pipeline(linear, lambda y, _: y.sum(), microbatches=3).step(terms, terms)
    assert linear.weight.grad.item() == 258


def scaled_run(scaler_of, overflows):
    """Four steps in fp16. In the second, one gradient overflows if `overflows`."""
    model = layers.data_parallel(gpt(**FLOAT), param_dtype=torch.float16)
    scaler = scaler_of(model)
    pipeline = layers.Pipeline(
        model, lambda logits, target: scaler.scale(mean_loss(logits, target)), microbatches=2
    )
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    optimizers = [layers.WholeTensorOptimizer(model, torch.optim.SGD, matrices, lr=0.5)]
    optimizers.append(torch.optim.SGD(others, 0.5))
    scales = []
    for step in range(4):
        pipeline.step(*microbatches(step, 2))
        if step == 1 and overflows:
            local(others[-1].grad)[0] = torch.inf
        scaler.step(optimizers)
        scaler.update()
        model.zero_grad()
        scales.append(scaler.get_scale())
    return scales, layers.full_state_dict(model)


def unscaled_run(steps):
    model = gpt(**FLOAT)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.slow
@on_ranks(4)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank):
    def scaler_of(model):
        return layers.GradScaler(model, init_scale=256, growth_interval=2)

    for sizes in ({"tp": 2, "pp": 2}, {"cp": 2}):
        start(**sizes)
        scales, weights = scaled_run(scaler_of, overflows=rank == 1)
        assert scales == [256, 128, 128, 256]
        assert relative_error(weights, alone(unscaled_run, [0, 2, 3])) < 1e-2
        assert relative_error(weights, alone(unscaled_run, range(4))) > 1e-1


@on_ranks(2)
def test_torchs_scaler_is_told_that_it_sees_one_shard(rank):
    start(tp=2)
    model = gpt(**FLOAT)
    scaler = torch.amp.GradScaler("cpu")
    tokens = tokens_of(0)
    scaler.scale(mean_loss(model(tokens[:-1]), tokens[1:])).backward()
    with pytest.raises(ps.AgreementError, match=r"Use layers.GradScaler\(model\)"):
        scaler.step(torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ps.AgreementError, match="init_scale"):
        layers.GradScaler(model, init_scale=2 + rank)
