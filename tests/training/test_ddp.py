"""DDP in programs that torch's own would get wrong, beside one process."""

import copy

import torch
from torch import nn

import layers
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import assert_as_alone, norm_of, place_in, start
from tests.training.test_fsdp import WIDTH, linear, state_of


def own_rows(seed=0):
    replica, replicas = place_in("dp")
    return draw(8, WIDTH, seed=seed).chunk(replicas)[replica]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = map(linear, ("trunk", "first", "second"))

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.first(hidden), self.second(hidden)


def all_twice(model):
    a, b = model(own_rows())
    (a * b).sum().backward(retain_graph=True)
    (a + b).square().sum().backward()


def all_and_then_one_head(model):
    a, b = model(own_rows())
    (a * b).sum().backward(retain_graph=True)
    b.square().sum().backward()


def one_head_at_a_time(model):
    a, b = model(own_rows())
    a.square().sum().backward(retain_graph=True)
    b.square().sum().backward()


def two_forward_passes_first(model):
    for a, b in [model(own_rows(seed)) for seed in range(2)]:
        (a * b).sum().backward()


def one_rank_looks_again(model):
    x = own_rows().requires_grad_()
    a, b = model(x)
    (a * b).sum().backward(retain_graph=True)
    if place_in("dp")[0] == 0:
        torch.autograd.grad(a.sum(), x)


@on_ranks(2)
def test_every_backward_pass_is_summed(rank):
    def gradients(passes, options):
        module = Heads()
        model = layers.data_parallel(module, **options)
        for _ in range(2):
            passes(model)
        return state_of(module)

    start()
    for passes in (all_twice, all_and_then_one_head, two_forward_passes_first):
        for options in ({}, {"find_unused_parameters": True}, {"fsdp": True}):
            assert_as_alone(gradients, passes, options)
    assert_as_alone(gradients, one_head_at_a_time, {"find_unused_parameters": True})
    assert_as_alone(gradients, one_rank_looks_again, {})


@on_ranks(4)
def test_experts_are_summed_in_a_second_pass_and_after_they_are_replaced(rank):
    def norm(replaces, syncs):
        module = layers.MoE(WIDTH, 8, 4, name="moe", params_dtype=torch.float64)
        model = layers.data_parallel(module)
        if replaces:
            module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
        sync = layers.GradientSync(model) if syncs else None
        y = model(own_rows())
        y.square().sum().backward(retain_graph=True)
        y.sum().backward()
        if syncs:
            sync.finish()
        return norm_of(model)

    start(ep=2)
    for replaces, syncs in [(False, False), (True, False), (True, True)]:
        assert_as_alone(norm, replaces, syncs)
