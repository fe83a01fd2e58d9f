"""The Hugging Face example against transformers, on published weights and small random ones."""

import functools
import json
import math
from unittest import mock

import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import safe_open
from torch.testing import assert_close

import parallel_state as ps
from examples.huggingface import checkpoint, export, models, perplexity
from layers.mappings import gather_from_tensor_model_parallel_region
from tests.ranks import run_ranks

GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 64


@functools.cache
def published(name):
    """The folder, a window of text, and transformers' logits and perplexity on it."""
    try:
        folder = checkpoint.locate(name)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{name} cannot be downloaded from huggingface.co: {type(error).__name__}")
    from transformers import AutoModelForCausalLM  # slow to import, so not in the ranks

    (window,) = perplexity.windows(folder, perplexity.TEXT, LENGTH, 1)
    with torch.no_grad():
        result = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            window.T, labels=window.T
        )
    return folder, window, result.logits[0, :-1, None], result.loss.exp().item()


@torch.no_grad()
def whole_logits(model, tokens):
    return gather_from_tensor_model_parallel_region(model(tokens))[..., : model.vocab_size]


def logits_on_ranks(rank, tp, folder, tokens):
    ps.initialize_model_parallel(tp)
    logits = whole_logits(models.load(folder), tokens)
    return logits.numpy() if rank == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp"), [(GPT2, 2), (GPT2, 4), (SMOLLM, 3)])
def test_published_weights_give_transformers_logits(name, tp):
    folder, window, expected, _ = published(name)
    found = torch.from_numpy(
        run_ranks(tp, logits_on_ranks, tp, folder, window[:-1], timeout=400)[0]
    )
    print(f"{name} at TP {tp}: the largest difference is {(found - expected).abs().max():.1e}")
    assert_close(found, expected, rtol=0, atol=1e-3)


def perplexities_on_ranks(rank, tp, folder, window):
    ps.initialize_model_parallel(tp)
    calibration = perplexity.windows(folder, perplexity.CALIBRATION_TEXT, LENGTH, 1)
    model = models.load(folder)
    found = dict(perplexity.perplexities(model, [window], calibration))
    assert model.blocks[0].layernorm_mlp.fp8_meta["scaling_fwd"].amax_history.any(), (
        "it was not calibrated"
    )
    return found


@pytest.mark.parametrize(("name", "tp"), [(GPT2, 2), (SMOLLM, 3)])
@pytest.mark.slow
def test_every_fp8_recipe_keeps_the_perplexity_close(name, tp):
    folder, window, _, expected = published(name)
    found, *others = run_ranks(tp, perplexities_on_ranks, tp, folder, window, timeout=600)
    assert all(other == found for other in others)
    assert (exact := found.pop("fp32")) == pytest.approx(expected, rel=1e-4)
    assert list(found) == ["delayed", "current", "block", "mxfp8"]
    for recipe, value in found.items():
        # FP8 ran; the bound is wide as the text is short.
        assert 0 < abs(math.log(value / exact)) < 0.3, recipe


def save_random(folder, family, **settings):
    """Write a small model as several files, and return it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, vocab_size=37, **settings)
    ).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # transformers starts biases at 0 and norms at 1
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


LLAMA_3 = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,  # fewer than the ranks
    "head_dim": 16,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
SMALL = {
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 16, "n_inner": 40},
    "llama": LLAMA_3,
    "mistral": LLAMA_3 | {"sliding_window": 5, "rope_parameters": YARN},
}


@pytest.mark.parametrize("family", SMALL)
def test_a_local_checkpoint_in_several_files_gives_transformers_logits(tmp_path, family):
    theirs, tokens = save_random(tmp_path, family, **SMALL[family]), torch.randint(37, (16, 2))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = theirs(tokens.T).logits.transpose(0, 1)
    assert_close(whole_logits(models.load(tmp_path), tokens), expected)
    assert_close(torch.from_numpy(run_ranks(4, logits_on_ranks, 4, tmp_path, tokens)[0]), expected)


@pytest.mark.parametrize("family", SMALL)
def test_a_rank_reads_only_its_shard(tmp_path, family):
    whole, read = (
        sum(p.numel() for p in save_random(tmp_path, family, **SMALL[family]).parameters()),
        [],
    )

    def counting_open(*arguments):
        file = safe_open(*arguments)

        def get_slice(key):
            stored, counted = file.get_slice(key), mock.MagicMock()
            counted.get_shape = stored.get_shape
            counted.__getitem__.side_effect = lambda box: read.append(stored[box]) or read[-1]
            return counted

        return mock.Mock(spec_set=["keys", "get_slice"], keys=file.keys, get_slice=get_slice)

    with (
        mock.patch.object(checkpoint, "safe_open", counting_open),
        ps.use(ps.ParallelContext.offline(ps.Layout(4, tp=4), 1)),
    ):
        held = sum(p.numel() for p in models.load(tmp_path).parameters())
    assert sum(part.numel() for part in read) == held < 0.4 * whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "model_type='bert'.*'gpt2' or 'llama'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        ({"attention_bias": True}, "attention_bias=True"),
        (
            {"intermediate_size": 32},
            r"gate_proj.weight of shape \[32, 24\], but it has shape \[40, 24\]",
        ),
        ({"num_hidden_layers": 3}, "layers.2.*is missing"),
    ],
)
def test_a_configuration_that_would_load_wrongly_is_refused(tmp_path, change, message):
    save_random(tmp_path, "llama", **LLAMA_3)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ps.ArgumentError, match=message):
        models.load(tmp_path)


def test_an_empty_folder_and_a_split_sequence_are_refused(tmp_path):
    with pytest.raises(ps.ArgumentError, match="config.json and model"):
        models.load(tmp_path)
    with (
        ps.use(ps.ParallelContext.offline(ps.Layout(2, cp=2), 0)),
        pytest.raises(ps.LayoutError, match="cp=1"),
    ):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", LLAMA_3["rope_parameters"]),
        ("llama", {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}),
        ("mistral", YARN),
        ("mistral", YARN | {"truncate": False, "beta_fast": 4, "attention_factor": 1.5}),
        ("mistral", YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}),
    ],
)
def test_scaled_positions_and_windows_give_transformers_gradients(tmp_path, family, rope):
    theirs = save_random(tmp_path, family, **SMALL[family] | {"rope_parameters": rope})
    ours, tokens = models.load(tmp_path), torch.randint(37, (48, 2))
    found, expected = ours(tokens), theirs(tokens.T).logits.transpose(0, 1)
    assert_close(found, expected, rtol=0, atol=1e-4)
    grad = torch.randn_like(found)
    found.backward(grad), expected.backward(grad)
    for path, parameter in ours.named_parameters():
        keys = [key if "lm_head" in key else f"model.{key}" for key in ours.source_of(path).keys]
        gradient = torch.cat([theirs.get_parameter(key).grad for key in keys])
        assert (parameter.grad - gradient).norm() < 1e-4 * gradient.norm(), path


MIXTURES = {
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
}


def logits_of_a_mixture(rank, folder, tokens):
    ps.initialize_model_parallel(2, expert_model_parallel_size=2)
    with mock.patch.object(
        checkpoint.Checkpoint, "_tensor", autospec=True, side_effect=checkpoint.Checkpoint._tensor
    ) as reading:
        model = models.load(folder)
    keys = {call.args[1] for call in reading.call_args_list}
    experts = {int(key.split("experts.")[1][0]) for key in keys if "experts." in key}
    assert experts == ({0, 1} if rank < 2 else {2, 3})
    return whole_logits(model, tokens[:, rank // 2 :: 2])


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_each_rank_reads_only_its_experts_and_gives_transformers_logits(tmp_path, family):
    theirs = save_random(tmp_path, family, **LLAMA_3 | MIXTURES[family])
    tokens = torch.randint(37, (15, 2))
    found = torch.cat(run_ranks(4, logits_of_a_mixture, tmp_path, tokens)[::2], 1)
    assert_close(found, theirs(tokens.T).logits.transpose(0, 1), rtol=0, atol=1e-4)


def halve_and_export(rank, original, folder, ep):
    ps.initialize_model_parallel(2, expert_model_parallel_size=ep, expert_tensor_parallel_size=1)
    model = models.load(original)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter /= 2
    export.export(model, original, folder)
    with pytest.raises(ps.ArgumentError, match="not empty"):
        export.export(model, original, original)


@pytest.mark.parametrize("family", ["gpt2", "llama", *MIXTURES])
def test_transformers_loads_an_export_with_the_changed_weights(tmp_path, family):
    from transformers import AutoModelForCausalLM

    settings = SMALL.get(family) or LLAMA_3 | MIXTURES[family]
    theirs = save_random(tmp_path / "original", family, **settings)
    ep = 2 if family in MIXTURES else 1
    run_ranks(2, halve_and_export, tmp_path / "original", tmp_path / "new", ep)
    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "new", output_loading_info=True
    )
    assert not any(report.values())
    expected = {name: tensor / 2 for name, tensor in theirs.state_dict().items()}
    assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
