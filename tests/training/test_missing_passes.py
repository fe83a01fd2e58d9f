"""Backward passes that reach only some parameters, and replicas that leave out a pass."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint

import layers
import parallel_state as ps
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks, run_ranks
from tests.training.common import CLOSE, place_in, start
from tests.training.test_fsdp import WIDTH, Block, both, sample, state_of, wrapped

RANKS = 2
DDP_OPTIONS = [{}, {"find_unused_parameters": True}]


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.first, self.second = (nn.Linear(WIDTH, WIDTH).double() for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.first(hidden), self.second(hidden)


def rows(replica, step=0):
    return draw(3, WIDTH, seed=10 * step + replica)


def train(passes, options, *, make=Critic, read=None, to_none=True, skips=()):
    """Without options, one plain process takes each replica's passes in turn."""
    module = make()
    model = module if options is None else layers.data_parallel(module, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    states = []
    for step in range(3):
        optimizer.zero_grad(to_none)
        for replica in range(RANKS) if options is None else [place_in("dp")[0]]:
            if (step, replica) in skips:
                model(rows(replica, step))
            else:
                passes(model, module, replica, step)
        if read is not None:
            read(model, is_plain=options is None)
        optimizer.step()
        states.append(state_of(module))
    return states


def assert_as_plain(passes, among=DDP_OPTIONS, **settings):
    expected = train(passes, None, **settings)
    for options in among:
        message = partial("{} {} {}: {}".format, passes.__name__, options, settings)
        found = train(passes, options, **settings)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9, msg=message)


def whole_pass(model, _module, replica, step):
    a, b = model(rows(replica, step))
    (a * b).sum().backward()


def penalty_of(x, score):
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return slope.square().sum()


def penalty_alone(model, _module, replica, step):
    x = rows(replica, step).requires_grad_()
    a, b = model(x)
    (penalty_of(x, a) if step == 1 else (a * b).sum()).backward()


def penalty_in_a_second_pass(model, _module, replica, step):
    x = rows(replica, step).requires_grad_()
    a, b = model(x)
    penalty = penalty_of(x, a)
    (a * b).sum().backward(retain_graph=True)
    penalty.backward()


def a_head_for_each_replica(model, _module, replica, step):
    model(rows(replica, step))[replica if step else 0].square().sum().backward()


def a_head_whose_gradient_is_zero(model, _module, replica, step):
    a, b = model(rows(replica, step))
    (a.square().sum() + (0 * b.square().sum() if replica else 0)).backward()


def chosen_inputs(model, module, replica, step):
    a, b = model(rows(replica, step))
    (a * b).sum().backward(inputs=[module.trunk.weight, module.second.bias][: 1 + replica])


def one_head_and_then_the_other(model, _module, replica, step):
    a, b = model(rows(replica, step))
    a.square().sum().backward(retain_graph=True)
    b.square().sum().backward()


def a_head_outside_the_forward_pass(model, module, replica, step):
    a, _ = model(rows(replica, step))
    a.square().sum().backward()
    module.second(a.detach()).square().sum().backward()


def frozen_between_two_forward_passes(model, module, replica, step):
    module.requires_grad_()
    model(rows(replica, step))
    module.second.requires_grad_(False)
    model(rows(replica, step))[0].square().sum().backward()


class Recomputed(Critic):
    """DDP finds no tensor in its output, and the first gradient comes in an inner pass."""

    def forward(self, x):
        y = checkpoint(self.first, self.trunk(x).tanh(), use_reentrant=True)
        return lambda: y


def through_a_closure(model, _module, replica, step):
    model(rows(replica, step))().square().sum().backward()


@on_ranks(RANKS)
def test_a_backward_pass_may_reach_only_some_parameters(rank):
    start()
    for passes in (
        penalty_alone,
        penalty_in_a_second_pass,
        a_head_for_each_replica,
        a_head_whose_gradient_is_zero,
        chosen_inputs,
        one_head_and_then_the_other,
        frozen_between_two_forward_passes,
    ):
        assert_as_plain(passes)
    assert_as_plain(penalty_alone, to_none=False)
    assert_as_plain(a_head_outside_the_forward_pass, [{}])
    assert_as_plain(through_a_closure, [{}], make=Recomputed)


def clip(model, is_plain):
    if is_plain:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    else:
        layers.clip_grad_norm_(model, 0.5)


@on_ranks(RANKS)
def test_a_replica_may_skip_its_backward_pass(rank):
    start()
    for skips in ([(0, 1)], [(1, 0), (2, 1)], [(1, 0), (1, 1)]):
        for read, to_none in ((None, True), (clip, True), (clip, False)):
            assert_as_plain(whole_pass, skips=skips, read=read, to_none=to_none)


@on_ranks(RANKS)
def test_a_pass_may_be_skipped_with_a_scaler_after_no_sync_and_with_two_wrappers(rank):
    def weights(is_plain):
        modules = [nn.Linear(WIDTH, WIDTH).double() for _ in range(2)]
        for number, one in enumerate(nn.ModuleList(modules).parameters()):
            one.data.copy_(draw(*one.shape, seed=number))
        model = nn.Sequential(*(one if is_plain else layers.data_parallel(one) for one in modules))
        optimizers = [torch.optim.SGD(one.parameters(), 0.01) for one in modules]
        scaler = None if is_plain else layers.GradScaler(model, init_scale=4.0)
        for step in range(3):
            model.zero_grad()
            for replica in range(RANKS) if is_plain else [rank]:
                if is_plain:
                    model(rows(replica, 9)).sum().backward()
                else:
                    with model[0].no_sync(), model[1].no_sync():
                        scaler.scale(model(rows(replica, 9)).sum()).backward()
                loss = model(rows(replica, step)).square().sum()
                if replica != step:
                    (loss if is_plain else scaler.scale(loss)).backward()
            if is_plain:
                for optimizer in optimizers:
                    optimizer.step()
            else:
                scaler.step(optimizers)
                scaler.update()
        return [state_of(one) for one in modules]

    start()
    torch.testing.assert_close(weights(is_plain=False), weights(is_plain=True), **CLOSE)


@on_ranks(RANKS)
def test_a_forward_pass_on_one_rank_is_no_reason_to_reduce(rank):
    start()
    module = Critic()
    model, other = layers.data_parallel(module), layers.data_parallel(Critic())
    parts = (module.trunk, module.first, module.second, other)
    optimizers = [torch.optim.SGD(one.parameters(), 0.01) for one in parts]

    def look():
        if rank == 0:
            model(rows(0))
            other(rows(0))

    for step in range(3):
        look()
        whole_pass(model, module, rank, step)
        for _ in range(2):
            look()
            layers.clip_grad_norm_(model, 1.0)
        for optimizer in optimizers:
            look()
            optimizer.step()
            optimizer.zero_grad()
    look()
    optimizers[0].step(partial(whole_pass, model, module, rank, 0))
    layers.check_replicas(model)


@on_ranks(RANKS)
def test_gradients_that_the_program_assigns_are_left_alone(rank):
    start()
    model = layers.data_parallel(Critic())
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 0.1)
    if rank == 0:
        model(rows(0))
    get_optimizer_state_dict(model, optimizer)  # which steps once, with zeros

    whole_pass(model, None, rank, 0)
    optimizer.step()
    a, b = model(rows(rank))
    grads = torch.autograd.grad((a * b).sum(), parameters)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad.copy_(grad)
    with ps.allow("gradients"):
        optimizer.step()
    torch.testing.assert_close([one.grad for one in parameters], list(grads), rtol=0, atol=0)


@on_ranks(RANKS)
def test_a_replica_that_has_missed_torchs_clipping_does_not_step(rank):
    def torchs_clip(model, is_plain):
        clip(model, is_plain=True)

    start()
    assert_as_plain(whole_pass, skips=[(1, 0), (1, 1)], read=torchs_clip)
    if rank == 0:
        train(whole_pass, {}, read=torchs_clip)
    else:
        with pytest.raises(ps.StateError, match="Rank 1 had no backward pass in this step"):
            train(whole_pass, {}, skips=[(2, 1)], read=torchs_clip)
    dist.barrier()


def uneven_loop(rank, *, instances, passes, clips):
    start(instances=instances)
    model = wrapped(both, {"fsdp": True})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(8):
        for has_backward in passes if (step, rank) == (5, 1) else [True]:
            loss = model(sample(rank)).square().sum()
            if has_backward:
                loss.backward()
        if clips:
            layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(RANKS)
def test_fsdp2_replicas_that_run_different_passes_are_told_at_once(rank):
    for instances, passes, clips, pattern in [
        (1, [True, True], True, "rank 0 to clip .*; rank 1 to gather the outermost unit"),
        (2, [True, True], True, "rank 0 to clip .*; rank 1 to reduce the gradients of second"),
        (1, [True, True], False, "has run more microbatches"),
        (2, [True, True], False, "has run more microbatches"),
        (1, [False], True, "rank 0 to gather second; rank 1 to clip"),
        (1, [False], False, "rank 0 to gather second; rank 1 to gather the outermost unit"),
    ]:
        with pytest.raises(ps.AgreementError, match=f"{pattern}.*use Pipeline. Never skip"):
            uneven_loop(rank, instances=instances, passes=passes, clips=clips)


@on_ranks(RANKS)
def test_fsdp2_replicas_that_run_units_of_different_sizes_are_told_at_once(rank):
    start()
    model = wrapped(lambda net, x: net.second(net.first(x) if rank else x), {})
    del model.first.branches[1]
    model = layers.data_parallel(model, fsdp=True, units=Block)
    with pytest.raises(ps.AgreementError, match=r"gather second; rank 1 to gather first.*units="):
        model(sample(0))


def skip_on_gpus(rank):
    def passes(model, module, replica, step):
        a, _ = model(rows(replica, step))
        a.square().sum().backward()

    class OnGpu(Critic):
        def forward(self, x):
            return super().forward(x.cuda())

    start()
    assert_as_plain(passes, make=lambda: OnGpu().cuda(), skips=[(1, 1)], read=clip)


@pytest.mark.gpu
def test_on_nccl_too_a_parameter_that_no_replica_reached_has_no_gradient():
    run_ranks(RANKS, skip_on_gpus, backend="nccl", timeout=300)
