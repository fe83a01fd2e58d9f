"""Reading launchers' variables. Nothing here resolves a name or opens a connection."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_state as ps
from parallel_state._launch.hostlist import expand_hostlist
from tests.cluster.conftest import find_program
from tests.cluster.jobs import MPICH, OPEN_MPI

BATCH_SHELL = {
    "SLURM_JOB_ID": "77",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "16",
    "SLURM_JOB_NODELIST": "n[01-04]",
}
STEP = {
    **BATCH_SHELL,
    "SLURM_STEP_ID": "2",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "n[03-04]",
}
TORCHRUN = {
    "RANK": "11",
    "WORLD_SIZE": "32",
    "LOCAL_RANK": "3",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "1234",
}
ALONE = ("local", 0, 1, 0, None)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a,b[001,003],c", "a b001 b003 c"),
        ("x[1,2]", "x1 x2"),
        ("p-q-r[08-10]", "p-q-r08 p-q-r09 p-q-r10"),
        ("a,b,c", "a b c"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
    ],
)
def test_host_lists_keep_their_padding(text, hosts):
    assert list(expand_hostlist(text)) == hosts.split()


@pytest.mark.parametrize(
    "text",
    ["", ",", "a[", "a]", "a[]", "a[1,]", "a[3-1]", "a[x]", "a[[1]]", "a[0-99999999]", "a;b"],
)
def test_malformed_host_lists_are_refused(text):
    with pytest.raises(ps.ArgumentError, match="is not a host list"):
        expand_hostlist(text)


@st.composite
def host_lists(draw):
    def run():
        low, width = draw(st.sampled_from([0, 1, 8, 9, 98, 999])), draw(st.integers(1, 4))
        return f"{low:0{width}}" + draw(
            st.sampled_from(["", f"-{low + 1}", f"-{low + 2:0{width}}"])
        )

    def entry():
        parts = range(draw(st.integers(0, 3)))
        words = st.sampled_from(["n", "gpu-", "r7x", "a.b", "c0"])
        brackets = [
            f"{draw(words)}[{','.join(run() for _ in range(draw(st.integers(1, 2))))}]"
            for _ in parts
        ]
        return "".join(brackets) or draw(st.sampled_from(["login", "n007", "ip-10-0-0-1"]))

    return ",".join(entry() for _ in range(draw(st.integers(1, 3))))


def test_the_host_list_parser_agrees_with_scontrol(tmp_path):
    scontrol = find_program("scontrol", "slurm-client")
    (tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    environment = {**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf")}

    @settings(max_examples=150)
    @given(host_lists())
    def check(text):
        theirs = subprocess.check_output(
            [scontrol, "show", "hostnames", text], env=environment, text=True
        )
        assert list(expand_hostlist(text)) == theirs.split()

    check()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        pytest.param({}, ALONE, id="nothing"),
        pytest.param(BATCH_SHELL, ALONE, id="batch shell"),
        pytest.param({**STEP, "SLURM_STEP_ID": "4294967290"}, ALONE, id="salloc's shell"),
        pytest.param({**STEP, "SLURM_STEP_ID": "-6"}, ALONE, id="salloc's shell, signed"),
        pytest.param(
            {**STEP, "SLURM_STEP_NUM_TASKS": "1", "SLURM_PTY_PORT": "9"},
            ALONE,
            id="srun --pty bash",
        ),
        pytest.param(STEP, ("slurm", 5, 8, 1, "n03"), id="step"),
        pytest.param(
            {**STEP, "SLURM_PTY_PORT": "9"}, ("slurm", 5, 8, 1, "n03"), id="step from a shell"
        ),
        pytest.param(
            {**STEP, "PMI_RANK": "5", "PMI_SIZE": "8"},
            ("slurm", 5, 8, 1, "n03"),
            id="srun --mpi=pmi2",
        ),
        pytest.param(
            {**STEP, "RANK": "0", "WORLD_SIZE": "16"}, ("slurm", 5, 8, 1, "n03"), id="stale exports"
        ),
        pytest.param(
            {**STEP, "MASTER_ADDR": "given"}, ("slurm", 5, 8, 1, "given"), id="step with an address"
        ),
        pytest.param(
            {**STEP, **TORCHRUN}, ("torchrun", 11, 32, 3, "head"), id="torchrun in a step"
        ),
        pytest.param(
            {**OPEN_MPI, **TORCHRUN}, ("torchrun", 11, 32, 3, "head"), id="torchrun under mpirun"
        ),
        pytest.param({**STEP, **OPEN_MPI}, ("mpi", 6, 12, 2, None), id="Open MPI in an allocation"),
        pytest.param({**STEP, **MPICH}, ("mpi", 7, 10, 3, None), id="MPICH in an allocation"),
        pytest.param({"RANK": "2", "WORLD_SIZE": "4"}, ("torchrun", 2, 4, 2, None), id="by hand"),
    ],
)
def test_the_innermost_launcher_wins_and_an_allocation_is_no_launch(environment, expected):
    info = ps.detect_launch(environment)
    assert (
        info.launcher,
        info.rank,
        info.world_size,
        info.local_rank,
        info.master_addr,
    ) == expected


def test_the_decision_can_be_printed():
    shown = " ".join(str(ps.detect_launch(STEP)).split())
    assert (
        "rank 5 SLURM_PROCID" in shown
        and "master_addr n03 the first host of SLURM_STEP_NODELIST" in shown
    )
    assert "derived from Slurm step 77.2" in shown
    assert "srun started no ranks" in str(ps.detect_launch(BATCH_SHELL))


def test_the_port_depends_on_job_and_step_but_not_on_the_rank():
    def port(**changes):
        return ps.detect_launch({**STEP, **changes}).master_port

    steps = {port(SLURM_STEP_ID=str(step)) for step in range(500)}
    assert len(steps) == 500 and all(1024 < number < 29500 for number in steps)
    assert port(SLURM_JOB_ID="78") != port() == port(SLURM_PROCID="0")
    assert port(MASTER_PORT="6000") == 6000


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({**TORCHRUN, "RANK": "32"}, "RANK='32' is not valid: .* from 0 to 31"),
        ({**TORCHRUN, "WORLD_SIZE": "$N"}, "WORLD_SIZE='.N' is not valid"),
        ({**TORCHRUN, "MASTER_PORT": "70000"}, "MASTER_PORT='70000' is not valid"),
        ({"PMI_RANK": "0"}, "PMI_SIZE is not"),
        ({**STEP, "SLURM_STEP_NODELIST": "n[1"}, "SLURM_STEP_NODELIST='n.1' is not a host list"),
    ],
)
def test_a_bad_variable_is_named(environment, message):
    with pytest.raises(ps.LaunchError, match=message):
        ps.detect_launch(environment)


@pytest.mark.parametrize("environment", [STEP, OPEN_MPI, MPICH, TORCHRUN])
def test_sizes_are_not_guessed_in_a_launched_job(environment, monkeypatch):
    for name, value in BATCH_SHELL.items():
        monkeypatch.setenv(name, value)
    assert ps.get_tensor_model_parallel_world_size() == 1
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ps.NotInitializedError):
        ps.get_tensor_model_parallel_world_size()


def test_detection_needs_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None; import parallel_state as ps; "
        "print(ps.detect_launch().rank)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **STEP}) == b"5\n"
    )
