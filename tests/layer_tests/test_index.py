"""The model index is kept between calls, and never outlives what it describes."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers._index import model_index
from parallel_state import _torch_private
from tests.ranks import on_ranks


def norm_of_ones(model):
    """The number of elements that clipping counts."""
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return round(layers.clip_grad_norm_(model, float("inf")).item() ** 2)


@on_ranks(2)
def test_clipping_reads_the_model_and_exchanges_names_only_once(rank):
    ps.initialize_model_parallel(pipeline_model_parallel_size=2)
    model = nn.Sequential(layers.Linear(3, 3, name="tied"), layers.Linear(3, 5))
    with (
        mock.patch.object(model_index, "read_entries", wraps=model_index.read_entries) as read,
        mock.patch.object(_torch_private, "all_gather", wraps=_torch_private.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        assert norm_of_ones(model) == 12 + 2 * 20
        assert (read.call_count, gather.call_count) == (1, 1)
        reduce.reset_mock()
        assert norm_of_ones(model) == 12 + 2 * 20
        assert (read.call_count, gather.call_count) == (1, 1)
        assert reduce.call_count == 1


@on_ranks(2)
def test_a_change_on_one_stage_reaches_the_others(rank):
    ps.initialize_model_parallel(pipeline_model_parallel_size=2)
    model = nn.Sequential(nn.Linear(3, 3, bias=False))
    if rank == 0:
        layers.declare(model[0], "weight", tie="words")
    assert norm_of_ones(model) == 18
    if rank == 1:
        layers.declare(model[0], "weight", tie="words")
    assert norm_of_ones(model) == 9
    if rank == 0:
        model[0] = nn.Linear(3, 3, bias=False)
    assert norm_of_ones(model) == 18


def mark_as_a_shard(model):
    model[0].weight.tensor_model_parallel = True
    model[0].weight.partition_dim = 0


def share_a_weight(model):
    model[1].weight = model[0].weight


def describe_by_a_box(model):
    rows = 3 * ps.get_tensor_model_parallel_rank()
    model[0].shard_specs = {"weight": ps.ShardSpec.box((6, 3), (rows, 0), (3, 3))}


def resize(model):
    model[0].weight = nn.Parameter(torch.ones(1, 3))


@on_ranks(2)
def test_every_kind_of_change_is_noticed(rank):
    ps.initialize_model_parallel(tensor_model_parallel_size=2)
    for change, expected in (
        (lambda model: model.append(nn.Linear(1, 1)), 20),
        (lambda model: model.pop(0), 9),
        (lambda model: model[0].register_parameter("bias", nn.Parameter(torch.ones(3))), 21),
        (lambda model: layers.declare(model[0], "weight", split_dim=0), 27),
        (mark_as_a_shard, 27),
        (describe_by_a_box, 27),
        (share_a_weight, 9),
        (resize, 12),
    ):
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
        assert norm_of_ones(model) == 18
        change(model)
        assert norm_of_ones(model) == expected, change
