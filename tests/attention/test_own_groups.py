"""A layer in a program that makes its own groups, as Transformer Engine's users do."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp8
import layers
import parallel_state as ps
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks

HIDDEN = 32


@on_ranks(4)
def test_a_program_with_groups_of_its_own_and_no_context(rank):
    """In the style of Transformer Engine's guide to parallelism."""
    import layers as te

    tp_group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    cp_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "name": "layer", "device": "cpu"}
    whole = te.TransformerLayer(HIDDEN, 64, 4, **options)
    layer = te.TransformerLayer(
        HIDDEN, 64, 4, set_parallel_mode=True, tp_group=tp_group, sequence_parallel=True, **options
    )
    layer.set_tensor_parallel_group(tp_group)
    layer.set_context_parallel_group(cp_group, dist.get_process_group_ranks(cp_group), None, "p2p")
    layer = copy.deepcopy(layer)
    model = torch.nn.parallel.DistributedDataParallel(layer, process_group=cp_group)

    def mine(x):
        chunks = x.chunk(4)
        return torch.cat([chunks[rank // 2], chunks[3 - rank // 2]]).chunk(2)[rank % 2]

    x = draw(16, 2, HIDDEN).float()
    whole(x).square().sum().backward()
    y = te.checkpoint(model.module, mine(x), use_reentrant=False, tp_group=tp_group)
    torch.testing.assert_close(y, mine(whole(x)))
    model(mine(x), attention_mask=None).square().sum().backward()
    for name in ("layernorm_mlp.layer_norm_weight", "self_attention.proj.bias"):
        torch.testing.assert_close(
            2 * layer.get_parameter(name).grad, whole.get_parameter(name).grad
        )

    recipe = fp8.DelayedScaling(fp8_format=fp8.Format.HYBRID, amax_history_len=16)
    with te.autocast(enabled=True, recipe=recipe, amax_reduction_group=dist.group.WORLD):
        y = model(mine(x))
    y.sum().backward()
    assert 0 < (y - mine(whole(x))).abs().max() < 0.05
    for tool in (partial(layers.clip_grad_norm_, max_norm=1.0), layers.full_state_dict):
        with pytest.raises(ps.ParallelStateError):
            tool(layer)
    with pytest.raises(ps.LayoutError, match="Pass tp_group to its constructor"):
        whole.set_tensor_parallel_group(tp_group)


@on_ranks(2)
def test_the_cp_settings_reach_an_attention_inside_a_wrapper(rank):
    layer = layers.TransformerLayer(HIDDEN, 64, 4, device="cpu")
    core = layer.self_attention.core_attention
    layer.self_attention = checkpoint_wrapper(layer.self_attention)
    layer.set_context_parallel_group(dist.group.WORLD, cp_comm_type="a2a")
    assert core.cp_comm_type == "a2a"


@on_ranks(2)
def test_the_cp_group_reaches_an_attention_that_was_built_apart(rank):
    layer = layers.MultiheadAttention(HIDDEN, 4, name="attention", device="cpu")
    layer.core_attention = layers.DotProductAttention(4, HIDDEN // 4, device="cpu")

    def mine(x):
        chunks = x.chunk(4)
        return torch.cat([chunks[rank], chunks[3 - rank]])

    x = draw(16, 2, HIDDEN).float()
    expected = mine(layer(x))
    layer.set_context_parallel_group(dist.group.WORLD)
    torch.testing.assert_close(layer(mine(x)), expected)
