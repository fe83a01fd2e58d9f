"""Saves that meet other jobs, dead ranks, hung disks and a command that forbids them."""

import errno
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers._checkpoint.files import cleanup, commit, lock, paths, save, series
from tests.checkpoints.test_background import before_writing
from tests.cli.commands import TINY
from tests.cluster.test_watchdog import SECONDS, run, the_report  # noqa: F401
from tests.marks import slow
from tests.ranks import on_ranks


def fail():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def sharded():
    ps.initialize_model_parallel(dist.get_world_size())
    return layers.Linear(6, 6, parallel_mode="column")


def test_a_failure_that_nobody_waited_for_gives_every_rank_a_failing_status(run, tmp_path):  # noqa: F811
    def job(rank):
        if rank == 1:
            before_writing(fail)
        layers.save_checkpoint(tmp_path / "saved", sharded(), blocking=False)

    statuses, errors = run(2, job)
    assert statuses == [1, 1]
    assert all("No space left" in text for text in errors)


@on_ranks(2)
def test_the_save_after_a_failed_one_is_stored_before_that_is_raised(rank, tmp_path):
    write_files, model, checkpoints = save.write_files, sharded(), layers.Checkpoints(tmp_path)
    before_writing(fail)
    checkpoints.save(1, model, blocking=False)
    with pytest.raises(OSError, match="No space left.*The save before it failed too"):
        checkpoints.save(2, model)
    pending = checkpoints.save(2, model, blocking=False)
    while not pending.done():
        time.sleep(0.01)
    if rank == 0:  # one rank alone may know already
        with pytest.raises(OSError, match="No space left"):
            pending.wait()
    save.write_files = write_files
    with pytest.raises(OSError, match="This save is whole.*No space left"):
        checkpoints.save(3, model, blocking=False)
    assert checkpoints.steps() == [3]
    checkpoints.save(4, model)


@pytest.mark.slow
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_exits_does_not_wait_for_a_dead_ones_files(run, tmp_path, leaver):  # noqa: F811
    """The groups' timeout is far longer than the fixture waits."""

    def job(rank):
        if rank == 2:
            before_writing(lambda: os.kill(os.getpid(), signal.SIGKILL))
        layers.save_checkpoint(tmp_path / "saved", sharded(), blocking=False)
        if rank == leaver:
            sys.exit(1)
        threading.Event().wait()

    statuses, errors = run(3, job, frozen=[1 - leaver])
    assert statuses[leaver] == 1
    assert "rank 2 gave no sign of life" in errors[leaver]


@pytest.mark.slow
def test_a_rank_that_exits_waits_for_a_slow_one(run, tmp_path):  # noqa: F811
    def job(rank):
        before_writing(lambda: time.sleep(8 * rank))
        layers.save_checkpoint(tmp_path / "saved", sharded(), blocking=False)

    assert run(2, job)[0] == [0, 0]
    layers.load_checkpoint(tmp_path / "saved", layers.Linear(6, 6))


@pytest.mark.parametrize(
    ("victim", "function"),
    [(1, "write_files"), slow(0, "write_files"), slow(0, "commit")],
)
def test_the_watchdog_names_the_rank_whose_disk_hangs(run, tmp_path, victim, function):  # noqa: F811
    def hung_disk(*_):
        threading.Event().wait()

    def job(rank):
        model = sharded()
        if rank == victim:
            setattr(save, function, hung_disk)
        with ps.watchdog(SECONDS):
            layers.save_checkpoint(tmp_path / "saved", model, blocking=False).wait()

    statuses, errors = run(2, job)
    report = the_report(errors)
    assert statuses == [1, 1]
    assert "in the save in the background" in report and "in hung_disk" in report
    assert f"rank {victim} on host0 has not entered it" in report


@pytest.mark.slow
def test_the_watchdog_lets_a_save_take_long_while_nobody_waits_for_it(run, tmp_path):  # noqa: F811
    def job(rank):
        model = sharded()
        before_writing(lambda: time.sleep(3 * SECONDS * rank))
        with ps.watchdog(SECONDS):
            pending = layers.save_checkpoint(tmp_path / "saved", model, blocking=False)
            while not pending.done():
                time.sleep(0.05)

    assert run(2, job)[0] == [0, 0]


def once_before(monkeypatch, owner, name, action):
    """Another job does `action` just before this one's next call of that function."""
    function = getattr(owner, name)

    def call(*args, **kwargs):
        monkeypatch.setattr(owner, name, function)
        action()
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("moment", ["load_checkpoint", "path"])
def test_a_load_follows_a_step_that_replaces_the_one_it_found(tmp_path, monkeypatch, moment):
    model, writer, reader = nn.Linear(2, 2), *(layers.Checkpoints(tmp_path, keep=1) for _ in "ab")
    writer.save(1, model)
    owner = reader if moment == "path" else series
    once_before(monkeypatch, owner, moment, lambda: writer.save(2, model))
    assert reader.load_latest(model).step == 2


def test_a_save_makes_its_folder_again_if_another_job_has_pruned_it(tmp_path, monkeypatch):
    once_before(monkeypatch, commit, "locked", lambda: cleanup.delete(tmp_path / "a"))
    layers.save_checkpoint(tmp_path / "a", nn.Linear(2, 2), extra="whole")
    assert layers.load_checkpoint(tmp_path / "a", nn.Linear(2, 2)) == "whole"


def test_a_copy_without_the_lock_file_is_not_pruned_during_a_load(tmp_path):
    layers.save_checkpoint(tmp_path / "a", nn.Linear(2, 2), extra="whole")
    (tmp_path / "a" / lock.LOCK_NAME).unlink()
    with lock.locked(tmp_path / "a", to_write=False):
        cleanup.delete(tmp_path / "a")
    assert layers.load_checkpoint(tmp_path / "a", nn.Linear(2, 2)) == "whole"


def test_a_save_locks_a_lock_file_that_it_may_not_write(tmp_path, monkeypatch):
    def open_as_another_user(file, flags, *mode, real_open=os.open):
        if flags & os.O_RDWR:
            raise PermissionError
        return real_open(file, flags, *mode)

    layers.save_checkpoint(tmp_path, nn.Linear(2, 2))
    monkeypatch.setattr(os, "open", open_as_another_user)
    with (
        lock.locked(tmp_path, to_write=True),
        pytest.raises(OSError, match="has held the lock"),
        lock.locked(tmp_path, to_write=False),
    ):
        pass


@pytest.mark.slow
@on_ranks(3, backend=None)
def test_two_jobs_save_to_one_folder_while_a_third_polls_it(rank, tmp_path):
    model, checkpoints = nn.Linear(2, 2), layers.Checkpoints(tmp_path / "run", keep=1)
    if rank < 2:
        for _ in range(100):
            step = max(checkpoints.steps(), default=0) + 1 + rank
            checkpoints.save(step, model, extra=step)
        (tmp_path / f"done{rank}").touch()
        return
    while not checkpoints.steps():
        time.sleep(0.01)
    warnings.simplefilter("error")
    while len(list(tmp_path.glob("done*"))) < 2:
        step, extra = checkpoints.load_latest(model)
        assert step == extra


def contents(path):
    return {
        file: (file.stat().st_mtime_ns, file.is_dir() or file.read_bytes())
        for file in path.rglob("*")
    }


@on_ranks(2)
def test_with_saves_switched_off_they_make_their_checks_and_change_no_file(rank, tmp_path):
    model, checkpoints = sharded(), layers.Checkpoints(tmp_path / "run", keep=1)
    checkpoints.save(1, model, extra="kept")
    before = contents(tmp_path)
    save.NO_SAVES = paths.NO_SAVES = cleanup.NO_SAVES = True
    checkpoints.save(1, model)
    checkpoints.save(2, model, blocking=False).wait()
    layers.save_checkpoint(tmp_path / "new" / "inner", model)
    with pytest.raises(ps.ArgumentError, match="extra cannot be stored"):
        checkpoints.save(3, model, extra=print)
    with pytest.raises(ps.ArgumentError, match="it is not a folder"):
        layers.save_checkpoint(checkpoints.path(1) / "manifest.json" / "inner", model)
    assert checkpoints.load_latest(model) == (1, "kept")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_the_variable_switches_the_commands_saves_off(tmp_path):
    flags = [*TINY, "--steps", "2", "--save", tmp_path / "run", "--save-every", "1"]
    command = [sys.executable, "-m", "parallel_state_cli", "train", *map(str, flags)]
    subprocess.run(command, env=os.environ | {"PARALLEL_STATE_NO_SAVES": "1"}, check=True)
    assert not os.listdir(tmp_path)
