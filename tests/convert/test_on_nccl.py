"""Converted models on CUDA and NCCL, beside the unconverted ones on the CPU."""

import copy

import pytest
import torch

import fp8
import layers
from tests.fp8_tests.common import assert_equal
from tests.ranks import on_ranks, take_a_gpu
from tests.training.common import start

from .common import (
    PLAN,
    PlainModel,
    assert_gradients,
    assert_plain_trains_alike,
    gradients_of,
    language_step,
    text,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def folders(tmp_path):
    """A folder with a tiny model of each family."""
    pytest.importorskip("transformers", minversion="5.27")
    from .folders import save_tiny

    for family in ("llama", "gemma2", "gpt_oss"):
        save_tiny(tmp_path / family, family)
    return tmp_path


@on_ranks(4, backend="nccl", timeout=600)
def test_a_folder_is_loaded_trained_and_exported(rank, folders):
    from .folders import stored, theirs

    device = take_a_gpu(rank, 4)
    for family, sizes in (
        ("llama", {"tp": 2, "pp": 2}),
        ("gemma2", {"tp": 2, "cp": 2}),
        ("gpt_oss", {"cp": 2, "ep": 2}),
    ):
        start(**sizes)
        reference = theirs(folders / family, attn_implementation="eager").train()
        expected = reference(text(), labels=text()).loss
        expected.backward()
        model = layers.from_pretrained(folders / family, sequence_parallel=True).train()
        assert {parameter.device for parameter in model.parameters()} == {device}
        model = layers.data_parallel(model)
        loss = language_step(model, text().to(device))
        torch.testing.assert_close(loss.to(expected), expected.detach())
        assert_gradients(model, gradients_of(reference))
        layers.save_pretrained(model, folders / "ours")
        assert_equal(stored(folders / "ours"), stored(folders / family))


@on_ranks(2, backend="nccl", timeout=600)
def test_bfloat16_and_fp8_are_close_and_generate_is_equal(rank, folders):
    from .folders import theirs

    device = take_a_gpu(rank, 2)
    for family, sizes in (("llama", {"tp": 2}), ("gpt_oss", {"tp": 2, "ep": 2, "etp": 1})):
        start(**sizes)
        reference = theirs(folders / family)
        model = layers.parallelize(copy.deepcopy(reference).to(device), sequence_parallel=True)
        greedy = {"max_new_tokens": 2, "do_sample": False}
        found = model.generate(text(4, samples=1).to(device), **greedy)
        assert torch.equal(found.cpu(), reference.generate(text(4, samples=1), **greedy))

        expected = reference(text(), labels=text()).loss.item()
        model = layers.data_parallel(model.train(), param_dtype=torch.bfloat16)
        losses = [language_step(model, text().to(device)).item()]
        with fp8.autocast(recipe=fp8.Float8CurrentScaling()):
            losses.append(language_step(model, text().to(device)).item())
        assert losses[0] != losses[1] and losses == pytest.approx([expected] * 2, rel=0.02)
        assert layers.clip_grad_norm_(model, 1.0).isfinite()


@on_ranks(4, backend="nccl")
def test_it_trains_alike_on_nccl(rank):
    device = take_a_gpu(rank, 4)
    start(tp=2, pp=2)
    assert_plain_trains_alike(PlainModel(), PLAN, device=device, sequence_parallel=True)
