"""A job that is told to stop saves first, and goes on along the same curve."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

import layers
from tests.cli.commands import TINY, read_log, run, torchrun
from tests.cluster.conftest import open_mpi_environment
from tests.cluster.jobs import (
    JOB_ENVIRONMENT,
    MPICH_ENVIRONMENT,
    PATIENCE,
    TEMPLATES,
    needs_mpich,
    our_messages,
    started,
    wait_until,
)

pytestmark = pytest.mark.slow

OWN_LOOP = Path(__file__).with_name("own_loop.py")
RUN = ["train", *TINY, "--tp", 2, "--dropout", 0.1, "--fp8", "delayed"]
# A launcher that kills its ranks a second after the signal must not pass.
WITH_A_SLOW_DISK = """
import sys, time
from layers._checkpoint.files import save
from parallel_state_cli._main import main
write_files = save.write_files
save.write_files = lambda *arguments: time.sleep(3) or write_files(*arguments)
sys.exit(main())
"""
# No save is due, so the signal alone brings one about.
LONG_RUN = [
    *("command.py", *RUN),
    *("--steps", 10**6, "--save", "run", "--save-every", 10**6, "--log-file", "log"),
]


@pytest.fixture(autouse=True)
def command_file(tmp_path):
    (tmp_path / "command.py").write_text(WITH_A_SLOW_DISK)


@pytest.fixture
def ask(tmp_path, slurm):
    """Runs one of Slurm's commands, and gives what it prints."""

    def ask(program, *arguments):
        return run(*arguments, command=[program], env=slurm, cwd=tmp_path).stdout.strip()

    return ask


def logged_steps(folder):
    return (folder / "log").read_text().count("\n") if (folder / "log").exists() else 0


def assert_curve_is_unbroken(folder):
    """Each step is in the log once, as in a run that nothing stopped."""
    found = read_log(folder / "log")
    run(*RUN, "--steps", len(found), "--log-file", folder / "whole")
    expected = read_log(folder / "whole")
    for key in ("step", "loss", "grad_norm"):
        assert [row[key] for row in found] == [row[key] for row in expected]


@pytest.mark.parametrize(
    "launcher",
    ["local", "torchrun", pytest.param("mpich", marks=needs_mpich), "open mpi"],
)
def test_sigterm_has_all_ranks_save_one_step_from_which_the_run_goes_on(tmp_path, launcher):
    command = ["bash", TEMPLATES / "mpirun.sh", sys.executable]
    environment = MPICH_ENVIRONMENT
    if launcher == "open mpi":
        environment = open_mpi_environment()
    elif launcher != "mpich":
        command = torchrun(2) if launcher == "torchrun" else [sys.executable]
    with started([*command, *LONG_RUN], env=environment, cwd=tmp_path) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        os.kill(job.pid, signal.SIGTERM)
        output = job.communicate(timeout=PATIENCE)[0]
    last = logged_steps(tmp_path)
    assert layers.Checkpoints(tmp_path / "run").steps() == [last], output
    assert not our_messages(output) and job.returncode != 0, output
    if launcher == "local":
        assert f"Stopped by SIGTERM. Saved step {last} in run." in output
        assert job.returncode == 143

    again = ["--save", tmp_path / "run", "--save-every", 2, "--log-file", tmp_path / "log"]
    run(*RUN, "--steps", last + 3, *again)
    assert_curve_is_unbroken(tmp_path)


def test_a_signal_that_also_ends_the_reader_of_the_output_does_not_cost_the_save(tmp_path):
    # As when a scheduler signals the whole of `train | tee`. The shell stays, to give the status.
    shell = ["bash", "-c", 'trap : TERM; "$@" 2>&1 | cat; exit ${PIPESTATUS[0]}', "bash"]
    with started([*shell, sys.executable, *LONG_RUN], cwd=tmp_path) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(timeout=PATIENCE)
    assert layers.Checkpoints(tmp_path / "run").steps() == [logged_steps(tmp_path)]
    assert job.returncode == 143


def test_a_job_that_slurm_preempts_is_requeued_and_goes_on_by_itself(tmp_path, ask):
    def output():
        return (tmp_path / f"parallel-state-{job}.log").read_text()

    template = TEMPLATES / "slurm.sbatch"
    job = ask("sbatch", "--parsable", "--ntasks-per-node=2", template, sys.executable, *LONG_RUN)
    wait_until(lambda: logged_steps(tmp_path) >= 2)
    ask("srun", "--partition=urgent", "--exclusive", "--ntasks=8", "true")
    first = logged_steps(tmp_path)
    assert layers.Checkpoints(tmp_path / "run").steps() == [first], output()
    assert "Restarts=1" in ask("scontrol", "show", "job", job)

    ask("scontrol", "update", f"job={job}", "StartTime=now")  # Slurm would wait two minutes
    wait_until(lambda: logged_steps(tmp_path) >= first + 2)
    ask("scancel", "--signal=TERM", job)  # as it does before the time limit
    wait_until(lambda: job not in ask("squeue", "-ho", "%A").split())
    saved = re.findall(r"Stopped by SIGTERM. Saved step (\d+)", output())
    assert saved == [str(first), str(logged_steps(tmp_path))], output()
    assert_curve_is_unbroken(tmp_path)


def assert_own_loop_goes_on_at_dp_2(folder, output):
    last = logged_steps(folder)
    assert layers.Checkpoints(folder / "run").steps() == [last], output
    (folder / "alone").mkdir()
    run(OWN_LOOP, 1, last + 3, command=torchrun(2), env=JOB_ENVIRONMENT, cwd=folder)
    run(OWN_LOOP, 1, last + 3, command=[sys.executable], cwd=folder / "alone")
    found, expected = (
        list(map(float, (one / "log").read_text().split())) for one in (folder, folder / "alone")
    )
    assert len(found) == last + 3 and found == pytest.approx(expected, rel=1e-9)


def test_a_users_script_that_slurm_preempts_goes_on_along_its_curve_on_another_layout(
    tmp_path, ask
):
    script = TEMPLATES / "slurm.sbatch", sys.executable, OWN_LOOP, 2, 10**6
    job = ask("sbatch", "--parsable", "--ntasks-per-node=2", *script)
    try:
        wait_until(lambda: logged_steps(tmp_path) >= 3)
        ask("srun", "--partition=urgent", "--exclusive", "--ntasks=8", "true")
    finally:
        ask("scancel", job)
    assert_own_loop_goes_on_at_dp_2(tmp_path, (tmp_path / f"parallel-state-{job}.log").read_text())


def test_a_users_script_goes_on_after_torchrun_signals_its_whole_process_group(tmp_path):
    with started([*torchrun(2), OWN_LOOP, 2, 10**6], cwd=tmp_path) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 3, job)
        job.terminate()
        output = job.communicate(timeout=PATIENCE)[0]
    assert_own_loop_goes_on_at_dp_2(tmp_path, output)
