"""Published models, loaded by their names on the Hub, against transformers."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import layers
import parallel_state as ps
from examples.huggingface import perplexity
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 64


@functools.cache
def published(name):
    """A window of text, and transformers' logits and perplexity on it."""
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded from huggingface.co: {type(error).__name__}")
    (window,) = perplexity.windows(name, perplexity.TEXT, LENGTH, 1)
    with torch.no_grad():
        result = model(window, labels=window)
    return window, result.logits, result.loss.exp().item()


def measure_and_export(rank, tp, name, window, folder):
    ps.initialize_model_parallel(tp)
    model = perplexity.load(name)
    with torch.no_grad():
        logits = model(window).logits
    calibration = perplexity.windows(name, perplexity.CALIBRATION_TEXT, LENGTH, 1)
    found = dict(perplexity.perplexities(model, [window], calibration))
    model.save_pretrained(folder)  # it now has FP8 state, which must stay out
    return logits.numpy() if rank == 0 else None, found


@pytest.mark.parametrize(("name", "tp"), [(GPT2, 2), (SMOLLM, 3)])
def test_a_published_model_gives_transformers_results_and_exports_them(tmp_path, name, tp):
    window, expected_logits, expected = published(name)
    (logits, found), *others = run_ranks(
        tp, measure_and_export, tp, name, window, tmp_path, timeout=600
    )
    difference = (torch.from_numpy(logits) - expected_logits).abs().max()
    print(f"{name} at TP {tp}: the largest difference is {difference:.1e}")
    assert difference < 1e-3

    assert all(other == found for _, other in others)
    assert (exact := found.pop("fp32")) == pytest.approx(expected, rel=1e-4)
    assert list(found) == ["delayed", "current", "block", "mxfp8"]
    for recipe, value in found.items():
        # FP8 ran; the bound is wide as the text is short.
        assert 0 < abs(math.log(value / exact)) < 0.3, recipe

    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(exported(window).logits, expected_logits)
    ours, theirs = AutoTokenizer.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(name)
    assert ours.encode(perplexity.TEXT) == theirs.encode(perplexity.TEXT)
    assert ours.chat_template == theirs.chat_template


def test_an_older_folder_loads_from_the_cache():
    window, expected, _ = published(GPT2)  # it stores masks, which the model no longer has
    model = layers.from_pretrained(GPT2, local_files_only=True)
    assert_close(model(window).logits, expected)
