"""`MoE` beside the dense formula on every layout, and with idle experts, ties and bad input."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8
import layers
import parallel_state as ps
from layers._ops.experts import grouped
from tests.attention.cases import cp_part
from tests.experts.common import EXPERTS, HIDDEN, dense_moe, moe, randomize
from tests.layer_tests.cases import assert_near, draw, own
from tests.ranks import on_ranks, run_ranks
from tests.training.common import CLOSE, alone, place_in, start, whole_gradients

LENGTH, BATCH = 16, 4
BALANCED = {"aux_loss_coeff": 0.3, "z_loss_coeff": 0.1}
LAYOUTS = [
    {"ep": 4},
    {"ep": 2},
    {"tp": 2, "ep": 2, "etp": 1},
    {"tp": 2, "ep": 2},
    {"tp": 4, "etp": 1},
    {"cp": 2, "ep": 2, "etp": 2},
    {"tp": 2, "cp": 2, "ep": 4, "etp": 1},
    {},
]


def selective(function, *args, **kwargs):
    contexts = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts, **kwargs)


def reentrant(function, x, **kwargs):
    return checkpoint(partial(function, **kwargs), x, use_reentrant=True)


def check(options, *, length=LENGTH, is_split=False, microbatches=1, through=None, **wrapping):
    """Outputs, gradients, losses and loads, with padding and two documents in each sample."""
    layer = moe(sequence_parallel=is_split, **options)
    weights = randomize(layer)
    x = draw(length, BATCH, HIDDEN).requires_grad_()
    padding = torch.arange(length)[:, None] >= torch.tensor([length, 3, 11, 0])
    bounds = [0, 5, length]
    expected, aux, z, load = dense_moe(x, weights, padding=padding, bounds=bounds, **options)
    grad = draw(*x.shape, seed=1)
    ((expected * grad).sum() + 8 * (aux + z)).backward()

    def samples(whole):
        replica, replicas = place_in("dp")
        return whole.chunk(replicas, 1)[replica].chunk(microbatches, 1)

    def mine(whole):
        has_cp = place_in("cp")[1] > 1
        return [
            own(cp_part(one) if has_cp else one, 0 if is_split else None) for one in samples(whole)
        ]

    model = layers.data_parallel(layer, **wrapping)
    balancer = layers.Balancer(model)
    what = ps.current(), options, is_split, through, wrapping
    garbage = x.detach().masked_fill(padding[..., None], torch.nan)
    with balancer.step((~padding).sum(), loss_scale=8):
        for number, part in enumerate(mine(garbage)):
            part = part.clone().requires_grad_()
            # Both forms of the mask.
            mask = (
                samples(padding)[number].t()[:, None, None] if is_split else mine(padding)[number]
            )
            arguments = {"padding_mask": mask, "cu_seqlens": torch.tensor(bounds)}
            y = model(part, **arguments) if through is None else through(model, part, **arguments)
            y.backward(mine(grad)[number])
            assert_near(y, mine(expected.detach())[number], 1e-11, what)
            assert_near(part.grad, mine(x.grad)[number], 1e-11, what)
    torch.testing.assert_close(
        whole_gradients(model), {k: w.grad for k, w in weights.items()}, **CLOSE
    )
    (report,) = balancer.report().values()
    assert report.load.tolist() == load.tolist()
    assert [report.aux_loss, report.z_loss] == pytest.approx([aux.item(), z.item()])


@on_ranks(4, timeout=300)
def test_every_layout_matches_the_dense_formula(rank):
    others = {"score_function": "sigmoid", "top_k": 3, "bias": True, "shared_ffn_hidden_size": 4}
    for sizes in LAYOUTS:
        start(**sizes)
        has_two_samples = place_in("dp")[1] <= 2
        check(BALANCED, is_split=True, microbatches=2 if has_two_samples else 1)
        check(BALANCED | others, length=LENGTH if "cp" in sizes else 13)
        check(BALANCED | others, is_split=True, fsdp=True)


@on_ranks(4)
def test_experts_come_first_in_the_order_or_have_several_optimizer_instances(rank):
    ps.initialize_model_parallel(2, expert_model_parallel_size=2, order="ep-tp-cp-dp-pp")
    check(BALANCED)
    start(instances=2)
    check(BALANCED, fsdp=True)


@on_ranks(2)
def test_recomputation_repeats_the_routing_and_counts_nothing_twice(rank):
    start(ep=2)
    for through in (layers.checkpoint, selective):
        check(BALANCED, through=through, fsdp=through is layers.checkpoint)
    start(tp=2, ep=2, etp=1)
    check(BALANCED, through=reentrant)

    # All scores tie, and noise reaches only those of the second run.
    layer = moe()
    layer.router_weight.data.zero_()
    x = draw(6, 1, HIDDEN).requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), (x, layer.fc1_weight))
    y = layers.checkpoint(layer, x)
    layer.router_weight.data.copy_(1e-7 * draw(EXPERTS, HIDDEN))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, layer.fc1_weight)), expected)
    assert bool(expected[1].any()) == (rank == 0)  # ties go to the first experts


@pytest.mark.parametrize("recipe", [None, fp8.DelayedScaling(), fp8.Float8BlockScaling()], ids=repr)
def test_idle_experts_and_a_rank_with_no_tokens(recipe):
    def steps():
        replica, replicas = place_in("dp")
        layer = moe(params_dtype=torch.float32, bias_update_rate=0)
        layer.router_bias[:2] = 9  # every token goes to the first rank's experts
        model = layers.data_parallel(layer)
        manager = fp8.Fp8Manager(model, recipe) if isinstance(recipe, fp8.DelayedScaling) else None
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1.0)
        for step in range(2):
            x = draw(5 if replica == replicas - 1 else 0, 1, HIDDEN, seed=step).float()
            with fp8.autocast(recipe is not None, recipe=recipe):
                y = model(x.requires_grad_())
            (100 * y).square().sum().backward()
            assert x.grad.isfinite().all()
            optimizer.step()
            optimizer.zero_grad()
            if manager is not None:
                manager.update()
        return layers.full_state_dict(model)

    def body(rank):
        torch.use_deterministic_algorithms(True)  # which fills unwritten memory with NaN
        start(ep=2)
        state = steps()
        torch.testing.assert_close(state, alone(steps))
        if isinstance(recipe, fp8.DelayedScaling):
            scales = [state[f"experts.{i}.fp8_meta.scaling_fwd.scale"][1] for i in range(EXPERTS)]
            assert scales[0] != scales[1] and scales[0] > 1 == scales[2] == scales[3]

    run_ranks(2, body)


def test_fp8_is_close_to_high_precision_and_is_not_it():
    layer = moe(params_dtype=torch.float32, bias=True)
    randomize(layer)
    x = draw(64, HIDDEN).float()
    expected = torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))
    with fp8.autocast():
        y = layer(x)
    for ours, theirs in zip(
        torch.autograd.grad(y.square().sum(), list(layer.parameters())), expected, strict=True
    ):
        assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.2


def test_the_bias_moves_once_by_exact_counts():
    layer = layers.MoE(2, 2, 2, top_k=1, bias_update_rate=1e-3)
    layer.router_weight.data.copy_(torch.eye(2))
    layer.router_bias.fill_(0.3)
    layer = copy.deepcopy(layer).bfloat16()
    x = torch.eye(2, dtype=torch.bfloat16).repeat_interleave(torch.tensor([1001, 999]), 0)
    balancer = layers.Balancer(layer)
    with balancer.step(2000):
        layers.checkpoint(layer, x.requires_grad_()).sum().backward()
        with torch.no_grad():
            layer(x[1001:])
        layer.eval()(x[1001:])
    assert balancer.report()[""].load.tolist() == [1001, 999]
    balancer.update()
    balancer.update()
    assert torch.equal(layer.router_bias, 0.3 + torch.tensor([-1e-3, 1e-3]))
    layer.reset_parameters()
    assert not layer.router_bias.any()


def test_a_layer_built_on_meta_starts_as_one_built_in_memory():
    options = {"bias_update_rate": 0.1, "init_method": torch.nn.init.orthogonal_}
    late = moe(device="meta", **options).to_empty(device="cpu")
    late.reset_parameters()
    torch.testing.assert_close(late.state_dict(), moe(**options).state_dict())
    assert list(moe().state_dict()) == ["router_weight", "fc1_weight", "fc2_weight"]
    for matrix in late.fc1_weight:  # each expert's is a matrix of its own
        torch.testing.assert_close(matrix @ matrix.T, torch.eye(HIDDEN, dtype=torch.float64))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_torchs_grouped_product(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(grouped, "capability", lambda _: (9, 0))
    calls = []
    real = F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *a, **k: calls.append(a) or real(*a, **k))
    layer = layers.MoE(32, 16, 16, params_dtype=torch.bfloat16, device=device)
    weights = randomize(layer)
    x = draw(7, 1, 32).requires_grad_()
    no_padding = torch.zeros(7, 1, dtype=torch.bool)
    expected, *_, load = dense_moe(x, weights, padding=no_padding, bounds=[0, 7])
    expected.backward(draw(7, 1, 32, seed=1))
    y = layer(x.detach().to(device, torch.bfloat16).requires_grad_())
    y.backward(draw(7, 1, 32, seed=1).to(y))
    assert 0 in load and len(calls) == (6 if grouped.capability(y.device)[0] in (9, 10) else 0)
    assert_near(y, expected.detach(), 2e-2, "output")
    for name, parameter in layer.named_parameters():
        assert_near(parameter.grad, weights[name].grad, 5e-2, name)


def test_bad_input_is_refused():
    x = draw(3, 2, HIDDEN)
    on_three = {"context": ps.ParallelContext.offline(ps.Layout(3, ep=3), 0)}
    for message, call in {
        "num_experts=4 is not divisible by ep=3": lambda: moe(**on_three),
        "only 4 experts": lambda: moe(top_k=5),
        "only 2 experts": lambda: moe(top_k=3, num_groups=2, group_top_k=1),
        "num_groups=3": lambda: moe(num_groups=3),
        "aux_loss_coeff=-1": lambda: moe(aux_loss_coeff=-1),
        "Did you mean 'top_k'": lambda: moe(topk=1),
        "padding_mask is torch.bool of shape": lambda: moe()(x, padding_mask=x > 0),
        "tokens=0": lambda: layers.Balancer(moe()).step(0).__enter__(),
        "not a module": lambda: layers.TransformerLayer(8, 8, 2, mlp=layers.MoE),
    }.items():
        with pytest.raises(ps.ArgumentError, match=message):
            call()
    for option in ("aux_loss_coeff", "z_loss_coeff", "bias_update_rate"):
        with pytest.raises(ps.StateError, match="Make a layers.Balancer"):
            moe(**{option: 0.1})(x)
        assert moe(**{option: 0.1}).eval()(x).shape == x.shape
