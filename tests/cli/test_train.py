import os
import re
import signal
import subprocess
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import layers
import parallel_state as ps
from parallel_state_cli import _flags
from parallel_state_cli._gpt.data import Text
from parallel_state_cli._main import build_parser, main
from parallel_state_cli._train import train
from parallel_state_cli._train.flag_checks import check_fit
from tests.cli.commands import (
    COMMAND,
    ENVIRONMENT,
    INTERPRETED,
    TINY,
    read_log,
    run,
    run_script,
    torchrun,
)
from tests.cluster.jobs import has_ended
from tests.ranks import on_ranks


@pytest.fixture
def fixed_text(tmp_path):
    """The flag for a text that, unlike the default one, is the same under every Python."""
    (tmp_path / "text").write_text(" ".join(map(str, range(5000))))
    return "--data", tmp_path / "text"


@pytest.mark.slow
def test_fp8_training_over_three_axes_learns(tmp_path):
    flags = ["--tp", 2, "--pp", 2, "--dp", 2, "--fp8", "delayed", "--steps", 30]
    shown = run("train", *flags, "--log-file", tmp_path / "log").stdout
    log = read_log(tmp_path / "log")
    assert [row["step"] for row in log] == list(range(1, 31))
    assert log[-1]["loss"] < 0.8 * log[0]["loss"]
    metered = [row for row in read_log(tmp_path / "log", with_meter=True) if "meter" in row]
    assert {row["step"]: row["meter"]["steps"] for row in metered} == {1: 1, 10: 9, 20: 10, 30: 10}
    last = metered[-1]["meter"]
    assert f"In the last 10 steps: {last['tokens_per_second']:,.0f} tokens/s" in shown
    assert last["pipeline_wait_seconds"] > 0 and last["slowest_rank"] in range(8)
    assert set(log[0]) == {
        "step",
        "loss",
        "grad_norm",
        "world_size",
        "launcher",
        "local_parameters",
    }
    assert (log[0]["world_size"], log[0]["launcher"]) == (8, "local")
    assert "TP 2 x DP 2 x PP 2" in shown and "tokens/s" in shown


def test_any_file_is_read_as_bytes(tmp_path):
    (tmp_path / "text").write_bytes("größer \r\n".encode("utf-16") * 50)
    run("train", *TINY, "--steps", 20, "--data", tmp_path / "text", "--log-file", tmp_path / "log")
    log = read_log(tmp_path / "log")
    assert log[-1]["loss"] < 0.8 * log[0]["loss"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "num_attention_heads=8 is not divisible by tp=3"),
        ("--pp 4 --vpp 4", "num_layers=8 cannot fill"),
        ("--vpp 2", "needs a pipeline"),
        ("--dp 3", "--batch 16 is not divisible by dp=3"),
        ("--dp 8 --pp 4", "2 microbatches cannot keep pp=4 busy"),
        ("--cp 3", "--seq-len 64 cannot be cut into the 6"),
        ("--hidden 24", "Make --hidden a multiple of 16"),
        ("--data /no/such/file", "cannot be read"),
        ("--data /dev/null", "has 0 bytes"),
        ("--log-file /no/such/folder/log", "cannot be written"),
    ],
)
def test_what_cannot_work_is_refused_before_any_rank_starts(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(
        "parallel_state_cli._job.run_job", lambda *_: pytest.fail("ranks were started")
    )
    assert main(["train", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "status", "message"),
    [
        ("rank", 1, "rank 2 was killed by SIGKILL"),
        ("frozen rank", 1, "rank 2 on .* gave no sign of life"),
        ("terminal", 130, "interrupted"),
        ("parent", -signal.SIGKILL, None),
    ],
)
def test_every_rank_ends_and_one_message_says_why(tmp_path, victim, status, message):
    log = tmp_path / "log"
    arguments = [
        *COMMAND,
        "train",
        *TINY,
        "--tp",
        "2",
        "--pp",
        "2",
        "--steps",
        "100000",
        "--log-file",
        str(log),
        "--timeout",
        "10" if victim == "frozen rank" else "120",
    ]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=ENVIRONMENT,
        start_new_session=True,
    ) as job:
        try:
            deadline = time.monotonic() + 120
            while not (log.exists() and log.stat().st_size):
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            ranks = [
                int(pid)
                for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            ]
            assert len(ranks) == 4
            if victim == "terminal":
                os.killpg(job.pid, signal.SIGINT)
            elif victim == "frozen rank":
                os.kill(ranks[2], signal.SIGSTOP)
            else:
                os.kill(ranks[2] if victim == "rank" else job.pid, signal.SIGKILL)
            # The pipe closes when the last rank ends.
            errors = job.communicate(timeout=60)[1].splitlines()
        finally:
            job.kill()
    time.sleep(0.2)
    assert job.returncode == status and all(map(has_ended, ranks))
    assert re.search(message, errors[0]) if message else not errors
    assert len(errors) <= 1 or (victim == "frozen rank" and "not entered" in errors[1]), errors


@pytest.mark.slow
def test_the_job_ends_when_nobody_reads_its_output():
    # As under `train 2>&1 | head`. Rank 0 then fails, and its report cannot be written either.
    arguments = [*COMMAND, "train", *TINY, "--tp", "2", "--steps", "100000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments, env=ENVIRONMENT, **pipes) as job:
        job.stdout.close()
        try:
            assert job.wait(120) == 1
        finally:
            job.kill()


@pytest.mark.slow
def test_it_joins_torchrun_and_gives_the_same_losses(tmp_path):
    flags = [*TINY, "--tp", 2, "--steps", 3, "--log-file"]
    run("train", *flags, tmp_path / "joined", command=torchrun(4, "-m", "parallel_state_cli"))
    run("train", *flags, tmp_path / "local", "--dp", 2)
    assert read_log(tmp_path / "joined") == [
        {**row, "launcher": "torchrun"} for row in read_log(tmp_path / "local")
    ]


@pytest.mark.slow
def test_muon_resumes_on_another_layout(tmp_path):
    flags = ["train", *TINY, "--optimizer", "muon", "--steps"]
    run(*flags, 12, "--log-file", tmp_path / "alone")
    run(*flags, 6, "--tp", 2, "--save", tmp_path)
    run(*flags, 12, "--pp", 2, "--load", tmp_path, "--log-file", tmp_path / "resumed")
    alone, resumed = ([row["loss"] for row in read_log(tmp_path / n)] for n in ("alone", "resumed"))
    assert resumed == pytest.approx(alone[6:], rel=1e-3) and alone[-1] < 0.97 * alone[0]
    refused = run("train", *TINY, "--load", tmp_path, status=2)
    assert "Pass --optimizer muon" in refused.stderr


def train_here(*arguments):
    """This rank's part of the command, in a world that is running."""
    flags = build_parser().parse_args(["train", *TINY, "--steps", "2", *map(str, arguments)])
    context = ps.create_context(_flags.layout_of(flags, 2))
    job = SimpleNamespace(context=context, device=torch.device("cpu"), launcher="local")
    train(flags, Text(flags.data, flags.seq_len, flags.seed), job)


@on_ranks(2)
def test_ranks_that_would_train_different_models_are_refused(rank, tmp_path):
    text = tmp_path / f"text{rank}"
    text.write_text("ab"[rank] * 100)
    for flag, value in [("--data", text), ("--seed", rank), ("--lr", 1 + rank)]:
        with pytest.raises(ps.AgreementError, match=flag):
            train_here("--pp", 2, flag, value)
    text.write_text("a" * 100)
    train_here("--pp", 2, "--data", text)


@on_ranks(2)
def test_a_finding_of_the_audit_ends_the_job(rank):
    warnings.resetwarnings()
    with (
        mock.patch.object(layers, "data_parallel", lambda module, **_: module),
        pytest.raises(ps.AgreementError, match="differs along dp"),
    ):
        train_here()


INITIALIZES_TWICE = """
import time, torch, torch.distributed as dist, parallel_state as ps
dist.init_process_group("gloo")
for late in (0, 1):
    time.sleep(dist.get_rank() == late)
    ps.initialize_model_parallel(2)
    total = torch.ones(1)
    dist.all_reduce(total, group=ps.get_tensor_model_parallel_group())
    print(f"sum {int(total)}\\n", end="")
    ps.destroy_model_parallel()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_second_initialization_under_torchrun_needs_no_sleep(tmp_path):
    (tmp_path / "script.py").write_text(INITIALIZES_TWICE)
    assert run_script(tmp_path / "script.py", world_size=2).splitlines() == ["sum 2"] * 4


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_triton_back_end_follows_torchs_curve(tmp_path, fixed_text):
    def losses(backend):
        flags = ["--tp", 2, "--fp8", "delayed", "--dropout", 0.1, "--steps", 7]
        flags += ["--layers", 1, "--micro-batch", 8]  # the interpreter pays for each launch
        flags += [*fixed_text, "--log-file", tmp_path / backend]
        shown = run("train", *TINY, *flags, "--backend", backend, env=INTERPRETED).stdout
        assert ["kernels", backend] in [line.split() for line in shown.splitlines()]
        return [row["loss"] for row in read_log(tmp_path / backend)]

    found = losses("triton")
    assert found == pytest.approx(losses("torch"), rel=2e-3) and found[-1] < 0.97 * found[0]
    refused = run("train", "--backend", "triton", command=COMMAND, status=2)
    assert "TRITON_INTERPRET=1" in refused.stderr


@pytest.mark.slow
def test_lossy_casts_on_any_stage_get_a_warning(fixed_text):
    flags = [*TINY, *fixed_text, "--pp", 2, "--fp8", "delayed", "--steps", 8]
    assert "warning" not in run("train", *flags, "--lr", 1e-4).stderr
    warnings = run("train", *flags, "--lr", 1).stderr
    assert re.search(
        r"at step 4, \d+\.\d% of the values in the \w+ of layers\.\S+ on rank \d were clipped",
        warnings,
    )


@pytest.mark.slow
def test_experts_saved_at_ep_4_go_on_at_ep_2(tmp_path):
    model = ["train", *TINY, "--experts", 4, "--balance", "bias", "--optimizer", "muon"]
    log, alone, saved = tmp_path / "log", tmp_path / "alone", tmp_path / "saved"
    first = run(*model, "--ep", 4, "--steps", 2, "--save", saved, "--log-file", log)
    assert "top 2 of 4 experts" in first.stdout and "expert load up to" in first.stdout
    run(*model, "--ep", 2, "--steps", 3, "--load", saved, "--log-file", log)
    run(*model, "--steps", 3, "--log-file", alone)
    for found, expected in zip(read_log(log), read_log(alone), strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert [sum(load) for load in found["expert_load"]] == [2 * 8 * 16] * 2
    assert "Pass --experts 4" in run("train", *TINY, "--load", saved, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--experts 6 --ep 4", "num_experts=6 is not divisible by ep=4"),
        ("--experts 2 --top-k 3", "only 2 experts"),
        ("--experts 4 --etp 3 --batch 12", "not divisible by etp=3"),
        ("--experts 4 --ep 4 --dp 2", "multiple of 4 ranks"),
        ("--ep 2", "Pass --experts too"),
    ],
)
def test_experts_that_do_not_fit_are_refused_before_any_rank_starts(arguments, message):
    flags = build_parser().parse_args(["train", *arguments.split()])
    with pytest.raises(ps.ArgumentError, match=message):
        check_fit(flags, _flags.layout_of(flags, None))
