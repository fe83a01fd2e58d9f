"""DTensor and FSDP2 on `device_mesh()`, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import layers
import parallel_state as ps
from tests.integrations import toy
from tests.ranks import on_ranks, run_ranks


def fit(model, rows):
    sgd = toy.optimizer(model)
    for step in range(toy.STEPS):
        x = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
        model(rows(x)).square().mean().backward()
        sgd.step()
        sgd.zero_grad()


@on_ranks(4, timeout=300)
def test_torchs_tensor_parallelism_under_fsdp2_trains_as_one_process(rank):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))
    fit(alone := copy.deepcopy(start), lambda x: x)
    # The second context puts an equal-looking mesh on new groups; the third has the axes the
    # other way round.
    for order in ("tp-dp", "tp-dp", "dp-tp"):
        context = ps.initialize_model_parallel(tensor_model_parallel_size=2, order=order)
        groups = dist.get_pg_count()
        mesh, model = context.device_mesh("dp", "tp"), copy.deepcopy(start)
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        fit(model, lambda x: x.chunk(2)[ps.get_data_parallel_rank()])
        assert_close(
            {name: p.full_tensor() for name, p in model.state_dict().items()}, alone.state_dict()
        )

        whole = torch.arange(24.0).view(4, 6)
        mine = whole.chunk(2, 0)[ps.get_data_parallel_rank()].chunk(2, 1)[
            ps.get_tensor_model_parallel_rank()
        ]
        assert_close(distribute_tensor(whole, mesh, [Shard(0), Shard(1)]).to_local(), mine)
        assert dist.get_pg_count() == groups
        ps.destroy_model_parallel()


def shard_our_gpt(rank, expected):
    for layout, dimensions in [
        ({"tensor_model_parallel_size": 2}, ["dp"]),
        ({"context_parallel_size": 2}, ["dp_cp"]),
        ({"context_parallel_size": 2}, ["dp", "cp"]),  # hybrid: copies over DP, shards over CP
    ]:
        mesh, gpt = ps.initialize_model_parallel(**layout).device_mesh(*dimensions), toy.model()
        for unit in (*gpt.layers.values(), gpt):
            fully_shard(unit, mesh=mesh)
        sgd = toy.optimizer(gpt)
        for step in range(toy.STEPS):
            tokens, target = toy.batch(step)
            gpt.loss(gpt(tokens), target).mean().backward()
            sgd.step()
            sgd.zero_grad()
        assert_close(layers.full_state_dict(gpt), expected)
        ps.destroy_model_parallel()


@pytest.mark.slow
def test_fsdp2_trains_our_layers_as_one_process():
    run_ranks(4, shard_our_gpt, toy.train_in_one_process(), timeout=300)
