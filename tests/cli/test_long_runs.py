"""`train` saves as it goes, evaluates, and loses nothing to a bad flag."""

import itertools
import os
import shutil

import numpy as np
import pytest

import layers
from layers._checkpoint.files import save
from parallel_state_cli._gpt.data import Text
from parallel_state_cli._main import main
from tests.cli.commands import TINY, read_log, status_of
from tests.cli.commands import run as run_command


def train(*flags, status=0, prepare=None):
    result = run_command("train", *TINY, *flags, status=status, prepare=prepare)
    return result.stderr + result.stdout


def column(log, key):
    return {row["step"]: row[key] for row in read_log(log) if key in row}


def test_the_same_command_goes_on_from_its_latest_whole_step_on_any_layout(tmp_path):
    checkpoints = layers.Checkpoints(tmp_path / "run")
    shared = ["--dropout", 0.1, "--eval-every", 4]
    saving = [*shared, "--save", checkpoints.folder, "--save-every", 2]
    train(*shared, "--steps", 9, "--log-file", tmp_path / "whole")
    train(*saving, "--steps", 7, "--tp", 2, "--keep", 3)
    assert checkpoints.steps() == [4, 6, 7]

    shutil.rmtree(next(checkpoints.path(7).glob("tensors-*")))
    shown = train(*saving, "--steps", 9, "--pp", 2, "--log-file", tmp_path / "rest")
    assert shown.count("Step 6 was loaded") == 1 and "after step 6" in shown
    assert checkpoints.steps() == [8, 9]
    for key, steps in (("loss", (7, 8, 9)), ("eval_loss", (8, 9))):
        expected = {step: column(tmp_path / "whole", key)[step] for step in steps}
        assert column(tmp_path / "rest", key) == pytest.approx(expected, rel=1e-5)


def test_load_is_for_the_first_start_unless_it_names_one_of_the_runs_steps(tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    saving = ["--save", run, "--save-every", 1, "--steps"]
    train("--steps", 1, "--save", base)
    assert "base, after step 1" in train("--load", base, *saving, 3)
    assert "run, after step 3" in train("--load", base, *saving, 4)
    shown = train("--load", run / "step-00000003", *saving, 4)
    assert "after step 3" in shown and "holds step 4" in shown
    assert "after step 4" in train("--load", run, "--steps", 5)


def test_a_requeued_job_does_not_go_back_to_the_step_of_load_again(tmp_path):
    def in_job(job, restarts, steps):
        variables = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}
        return train(*back, "--steps", steps, prepare=lambda: os.environ.update(variables))

    saving = ["--save", tmp_path, "--save-every", 1]
    train(*saving, "--steps", 6, "--keep", 6)
    back = ["--load", tmp_path / "step-00000002", *saving]
    assert "after step 2" in in_job("7", "1", steps=3)  # it was pre-empted before its first save
    assert "after step 2" in in_job("7", "0", steps=3)  # a second command in one allocation
    assert "after step 3" in in_job("7", "2", steps=4)
    assert layers.Checkpoints(tmp_path).steps() == [3, 4, 5, 6]
    assert "after step 4" in in_job("7", "3", steps=5)


def test_the_folders_of_load_and_save_may_lie_in_one_another(tmp_path):
    run = tmp_path / "run"
    train("--steps", 1, "--save", run / "base")
    again = ["--load", run / "base", "--save", run, "--save-every", 1, "--steps"]
    assert "base, after step 1" in train(*again, 2)
    assert "run, after step 2" in train(*again, 3)
    branch = ["--load", run, "--save", run / "branch", "--save-every", 1, "--steps", 4]
    assert "run, after step 3" in train(*branch)


def test_a_later_step_that_will_stay_the_latest_is_told_once(tmp_path):
    saving = ["--save", tmp_path, "--save-every", 1]
    train(*saving, "--steps", 4, "--keep", 4)
    back = ["--load", tmp_path / "step-00000001", *saving, "--tp", 2]
    for flags in (back, ["--save", tmp_path]):
        shown = train(*flags, "--steps", 3)
        assert shown.count("holds step 4") == 1 and "stays the latest" in shown


def test_a_run_does_not_start_afresh_beside_a_damaged_checkpoint(tmp_path):
    train("--steps", 1, "--save", tmp_path)
    file = tmp_path / "manifest.json"
    file.write_bytes(file.read_bytes()[:-9])
    assert "cut short" in train("--steps", 2, "--save", tmp_path, "--save-every", 1, status=2)


@pytest.mark.parametrize(
    ("failing", "status", "kept"),
    [({1}, 0, [4, 6]), ({3}, 0, [2, 4, 6]), ({2, 3}, 1, [2])],
    ids=["once", "last", "twice"],
)
def test_a_failed_save_in_the_background_is_made_up_for_at_once(tmp_path, failing, status, kept):
    def spoil_the_disk():
        write_files = save.write_files
        calls = itertools.count(1)

        def write(folder, rank, files):
            if next(calls) in failing and rank == 1:
                raise OSError("the disk is gone")
            return write_files(folder, rank, files)

        save.write_files = write

    flags = ["--tp", 2, "--steps", 6, "--save", tmp_path, "--save-every", 2, "--keep", 3]
    shown = train(*flags, status=status, prepare=spoil_the_disk)
    assert shown.count("the disk is gone") == len(failing)
    assert layers.Checkpoints(tmp_path).steps() == kept


@pytest.mark.parametrize("recipe", ["off", "delayed"])
def test_evaluating_and_saving_leave_the_curve_alone(tmp_path, recipe):
    shared = ["--steps", 4, "--dropout", 0.1, "--fp8", recipe, "--experts", 4, "--balance", "bias"]
    train(*shared, "--eval-every", 100, "--log-file", tmp_path / "rarely")
    saving = ["--save", tmp_path / "run", "--save-every", 1]
    shown = train(*shared, "--eval-every", 1, *saving, "--log-file", tmp_path / "often")
    assert shown.count("held-out loss") == 4
    assert read_log(tmp_path / "often")[-1] == read_log(tmp_path / "rarely")[-1]


def test_no_training_sample_reaches_into_the_held_out_text(tmp_path):
    (tmp_path / "text").write_bytes(b"a" * 190 + b"b" * 10)
    text = Text(str(tmp_path / "text"), 4, seed=0, hold_out=True)
    assert np.unique(text.samples(1, 0, 5000)).tolist() == [ord("a")]
    assert np.unique(text.held_out_samples(0, 100)).tolist() == [ord("b")]


def test_a_good_checkpoint_is_not_lost_to_a_diverged_run_or_replaced_in_silence(tmp_path):
    train("--steps", 3, "--save", tmp_path)
    good = (tmp_path / "manifest.json").read_bytes()
    shown = train("--steps", 4, "--load", tmp_path, "--save", tmp_path, "--lr", 1e30, status=1)
    assert "the model was not saved" in shown
    assert (tmp_path / "manifest.json").read_bytes() == good
    shown = train("--steps", 1, "--save", tmp_path)
    assert shown.index("holds step 3") < shown.index("step 1/1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data corpus --log-file ./corpus", "is the file of --data"),
        ("--save-every 5", "--save-every needs --save"),
        ("--save run --keep 5", "--keep needs --save-every"),
        ("--data corpus --eval-every 1", "--eval-every as many again"),
        ("--dp 100000", "hold at most"),
        ("--layers 1000000000", "--layers 1000000000 is too large. Use at most 10,000"),
        ("--batch 1000000007 --pp 2", "Use at most 16,777,216"),
        ("--hidden 100000000000", "Use at most 1,048,576"),
        ("--hidden 1048576", "needs at least"),
        ("--hidden 6 --heads 2", "--hidden 6 does not give each of --heads 2"),
        ("--timeout 1e10", "from 0.1 to 1000000000"),
        ("--lr 1e300", "from 0 to 1e+36"),
        ("--data /dev/zero", "more than 1 GiB"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_with_its_limit(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("parallel_state_cli._job.run_job", lambda *_: pytest.fail("ranks started"))
    (tmp_path / "corpus").write_text("x" * 100)
    assert status_of("train", *flags.split()) == 2 and message in capsys.readouterr().err
    assert (tmp_path / "corpus").read_text() == "x" * 100


def test_the_largest_timeout_and_rate_work():
    assert "step 2/2" in train("--steps", 2, "--tp", 2, "--timeout", 1e9, "--lr", 1e36)


def test_plan_prints_a_name_as_typed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", "--svg", "a:smile:[b].svg"]) == 0
    assert "Wrote a:smile:[b].svg." in capsys.readouterr().out
