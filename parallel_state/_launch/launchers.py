"""The variables in which each launcher describes a rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Launcher:
    """One launcher's variables. Of several for one value, the first that is set counts.

    Attributes:
        name: The value of `LaunchInfo.launcher`. It decides how the ranks find rank 0.
        reason: What `LaunchInfo` prints beside the name.
        rank: The variable with the global rank.
        world_size: The variables with the number of ranks. `WORLD_SIZE` stands last for a launcher
            that may tell it to the MPI library alone, so that the user can export it.
        local_rank: The variables with the rank among those of this host.
    """

    name: str
    reason: str
    rank: str
    world_size: tuple[str, ...]
    local_rank: tuple[str, ...] = ()


# DeepSpeed's launcher, Ray Train, Azure ML, Kubeflow and Vertex AI set these too.
TORCHRUN = Launcher(
    name="torchrun",
    reason="torchrun's variables are set",
    rank="RANK",
    world_size=("WORLD_SIZE",),
    local_rank=("LOCAL_RANK",),
)
SRUN = Launcher(
    name="slurm",
    reason="this is a task of an srun step",
    rank="SLURM_PROCID",
    world_size=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    local_rank=("SLURM_LOCALID",),
)
OPEN_MPI = Launcher(
    name="mpi",
    reason="Open MPI's variables are set",
    rank="OMPI_COMM_WORLD_RANK",
    world_size=("OMPI_COMM_WORLD_SIZE",),
    local_rank=("OMPI_COMM_WORLD_LOCAL_RANK",),
)
# The mpiexec of MPICH, Intel MPI and MVAPICH.
HYDRA = Launcher(
    name="mpi",
    reason="MPICH's variables are set",
    rank="PMI_RANK",
    world_size=("PMI_SIZE",),
    local_rank=("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
)
MPIRUN_RSH = Launcher(
    name="mpi",
    reason="MVAPICH2's variables are set",
    rank="MV2_COMM_WORLD_RANK",
    world_size=("MV2_COMM_WORLD_SIZE",),
    local_rank=("MV2_COMM_WORLD_LOCAL_RANK",),
)
FLUX = Launcher(
    name="mpi",
    reason="this is a task of a Flux job",
    rank="FLUX_TASK_RANK",
    world_size=("FLUX_JOB_SIZE",),
    local_rank=("FLUX_TASK_LOCAL_ID",),
)
JSRUN = Launcher(
    name="mpi",
    reason="jsrun's variables are set",
    rank="JSM_NAMESPACE_RANK",
    world_size=("JSM_NAMESPACE_SIZE",),
    local_rank=("JSM_NAMESPACE_LOCAL_RANK",),
)
PALS = Launcher(
    name="mpi",
    reason="Cray PALS's variables are set",
    rank="PALS_RANKID",
    world_size=("PMI_SIZE", "WORLD_SIZE"),
    local_rank=("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
)
ALPS = Launcher(
    name="mpi",
    reason="aprun's variables are set",
    rank="ALPS_APP_PE",
    world_size=("WORLD_SIZE",),
)
# Hydra with -pmi-port, and the mpirun_rsh of MVAPICH 3.
PMI_PORT = Launcher(
    name="mpi",
    reason="a PMI server's variables are set",
    rank="PMI_ID",
    world_size=("WORLD_SIZE",),
    local_rank=("MPI_LOCALRANKID", "MVP_COMM_WORLD_LOCAL_RANK"),
)
PMIX = Launcher(
    name="mpi",
    reason="a PMIx server's variables are set",
    rank="PMIX_RANK",
    world_size=("WORLD_SIZE",),
)

# Many also set the variables of one further down, which say less: Flux and PALS set PMI_RANK, and
# Open MPI sets PMIX_RANK.
MPI_LAUNCHERS = (OPEN_MPI, MPIRUN_RSH, FLUX, JSRUN, PALS, HYDRA, ALPS, PMI_PORT, PMIX)
LAUNCHERS = (TORCHRUN, *MPI_LAUNCHERS, SRUN)
