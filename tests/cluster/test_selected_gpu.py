"""NCCL runs on the GPU that a rank selects, also where torch 2.16 would guess another."""

import os

import pytest
import torch
import torch.distributed as dist

import parallel_state as ps
from parallel_state import _torch_private
from tests.ranks import on_ranks


def assert_reduces_on(device, *groups):
    for group in groups:
        total = torch.ones(1, device=device)
        dist.all_reduce(total, group=group)
        assert total.item() == dist.get_world_size(group)


def start_alone(backend):
    """As rank 0 on the second GPU, with no LOCAL_RANK."""
    os.environ.pop("LOCAL_RANK", None)
    torch.cuda.set_device(1)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return torch.device("cuda", 1)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
@on_ranks(2, backend=None)
def test_the_world_and_all_later_groups_follow_the_launchers_local_rank(rank, backend, port):
    os.environ.pop("LOCAL_RANK", None)
    os.environ.update(
        OMPI_COMM_WORLD_RANK=str(rank),
        OMPI_COMM_WORLD_SIZE="2",
        OMPI_COMM_WORLD_LOCAL_RANK=str(1 - rank),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    device = torch.device(ps.init_distributed(backend).device)
    context = ps.initialize_model_parallel(pipeline_model_parallel_comm_backend="nccl")
    assert device == torch.device("cuda", 1 - rank)
    assert_reduces_on(device, None, context.group("tp"), context.group("pp"), dist.new_group())


@pytest.mark.gpu(count=2)
@on_ranks(1, backend=None)
def test_an_nccl_group_in_a_gloo_world_is_on_the_selected_gpu(rank):
    device = start_alone("gloo")
    context = ps.initialize_model_parallel(pipeline_model_parallel_comm_backend="nccl")
    assert_reduces_on(device, context.group("pp"))


@pytest.mark.gpu(count=2)
@on_ranks(1, backend=None)
def test_a_world_that_the_program_started_is_on_the_selected_gpu_or_is_refused(rank):
    device = start_alone("nccl")
    if _torch_private.guesses_device("nccl"):
        with pytest.raises(ps.StateError, match=r"selected cuda:1, but .* runs on cuda:0"):
            ps.initialize_model_parallel()
    else:
        assert_reduces_on(device, None, ps.initialize_model_parallel().group("tp"))
