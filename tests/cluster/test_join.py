"""`init_distributed` on real processes and sockets, all of them on loopback."""

import os
import socket
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state._groups.build_groups import can_build_alone
from parallel_state._launch import rendezvous
from tests.cluster.jobs import MPICH, OPEN_MPI, pose_as_rank
from tests.core.test_groups import reached
from tests.ranks import on_ranks, run_ranks


def pose_as_task(rank, world_size, port, job="7", nodes=""):
    values = {
        "JOB_ID": job,
        "STEP_ID": 0,
        "PROCID": rank,
        "STEP_NUM_TASKS": world_size,
        "STEP_NODELIST": nodes,
    }
    os.environ.update({f"SLURM_{name}": str(value) for name, value in values.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def pretend_gpus(uuids):
    """GPUs that can be counted and selected, and Gloo in NCCL's place.

    Gives the selections and torch's arguments.
    """
    selected, arguments, real = [], {}, dist.init_process_group
    torch.cuda.is_available = dist.is_nccl_available = dist.distributed_c10d.is_nccl_available = (
        lambda: True
    )
    torch.cuda.device_count, torch.cuda.set_device = uuids.__len__, selected.append
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(
        uuid=uuids[torch.device(device).index]
    )

    def init_process_group(backend, timeout, world_size, rank, store, **more):
        arguments.update(more)
        real("gloo", timeout=timeout, world_size=world_size, rank=rank, store=store)

    dist.init_process_group = init_process_group
    return selected, arguments


@on_ranks(1, backend=None)
def test_no_launcher_means_a_world_of_one(rank):
    sys.modules["mpi4py"] = None
    before = dict(os.environ)
    info = ps.init_distributed()
    assert (info.launcher, info.world_size, info.backend, info.device) == (
        "local",
        1,
        "gloo",
        "cpu",
    )
    assert reached(ps.initialize_model_parallel().group("amax")) == [0]
    assert ps.init_distributed() is info and os.environ == before
    with pytest.raises(ps.StateError, match="already up on 'gloo'"):
        ps.init_distributed("nccl")


@on_ranks(2)
def test_a_world_that_torch_started_is_described(rank):
    info = ps.init_distributed()
    assert (info.rank, info.world_size, info.backend) == (rank, 2, "gloo")


@on_ranks(1, backend=None)
def test_bad_arguments_are_refused(rank):
    for arguments, message in [
        ({"backend": "glo"}, "Did you mean 'gloo'"),
        ({"bind_device": True}, "needs a GPU"),
        ({"join_timeout_minutes": 0}, "above 0"),
    ]:
        torch.cuda.is_available = lambda: False
        with pytest.raises(ps.ArgumentError, match=message):
            ps.init_distributed(**arguments)
    assert not dist.is_initialized()


@on_ranks(3, backend=None)
def test_a_second_world_needs_no_sleep(rank, port):
    pose_as_task(rank, 3, port)
    for late in (0, 2):
        time.sleep(0.3 * (rank == late))
        assert ps.init_distributed().rank == rank and can_build_alone()
        assert reached(ps.initialize_model_parallel(3).group("tp")) == [0, 1, 2]
        ps.destroy_model_parallel()
        dist.destroy_process_group()


def test_a_restart_works_although_the_nodes_count_differently(port):
    """Torchrun's store outlives the ranks, and only the node whose rank failed counts a restart."""
    store = dist.TCPStore("127.0.0.1", port, None, True)

    def attempt(rank, restarts):
        time.sleep(0.3 * (rank == 0))  # so that rank 1 finds only the last attempt's keys
        pose_as_rank(
            rank,
            2,
            port,
            TORCHELASTIC_USE_AGENT_STORE=True,
            TORCHELASTIC_RESTART_COUNT=restarts[rank],
        )
        ps.init_distributed()
        return reached(ps.initialize_model_parallel(2).group("tp"))

    for restarts in ((0, 0), (0, 1)):
        assert run_ranks(2, attempt, restarts, backend=None) == [[0, 1], [0, 1]]
    assert store.num_keys() > 0


@on_ranks(1, backend=None)
def test_a_taken_port_is_an_error_with_its_source(rank):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        pose_as_rank(0, 2, port)
        with pytest.raises(
            ps.LaunchError, match=rf"cannot listen on port {port} \(MASTER_PORT\). It is in use"
        ):
            ps.init_distributed()
        pose_as_rank(1, 2, port)  # torch's own client would wait here for ever
        with pytest.raises(ps.LaunchError, match="does not answer as torch's store does"):
            ps.init_distributed(join_timeout_minutes=0.01)


@on_ranks(1, backend=None)
def test_an_unreachable_master_is_a_warning_and_then_an_error(rank):
    rendezvous.WARN_AFTER_SECONDS = 0
    with socket.socket() as closed:  # ours, but not listening
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        pose_as_rank(1, 2, port)
        message = (
            rf"cannot reach 127.0.0.1:{port} \(address: MASTER_ADDR; port: MASTER_PORT\): "
            r"Connection refused"
        )
        with (
            pytest.warns(RuntimeWarning, match=message),
            pytest.raises(ps.LaunchError, match=message),
        ):
            ps.init_distributed(join_timeout_minutes=1 / 60)

        rendezvous.WARN_AFTER_SECONDS, rendezvous._UNREACHABLE_AFTER_SECONDS = 600, 0.1
        # That store is up before any rank, so no wait helps.
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        with pytest.raises(ps.LaunchError, match="Check that name, the route"):
            ps.init_distributed(join_timeout_minutes=60)


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_never_join_are_named_with_their_host(rank, port):
    dist.barrier()
    dist.destroy_process_group()
    pose_as_task(rank, 4, port, nodes=f"{socket.gethostname()},absent7")
    with pytest.raises(
        ps.AgreementError, match=r"ranks 2-3 of 4 had not arrived.*\nNo rank came from absent7"
    ):
        ps.init_distributed(join_timeout_minutes=3 / 60)


@on_ranks(1, backend=None)
def test_a_rank_zero_that_never_joins_is_named(rank, port):
    store = dist.TCPStore("127.0.0.1", port, None, True)
    pose_as_rank(1, 2, port, TORCHELASTIC_USE_AGENT_STORE=True)
    with pytest.raises(ps.LaunchError, match="rank 0 has not joined"):
        ps.init_distributed(join_timeout_minutes=2 / 60)
    store.set(rendezvous._JOB, "Slurm step 8.0")
    for name in ("RANK", "LOCAL_RANK"):
        del os.environ[name]
    pose_as_task(1, 2, port)
    with pytest.raises(
        ps.LaunchError, match="belongs to Slurm step 8.0, and this is Slurm step 7.0"
    ):
        ps.init_distributed()


@pytest.mark.parametrize("environment", [OPEN_MPI, MPICH])
@on_ranks(1, backend=None)
def test_mpi_with_neither_mpi4py_nor_an_address_is_an_error(rank, environment):
    os.environ.update(environment)
    sys.modules["mpi4py"] = None
    with pytest.raises(
        ps.LaunchError, match=r"rank \d of 1\d under MPI.*Install mpi4py.*or set MASTER_ADDR"
    ):
        ps.init_distributed()


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (2, 1), (4, 3)])
@on_ranks(4, backend=None)
def test_the_local_rank_is_not_the_device_index(rank, port, visible, index):
    pose_as_rank(rank, 4, port)
    # Disjoint sets.
    selected, arguments = pretend_gpus([f"{rank // visible}/{gpu}" for gpu in range(visible)])
    info = ps.init_distributed()
    assert (info.local_rank, info.backend, selected) == (rank, "nccl", [torch.device(info.device)])
    assert rank != 3 or info.device == f"cuda:{index}"
    would_guess = torch.__version__ >= "2.16"  # its NCCL back end ignores the current device
    assert arguments.get("device_id") == (selected[0] if would_guess else None)


@on_ranks(3, backend=None)
def test_two_ranks_on_one_gpu_are_named(rank, port):
    pose_as_rank(rank, 3, port)
    _, arguments = pretend_gpus(["aaa", "bbb"])
    with pytest.raises(
        ps.AgreementError, match=f"ranks 0, 2 share GPU-aaa on {socket.gethostname()}"
    ):
        ps.init_distributed()
    assert ps.init_distributed("gloo", bind_device=True).backend == "gloo"  # which may share one
    assert arguments == {"device_id": torch.device("cuda", rank % 2)}


@on_ranks(3, backend=None)
def test_a_host_that_has_lost_its_gpus_is_named(rank, port):
    pose_as_rank(rank, 3, port)
    if rank < 2:
        pretend_gpus(["aaa", "bbb"])
    else:
        torch.cuda.is_available = lambda: False
    with pytest.raises(
        ps.AgreementError,
        match=r"backend: nccl on ranks 0-1; gloo on rank 2(.|\n)*Look at: .*rank 2",
    ):
        ps.init_distributed()


@on_ranks(1, backend=None)
def test_a_wrong_interface_is_explained(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(ps.LaunchError, match="told to use GLOO_SOCKET_IFNAME=absent0"):
        ps.init_distributed("gloo")


@pytest.mark.gpu(count=2)
@on_ranks(2, backend=None)
def test_each_rank_gets_its_own_gpu(rank, port):
    pose_as_rank(rank, 2, port)
    assert ps.init_distributed().backend == "nccl" and torch.cuda.current_device() == rank
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    assert total.item() == 2
