"""Optimisers that need whole tensors, beside the same torch optimisers in one process."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers._training.optim.whole_tensor import plan
from tests.ranks import on_ranks
from tests.training.common import (
    CLOSE,
    alone,
    backward,
    chunks_of_gpt,
    gpt,
    mean_loss,
    microbatches,
    parameters_of,
    place_in,
    relative_error,
    start,
)

Muon, Adafactor, AdamW = torch.optim.Muon, torch.optim.Adafactor, torch.optim.AdamW


def whole(model, kind, params=None, **settings):
    return layers.WholeTensorOptimizer(model, kind, params, **settings)


def plain(model, kind, params, **settings):
    return kind(params, **settings)


class Run:
    """`kind` trains the matrices, on a schedule, and SGD the rest."""

    def __init__(self, make, kind, count=2, wrapper=None, **options):
        chunks = chunks_of_gpt(**options)
        self.model = [layers.data_parallel(chunk, **wrapper or {}) for chunk in chunks]
        self.count = count
        self.pipeline = layers.Pipeline(self.model, mean_loss, microbatches=count)
        matrices = [p for p in parameters_of(chunks) if p.dim() == 2]
        others = [p for p in parameters_of(chunks) if p.dim() != 2]
        self.optimizers = [make(self.model, kind, matrices, lr=0.02), torch.optim.SGD(others, 0.1)]
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.5)

    def train(self, steps):
        for step in steps:
            self.pipeline.step(*microbatches(step, self.count))
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.schedule.step()
        return layers.full_state_dict(self.model)


@on_ranks(8, timeout=240)
def test_muon_and_adafactor_take_the_steps_of_one_process(rank):
    start(tp=2, pp=2)
    for kind, wrapper in [(Muon, {}), (Adafactor, {"fsdp": True})]:
        found = Run(whole, kind, wrapper=wrapper).train(range(3))
        expected = alone(lambda kind=kind: Run(plain, kind, count=1).train(range(3)))
        torch.testing.assert_close(found, expected, **CLOSE)


def test_muon_steps_once_for_all_microbatches():
    found = Run(whole, Muon, count=4).train(range(2))
    torch.testing.assert_close(found, Run(plain, Muon, count=1).train(range(2)), **CLOSE)


@on_ranks(2)
def test_muon_on_column_row_fused_and_gated_weights(rank):
    def step(make):
        options = {"params_dtype": torch.float64, "name": "layer", "set_parallel_mode": True}
        layer = layers.TransformerLayer(
            16, 24, 4, num_gqa_groups=2, activation="swiglu", **options
        ).eval()
        matrices = [p for p in layer.parameters() if p.dim() == 2]
        x = torch.randn(6, 2, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        layer(x).square().sum().backward()
        make(layer, Muon, matrices, lr=0.1).step()
        return layers.full_state_dict(layer)

    start(tp=2)
    expected = alone(step, plain)
    with mock.patch.object(plan, "BUCKET_ELEMENTS", 300):
        torch.testing.assert_close(step(whole), expected, **CLOSE)
    with pytest.raises(ps.AgreementError, match=r"only a shard.*WholeTensorOptimizer\(model, Muon"):
        step(plain)
    with ps.allow("optimizer"):
        assert relative_error(step(plain), expected) > 0.1


@on_ranks(2)
def test_three_equal_matrices_on_two_replicas(rank):
    def step(make):
        options = {"bias": False, "params_dtype": torch.float64}
        model = nn.Sequential(*(layers.Linear(6, 6, name=f"{n}", **options) for n in range(3)))
        wrapped = layers.data_parallel(model, fsdp=True)
        optimizer = make(wrapped, Muon, list(model.parameters()), lr=0.1)
        x = torch.randn(8, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        replica, replicas = place_in("dp")
        wrapped(x.chunk(replicas)[replica]).square().sum().backward()
        optimizer.step()
        return layers.full_state_dict(model), len(optimizer.state_dict()["state"])

    start()
    weights, owned = step(whole)
    torch.testing.assert_close(weights, alone(step, plain)[0], **CLOSE)
    assert owned == [2, 1][rank]


@pytest.mark.slow
@on_ranks(4)
def test_state_loads_on_any_layout_and_in_the_plain_optimiser(rank, tmp_path):
    def resumed(make, kind, **options):
        run = Run(make, kind, **options)
        layers.load_checkpoint(tmp_path, run.model, run.optimizers)
        return run.train(range(2, 4))

    for kind in (Adafactor, Muon):
        start(tp=2, pp=2)
        run = Run(whole, kind)
        run.train(range(2))
        layers.save_checkpoint(tmp_path, run.model, run.optimizers)
        expected = run.train(range(2, 4))
        start(cp=2)
        torch.testing.assert_close(resumed(whole, kind, wrapper={"fsdp": True}), expected, **CLOSE)
        torch.testing.assert_close(alone(resumed, plain, kind), expected, **CLOSE)


@on_ranks(2)
def test_masters_keep_what_bf16_weights_cannot_hold(rank, tmp_path):
    def build():
        linear = layers.Linear(
            2, 2, bias=False, parallel_mode="column", name="w", params_dtype=torch.bfloat16
        )
        nn.init.ones_(linear.weight)
        return linear, whole(linear, torch.optim.SGD, lr=2**-11)

    def step(linear, optimizer, times):
        for _ in range(times):
            linear.weight.grad = torch.ones_like(linear.weight)
            optimizer.step()
        return set(layers.full_state_dict(linear)["weight"].flatten().tolist())

    start(tp=2)
    first = build()
    assert step(*first, times=3) == {1}
    layers.save_checkpoint(tmp_path, *first)
    copied = build()
    copied[1].load_state_dict(first[1].state_dict())
    assert step(*copied, times=2) == {1 - 2**-8}
    start()
    second = build()
    layers.load_checkpoint(tmp_path, *second)
    assert step(*second, times=2) == {1 - 2**-8}
    nn.init.zeros_(second[0].weight)  # the user's change wins over the master
    assert step(*second, times=1) == {-(2**-11)}


class Experts(nn.Module):
    """This rank's share of a stack of four matrices."""

    def __init__(self):
        super().__init__()
        share, shares = place_in("ep")
        values = torch.randn(5, 4, 6, 3, generator=torch.Generator().manual_seed(0)).double()
        self.values = values.chunk(shares, dim=1)[share]
        self.weight = nn.Parameter(self.values[0].clone())
        layers.declare(self, "weight", expert_dim=0)

    def train_with(self, optimizer, steps):
        for step in steps:
            self.weight.grad = self.values[1 + step].clone()
            optimizer.step()
        return layers.full_state_dict(self)["weight"]


@on_ranks(2)
@pytest.mark.parametrize("kind", [Muon, Adafactor])
def test_each_expert_of_a_stack_is_a_matrix_of_its_own(rank, kind, tmp_path):
    weight, *grads = alone(Experts).values
    matrices = [nn.Parameter(matrix.clone()) for matrix in weight]
    optimizer = kind(matrices, lr=0.1)
    for grad in grads:
        for matrix, own in zip(matrices, grad, strict=True):
            matrix.grad = own.clone()
        optimizer.step()

    start(ep=2)
    experts = Experts()
    optimizer = whole(experts, kind, lr=0.1)
    experts.train_with(optimizer, range(2))
    layers.save_checkpoint(tmp_path, experts, optimizer)
    start()
    experts = Experts()
    optimizer = whole(experts, kind, lr=0.1)
    layers.load_checkpoint(tmp_path, experts, optimizer)
    found = experts.train_with(optimizer, range(2, 4))
    torch.testing.assert_close(found, torch.stack(matrices).detach(), **CLOSE)
    if kind is Adafactor:
        with pytest.raises(ps.ArgumentError, match="Each expert in weight was saved with its own"):
            layers.load_checkpoint(tmp_path, experts, Adafactor(experts.parameters()))


@on_ranks(4)
def test_owners_are_balanced(rank):
    start(tp=2)
    masters = whole(gpt(8), AdamW).state_dict()["masters"]
    owned = [None] * 4
    dist.all_gather_object(owned, {name: master.numel() for name, master in masters.items()})
    assert max(Counter(name for one in owned for name in one).values()) == 1
    loads = [sum(one.values()) for one in owned]
    assert sum(loads) == alone(lambda: sum(p.numel() for p in gpt(8).parameters()))
    assert max(loads) < 1.01 * min(loads)


@on_ranks(2)
def test_misuse_is_an_error_on_every_rank(rank):
    start(tp=2)
    model = gpt()
    with pytest.raises(ps.ArgumentError, match="takes no closure"):
        whole(model, AdamW).step(lambda: 0.0)
    with pytest.raises(ps.ArgumentError, match="LBFGS needs a closure"):
        whole(model, torch.optim.LBFGS)
    with pytest.raises(ps.ArgumentError, match="that is not in the model"):
        whole(model, AdamW, gpt().parameters())
    with pytest.raises(ps.AgreementError, match="lr of the optimiser's group 0"):
        whole(model, AdamW, lr=1.0 + rank)
    with pytest.raises(ps.AgreementError, match="in group 0 on one rank and in none"):
        whole(model, AdamW, list(model.parameters())[rank:])
    with pytest.raises((ValueError, ps.AgreementError), match="only supports 2D"):
        whole(model, Muon)

    optimizer = whole(model, torch.optim.SparseAdam, [model.final_norm.weight])
    backward(model)
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        optimizer.step()


@on_ranks(2)
def test_a_group_that_is_added_later_trains(rank):
    def train(make):
        model = gpt()
        first, *others = model.parameters()
        optimizer = make(model, Adafactor, others, lr=0.1)
        for step in range(2):
            backward(model, step)
            optimizer.step()
            model.zero_grad()
            if step == 0:
                optimizer.add_param_group({"params": [first], "lr": 0.3})
        return {name: t for name, t in layers.full_state_dict(model).items() if t.dim() == 2}

    start(tp=2)
    torch.testing.assert_close(train(whole), alone(train, plain), rtol=1e-6, atol=1e-9)


def test_edits_that_the_owners_would_miss_are_refused():
    model = gpt()
    optimizer = whole(model, AdamW)
    with pytest.raises(ps.StateError, match="to reset it make a new optimiser"):
        optimizer.state.clear()
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(ps.StateError, match="groups have been changed"):
        optimizer.step()


def test_a_frozen_weight_with_a_main_grad_does_not_decay():
    linear = layers.Linear(2, 2, bias=False).requires_grad_(False)
    linear.weight.main_grad = torch.zeros(2, 2)
    before = linear.weight.clone()
    whole(linear, AdamW, weight_decay=1.0).step()
    assert torch.equal(linear.weight, before)


class Counting(torch.optim.SGD):
    """Like Apex's optimisers, it counts steps in each group that has parameters."""

    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = group.get("step", 0) + 1


@on_ranks(2)
def test_a_counter_in_a_group_is_saved_from_an_owner(rank, tmp_path):
    start()
    linear = layers.Linear(2, 2)
    for resumes in (False, True):
        optimizer = whole(linear, Counting, [{"params": [p]} for p in linear.parameters()])
        if resumes:
            layers.load_checkpoint(tmp_path, linear, optimizer)
        optimizer.step()
        optimizer.step()
        layers.save_checkpoint(tmp_path, linear, optimizer)
    assert optimizer.param_groups[rank]["step"] == 4


class Normed(torch.optim.Optimizer):
    """A user's optimiser, whose update may depend on the whole gradient's norm."""

    def __init__(self, params, lr=0.1, by_norm=True):
        super().__init__(params, {"lr": lr, "by_norm": by_norm})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad / (p.grad.norm() if group["by_norm"] else 1)


@on_ranks(2)
def test_an_optimiser_of_the_users_is_refused_only_if_it_is_not_elementwise(rank):
    start(tp=2)
    model = gpt()
    backward(model)
    Normed(model.parameters(), by_norm=False).step()
    Normed([model.final_norm.weight]).step()
    with pytest.raises(ps.AgreementError, match="Normed updates an element by others"):
        Normed(model.parameters()).step()

    class ByRows(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.grad /= p.grad.norm(dim=-1, keepdim=True)
            super().step()

    with pytest.raises(ps.AgreementError, match="ByRows updates an element by others"):
        ByRows(model.parameters()).step()


@on_ranks(2)
def test_zero_redundancy_optimizer_resumes(rank, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def zero(model, kind, params, **settings):
        return ZeroRedundancyOptimizer(params, kind, **settings)

    start()
    run = Run(zero, AdamW)
    run.train(range(2))
    layers.save_checkpoint(tmp_path, run.model, run.optimizers)
    expected = run.train(range(2, 4))
    for make in (zero, plain, whole):
        run = Run(make, AdamW)
        layers.load_checkpoint(tmp_path, run.model, run.optimizers)
        torch.testing.assert_close(run.train(range(2, 4)), expected, **CLOSE)


def test_a_save_that_would_lose_an_optimisers_state_is_refused(tmp_path):
    model = gpt()
    backward(model)
    wrapper = Normed(model.parameters())
    wrapper.inner = AdamW(model.parameters())
    wrapper.inner.step()
    with pytest.raises(ps.ArgumentError, match="keeps state in another optimizer, a AdamW"):
        layers.save_checkpoint(tmp_path, model, wrapper)
    with pytest.raises(ps.ArgumentError, match="Two of the optimizers train embedding.weight"):
        layers.save_checkpoint(tmp_path, model, [wrapper.inner, Normed(model.parameters())])
    wrapper.inner.state["k"] = 3
    with pytest.raises(ps.ArgumentError, match="keeps 'k' as a key of its state"):
        layers.save_checkpoint(tmp_path, model, wrapper.inner)
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_verify_compares_updates(rank):
    def check(make, kind):
        def optimizer(model):
            return make(model, kind, [p for p in model.parameters() if p.dim() == 2], lr=0.01)

        build = partial(gpt, params_dtype=torch.float32)
        return layers.verify(build, backward, optimizer=optimizer, steps=2)

    start(tp=2)
    assert "70 gradients, 70 updates" in check(whole, Muon)
    assert "matches one process" in check(plain, AdamW)
    with pytest.raises(ps.AgreementError, match=r"(?s)the update of embedding.weight.*WholeTensor"):
        check(plain, Muon)
    with pytest.raises(ps.ArgumentError, match="changed no weight"):
        layers.verify(gpt, backward, optimizer=lambda model: AdamW(model.parameters(), lr=0))
    with pytest.raises(ps.ArgumentError, match="Pass optimizer= too"):
        layers.verify(gpt, backward, steps=2)
