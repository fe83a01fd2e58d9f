"""When the audit runs, when all ranks raise what it has found, and how `allow` stops that."""

import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from torch.optim import SGD

import layers
import parallel_state as ps
from layers._checks.audit import hooks
from parallel_state._peers import AuditChannel
from tests import null_gpu
from tests.ranks import on_ranks
from tests.training.auditing import backward_of, finding, mlp, pipeline_of, train, with_gradients
from tests.training.common import (
    backward,
    gpt,
    norm_of,
    start,
)


@on_ranks(2)
def test_each_call_of_all_ranks_settles_the_step_before_it(rank, tmp_path):
    for call in [
        norm_of,
        layers.full_state_dict,
        layers.check_replicas,
        lambda model: layers.save_checkpoint(tmp_path, model),
        lambda model: layers.Checkpoints(tmp_path).save(1, model, blocking=False),
        lambda model: pipeline_of(model)(1),
        lambda _: ps.destroy_model_parallel(),
    ]:
        start()
        model = gpt(1)
        time.sleep(0.1 * rank)  # the first rank has no digest to compare with
        train(model, steps=1)
        with finding("gradients", r"differs along dp.*data_parallel\(\)"):
            call(model)
    assert not list(tmp_path.iterdir())
    assert ps.current() is None


@on_ranks(2)
def test_a_loop_with_no_such_call_stops_at_its_next_step(rank):
    start()
    model = layers.data_parallel(gpt(1))
    steps = []

    def passes(step):
        steps.append(step + 1)
        model.module.embedding.requires_grad_(step < 2)
        backward(model, step)
        if step + 1 == 6 and rank == 1:
            model.module.final_norm.weight.data += 0.1

    with finding("weights", "Step 8: Copies of final_norm.weight differ"):
        train(model, passes, steps=20)
    assert steps[-1] == 9


@on_ranks(2)
def test_a_step_that_one_rank_skips(rank):
    def loop(model, passes):
        optimizer = SGD(model.parameters(), 0.1)
        for step in range(20):
            passes(step)
            if (step, rank) != (5, 1):
                optimizer.step()
            optimizer.zero_grad()

    start()
    model = layers.data_parallel(gpt(1))
    with finding("gradients", "Step 8: .* Take or skip each step on all ranks"):
        loop(model, backward_of(model))
    start(pp=2)
    model = gpt()
    with finding("settings", "Step 8: One of ranks 0-1 has skipped a step"):
        loop(model, pipeline_of(model))


@pytest.mark.slow
def test_a_finding_that_no_call_follows_fails_the_job(tmp_path):
    script = tmp_path / "one_step.py"
    script.write_text(
        "import torch, layers, parallel_state as ps\n"
        "ps.init_distributed('gloo')\n"
        "ps.initialize_model_parallel()\n"
        "model = layers.Linear(2, 2)\n"
        "model(torch.ones(2) * ps.get_data_parallel_rank()).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ended = subprocess.run([*launch, script], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "parallel-state: Step 1: The gradient of weight differs along dp" in ended.stderr


@on_ranks(4)
def test_a_replica_that_ran_ahead_hears_why_the_other_stopped(rank):
    start(tp=2)
    model = gpt(1)
    time.sleep(0.5 * (rank < 2))
    with finding("gradients", "differs along dp"):
        train(model)
        layers.full_state_dict(model)


@on_ranks(2)
def test_allow_turns_a_check_off(rank):
    start()
    model = gpt(1)
    with ps.allow("gradients", "weights"):
        train(model)
        layers.full_state_dict(model)
    with ps.allow("gradients"), finding("weights", "Step 8: Copies of"):
        train(model)
        layers.full_state_dict(model)
    with finding("gradients", "Step 16"):
        train(model, steps=8)
        layers.full_state_dict(model)
    ps.allow("gradients", "weights")
    train(gpt(1))
    ps.destroy_model_parallel()


def test_allow_refuses_an_unknown_name():
    with pytest.raises(ps.ArgumentError, match="check='gradient' .*Did you mean 'gradients'"):
        ps.allow("inputs", "gradient")
    assert not ps._allow.is_allowed("inputs")


def test_one_allow_serves_for_several_blocks():
    allowed = ps.allow("inputs")
    for _ in range(2):
        with allowed:
            assert ps._allow.is_allowed("inputs")
        assert not ps._allow.is_allowed("inputs")


@on_ranks(2)
def test_it_runs_on_the_first_steps_and_then_seldom(rank):
    start()
    model = with_gradients(layers.Linear(2, 2))
    with mock.patch.object(hooks, "compare_with_peers", return_value=[]) as compare:
        for _ in range(800):
            SGD(model.parameters(), 0.1).step()  # a new optimiser goes on with the count
    steps = [call.args[-1].digest.step for call in compare.call_args_list]
    assert steps == [1, 2, 3, 4, 8, 16, 32, 64, 128, 251, 502, 753]


@on_ranks(4)
def test_a_rank_hears_only_from_its_neighbours(rank):
    start()
    model = with_gradients(gpt(1))
    with mock.patch.object(AuditChannel, "exchange", autospec=True, return_value=[]) as exchange:
        SGD(model.parameters(), 0.1).step()
        layers.check_replicas(model)
    neighbours = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < 4]
    assert [call.args[-1] for call in exchange.call_args_list] == [neighbours] * 2


@pytest.mark.slow
def test_neither_an_import_nor_a_lone_model_hooks_the_optimisers():
    program = (
        "import layers; from torch.optim import optimizer as o; layers.Linear(2, 2); "
        "assert not o._global_optimizer_pre_hooks and not o._global_optimizer_post_hooks"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
@on_ranks(2, backend="nccl")
def test_on_nccl_it_finds_faults_and_only_its_own_steps_wait(rank):
    torch.set_default_device("cuda")
    start(tp=2)
    layer = mlp()
    optimizer = SGD(layer.parameters(), 0.01)
    x = torch.ones(4, 2, 8).cumsum(2)
    waiting = []
    for step in range(1, 11):
        with null_gpu.counting_host_waits() as waits:
            layer(x).square().mean().backward()
            optimizer.step()
        if waits:
            waiting.append(step)
    assert waiting == ([1, 2, 3, 4, 8] if null_gpu.GPU else [])  # a real GPU has no such count

    layer = mlp("other")
    with finding("inputs", "The input of LayerNormMLP other differs along tp"):
        train(layer, lambda _: layer(x * (1 + rank)).sum().backward())
