"""Saves that go on while training does."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers._checkpoint.files import save
from tests.checkpoints.models import Block, adam, assert_same, layout, snapshot, train
from tests.ranks import on_ranks


def before_writing(action):
    """For the rest of this rank's life."""
    write_files = save.write_files

    def write(*arguments):
        action()
        return write_files(*arguments)

    save.write_files = write


@on_ranks(2)
def test_a_writer_that_is_held_back_stores_the_values_of_the_call(rank, tmp_path):
    released = threading.Event()
    before_writing(released.wait)
    with layout(2, tp=2):
        model, loaded = Block(dropout=0.1), Block(dropout=0.1)
        optimizer, fresh = adam(model), adam(loaded)
        train(model, optimizer, range(2))
        weights = snapshot(model)
        extra = {"losses": [1.0]}
        pending = layers.save_checkpoint(tmp_path, model, optimizer, extra=extra, blocking=False)
        extra["losses"].append(2.0)
        later = train(model, optimizer, range(2, 5))
        optimizer.param_groups[0]["lr"] = 7.0
        assert not pending.done()
        released.set()
        pending.wait()

        assert layers.load_checkpoint(tmp_path, loaded, fresh) == {"losses": [1.0]}
        assert_same(snapshot(loaded), weights)
        assert {state["step"].item() for state in fresh.state.values()} == {2}
        assert train(loaded, fresh, range(2, 5)) == later


@on_ranks(2)
def test_saves_back_to_back_between_all_reduces_all_load(rank, tmp_path):
    before_writing(lambda: time.sleep(0.2 * rank))
    with layout(2, tp=2) as context:
        model = Block()
        optimizer = adam(model)
        expected = []
        for step in range(4):
            expected.append(snapshot(model))
            pending = layers.save_checkpoint(tmp_path / str(step), model, blocking=False)
            for group in (None, context.group("tp")) * 10:
                total = torch.tensor(float(rank + step))
                dist.all_reduce(total, group=group)
                assert total == 1 + 2 * step
            train(model, optimizer, [step])
            if rank == step:  # one rank may ask alone
                pending.wait()
        for step, weights in enumerate(expected):
            layers.load_checkpoint(tmp_path / str(step), model)
            assert_same(snapshot(model), weights)


@on_ranks(2)
def test_the_writer_leaves_every_process_group_alone(rank, tmp_path):
    released = threading.Event()
    before_writing(released.wait)
    with layout(2, tp=2):
        model = Block()
        expected = layers.full_state_dict(model)
        pending = layers.save_checkpoint(tmp_path, model, blocking=False)
    ps.destroy_model_parallel()
    dist.destroy_process_group()
    released.set()
    pending.wait()
    ps.manual_seed(1)
    loaded = Block()
    layers.load_checkpoint(tmp_path, loaded)
    assert_same(snapshot(loaded), expected)


@pytest.mark.parametrize("told_by", ["wait", "save", "load"])
@on_ranks(2)
def test_a_failure_on_one_rank_is_told_once_on_all_and_loses_nothing(rank, tmp_path, told_by):
    failures = []

    def fail():
        if failures and rank == 1:
            raise failures.pop()

    before_writing(fail)
    with layout(2, tp=2):
        model = Block()
        layers.save_checkpoint(tmp_path, model, extra="old")
        failures.append(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        pending = layers.save_checkpoint(tmp_path, model, extra="new", blocking=False)
        calls = {
            "wait": pending.wait,
            "save": lambda: layers.save_checkpoint(tmp_path, model, extra="newer"),
            "load": lambda: layers.load_checkpoint(tmp_path, model),
        }
        with pytest.raises(ps.ParallelStateError, match="No space left"):
            calls[told_by]()
        assert layers.load_checkpoint(tmp_path, model) == ("newer" if told_by == "save" else "old")
        assert len(list(tmp_path.glob("tensors-*"))) == 1


@on_ranks(2)
def test_ranks_that_disagree_on_blocking_are_refused(rank, tmp_path):
    with layout(2), pytest.raises(ps.AgreementError, match="blocking"):
        layers.save_checkpoint(tmp_path, Block(), blocking=rank == 0)


SLOW_WRITER = """
import atexit
atexit.register(print, "other exit functions run")
import sys, time, torch, layers
from layers._checkpoint.files import save
write_files = save.write_files
def slowly(*arguments):
    time.sleep(0.5)
    if sys.argv[2] == "fails":
        raise OSError("the disk is gone")
    return write_files(*arguments)
save.write_files = slowly
layers.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), extra="whole", blocking=False)
"""


@pytest.mark.slow
def test_a_process_finishes_its_save_before_it_exits_or_says_why_not(tmp_path):
    def run(outcome):
        command = [sys.executable, "-c", SLOW_WRITER, tmp_path, outcome]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    assert run("succeeds").returncode == 0
    assert layers.load_checkpoint(tmp_path, nn.Linear(2, 2)) == "whole"
    failed = run("fails")
    assert failed.returncode == 1 and "the disk is gone" in failed.stderr
    assert failed.stdout == "other exit functions run\n"


@on_ranks(1)
def test_a_wait_that_is_interrupted_does_not_pass_for_the_end_of_the_save(rank, tmp_path):
    released = threading.Event()
    before_writing(released.wait)
    pending = layers.save_checkpoint(tmp_path, nn.Linear(2, 2), blocking=False)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        pending.wait()
    assert not pending.done()
    threading.Timer(0.2, released.set).start()
    pending.wait()
    assert (tmp_path / "manifest.json").exists()


def filled(value=0):
    model = nn.Sequential(*(layers.Linear(256, 256, parallel_mode="column") for _ in range(4)))
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def save_for_ever(rank, store, folder, first_step):
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    ps.initialize_model_parallel(2)
    checkpoints = layers.Checkpoints(folder, keep=1)
    for step in range(first_step, 10**6):
        checkpoints.save(step, filled(step), blocking=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Step .* was loaded")
@on_ranks(1, backend=None, timeout=300)
def test_twenty_kills_during_saves_each_leave_a_checkpoint_that_loads(rank, tmp_path):
    checkpoints = layers.Checkpoints(tmp_path / "run")
    draw = random.Random(0)
    step = unfinished = 0
    torch.set_num_threads(1)  # so that a fork is safe
    for kill in range(20):
        children = []
        for place in range(2):
            if (pid := os.fork()) == 0:
                try:
                    save_for_ever(place, tmp_path / f"store{kill}", checkpoints.folder, step + 1)
                finally:
                    os._exit(1)
            children.append(pid)
        deadline = time.monotonic() + 60
        while not any(one > step for one in checkpoints.steps()) and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.1))
        for pid in draw.sample(children, 2):
            os.kill(pid, signal.SIGKILL)
            time.sleep(draw.uniform(0, 0.01))
        for pid in children:
            os.waitpid(pid, 0)

        unfinished += len(os.listdir(checkpoints.folder)) > len(checkpoints.steps())
        model = filled()
        latest = checkpoints.load_latest(model)
        assert latest.step > step
        step = latest.step
        assert_same(snapshot(model), snapshot(filled(step)))
    assert unfinished, "no kill met a save"


def test_saves_share_one_buffer_until_a_blocking_one(tmp_path):
    from layers._checkpoint.files.snapshot import _buffers_by_model

    model, loaded = filled(1), filled()
    with torch.inference_mode():
        layers.save_checkpoint(tmp_path / "first", model, blocking=False)
    buffers = _buffers_by_model[model]
    model.load_state_dict(filled(2).state_dict())
    layers.save_checkpoint(tmp_path / "second", model, blocking=False)
    assert _buffers_by_model[model] is buffers
    for value, name in enumerate(["first", "second"], start=1):
        layers.load_checkpoint(tmp_path / name, loaded)
        assert_same(snapshot(loaded), snapshot(filled(value)))
    layers.save_checkpoint(tmp_path / "third", model)
    assert model not in _buffers_by_model
