"""Dropout's masks: the seeded ones of short sequences, and those under TE's cut."""

import pytest
import torch

import layers
import parallel_state as ps
from tests.attention.cases import cp_part
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import alone

# Recorded results of `seeded_sums`, so that a change to the masks of a seed is noticed.
ONE_PROCESS = [0.438826388, 0.46629762, 0.482898153]
TWO_RANKS = [[0.261589293, 0.273353997, 0.264741862], [0.175154151, 0.185745609, 0.220785975]]


def seeded_sums():
    """Of a layer's results with dropout from torch's generator, on this rank's tokens."""
    x = layers.split_sequence(draw(8, 2, 8))
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    sums = []
    for arguments in ({}, {"attention_mask": padding}, {"cu_seqlens": torch.tensor([0, 3, 8])}):
        ps.manual_seed(1)
        layer = layers.TransformerLayer(
            8, 8, 2, num_gqa_groups=1, attention_dropout=0.5, params_dtype=torch.float64, name="l"
        )
        sums.append((layer(x, **arguments) - x).abs().sum().item())
    return sums


@on_ranks(2)
def test_short_sequences_keep_their_seeded_dropout(rank):
    assert seeded_sums() == pytest.approx(ONE_PROCESS, rel=1e-8)
    ps.initialize_model_parallel(context_parallel_size=2)
    assert seeded_sums() == pytest.approx(TWO_RANKS[rank], rel=1e-8)


@on_ranks(2)
def test_dropout_follows_tes_cut(rank):
    def dropped():
        bounds = torch.tensor([0, 4, 16])
        x = layers.split_sequence(torch.ones(16, 8), cu_seqlens_q=bounds)
        with ps.rng.batch(step=0, first_sample=0):
            return layers.Dropout(0.5, name="dropout")(x, cu_seqlens_q=bounds)

    ps.initialize_model_parallel(context_parallel_size=2)
    ps.manual_seed(0)
    assert torch.equal(dropped(), cp_part(alone(dropped), [0, 4]))
