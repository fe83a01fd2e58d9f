"""Models with experts through the whole step, beside one process."""

import copy

import pytest
import torch
from torch import nn

import fp8
import layers
import parallel_state as ps
from layers import mappings
from tests.attention.cases import cp_part
from tests.experts.common import DOUBLE, HIDDEN, moe
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import (
    LENGTH,
    SAMPLES,
    alone,
    assert_as_alone,
    backward,
    chunks_of_gpt,
    gpt,
    mean_loss,
    microbatches,
    place_in,
    relative_error,
    start,
    whole_gradients,
)

BALANCED = {"num_experts": 4, "aux_loss_coeff": 0.1, "z_loss_coeff": 0.01, "bias_update_rate": 0.01}


def train(optimizer_class=torch.optim.SGD, wrapping=None, options=None, steps=2):
    """The norms, the reports and the last state of a GPT with every kind of balancing."""
    chunks = chunks_of_gpt(moe=BALANCED, dropout=0.1, ffn_hidden_size=8, **(options or {}))
    model = [layers.data_parallel(chunk, **(wrapping or {})) for chunk in chunks]
    pipeline = layers.Pipeline(model, mean_loss, microbatches=2, deferred=True)
    balancer = layers.Balancer(model)
    if optimizer_class is torch.optim.SGD:
        optimizer = optimizer_class([p for chunk in model for p in chunk.parameters()], lr=0.5)
    else:
        optimizer = layers.WholeTensorOptimizer(model, optimizer_class)
    results = {}
    for step in range(steps):
        pipeline.evaluate(*microbatches(9, 2))
        with balancer.step(LENGTH * SAMPLES):
            first = place_in("dp")[0] * SAMPLES // place_in("dp")[1]
            pipeline.step(*microbatches(step, 2), step=step, first_sample=first)
        results[f"norm {step}"] = layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        balancer.update()
    for name, (load, *losses) in balancer.report().items():
        results[name] = torch.tensor([*load, *losses], dtype=torch.float64)
    layers.check_replicas(model)
    return results | layers.full_state_dict(model)


@pytest.mark.parametrize(
    ("sizes", "wrapping", "options"),
    [
        ({"pp": 2, "vpp": 2, "ep": 2}, {}, {"recompute": True}),
        ({"pp": 2, "tp": 2, "etp": 1}, {}, {}),
        ({"pp": 2, "tp": 2, "etp": 1}, {"fsdp": True}, {"sequence_parallel": True}),
        ({"cp": 2, "ep": 2}, {"fsdp": True}, {"recompute": True}),
        ({"ep": 2}, {"find_unused_parameters": True}, {}),
    ],
    ids=str,
)
@on_ranks(4)
def test_two_steps_match_one_process(rank, sizes, wrapping, options):
    start(**sizes)
    assert_as_alone(lambda: train(wrapping=wrapping, options=options))


@pytest.mark.slow
@on_ranks(4)
def test_an_optimizer_of_whole_tensors_takes_each_expert_as_a_matrix(rank):
    start(tp=2, ep=2)
    assert_as_alone(lambda: train(torch.optim.Adafactor, {"fsdp": True}), rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@on_ranks(4)
def test_mixed_precision(rank):
    def state():
        wrapping = {"param_dtype": torch.bfloat16, "reshard_after_forward": False}
        return train(wrapping=wrapping, options={"params_dtype": torch.float32}, steps=1)

    start(ep=2)
    found = state()
    assert {value.dtype for name, value in found.items() if ".mlp." in name} == {torch.float32}
    assert relative_error(found, alone(state)) < 0.01


@pytest.mark.slow
@on_ranks(4)
def test_experts_are_summed_during_the_backward_pass_and_follow_freezing(rank):
    def gradients(model, inner):
        with getattr(model, "no_sync", torch.enable_grad)():
            backward(model, seed=1)
        backward(model, seed=2)
        found = whole_gradients(model)
        inner.zero_grad()
        return found

    def run():
        inner = gpt(moe={"num_experts": 4})
        stacks = [p for name, p in inner.named_parameters() if ".fc" in name]
        for stack in stacks:
            stack.requires_grad_(False)
        model = layers.data_parallel(inner)
        results = [gradients(model, inner)]
        for stack in stacks:
            stack.requires_grad_(True)
            results.append(gradients(model, inner))
        return results

    for sizes in ({"ep": 2}, {"tp": 4, "ep": 2, "etp": 1}):
        start(**sizes)
        assert_as_alone(run)

    model = gpt(moe={"num_experts": 4})
    early = layers.GradientSync(model)
    twin = copy.deepcopy(layers.data_parallel(model))
    with pytest.raises(ps.StateError, match="summed twice"):
        early.finish()
    backward(twin)
    layers.GradientSync(twin).finish()  # a copy is not wrapped
    backward(model)
    torch.testing.assert_close(whole_gradients(twin), whole_gradients(model))


@pytest.mark.slow
@on_ranks(4)
def test_a_checkpoint_with_fp8_goes_on_with_another_number_of_ranks(rank, tmp_path):
    def steps(numbers, load=None, save=None):
        model = layers.data_parallel(gpt(moe=BALANCED, params_dtype=torch.float32), fsdp=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        manager = fp8.Fp8Manager(model, fp8.DelayedScaling(amax_history_len=2))
        balancer = layers.Balancer(model)
        if load:
            layers.load_checkpoint(load, model, optimizer)
        loaded = layers.full_state_dict(model)
        for step in numbers:
            with balancer.step(LENGTH * SAMPLES), fp8.autocast(recipe=manager.recipe):
                backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
            balancer.update()
            manager.update()
        if save:
            layers.save_checkpoint(save, model, optimizer)
        return loaded, layers.full_state_dict(model)

    start(ep=4)
    _, saved = steps([0, 1], save=tmp_path)
    assert "layers.1.mlp.experts.3.fp8_meta.scaling_bwd.scale" in saved
    assert saved["layers.1.mlp.router_bias"].any()
    start(ep=2)
    loaded, found = steps([2], load=tmp_path)
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert relative_error(found, alone(steps, [0, 1, 2])[1]) < 0.02


@on_ranks(4)
def test_a_transformer_layer_gives_its_mixture_the_padding_and_the_documents(rank):
    bounds = {
        "cu_seqlens_q": torch.tensor([0, 3, 10]),
        "cu_seqlens_q_padded": torch.tensor([0, 4, 12]),
    }
    hidden = torch.arange(16) >= torch.tensor([[9], [16]])

    def report(arguments, shape, cuts):
        mlp = moe(aux_loss_coeff=1.0, sequence_parallel=True)
        layer = layers.TransformerLayer(
            HIDDEN,
            1,
            2,
            mlp=mlp,
            set_parallel_mode=True,
            sequence_parallel=True,
            name="l",
            **DOUBLE,
        )
        assert {"pre_mlp_norm.weight", "mlp.fc1_weight"} < layer.state_dict().keys()
        balancer = layers.Balancer(layer)
        x = cp_part(draw(*shape), cuts).chunk(place_in("tp")[1])[place_in("tp")[0]]
        with balancer.step(1), ps.rng.batch(step=0, first_sample=0):
            layer(x, **arguments)
        ((load, aux, _),) = balancer.report().values()
        return load, aux

    start(tp=2, cp=2, ep=2)
    for tokens, *case in [
        (10, bounds, (16, HIDDEN), [0, 4, 12]),
        (25, {"attention_mask": hidden}, (16, 2, HIDDEN), None),
        (25, {"cu_seqlens_q": torch.tensor([0, 9, 25])}, (16, 2, HIDDEN), None),
    ]:
        assert_as_alone(report, *case)
        assert report(*case)[0].sum() == 2 * tokens


@on_ranks(2)
def test_verify_counts_a_flip_by_rounding_and_names_a_real_fault(rank):
    def verdict(nudge):
        def build():
            layer = moe(top_k=1, bias_update_rate=0, params_dtype=torch.float32)
            layer.router_weight.data.zero_()
            layer.router_bias[2] = nudge if ps.current().layout.ep > 1 else 0
            return layers.data_parallel(layer)

        def run(model):
            replica, replicas = place_in("dp")
            model(draw(3, 2, HIDDEN).float().chunk(replicas, 1)[replica]).sum().backward()

        return layers.verify(build, run)

    start(ep=2)
    assert "flipped" not in verdict(0)
    assert "Rounding flipped the routing of 6 tokens" in verdict(1e-7)
    with pytest.raises(ps.AgreementError, match="does not match"):
        verdict(0.1)


class OwnExperts(nn.Module):
    """A dense layer, and a stack of two experts that each take every token."""

    def __init__(self, **options):
        super().__init__()
        self.dense = layers.Linear(HIDDEN, HIDDEN, name="dense", **DOUBLE, **options)
        self.stack = nn.Parameter(torch.empty(2 // place_in("ep")[1], HIDDEN, 3).double())
        layers.declare(self, "stack", expert_dim=0, global_name="stack", init=layers.normal_init(1))

    def forward(self, x):
        x = self.dense(x)
        if place_in("ep")[1] > 1:
            x = mappings.gather_from_sequence_parallel_region(x, group=ps.current().group("ep"))
        return (x @ self.stack).square().sum()


@on_ranks(4)
def test_a_declared_stack_needs_no_finishing_call_and_repeated_tokens_get_a_warning(rank):
    def gradients(fsdp):
        model = layers.data_parallel(OwnExperts(), fsdp=fsdp)
        model(draw(8, HIDDEN).chunk(place_in("dp")[1])[place_in("dp")[0]]).backward()
        return whole_gradients(model)

    start(ep=2)
    for fsdp in (False, True):
        assert_as_alone(gradients, fsdp)
    for sizes in ({"tp": 2, "ep": 2, "etp": 1}, {"tp": 2, "etp": 1}):
        start(**sizes)
        for tool in (layers.GradientSync, layers.data_parallel):
            with pytest.warns(ps.LayoutWarning, match="would count several times"):
                tool(OwnExperts())
        layers.GradientSync(OwnExperts(sequence_parallel=True))


@on_ranks(4)
def test_grouped_linear_numbers_its_experts_over_all_ranks(rank):
    def results(fsdp):
        held = 4 // place_in("ep")[1]
        first = held * place_in("ep")[0]
        up = layers.GroupedLinear(held, 6, 4, parallel_mode="column", name="up", **DOUBLE)
        down = layers.GroupedLinear(held, 4, 6, parallel_mode="row", bias=False, **DOUBLE)

        class Pair(nn.Sequential):
            def forward(self, x, sizes):
                y = self[1](self[0](x, sizes).sin(), torch.tensor(sizes))
                return mappings.reduce_from_tensor_model_parallel_region(y, group)

        group = ps.current().group("etp") if place_in("etp")[1] > 1 else None
        model = layers.data_parallel(Pair(up, down), fsdp=fsdp)
        replica, replicas = place_in("edp")
        rows = [draw(size, 6, seed=size).tensor_split(replicas)[replica] for size in (2, 0, 6, 4)]
        rows = rows[first : first + held]
        model(torch.cat(rows), [len(part) for part in rows]).square().sum().backward()
        return whole_gradients(model)

    for sizes, fsdp in (({"tp": 2, "ep": 2}, False), ({"ep": 2}, False), ({"ep": 2}, True)):
        start(**sizes)
        found = results(fsdp)
        assert {"up.weight3", "up.bias2", "1.weight3"} < found.keys()
        ps.manual_seed(0)
        torch.testing.assert_close(found, alone(results, False))


@on_ranks(4)
def test_the_first_step_after_thawing_is_right_on_every_stage(rank):
    def run():
        chunks = chunks_of_gpt(2, moe={"num_experts": 4})
        stacks = [p for chunk in chunks for name, p in chunk.named_parameters() if ".fc" in name]
        for stack in stacks:
            stack.requires_grad_(False)
        model = [layers.data_parallel(chunk) for chunk in chunks]
        pipeline = layers.Pipeline(model, mean_loss, microbatches=2)
        pipeline.step(*microbatches(0, 2))
        for chunk in chunks:
            chunk.zero_grad()
        for stack in stacks:
            stack.requires_grad_(True)
        pipeline.step(*microbatches(1, 2))
        return whole_gradients(model)

    start(pp=2, tp=2, etp=1)
    assert_as_alone(run)


@on_ranks(2)
def test_what_would_hang_or_depend_on_the_layout_is_refused_on_all(rank):
    x = draw(8, 2, HIDDEN)
    start(ep=2)
    with pytest.raises(ps.AgreementError, match=r"needs a gradient on some .* not on rank 1"):
        moe()(x.clone().requires_grad_(rank == 0))

    layer = moe(aux_loss_coeff=0.1)
    balancer = layers.Balancer(layer)
    with pytest.raises(ps.AgreementError, match="different tokens"), balancer.step(16000 + rank):
        layer(x)
    with pytest.raises(ps.ArgumentError, match="Pass cu_seqlens"), balancer.step(16):
        layer(x[:, 0])
    with pytest.raises(ps.ArgumentError, match=r"shape \(2, 8\)"):
        moe()(x, padding_mask=torch.zeros(2, 8, dtype=torch.bool))
    with balancer.step(8):
        layer(x[: 8 * rank, 0], cu_seqlens=torch.tensor([0, 8][: rank + 1]))
    assert [one.load.sum() for one in balancer.report().values()] == [16]

    start(tp=2, etp=1)
    model = layers.data_parallel(layers.data_parallel(moe()))
    with pytest.raises(ps.StateError, match="never called"):
        model.forward(x).sum().backward()


@on_ranks(2)
def test_returned_biases_outlive_the_gathered_parameters(rank):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = layers.GroupedLinear(2, 4, 4, return_bias=True, name="linear", **DOUBLE)

        def forward(self, x):
            y, biases = self.linear(x, [len(x), 0])
            return (y + biases[0] + 1).square().sum() + biases[1].sum() * len(x)

    def run():
        model = layers.data_parallel(Experts(), fsdp=True)
        replica, replicas = place_in("dp")
        model(draw(4, 4).chunk(replicas)[replica]).backward()
        return whole_gradients(model)

    start()
    assert_as_alone(run)
