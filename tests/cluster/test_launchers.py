"""Real launchers on this host: the same losses under each, and one message for a bad end."""

import os
import re
import signal
import sys

import pytest
from torch.distributed.run import get_args_parser

from tests.cli.commands import read_log, run, torchrun
from tests.cluster import spinner
from tests.cluster.conftest import TRAIN, open_mpi_environment
from tests.cluster.jobs import (
    JOB_ENVIRONMENT,
    MPICH_ENVIRONMENT,
    PATIENCE,
    SPINNER,
    TEMPLATES,
    forked_ranks,
    free_port,
    has_ended,
    mpiexec,
    needs_mpich,
    our_messages,
    pose_as_rank,
    spinning_ranks,
    started,
    wait_until,
)
from tests.test_public_names import parsers_by_command

pytestmark = pytest.mark.slow


def test_every_flag_passes_through_torchrun():
    flags = {
        flag
        for parser in parsers_by_command().values()
        for action in parser._actions
        for flag in action.option_strings
    }
    assert {"--tp", "--log-file", "--rank", "--strict"} <= flags
    for flag in flags:
        for ours in (["train", flag, "1"], ["train", f"{flag}=1"]):
            assert (
                get_args_parser()
                .parse_args(["-m", "parallel_state_cli", *ours])
                .training_script_args
                == ours
            )
    with pytest.raises(SystemExit):  # what this guards against
        get_args_parser().parse_args(["-m", "parallel_state_cli", "train", "--log", "1"])


@needs_mpich
def test_the_mpirun_template_gives_the_same_losses(tmp_path, local_log):
    run(
        sys.executable,
        *TRAIN,
        tmp_path / "log",
        command=["bash", TEMPLATES / "mpirun.sh"],
        env=MPICH_ENVIRONMENT,
    )
    assert read_log(tmp_path / "log") == [{**row, "launcher": "mpi"} for row in local_log]


def test_the_sbatch_template_gives_the_same_losses(tmp_path, local_log, slurm):
    command = ["sbatch", "--ntasks-per-node=2", TEMPLATES / "slurm.sbatch", sys.executable]
    job = run(*TRAIN, "log", command=command, env=slurm, cwd=tmp_path).stdout.split()[-1]
    wait_until(lambda: job not in run("-ho", "%A", command=["squeue"], env=slurm).stdout.split())
    output = (tmp_path / f"parallel-state-{job}.log").read_text()
    assert (
        "JobState=COMPLETED" in run("show", "job", job, command=["scontrol"], env=slurm).stdout
    ), output
    assert read_log(tmp_path / "log") == [{**row, "launcher": "slurm"} for row in local_log]


def test_a_real_allocation_is_not_a_launch(slurm):
    show = (
        f"{sys.executable} -c 'import parallel_state as ps; i = ps.detect_launch(); "
        "print(i.launcher, i.master_port)'"
    )
    script = f"{show}; srun -n1 {show}; srun -n1 --mpi=pmi2 {show}"
    shown = run("-n2", "bash", "-c", script, command=["salloc"], env=slurm).stdout
    shell, first, second = (line.split() for line in shown.splitlines())
    assert (shell[0], first[0], second[0]) == ("local", "slurm", "slurm") and first[1] != second[1]


RESTARTS = """
import os, torch, torch.distributed as dist, parallel_state as ps
launch = ps.init_distributed()
context = ps.initialize_model_parallel(2)
total = torch.ones(1)
dist.all_reduce(total, group=context.group("tp"))
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if (attempt, launch.rank) == ("0", 1):
    os._exit(1)
context.barrier("the end")
print(f"attempt {attempt} sum {int(total)}\\n", end="")
"""


def test_it_survives_a_torchrun_restart(tmp_path):
    (tmp_path / "script.py").write_text(RESTARTS)
    shown = run(tmp_path / "script.py", command=torchrun(2, "--max-restarts=1")).stdout
    assert shown.splitlines() == ["attempt 1 sum 2"] * 2


COMMUNICATORS = """
import parallel_state as ps
from parallel_state.compat import apex
launch = ps.init_distributed()
assert (launch.launcher, launch.master_addr) == ("mpi", "127.0.0.1")
assert "broadcast through MPI" in str(launch)
context = apex.initialize_model_parallel(2, 2, init_mpi_proc_group=True)
for name in ("tp", "pp", "amax", "tp_pp"):
    communicator = context.mpi_communicator(name)
    assert communicator.allgather(launch.rank) == list(context.members(name)), name
    assert context.mpi_communicator(name) is communicator
if launch.rank < 2:  # the other stage need not take part
    assert context.mpi_communicator("tp_cp").allreduce(1) == 2
context.barrier("checked")
context.destroy()
assert not communicator
print(f"checked {launch.rank}\\n", end="", flush=True)
launch.rank == 3 and 1 / 0
__import__("time").sleep(600)  # MPI_Finalize on rank 3 would wait for this
"""


@needs_mpich
def test_mpi_communicators_match_our_groups_and_an_exception_ends_the_job(tmp_path):
    (tmp_path / "script.py").write_text(COMMUNICATORS)
    with started([*mpiexec(4), tmp_path / "script.py"]) as job:
        output = job.communicate(timeout=PATIENCE)[0]
    assert job.returncode != 0 and "checked 3" in output and "ZeroDivisionError" in output, output
    assert "AssertionError" not in output


NEVER_STARTS_MPI = """
import os, time, parallel_state as ps
if os.environ["PMI_RANK"] == "1":
    time.sleep(600)
else:
    ps.init_distributed(join_timeout_minutes=1 / 60)
"""


@needs_mpich
def test_a_rank_that_never_starts_mpi_ends_the_job():
    with started([*mpiexec(2), "-c", NEVER_STARTS_MPI]) as job:
        assert (
            "rank 0 gave up after 1 s, because some rank never started MPI"
            in job.communicate(timeout=PATIENCE)[0]
        )
    assert job.returncode != 0


@pytest.mark.parametrize(
    ("launcher", "victim"),
    [
        ("torchrun", 0),
        pytest.param("mpiexec", 1, marks=needs_mpich),
        pytest.param("mpiexec", "terminal", marks=needs_mpich),
        ("open mpi", 1),
        ("srun", 1),
    ],
)
def test_all_ranks_end_and_one_message_says_why(tmp_path, request, launcher, victim):
    environment, command = JOB_ENVIRONMENT, torchrun(2) if launcher == "torchrun" else mpiexec(2)
    if launcher == "srun":  # without --kill-on-bad-exit, so Slurm would let the other rank run on
        environment, command = request.getfixturevalue("slurm"), ["srun", "-n2", sys.executable]
    elif launcher == "open mpi":
        command = ["bash", TEMPLATES / "mpirun.sh", sys.executable]
        environment = open_mpi_environment()
    with started([*command, SPINNER, tmp_path], env=environment) as job:
        ranks = spinning_ranks(tmp_path, 2, job)
        if victim == "terminal":
            os.killpg(job.pid, signal.SIGINT)
        else:
            os.kill(ranks[victim], signal.SIGKILL)
        output = job.communicate(timeout=PATIENCE / 2)[0]
    wait_until(lambda: all(map(has_ended, ranks)))
    (message,) = our_messages(output)
    assert re.search(
        "interrupted" if victim == "terminal" else rf"rank {victim} on \S+ died", message
    ), output
    assert job.returncode != 0


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "script"])
def test_sigint_for_the_open_mpi_template_leaves_no_rank_running(tmp_path, send):
    command = ["bash", TEMPLATES / "mpirun.sh", sys.executable, SPINNER, tmp_path]
    with started(command, env=open_mpi_environment()) as job:
        ranks = spinning_ranks(tmp_path, 2, job)
        send(job.pid, signal.SIGINT)
        output = job.communicate(timeout=PATIENCE / 2)[0]
    wait_until(lambda: all(map(has_ended, ranks)))
    assert len(our_messages(output)) == 1 and job.returncode != 0, output


@needs_mpich
def test_ranks_that_refuse_their_flags_say_so_once_and_end_the_job():
    patient = [":", "-n", 1, "sleep", 600]  # like a rank that waits for them in MPI_Init
    refused = run(
        "-m", "parallel_state_cli", "plan", "--tp", 3, *patient, command=mpiexec(3), status=2
    )
    assert (
        len(our_messages(refused.stderr)) == 1
        and "4 ranks are not a multiple of TP 3" in refused.stderr
    )


def spin_as_rank(rank, port, folder):
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    pose_as_rank(rank, 4, port, GLOO_SOCKET_IFNAME="lo")
    spinner.spin(folder, 8)


@pytest.mark.parametrize(
    ("fault", "victim", "status", "message"),
    [
        (signal.SIGKILL, 2, 1, r"rank 2 on \S+ died without a word"),
        (signal.SIGKILL, 0, 1, r"rank 0 on \S+ died without a word"),
        (signal.SIGSTOP, 3, 1, r"rank 3 on \S+ gave no sign of life for 6 s"),
        (signal.SIGTERM, 1, 143, r"rank 1 on \S+ was sent SIGTERM"),
        (signal.SIGUSR1, 1, 143, r"rank 1 on \S+ was sent SIGUSR1"),
        (signal.SIGINT, 2, 130, "interrupted"),
        ("exception", 3, 1, r"rank 3 on \S+ failed, so the others were stopped: Traceback"),
    ],
)
def test_the_ranks_end_each_other_with_no_launcher_to_do_it(
    tmp_path, fault, victim, status, message
):
    with forked_ranks(4, spin_as_rank, free_port(), tmp_path) as ranks:
        spinning_ranks(tmp_path, 4)
        if fault == "exception":
            (tmp_path / f"raise{victim}").touch()
        else:
            os.kill(ranks[victim].pid, fault)
        others = [process for rank, process in enumerate(ranks) if rank != victim]
        wait_until(lambda: not any(process.is_alive() for process in others))
        assert [process.exitcode for process in others] == [status] * 3
    (found,) = our_messages((tmp_path / "errors").read_text())
    assert re.search(message, found)
