"""FSDP2 in programs that torch's own would get wrong, beside one process."""

import itertools
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import layers
import parallel_state as ps
from parallel_state._sharding import is_dtensor
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import CLOSE, alone, place_in, start

WIDTH = 4
OPTIONS = [
    {"fsdp": True},
    {"fsdp": True, "reshard_after_forward": False},
    {"param_dtype": torch.float64},
]


def linear(name):
    return layers.Linear(WIDTH, WIDTH, name=name, params_dtype=torch.float64)


class Block(nn.Module):
    """It has two branches of one shape."""

    def __init__(self, name):
        super().__init__()
        self.branches = nn.ModuleList(linear(f"{name}.{n}") for n in range(2))

    def forward(self, x, branch=0):
        return self.branches[branch](x).tanh()


class Net(nn.Module):
    """`body(net, x, *arguments)` is its forward pass, after the stem."""

    def __init__(self, body):
        super().__init__()
        self.stem, self.first, self.second = linear("stem"), Block("first"), Block("second")
        self.body = body

    def forward(self, x, *arguments):
        return self.body(self, self.stem(x), *arguments)


def both(net, x, branch=0):
    return net.second(net.first(x, branch), branch)


def wrapped(body, options):
    """Without options, a plain module."""
    return layers.data_parallel(Net(body), units=Block, **options) if options else Net(body)


def own_samples():
    replica, replicas = place_in("dp")
    return range(replica, 4, replicas)


def sample(number):
    return draw(3, WIDTH, seed=number)


def backward(model, branch_of=lambda number: 0):
    for number in own_samples():
        model(sample(number), branch_of(number)).square().sum().backward()


def whole(tensor):
    return (tensor.full_tensor() if is_dtensor(tensor) else tensor).clone()


def state_of(model):
    """The whole weights and gradients, with None for a gradient that there is not."""
    return {
        name: [whole(one.detach()), None if one.grad is None else whole(one.grad)]
        for name, one in model.named_parameters()
    }


def assert_as_plain(program, *arguments, among=OPTIONS):
    expected = alone(program, {}, *arguments)
    for options in among:
        message = partial("{} {}: {}".format, options, arguments)
        torch.testing.assert_close(program(options, *arguments), expected, **CLOSE, msg=message)


def collectives_in(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    names = [name for name in names if name != "c10d::allgather_"]  # our check, on CPUs only
    gathers = sum("allgather" in name for name in names)
    return gathers, len(names) - gathers


@on_ranks(2)
def test_weights_may_change_after_a_pass_that_no_backward_pass_follows(rank):
    def body(net, x, branch):
        if branch is None:
            net.first(x)
            net.second(x[:, :1])
        return both(net, x, branch)

    def program(options, kind):
        model = wrapped(body, options)
        backward(model)
        early = list(model.parameters())
        for number in range(2):
            with torch.no_grad() if kind == "no_grad" else nullcontext(), suppress(ValueError):
                model(sample(0), None if kind == "raises" else 0)
            assert all(a is b for a, b in zip(early, model.parameters(), strict=True))
            with torch.no_grad():
                for parameter in early:
                    (parameter.data if number else parameter).mul_(2)
                if kind == "no_grad":
                    model.stem.weight.add_(1)
        backward(model)
        return state_of(model)

    start()
    for kind in ("no_grad", "dropped", "raises"):
        assert_as_plain(program, kind)


@on_ranks(2)
def test_a_loss_may_use_a_weight_but_not_change_its_gathered_copy(rank):
    def program(options):
        model = wrapped(both, options)
        for number in own_samples():
            logits = F.linear(model(sample(number)), model.stem.weight)
            with torch.no_grad():
                reference = model(sample(number))
            (logits * reference).sum().backward()
        return state_of(model)

    start()
    assert_as_plain(program)
    model = wrapped(both, {"fsdp": True})
    for write in (torch.no_grad()(lambda weight: weight.zero_()), lambda one: one.data.zero_()):
        model(sample(0))
        write(model.stem.weight)
        with pytest.raises(ps.StateError, match="stem.weight was changed.*no_grad"):
            model.state_dict()


@on_ranks(2)
def test_freezing_between_the_passes_and_thawing_afterwards(rank):
    def program(options):
        model = wrapped(both, options)
        loss = sum(model(sample(number)).sum() for number in own_samples())
        model.stem.weight.requires_grad_(False)
        model.first.requires_grad_(False)
        loss.backward()
        model.first.requires_grad_(True)
        layers.clip_grad_norm_(model, 1e9)
        backward(model)
        return state_of(model)

    start()
    assert_as_plain(program)


@on_ranks(2)
def test_a_unit_may_run_twice_in_any_checkpoint(rank):
    def program(options, reentrant):
        def body(net, x, _):
            for _ in range(2):
                x = checkpoint(lambda x: net.first(x).sin(), x, use_reentrant=reentrant)
            return x

        model = wrapped(body, options)
        backward(model)
        return state_of(model)

    start()
    for reentrant in (True, False):
        assert_as_plain(program, reentrant)


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_an_output_that_is_a_view_may_change_in_place(rank):
    def program(options):
        torch.manual_seed(0)
        model = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        model = layers.data_parallel(model, **options)
        for number in own_samples():
            model(sample(number)[None]).relu_().sum().backward()
        return state_of(model)

    start()
    assert_as_plain(program)


@on_ranks(2)
def test_a_step_has_no_more_collectives_than_torchs(rank):
    def twice(net, x):
        return net.first(net.first(x))

    def torchs(body):
        model = Net(body)
        for unit in (model.first, model.second, model):
            fully_shard(unit, mesh=context.device_mesh("dp_cp"))
        return model

    context = start()
    for body in (both, twice):
        ours, theirs = (
            collectives_in(lambda model=model: model(sample(0)).sum().backward())
            for model in (wrapped(body, {"fsdp": True}), torchs(body))
        )
        assert ours == theirs and min(ours) > 0


def train_branches(options, in_backward=False):
    """All use branch 0, then some branch 1, then all; and weight decay shows a gradient of 0."""
    model = wrapped(both, options)
    make = partial(torch.optim.SGD, lr=0.1, weight_decay=0.5)
    optimizer = make(model.parameters())

    def step_in_backward(parameter):
        make([parameter]).step()
        parameter.grad = None

    for parameter in model.parameters() if in_backward else ():
        parameter.register_post_accumulate_grad_hook(step_in_backward)
    states = []
    for branch_of in (lambda _: 0, lambda number: int(number == 1), lambda _: 1):
        optimizer.zero_grad()
        if in_backward:
            sum(model(sample(n), branch_of(n)).square().sum() for n in own_samples()).backward()
        else:
            backward(model, branch_of)
            optimizer.step()
        states.append(state_of(model))
    return states


@pytest.mark.slow
@on_ranks(4)
def test_replicas_may_use_different_parameters(rank):
    for instances in (1, 2):
        start(instances=instances)
        assert_as_plain(train_branches)
    assert_as_plain(train_branches, True, among=OPTIONS[:1])


@on_ranks(2)
def test_a_cast_or_a_frozen_start_does_not_disturb_the_reduction(rank):
    def program(options):
        model = Net(both).float()
        model.first.requires_grad_(False)
        model = layers.data_parallel(model, units=Block, **options) if options else model
        backward(model.double())
        backward(model.requires_grad_(), lambda number: number % 2)
        return state_of(model)

    start()
    assert_as_plain(program, among=OPTIONS[:1])


@on_ranks(2)
def test_replicas_that_run_different_units_are_refused(rank):
    def body(net, x):
        return (net.second if rank else net.first)(x)

    for instances, trains in itertools.product((1, 2), (True, False)):
        start(instances=instances)
        model = wrapped(body, {"fsdp": True})
        mixes = trains or instances == 1  # instances of one rank gather nothing
        refusal = pytest.raises(ps.AgreementError, match="ran different FSDP2 units")
        with refusal if mixes else nullcontext(), torch.set_grad_enabled(trains):
            loss = model(sample(0)).sum()
            if trains:
                loss.backward()


@pytest.mark.slow
@on_ranks(2, timeout=300)
def test_the_model_its_units_or_a_loss_may_be_compiled(rank):
    def program(options, part):
        torch.compiler.reset()
        model = wrapped(both, options)
        if part == "units":
            for block in (model.first, model.second):
                block.compile(backend="aot_eager", fullgraph=True)

        def loss_fn(y):
            return F.linear(y, model.stem.weight).sum()

        run = torch.compile(model, backend="aot_eager") if part == "model" else model
        if part == "loss":
            loss_fn = torch.compile(loss_fn, backend="aot_eager", fullgraph=True)
        for number in own_samples():
            loss_fn(run(sample(number))).backward()
        return state_of(model)

    start()
    for part in ("model", "units", "loss"):
        assert_as_plain(program, part, among=OPTIONS[:1])
    frozen = layers.data_parallel(Net(both).requires_grad_(False))
    torch.compile(frozen, backend="eager", fullgraph=True)(sample(0))


@on_ranks(4)
def test_a_model_that_torch_has_split_is_told_what_to_do(rank):
    def program(splits):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)).double()
        if splits:
            mesh = context.device_mesh("dp_cp", "tp")
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            for options in ({}, *OPTIONS):
                with pytest.raises(ps.ArgumentError, match="0.weight is a DTensor.*fully_shard"):
                    layers.data_parallel(model, **options)
            fully_shard(model, mesh=mesh["dp_cp"])
            model.set_gradient_divide_factor(1.0)
            model.set_force_sum_reduction_for_comms(True)
        for number in own_samples():
            model(sample(number)).square().sum().backward()
        return state_of(model)

    context = start(tp=2)
    torch.testing.assert_close(program(True), alone(program, False), **CLOSE)
