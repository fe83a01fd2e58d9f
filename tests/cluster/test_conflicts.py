"""Processes whose environment gives them two places in a job, or none."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import layers
import parallel_state as ps
from parallel_state._launch.conflicts import describe_conflict
from tests.cli.commands import run
from tests.cluster.jobs import pose_as_rank
from tests.cluster.test_detect import FLUX, SIXTH_OF_OPEN_MPI, SIXTH_TASK, variables
from tests.cluster.test_join import pose_as_task
from tests.ranks import on_ranks

INHERITED = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=8"


@pytest.mark.parametrize(
    "text", [SIXTH_TASK, SIXTH_OF_OPEN_MPI, FLUX, "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1"]
)
def test_a_rank_that_every_task_has_inherited_gives_way(text):
    info = ps.detect_launch(variables(f"{INHERITED} {text}"))
    assert (info.rank, info.world_size, info.local_rank) == (5, 8, 1)
    assert "since RANK=0 is inherited" in str(info)


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("RANK=3 LOCAL_RANK=0 WORLD_SIZE=8", 3),  # a wrapper renumbers the tasks
        ("RANK=0 LOCAL_RANK=1 WORLD_SIZE=8", 0),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=4", 0),  # each task starts a job of its own
        (f"{INHERITED} SLURM_STEP_NUM_NODES=8 MASTER_ADDR=localhost", 0),
        (f"{INHERITED} LOCAL_WORLD_SIZE=1", 0),
        (f"{INHERITED} TORCHELASTIC_RUN_ID=none", 0),
        (f"{INHERITED} PARALLEL_STATE_LAUNCHER=torchrun", 0),
    ],
)
def test_a_rank_that_was_set_inside_a_task_stands(text, rank):
    assert ps.detect_launch(variables(f"{SIXTH_TASK} {text}")).rank == rank


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f"{SIXTH_TASK} RANK=9 WORLD_SIZE=16", ["SLURM_PROCID=5", "RANK=9 WORLD_SIZE=16"]),
        (f"{SIXTH_TASK} RANK=5 WORLD_SIZE=8 LOCAL_RANK=0", ["LOCAL_RANK=0", "SLURM_LOCALID=1"]),
        (f"{SIXTH_TASK} OMPI_COMM_WORLD_RANK=0", ["OMPI_COMM_WORLD_RANK=0", "SLURM_PROCID=5"]),
        (f"{INHERITED} PALS_RANKID=5", ["RANK=0", "PALS_RANKID=5"]),
        (f"{SIXTH_TASK} PMI_RANK=5 PMI_SIZE=8", None),
        (f"{SIXTH_TASK} {INHERITED} TORCHELASTIC_RUN_ID=none", None),
        (f"SLURM_JOB_ID=7 SLURM_PROCID=0 {INHERITED}", None),
    ],
)
def test_both_sources_are_named(text, names):
    found = describe_conflict(variables(text))
    assert found is None if names is None else all(name in found for name in names)


@on_ranks(2, backend=None)
def test_tasks_that_have_inherited_another_rank_are_told_of_both(rank, port):
    pose_as_task(rank, 2, port)
    pose_as_rank(1, 2, port)  # so there is no rank 0
    with pytest.raises(ps.LaunchError, match=f"has RANK=1 .* but also SLURM_PROCID={rank}"):
        ps.init_distributed(join_timeout_minutes=1e-9)


@on_ranks(2, backend=None)
def test_tasks_that_have_inherited_rank_0_join(rank, port):
    pose_as_task(rank, 2, port)
    pose_as_rank(0, 2, port)
    assert ps.init_distributed().rank == dist.get_rank() == rank
    dist.barrier()


@pytest.mark.slow
def test_tasks_that_have_inherited_rank_0_join_under_a_real_srun(slurm, port):
    code = "import parallel_state as ps; i = ps.init_distributed(); print(i.rank, i.local_rank)"
    exports = f"RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
    environment = {**slurm, **variables(exports)}
    shown = run("-n2", sys.executable, "-c", code, command=["srun"], env=environment).stdout
    assert sorted(shown.splitlines()) == ["0 0", "1 1"]


def place(_):
    rank, size = ps.get_data_parallel_rank(), ps.get_data_parallel_world_size()
    return rank, size, layers.split_sequence(torch.arange(4)).tolist()


def place_in_own_job(_):
    os.environ["PARALLEL_STATE_LAUNCHER"] = "local"
    return place(None)


def in_a_worker():
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    (found,) = DataLoader([0], collate_fn=place, **options)
    return tuple(found)


@pytest.mark.slow
@on_ranks(2, timeout=400)  # which were started by hand, with no launcher's variables
def test_a_spawned_worker_has_its_ranks_place(rank):
    ps.initialize_model_parallel()
    assert in_a_worker() == (rank, 2, [0, 1, 2, 3])
    with ps.use(ps.create_context(ps.Layout(2, cp=2))):
        if rank == 0:
            assert in_a_worker() == (0, 1, [0, 3])
            return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.raises(ps.NotInitializedError, match="one of several ranks spawned"):
            pool.submit(place, None).result()
        assert pool.submit(place_in_own_job, None).result() == (0, 1, [0, 1, 2, 3])


def test_the_accessors_of_a_lone_process_compile():
    context = ps.ParallelContext.offline(ps.Layout(2, tp=2), 1)

    def scaled(x):
        with ps.use(context):
            return x * ps.get_tensor_model_parallel_world_size()

    for function, factor in ((scaled, 2), (lambda x: x * ps.get_data_parallel_world_size(), 1)):
        assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(())) == factor
