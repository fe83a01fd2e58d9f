"""A parallel layer with no context runs as on one process, and the log says so."""

import logging

import pytest
import torch

import layers
import parallel_state as ps
from parallel_state._log import log_once

PARALLEL_LAYERS = {
    "Linear": lambda **options: layers.Linear(8, 8, parallel_mode="column", **options),
    "TransformerLayer": lambda **options: layers.TransformerLayer(
        8, 8, 2, set_parallel_mode=True, **options
    ),
    "VocabParallelEmbedding": lambda **options: layers.VocabParallelEmbedding(8, 8, **options),
    "MoE": lambda **options: layers.MoE(8, 8, 2, **options),
    "GroupedLinear": lambda **options: layers.GroupedLinear(2, 8, 8, **options),
    "Dropout": lambda **options: layers.Dropout(0.1, split_features=True, **options),
}


@pytest.fixture
def fallbacks(caplog):
    """Gives the lines about a missing context that have been logged since the test began."""
    log_once.cache_clear()
    caplog.set_level(logging.INFO, logger="parallel_state")
    return lambda: [line for line in caplog.messages if "built with no context" in line]


@pytest.mark.parametrize("kind", PARALLEL_LAYERS)
def test_building_parallel_layers_with_no_context_is_logged_once(fallbacks, kind):
    PARALLEL_LAYERS[kind]()
    PARALLEL_LAYERS[kind]()
    (line,) = fallbacks()
    assert "initialize_model_parallel()" in line


@pytest.mark.parametrize("kind", PARALLEL_LAYERS)
def test_a_context_of_one_rank_is_no_fallback(fallbacks, kind):
    PARALLEL_LAYERS[kind](context=ps.ParallelContext.offline(ps.Layout(1), rank=0))
    assert not fallbacks()


def test_layers_that_ask_for_no_parallelism_log_nothing(fallbacks):
    layers.TransformerLayer(8, 8, 2)
    layers.Dropout(0.1)
    assert not fallbacks()


def test_a_forward_pass_does_not_log_the_fallback(fallbacks, caplog):
    layer = PARALLEL_LAYERS["TransformerLayer"]()
    log_once.cache_clear()
    caplog.clear()
    layer(torch.ones(4, 2, 8))
    assert not fallbacks()
