"""What the templates ask of their launchers."""

import os

import pytest

from parallel_state_cli._doctor import facts
from tests.cli.commands import run
from tests.cluster.jobs import TEMPLATES

STAND_INS = {
    "mpirun": 'echo Open MPI "$@"',
    "srun": 'echo "$@"',
    "sinfo": "echo 2",  # threads of a core
}


def launcher_output(tmp_path, template, variables, stand_ins=STAND_INS):
    """What a stand-in for a template's launcher prints: by default its arguments."""
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **variables}
    return run(TEMPLATES / template, "true", command=["bash"], env=environment).stdout


def test_the_mpirun_template_forwards_what_the_doctor_compares(tmp_path):
    names = {f"{start}X" if start.endswith("_") else start for start in facts._VARIABLES}
    variables = dict.fromkeys([*names, *facts._PER_RANK], "")
    arguments = launcher_output(tmp_path, "mpirun.sh", variables).split()
    assert variables.keys() & arguments == names


@pytest.mark.parametrize(
    ("variables", "cpus"),
    [
        ({"SLURM_JOB_CPUS_PER_NODE": "128(x3),96", "SLURM_NTASKS_PER_NODE": "8"}, 12),
        ({"SLURM_JOB_CPUS_PER_NODE": "64(x3)", "SLURM_TASKS_PER_NODE": "16(x2),8"}, 4),
        ({"SLURM_JOB_CPUS_PER_NODE": "16", "SLURM_TASKS_PER_NODE": "3"}, 4),  # whole cores
        ({"SLURM_JOB_CPUS_PER_NODE": "2", "SLURM_TASKS_PER_NODE": "8"}, 1),
        ({"SLURM_JOB_CPUS_PER_NODE": "64", "SLURM_CPUS_PER_TASK": "3"}, 3),
    ],
)
def test_the_sbatch_template_shares_out_the_nodes_cpus(tmp_path, variables, cpus):
    arguments = launcher_output(
        tmp_path, "slurm.sbatch", {"SLURM_JOB_NODELIST": "a", **variables}
    ).split()
    assert f"--cpus-per-task={cpus}" in arguments


@pytest.mark.parametrize("template", ["mpirun.sh", "slurm.sbatch", "torchrun.sh"])
@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({}, f"/tmp/triton-cache-{os.getuid()}"),
        ({"TRITON_CACHE_DIR": "/my  disk/*"}, "/my  disk/*"),
        ({"TRITON_HOME": "/disk"}, ""),
    ],
)
def test_tritons_cache_is_on_each_host_unless_the_user_chose(tmp_path, template, variables, cache):
    stand_ins = dict.fromkeys(["mpirun", "srun", "torchrun"], 'echo "$TRITON_CACHE_DIR"')
    job = {"SLURM_CPUS_PER_TASK": "1", "HEAD": "a", "NODES": "2", **variables}
    assert launcher_output(tmp_path, template, job, stand_ins) == f"{cache}\n"
