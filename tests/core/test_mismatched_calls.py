"""A call that all ranks must make names those that did not make it, or that made another."""

import itertools
import socket
import time
import types
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fp8
import layers
import parallel_state as ps
from parallel_state._peers import Peers, audit_channel, collectives, step_calls
from parallel_state._peers.call_log import world_log
from parallel_state._peers.roll_call import RollCall
from tests.cluster.jobs import free_port, pose_as_rank
from tests.ranks import on_ranks, run_ranks


def trained(*sizes, seconds=60):
    socket.gethostname = lambda: f"host{dist.get_rank()}"
    context = ps.initialize_model_parallel(*sizes)
    context._communicators.timeout = timedelta(seconds=seconds)
    model = layers.LayerNormMLP(4, 8, set_parallel_mode=True, name="mlp")
    model(torch.ones(2, 1, 4)).sum().backward()
    return model


@on_ranks(2)
def test_every_whole_model_call_names_the_rank_that_stays_away(rank, tmp_path):
    model = trained(seconds=0.01)
    RollCall._await_late_ranks = lambda self: None  # nobody else is on the way
    calls = {
        "save_checkpoint": lambda: layers.save_checkpoint(tmp_path, model),
        "load_checkpoint": lambda: layers.load_checkpoint(tmp_path, model),
        "full_state_dict": lambda: layers.full_state_dict(model),
        "check_replicas": lambda: layers.check_replicas(model),
        "clip_grad_norm_": lambda: layers.clip_grad_norm_(model, 1.0),
        "data_parallel": lambda: layers.data_parallel(model),
        "verify": lambda: layers.verify(lambda: model, print),
        "Pipeline.step": lambda: layers.Pipeline(model, print, microbatches=1).step([0], [0]),
    }
    for name, call in calls.items() if rank == 0 else ():
        absent = rf"{name}\(\) failed.\n.* rank 1 of 2 had not arrived.*\nLook at: host1"
        with pytest.raises(ps.AgreementError, match=absent):
            call()
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 3])
@on_ranks(2)
def test_clipping_on_one_rank_and_checking_on_another_names_both(rank, steps):
    model = trained(2, seconds=1800)
    for _ in range(steps):
        layers.clip_grad_norm_(model, 1.0)
    with pytest.raises(ps.AgreementError) as raised:
        layers.check_replicas(model) if rank else layers.clip_grad_norm_(model, 1.0)
    assert "clip_grad_norm_()" in str(raised.value) and "check_replicas()" in str(raised.value)


@pytest.mark.slow
@on_ranks(3)
def test_a_step_that_one_rank_skips_is_warned_of_and_then_named(rank):
    model = trained()
    manager = fp8.Fp8Manager(model, fp8.DelayedScaling())
    manager.update()
    ps.current()._communicators.set_timeout(timedelta(seconds=3))
    if rank < 2:
        message = r"Fp8Manager.update\(\) failed.\nNo word came from rank 2 .*\nLook at: host2"
        with (
            warnings.catch_warnings(record=True) as caught,
            pytest.raises(ps.AgreementError, match=message),
        ):
            manager.update()
    else:
        caught = []
    # On NCCL the timeout kills the process, so only this is seen.
    said = Peers.of(dist.group.WORLD).all_gather([str(one.message) for one in caught])
    (warning,) = itertools.chain(*said)
    assert "Fp8Manager.update() is still waiting for rank 2" in warning


@on_ranks(2)
def test_stages_that_differ_are_refused_with_both_values(rank):
    ps.initialize_model_parallel(1, 2)
    stage = layers.Linear(4, 4, name=f"stage{rank}")

    def build(microbatches=2, shape=(3, 1, 4)):
        return layers.Pipeline(stage, print, microbatches=microbatches, activation_shape=shape)

    with pytest.raises(ps.AgreementError, match="microbatches: 4 on rank 0; 1 on rank 1"):
        build(microbatches=[4, 1][rank])
    with pytest.raises(ps.AgreementError, match="activation_shape: 12 on rank 0; 24 on rank 1"):
        build(shape=(3, 1 + rank, 4))
    with pytest.raises(ps.AgreementError, match="activation_shape: None on rank 0; 12 on"):
        build(shape=[None, (3, 1, 4)][rank])
    build()


@pytest.mark.slow
@on_ranks(3)
def test_a_rank_that_is_lost_while_groups_are_built_is_named(rank):
    socket.gethostname = lambda: f"host{rank}"
    if rank == 2:
        dist.new_group = lambda *args, **kwargs: 1 / 0  # to the others, as good as killed
    expected = pytest.raises(ps.AgreementError, match=r"Building the groups (.|\n)*host2 \(rank 2")
    with warnings.catch_warnings(), pytest.raises(ZeroDivisionError) if rank == 2 else expected:
        warnings.simplefilter("ignore")
        ps.initialize_model_parallel(distributed_timeout_minutes=2 / 60)


class CountingStore:
    """Notes each request, with its size."""

    def __init__(self, store):
        self._store, self.requests = store, []

    def __getattr__(self, name):
        found = getattr(self._store, name)
        if "timeout" in name:  # these stay in the process
            return found
        return lambda *args: self.requests.append((name, len(str(args)))) or found(*args)


def test_set_up_takes_three_small_requests_a_rank_and_steps_take_none():
    def body(rank, world, port):
        pose_as_rank(rank, world, port)
        dist.init_process_group("gloo")
        torch.manual_seed(rank)
        store = world_log().store = CountingStore(world_log().store)
        step_calls._LEAST_OVERDUE_SECONDS = 600  # a busy machine is not a fault
        context = ps.initialize_model_parallel(2, world // 2)
        requests = list(store.requests)
        assert context._seed == 0

        model = layers.Linear(4, 4, name=f"stage{rank // 2}")
        pipeline = layers.Pipeline(
            model, lambda y, _: y.sum(), microbatches=3, activation_shape=(2, 1, 4)
        )
        for _ in range(12):  # the last is well after an audit
            store.requests.clear()
            pipeline.step(*[[torch.ones(2, 1, 4)] * 3] * 2)
            layers.clip_grad_norm_(model, 1.0)
        assert store.requests == []
        context.barrier("the end")
        return requests

    for requests in run_ranks(6, body, 6, free_port(), backend=None):
        assert len(requests) <= 3 and max(size for _, size in requests) < 300, requests


@on_ranks(3)
def test_metadata_of_any_size_is_gathered_without_nccls_gather(rank):
    collectives._MOST_BYTES, dist.gather = 7, None
    collectives.collective_device = lambda group: torch.device("meta")  # as under NCCL
    collectives.all_reduce = lambda x, op, group: dist.all_reduce(x, op, group) or x
    store = dist.group.WORLD.get_group_store()
    for size in (30, 2, 11):
        found = Peers.of(dist.group.WORLD).gather("é" * size * rank)
        assert found == (None if rank else ["", "é" * size, "é" * 2 * size])
    dist.barrier()
    assert not store.check(["parallel_state/gather/1/0"])


@on_ranks(3, backend=None)
def test_ranks_that_have_outlived_the_store_still_save(rank, tmp_path, port):
    pose_as_rank(rank, 3, port)
    ps.init_distributed()
    context = ps.create_context(ps.Layout(2, tp=2), ranks=[1, 2])
    if context is None:
        return

    def lost(*_):
        raise dist.DistNetworkError("Connection reset by peer")

    world_log().store = types.SimpleNamespace(add=lost, check=lost, multi_set=lost)
    layers.save_checkpoint(tmp_path, layers.Linear(4, 4, parallel_mode="row", context=context))
    assert list(tmp_path.rglob("*.safetensors"))
    with pytest.raises(ps.AgreementError, match="lost the store"):
        context.barrier("saved")


@on_ranks(2)
def test_a_store_that_never_answers_is_an_error_not_a_hang(rank):
    model = trained(2, seconds=0.1)
    RollCall._grace = timedelta(0)
    audit_channel._PATIENCE_SECONDS = 0.05
    frozen = dict.fromkeys(["add", "check"], lambda *_: time.sleep(600))
    world_log().store = types.SimpleNamespace(**frozen)
    with pytest.raises(ps.AgreementError, match="lost the store.*frozen"):
        layers.check_replicas(model)


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_function_may_clip_and_update_scales(rank):
    model = trained(2)
    manager = fp8.Fp8Manager(model, fp8.DelayedScaling())

    def finish():
        manager.update()
        return layers.clip_grad_norm_(model, 1e9)

    assert torch.compile(finish, backend="eager")() == finish()
