"""Reading launchers' variables. Nothing here resolves a name or opens a connection."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_state as ps
from parallel_state._launch.detect import job_size, with_job_port
from parallel_state._launch.hostlist import expand_hostlist
from tests.cluster.conftest import find_program
from tests.cluster.jobs import MPICH, OPEN_MPI, mpiexec, needs_mpich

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
# What enroot's hook exports in the container of a step with one task.
HOOK = "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0"
ONE_TASK = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"
SIXTH_TASK = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1"
SIXTH_OF_OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1"
PALS = "PBS_JOBID=9.pbs PALS_RANKID=5 PALS_LOCAL_RANKID=1"
FLUX = "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1"


def variables(text):
    return dict(assignment.split("=") for assignment in text.split())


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


@pytest.mark.parametrize(
    ("text", "launcher", "local_rank"),
    [
        (f"{PALS} PMIX_RANK=5 WORLD_SIZE=8", "mpi", 1),
        (f"{PALS} PMI_RANK=5 PMI_SIZE=8 ALPS_APP_PE=5", "mpi", 1),
        ("ALPS_APP_PE=5 WORLD_SIZE=8", "mpi", 5),
        ("PMIX_RANK=5 WORLD_SIZE=8", "mpi", 5),
        ("PMI_ID=5 MPI_LOCALRANKID=1 WORLD_SIZE=8", "mpi", 1),
        (
            "PMI_ID=5 MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1",
            "mpi",
            1,
        ),
        ("JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_LOCAL_RANK=1", "mpi", 1),
        (f"{FLUX} PMI_RANK=5 PMI_SIZE=8 PALS_RANKID=5", "mpi", 1),
        # One launcher inside another
        (f"{HOOK} {SIXTH_OF_OPEN_MPI}", "mpi", 1),
        (f"{ONE_TASK} {HOOK} {SIXTH_OF_OPEN_MPI}", "mpi", 1),
        (f"{ONE_TASK} {HOOK} PMI_RANK=5 PMI_SIZE=8", "mpi", 5),
        (f"{ONE_TASK} PMIX_RANK=5 PMIX_NAMESPACE=prterun-a-1@1 WORLD_SIZE=8", "mpi", 5),
        ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", "mpi", 1),
        (f"{SIXTH_TASK} PMI_RANK=0 PMI_SIZE=1", "slurm", 1),
        (f"FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 {SIXTH_TASK}", "slurm", 1),
        # srun's plugins
        (f"{SIXTH_TASK} PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.77.0", "slurm", 1),
        (f"{SIXTH_TASK} PALS_RANKID=5 ALPS_APP_PE=5 PMI_RANK=5 PMI_SIZE=8", "slurm", 1),
        # A wrapper that starts the ranks of a node, or renumbers them
        ("PMI_RANK=1 PMI_SIZE=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "torchrun", 1),
        ("PMI_RANK=13 PMI_SIZE=16 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "torchrun", 1),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=1 RANK=5 WORLD_SIZE=8", "torchrun", 5),
        ("PALS_RANKID=1 RANK=5 WORLD_SIZE=8", "torchrun", 5),
        ("SKYPILOT_NUM_NODES=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "torchrun", 1),
        # The user's choice
        (f"{SIXTH_TASK} {HOOK} PARALLEL_STATE_LAUNCHER=slurm", "slurm", 1),
        (f"{FLUX} RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 PARALLEL_STATE_LAUNCHER=mpi", "mpi", 1),
    ],
)
def test_rank_5_of_8_is_found(text, launcher, local_rank):
    info = ps.detect_launch(variables(text))
    assert (info.launcher, info.rank, info.local_rank) == (launcher, 5, local_rank)
    assert info.world_size == job_size(variables(text)) == 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "launcher"),
    [
        (f"{ONE_TASK} {HOOK}", "torchrun"),
        (f"{SIXTH_OF_OPEN_MPI} {HOOK} TORCHELASTIC_RUN_ID=none", "torchrun"),
        (f"{SIXTH_TASK} {HOOK} TORCHELASTIC_RUN_ID=none", "torchrun"),
        (f"{SIXTH_TASK} {HOOK} CROSS_RANK=0", "torchrun"),
        (f"{FLUX} {HOOK} PARALLEL_STATE_LAUNCHER=torchrun", "torchrun"),
        ("PALS_RANKID=0 WORLD_SIZE=1", "mpi"),
        (f"{ONE_TASK} SLURM_PTY_PORT=9 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.77.0", "local"),
        (f"{ONE_TASK} SLURM_PTY_PORT=9 PALS_RANKID=0", "local"),
        ("SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=8 WORLD_SIZE=8", "local"),
        ("PBS_JOBID=9.pbs WORLD_SIZE=8", "local"),
        ("RANK=0 LOCAL_RANK=-1", "local"),
        ("JOB_COMPLETION_INDEX=3", "local"),
        ('SM_HOSTS=["algo-1"] CLUSTER_SPEC=[] PET_NNODES=auto', "local"),
        ("SKYPILOT_NUM_NODES=4 PARALLEL_STATE_LAUNCHER=local", "local"),
    ],
)
def test_a_world_of_one_is_left_alone(text, launcher):
    info = ps.detect_launch(variables(text))
    assert (info.launcher, info.rank, info.world_size) == (launcher, 0, 1)
    assert job_size(variables(text)) == (None if launcher == "local" else 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{PALS} PMIX_RANK=5", "PALS_RANKID=5 is set, but WORLD_SIZE is not.* Export it"),
        ("PMIX_RANK=0", "PMIX_RANK=0 is set, but WORLD_SIZE is not"),
        ("FLUX_TASK_RANK=5 WORLD_SIZE=8", "FLUX_JOB_SIZE is not.* whole environment"),
        (f"{HOOK} PMIX_RANK=5", "PMIX_RANK=5 does not fit WORLD_SIZE=1"),
        (f"{HOOK} {SIXTH_TASK}", "WORLD_SIZE=1 describe .* SLURM_STEP_NUM_TASKS=8"),
        ("RANK=5", "RANK=5 says .* without WORLD_SIZE"),
        ("WORLD_SIZE=8", "WORLD_SIZE=8 says .* without RANK"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 says .* without RANK and WORLD_SIZE"),
        (f"{ONE_TASK} RANK=2 WORLD_SIZE=4", "RANK=2 says .* without LOCAL_RANK"),
        (f"{ONE_TASK} SLURM_PTY_PORT=9 LOCAL_RANK=1 WORLD_SIZE=2", "LOCAL_RANK=1 says"),
        ("OMPI_COMM_WORLD_SIZE=8", "without OMPI_COMM_WORLD_RANK"),
        ("SLURM_PROCID=5 SLURM_NTASKS=8", "SLURM_PROCID=5 says .* without SLURM_STEP_ID"),
    ],
)
def test_a_rank_that_cannot_be_placed_is_refused_and_has_a_way_out(text, message, monkeypatch):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ps.LaunchError, match=f"{message}.*PARALLEL_STATE_LAUNCHER=local"):
        ps.detect_launch()
    with pytest.raises((ps.LaunchError, ps.NotInitializedError)):
        ps.get_data_parallel_rank()
    monkeypatch.setenv("PARALLEL_STATE_LAUNCHER", "local")
    assert ps.detect_launch() == ps.LaunchInfo("local") and ps.get_data_parallel_rank() == 0


@pytest.mark.parametrize(
    ("text", "platform"),
    [
        ("AWS_BATCH_JOB_NUM_NODES=3", "AWS Batch"),
        ("SKYPILOT_NUM_NODES=3", "SkyPilot"),
        ("PET_NNODES=1:3", "Kubeflow"),
        ('SM_HOSTS=["algo-1","algo-2","algo-3"]', "SageMaker"),
        ('CLUSTER_SPEC={"cluster":{"workerpool0":["a"],"workerpool1":["b","c"]}}', "Vertex AI"),
    ],
)
def test_one_process_on_each_of_several_nodes_is_local_with_a_warning(text, platform):
    with pytest.warns(RuntimeWarning, match=f"this {platform} job has 3 nodes.* torchrun"):
        assert ps.detect_launch(variables(text)) == ps.LaunchInfo("local")
    assert job_size(variables(text)) is None


@pytest.mark.parametrize("name", ["FLUX_JOB_ID", "PALS_APID"])
def test_two_mpi_jobs_get_two_ports(name):
    info = ps.detect_launch(variables(FLUX))
    first, second = (with_job_port(info, {name: job}).master_port for job in "ab")
    assert first != second


@needs_mpich
@pytest.mark.parametrize(("flags", "text"), [([], HOOK), (["-pmi-port"], "WORLD_SIZE=2")])
def test_a_real_mpiexec_is_read(flags, text):
    code = (
        "import parallel_state as ps; info = ps.detect_launch(); "
        "print(f'{info.launcher} {info.rank} of {info.world_size}\\n', end='')"
    )
    launcher, *arguments = map(str, mpiexec(2))
    shown = subprocess.check_output(
        [launcher, *flags, *arguments, "-c", code],
        env={**os.environ, **variables(text)},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    assert sorted(shown.splitlines()) == ["mpi 0 of 2", "mpi 1 of 2"]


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
        ({"PARALLEL_STATE_LAUNCHER": "lokal"}, "Did you mean 'local'"),
        ({"PARALLEL_STATE_LAUNCHER": "slurm"}, "needs a rank in SLURM_PROCID"),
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
