"""`Checkpoints`: a folder with the last few steps."""

import os

import pytest
from torch import nn

import layers
import parallel_state as ps
from tests.checkpoints.models import Block, adam, layout, train_with_invariant_dropout
from tests.ranks import on_ranks


def damage(checkpoints, step):
    file = next(checkpoints.path(step).glob("tensors-*/model/*"))
    file.write_bytes(file.read_bytes()[:-1])


def with_steps(folder, steps, **options):
    checkpoints = layers.Checkpoints(folder, **options)
    for step in steps:
        checkpoints.save(step, nn.Linear(2, 2), extra=f"at {step}")
    return checkpoints


@on_ranks(2)
def test_all_ranks_fall_back_from_a_damaged_step_and_go_on_along_the_curve(rank, tmp_path):
    checkpoints = layers.Checkpoints(tmp_path / "run", keep=2)
    with layout(2, tp=2):
        model = Block(dropout=0.1)
        optimizer = adam(model)
        assert checkpoints.load_latest(model, optimizer) is None
        losses = []
        for step in range(1, 5):
            losses += train_with_invariant_dropout(model, optimizer, [step])
            checkpoints.save(step, model, optimizer, blocking=step % 2 == 1)
        checkpoints.wait()
        assert sorted(os.listdir(checkpoints.folder)) == ["step-00000003", "step-00000004"]
    if rank == 0:
        damage(checkpoints, 4)
    with layout(2):
        model = Block(dropout=0.1)
        optimizer = adam(model)
        with pytest.warns(match=r"Step 3 was loaded.*step-00000004.*is cut short"):
            assert checkpoints.load_latest(model, optimizer).step == 3
        assert train_with_invariant_dropout(model, optimizer, [4]) == pytest.approx(
            losses[3:], rel=1e-5
        )


def test_an_old_step_goes_only_once_a_newer_one_is_whole(tmp_path, monkeypatch):
    checkpoints = with_steps(tmp_path, [1], keep=1)

    def fail(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("layers._checkpoint.files.save.write_files", fail)
        with pytest.raises(ps.ParallelStateError, match="the disk is full"):
            checkpoints.save(2, nn.Linear(2, 2))
    with pytest.warns(match="step 2 never finished"):
        assert checkpoints.load_latest(nn.Linear(2, 2)) == (1, "at 1")
    checkpoints.save(3, nn.Linear(2, 2))
    assert os.listdir(tmp_path) == ["step-00000003"]


def test_a_step_that_was_found_damaged_does_not_count_as_kept(tmp_path):
    checkpoints = with_steps(tmp_path, [1, 2], keep=2)
    damage(checkpoints, 2)
    with pytest.warns(match="Step 1 was loaded"):
        checkpoints.load_latest(nn.Linear(2, 2))
    checkpoints.save(3, nn.Linear(2, 2))
    assert checkpoints.steps() == [1, 3]


def test_a_run_never_starts_afresh_over_damaged_or_unlike_checkpoints(tmp_path):
    checkpoints = with_steps(tmp_path, [1, 2])
    with pytest.raises(ps.ArgumentError, match=r"step-00000002 does not fit"):
        checkpoints.load_latest(nn.Linear(2, 3))
    damage(checkpoints, 1)
    damage(checkpoints, 2)
    with pytest.raises(ps.ArgumentError, match=r"No checkpoint in .* is whole"):
        checkpoints.load_latest(nn.Linear(2, 2))


def test_later_steps_and_other_files_are_never_deleted(tmp_path):
    checkpoints = with_steps(tmp_path, [1, 9])
    notes = [tmp_path / "notes.txt", checkpoints.path(1) / "notes.txt"]
    for file in notes:
        file.write_text("mine")
    with pytest.warns(match="also holds step 9"):
        with_steps(tmp_path, [2], keep=1)
    assert checkpoints.steps() == [2, 9]
    assert all(file.exists() for file in notes)


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ps.ArgumentError, match="keep"):
        layers.Checkpoints(tmp_path, keep=0)
    with pytest.raises(ps.ArgumentError, match="step"):
        layers.Checkpoints(tmp_path).save(-1, nn.Linear(2, 2))
    with_steps(tmp_path, [1])
    with pytest.raises(ps.ArgumentError, match=r"load_latest\(\)"):
        layers.load_checkpoint(tmp_path, nn.Linear(2, 2))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: b"",
        lambda text: bytes(len(text)),
        lambda text: text.replace(b"state", b"stete"),
    ],
    ids=["empty", "zeros", "format"],
)
def test_a_step_whose_manifest_is_past_recognition_is_saved_again_or_deleted(tmp_path, spoil):
    checkpoints = with_steps(tmp_path, [1, 2, 3], keep=3)
    for step in (2, 3):
        file = checkpoints.path(step) / "manifest.json"
        file.write_bytes(spoil(file.read_bytes()))
    with pytest.warns(match="Step 1 was loaded"):
        checkpoints.load_latest(nn.Linear(2, 2))
    checkpoints.save(3, nn.Linear(2, 2), extra="again")
    assert checkpoints.load_latest(nn.Linear(2, 2)) == (3, "again")
    assert sorted(os.listdir(tmp_path)) == ["step-00000001", "step-00000003"]


@on_ranks(2)
def test_a_folder_that_one_rank_cannot_read_is_an_error_on_all(rank, tmp_path):
    (tmp_path / "1").touch()
    ps.initialize_model_parallel(2, distributed_timeout_minutes=0.1)
    with pytest.raises(ps.ParallelStateError, match=r"could not be saved.*rank 1"):
        layers.Checkpoints(tmp_path / str(rank)).save(1, Block())
