"""`parallel-state verify SCRIPT` passes right scripts, and never one that is wrong or unchecked."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.architecture.sources import ROOT
from tests.cli.commands import COMMAND, ENVIRONMENT, run, run_script, status_of
from tests.cluster.jobs import has_ended, started, wait_until
from tests.dry_run.command import HAS_NAMESPACES, needs_namespaces

PROGRAMS = Path(__file__).with_name("programs.py")
WRITES = [] if HAS_NAMESPACES else ["--allow-writes"]
TRAINS = """
import os, pathlib, sys, time, torch, torch.distributed as dist
import layers, parallel_state as ps
ps.init_distributed("gloo")
ps.initialize_model_parallel()
rank, ranks = dist.get_rank(), dist.get_world_size()
model = layers.Linear(4, 4, parallel_mode="column")
optimizer = torch.optim.AdamW(model.parameters())
def train(steps):
    for _ in range(steps):
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def verify(folder, *arguments, world=2, status=0, **options):
    words = "verify", "--world", world, *WRITES, *arguments
    return run(*words, cwd=folder, status=status, timeout=600, **options).stdout


def written(folder, ending):
    (folder / "train.py").write_text(TRAINS + ending)
    return "train.py"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train.py", "Pass --world N"),
        ("--world 2", "--world is for a script"),
        ("--keep-dp --tp 2", "--keep-dp is for a script"),
        ("--world 2 --tp 2 train.py", "--tp is for the reference GPT"),
        ("--world 2 --steps 0 train.py", "'0' is not a whole number"),
        ("--world 2 trian.py", "There is no script trian.py"),
        ("--world 1000000 train.py", "Use fewer"),
        ("--world 2 own/train.py", "`import layers` finds"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()
    for name in ("train.py", "own/train.py", "own/layers.py"):
        (tmp_path / name).touch()
    assert status_of("verify", *flags.split()) == 2 and message in capsys.readouterr().err


def test_a_script_gets_its_own_flags_and_shows_its_output(tmp_path):
    script = written(tmp_path, "print(rank, 'of', ranks, sys.argv[1:]); train(10**9)")
    shown = verify(tmp_path, "--steps", 2, script, "--steps", 7, "--tp")
    for place in ("0 of 1", "0 of 2", "1 of 2"):
        assert f"{place} ['--steps', '7', '--tp']" in shown
    assert "2 initial values, 4 gradients, 4 updates" in shown
    assert "The script was ended early." in shown


@pytest.mark.slow
def test_both_runs_have_a_ranks_share_of_the_threads(tmp_path):
    script = written(tmp_path, "print(f'{torch.get_num_threads()} threads.'); train(1)")
    env = {**ENVIRONMENT, "OMP_NUM_THREADS": "4", "MKL_DYNAMIC": "false"}  # or MKL caps it
    assert verify(tmp_path, script, command=COMMAND, env=env).count("2 threads.") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "compared"),
    [
        ("context_parallel", "19 initial values, 57 gradients"),
        ("tensor_parallel", "4 initial values, 12 gradients"),
        ("data_parallel", "2 initial values, 6 gradients"),
        ("stages", "16 initial values, 48 gradients"),
        ("virtual_stages", "16 initial values, 48 gradients"),
        ("resting_stage", "8 initial values, 12 gradients"),
        ("masters", "4 initial values, 12 gradients"),
        ("plain_torch", "9 initial values, 27 gradients"),
        ("sums_in_its_step", "4 initial values, 12 gradients"),
        ("torchs_dtensor", "4 initial values, 12 gradients"),
        ("after_a_fit", "22 initial values, 66 gradients"),
        ("fit_on_one_rank", "4 initial values, 12 gradients"),
        ("endless", "4 initial values, 12 gradients"),
        ("endless layout", "4 initial values, 12 gradients"),
        ("rare_steps", "4 initial values, 12 gradients"),
        ("masked_loss", "19 initial values, 57 gradients"),
        ("log_probabilities", "19 initial values, 57 gradients"),
    ],
)
def test_a_right_program_passes(program, compared, tmp_path):
    shown = verify(tmp_path, PROGRAMS, *program.split())
    assert "This layout matches one process." in shown and compared in shown, shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "difference", "said"),
    [
        ("context_parallel mean", "gradient of", "it is 2 times what it should be"),
        ("context_parallel unsplit", "gradient of", "relative error"),
        ("tensor_parallel dropout", "gradient of 2.", "relative error"),
        ("tensor_parallel muon", "update of 0.weight", "WholeTensorOptimizer"),
        ("tensor_parallel stale", "gradient of 2.bias", "rank 1 (it is right on rank 0)"),
        ("data_parallel count", "gradient of bias", "before clipping, it is 2 times"),
        ("stages init", "initial value of 2.1.weight", "Stage 1 seems to repeat"),
        ("resting_stage trainable", "gradient of 0.1.bias", "no rank's optimiser sees it"),
        ("masters halved", "gradient of 1.bias", "it is 0.5"),
        ("plain_torch unwrapped", "gradient of model 2's 1.bias", "ranks 0-1"),
        ("sums_in_its_step unsplit", "gradient of 1.bias", "it is 2 times"),
        ("plain_torch rate", "update of tensor 0 of SGD", "it is 2 times"),
        ("after_a_fit mean", "gradient of", "it is 2 times what it should be"),
        ("rare_steps count", "gradient of model 2's bias", "it is 2 times"),
        ("masked_loss means", "gradient of", "relative error"),
        ("log_probabilities raw", "gradient of", "relative error"),
    ],
)
def test_a_fault_is_named_although_every_check_is_allowed(program, difference, said, tmp_path):
    shown = verify(tmp_path, PROGRAMS, *program.split(), status=1)
    assert f"first difference:  the {difference}" in shown and said in shown, shown


@pytest.mark.slow
def test_a_fit_that_outlasts_the_wait_is_no_pass(tmp_path):
    shown = verify(tmp_path, PROGRAMS, "after_a_fit", "endless", status=1)
    assert "the layout was not tested" in shown and "ended early" in shown, shown


@pytest.mark.slow
def test_a_batch_for_each_replica_needs_keep_dp(tmp_path):
    shown = verify(tmp_path, PROGRAMS, "batch_per_replica", world=4, status=1)
    assert "pass --keep-dp" in shown
    shown = verify(tmp_path, "--keep-dp", PROGRAMS, "batch_per_replica", world=4)
    assert "on 2 replicas of one rank" in shown and "(tolerance 0.05)" in shown
    shown = verify(tmp_path, "--keep-dp", PROGRAMS, "context_parallel", "mean", world=4, status=1)
    assert "it is 2 times what it should be" in shown


@pytest.mark.slow
def test_the_tutorials_scripts_pass(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', page, re.S | re.M):
        (tmp_path / name).write_text(code)
    run_script("pipelined.py", world_size=4, cwd=tmp_path)  # for the one that resumes
    worlds = {"alone": 1, "split": 2, "in_fp8": 2, "pipelined": 4, "resumed": 1}
    for name, world in worlds.items():
        assert "35 initial values, 105 gradients" in verify(tmp_path, f"{name}.py", world=world)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "flags", "tolerance"),
    [(8, "--tp 2 --cp 2 --pp 2", 0.3), (4, "--tp 2 --ep 2 --fp32", 0.0001)],
)
def test_the_mixture_of_experts_passes(world, flags, tolerance, tmp_path):
    command = "-m", "examples.qwen3_moe", tmp_path / "saves", *flags.split()
    shown = verify(ROOT, *command, world=world)
    assert "24 initial values, 72 gradients" in shown and f"(tolerance {tolerance})" in shown


@pytest.mark.slow
def test_the_manuals_report_is_what_the_command_prints(tmp_path):
    page = (ROOT / "docs/debugging.md").read_text()
    (script,) = re.findall(r'^```py title="train.py"\n(.*?)^```', page, re.S | re.M)
    (expected,) = re.findall(
        r"^\$ parallel-state verify --world 2 .*?\n(.*?)^```", page, re.S | re.M
    )
    (tmp_path / "train.py").write_text(script)
    on_the_cpu = {**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ""}
    assert verify(tmp_path, "train.py", status=1, env=on_the_cpu) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "The script took no optimiser step, so"),
        ("train(3 * (rank == 0))", "took no optimiser step on rank 1"),
        ("train(4 - ranks)", "One process took 3 steps, and this layout took 2"),
        ("optimizer.step()", "No optimiser step saw a gradient"),
        (
            "other = torch.optim.SGD([torch.ones(1).requires_grad_()]); train(10**9)",
            "Raise --steps",
        ),
        (
            "w = torch.ones(1).requires_grad_(); w.sum().backward(); torch.optim.SGD([w]).step()",
            "layers of ours with trainable parameters, but",
        ),
        (
            "optimizer.param_groups[0]['params'].pop(); train(2); model.bias.data -= 1",
            "bias is trained, but by no torch.optim.Optimizer",
        ),
        (
            "other = torch.nn.Linear(4, 4)\nfor _ in range(9):\n"
            "    train(1); other(torch.ones(4)).sum().backward(); other.bias.data -= 1",
            "A Linear is trained, but by no torch.optim.Optimizer",
        ),
        ("train(3); 1 / (ranks - 1)", "failed in one process.\nRank 0 failed:\nTraceback"),
        ("train(3); sys.exit(rank)", "failed on 2 ranks.\nRank 1 exited with 1"),
        ("rank and os.kill(os.getpid(), 9)\ntrain(3)", "Rank 1 was killed by SIGKILL"),
        ("train(1)\nif rank: raise ps.AgreementError('Inputs differ.')", "Error: Inputs differ."),
        ("train(1); rank and dist.barrier()", "rank 1: at train.py:14\n  rank 0: at its end"),
        ("time.sleep(10**6)", "failed in one process.\nIt hangs"),
        ("rank and time.sleep(10**6); train(9)", "took no optimiser step on rank 1"),
    ],
)
def test_what_could_not_be_compared_is_no_pass(ending, message, tmp_path):
    shown = verify(tmp_path, "--timeout", 100, written(tmp_path, ending), status=1)
    assert message in shown and "layout matches" not in shown, shown


@pytest.mark.slow
def test_a_busy_script_that_never_steps_is_ended(tmp_path):
    shown = verify(tmp_path, "--timeout", 2, written(tmp_path, "while True: pass"), status=1)
    assert "There has been no optimiser step for" in shown


RESUMES = """
model.load_state_dict(torch.load("weights"))
assert not os.path.exists("new")
train(2)
dist.barrier()
if rank == 0:
    torch.save(model.state_dict(), "weights")
    pathlib.Path("new").touch()
"""


@pytest.mark.slow
@needs_namespaces
def test_neither_the_user_nor_the_second_run_sees_what_the_first_writes(tmp_path):
    torch.save(torch.nn.Linear(4, 4).state_dict(), tmp_path / "weights")
    script = written(tmp_path, RESUMES)
    before = files_in(tmp_path)
    assert verify(tmp_path, script).endswith("steps:         2\n")  # it was not ended early
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_without_a_sandbox_our_own_saves_still_touch_no_file(tmp_path):
    saves = "train(1); layers.Checkpoints('saves', keep=1).save(1, model, optimizer)"
    script = written(tmp_path, f"{saves}\npathlib.Path('own').touch()")
    verify(tmp_path, "--allow-writes", script, command=COMMAND)
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "own"}


@pytest.mark.slow
def test_a_host_without_namespaces_gets_a_refusal(tmp_path):
    command = COMMAND
    if HAS_NAMESPACES:
        forbid = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'  # in the new namespace
        command = ["unshare", "-Ur", "sh", "-c", forbid, "sh", *COMMAND]
    script = written(tmp_path, "pathlib.Path('ran').touch()")
    refused = run("verify", "--world", 2, script, command=command, cwd=tmp_path, status=2)
    assert "Pass --allow-writes" in refused.stderr and not (tmp_path / "ran").exists()


WAITS = f"""
import subprocess
if ranks > 1:
    child = subprocess.Popen([{sys.executable!r}, "-c", "import time; time.sleep(600)"])
    print("pids", os.getppid(), os.getpid(), child.pid)
    time.sleep(600)
train(1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_process_and_no_folder(number, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    command = *COMMAND, "verify", "--world", 2, *WRITES, written(tmp_path, WAITS)
    with started(command, cwd=tmp_path, env={**ENVIRONMENT, "TMPDIR": str(temporary)}) as process:
        lines = (line for line in process.stdout if line.startswith("pids"))
        pids = [pid for _ in range(2) for pid in next(lines).split()[1:]]
        os.killpg(process.pid, number)
        assert process.wait(60) == 130
        wait_until(lambda: all(map(has_ended, pids)))
        assert (
            process.stdout.read() == "parallel-state: interrupted; every rank has been stopped.\n"
        )
    assert not list(temporary.iterdir())
