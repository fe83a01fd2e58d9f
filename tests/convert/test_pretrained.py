"""`from_pretrained` against transformers' own, and round trips through `save_pretrained`."""

import json
import logging
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import layers
import parallel_state as ps
from benchmarks.families import tiny_model
from layers._convert import stored_tensors
from tests.convert.folders import (
    assert_same_model,
    edit_config,
    halve,
    save_tiny,
    store,
    stored,
    theirs,
)
from tests.fp8_tests.common import assert_equal
from tests.ranks import run_ranks

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.3.mlp.up_proj.weight"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}

# Name: the family, and its settings.
DENSE = {
    "odd vocabulary, one KV head": ("llama", {"vocab_size": 61, "num_key_value_heads": 1}),
    "tied, scaled embedding": ("gemma3_text", {"tie_word_embeddings": True}),
    "renamed head": ("gpt_neox", {}),
    "fused projections": ("phi3", {}),
}
MIXTURES = {
    "stacked experts": ("mixtral", {"num_local_experts": 12}),
    "router's buffer": ("deepseek_v3", {}),
}
STORED_STACKS = {"stored stacks": ("gpt_oss", {})}
LAYOUTS = {
    "tp 2, pp 2": ({"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}, DENSE),
    "etp 2, ep 2": ({"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2}, MIXTURES),
    "ep 2, pp 2": (
        {"expert_model_parallel_size": 2, "pipeline_model_parallel_size": 2},
        MIXTURES | STORED_STACKS,
    ),
}


def round_trips(rank, sizes, folders):
    ps.initialize_model_parallel(**sizes)
    for folder in folders:
        model = layers.from_pretrained(folder / "source")
        assert not any(module.training for module in model.modules())
        expected = theirs(folder / "source")
        assert_same_model(model, expected)
        if ps.get_pipeline_model_parallel_world_size() == 1:
            tokens = torch.arange(8)[None]
            assert_close(model(tokens).logits, expected(tokens).logits, rtol=0, atol=1e-4)
        halve(model).save_pretrained(save_directory=folder / "ours", max_shard_size="100KB")


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_model_loads_and_exports_what_transformers_does(tmp_path, layout):
    sizes, cases = LAYOUTS[layout]
    folders = [tmp_path / name for name in cases]
    for folder, (family, settings) in zip(folders, cases.values(), strict=True):
        save_tiny(folder / "source", family, max_shard_size="70KB", **settings)
    run_ranks(4, round_trips, sizes, folders, fork=True)
    for folder in folders:
        expected = halve(theirs(folder / "source"))
        expected.save_pretrained(folder / "theirs")
        assert len(list((folder / "ours").glob("*.safetensors"))) > 1
        assert_equal(stored(folder / "ours"), stored(folder / "theirs"))
        assert_equal(theirs(folder / "ours").state_dict(), expected.state_dict())
        for name in ("config.json", "generation_config.json"):
            assert (folder / "ours" / name).read_text() == (folder / "theirs" / name).read_text()


@pytest.mark.parametrize("family", ["sarvam_moe", "olmo_hybrid", "hrm_text", "qwen3_5_text"])
def test_splitting_joining_and_prefixes_are_transformers(tmp_path, family):
    source = save_tiny(tmp_path / "source", family)
    model = layers.from_pretrained(source)
    assert_same_model(model, theirs(source))
    layers.save_pretrained(model, tmp_path / "ours")
    assert_equal(stored(tmp_path / "ours"), stored(source))


def test_a_rank_reads_only_its_own_slices_and_experts(tmp_path):
    save_tiny(tmp_path, "mixtral", vocab_size=64)  # so that no row is padding
    reader = stored_tensors.SafetensorsReader
    context = ps.ParallelContext.offline(ps.Layout(4, tp=2, ep=2, etp=1, pp=2), 3)
    with mock.patch.object(reader, "read_into", autospec=True, side_effect=reader.read_into) as spy:
        model = layers.from_pretrained(tmp_path, context=context)
    read = sum(call.args[3].numel for call in spy.call_args_list)
    whole = sum(tensor.numel() for tensor in stored(tmp_path).values())
    assert read == sum(parameter.numel() for parameter in model.parameters()) < 0.3 * whole


def test_only_the_files_in_the_index_count_and_the_prefix_may_be_left_out(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path, max_shard_size="70KB")
    decoy = tmp_path / "decoy"
    halve(tiny_model("llama", tie_word_embeddings=True)).model.save_pretrained(decoy)
    shutil.copy(decoy / "model.safetensors", tmp_path / "model-00099-of-00099.safetensors")
    assert_same_model(layers.from_pretrained(tmp_path), model)
    assert_same_model(layers.from_pretrained(tmp_path, subfolder="decoy"), theirs(decoy))
    shutil.copy(decoy / "model.safetensors", tmp_path)  # it comes before an index
    assert_same_model(layers.from_pretrained(tmp_path), theirs(tmp_path))


@pytest.mark.parametrize("dtype", [None, "float32", torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])  # both keep modules in float32
def test_each_tensor_gets_the_dtype_that_transformers_gives_it(tmp_path, family, dtype):
    tiny_model(family).bfloat16().save_pretrained(tmp_path / "source")
    edit_config(tmp_path / "source", dtype=None)  # so the files must tell
    model = layers.from_pretrained(tmp_path / "source", dtype=dtype)
    expected = theirs(tmp_path / "source", dtype=dtype)
    assert_same_model(model, expected)
    layers.save_pretrained(model, tmp_path / "ours")
    assert_equal(theirs(tmp_path / "ours").state_dict(), expected.state_dict())


def test_constants_that_a_model_does_not_store_are_computed(tmp_path):
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = transformers.MarianConfig(vocab_size=16, pad_token_id=0, **sizes)
    model = transformers.MarianForCausalLM(config)
    table = "model.decoder.embed_positions.weight"
    model.save_pretrained(tmp_path)
    without(table)(tmp_path)
    with mock.patch.object(type(model), "_keys_to_ignore_on_load_missing", [table]):
        assert_same_model(layers.from_pretrained(tmp_path), model)


def test_settings_and_the_class_can_be_chosen(tmp_path, caplog):
    save_tiny(tmp_path)
    options = {"num_hidden_layers": 2, "rms_norm_eps": 0.5, "attn_implementation": "eager"}
    with caplog.at_level(logging.WARNING, "parallel_state"):
        model = layers.from_pretrained(tmp_path, **options)
    assert "does not use these tensors: model.layers.2." in caplog.text
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    tokens = torch.arange(8)[None]
    assert_close(model(tokens).logits, expected(tokens).logits)
    assert len(model(tokens, output_attentions=True).attentions) == 2  # only eager gives them
    for model_class in (transformers.AutoModel, transformers.LlamaModel):
        body = layers.from_pretrained(tmp_path, model_class=model_class)
        assert_same_model(body, theirs(tmp_path).model)
    neutral = {"trust_remote_code": False, "use_safetensors": True, "subfolder": None}
    assert layers.from_pretrained(tmp_path, torch_dtype="float16", **neutral).dtype == torch.half


def test_a_new_head_starts_from_the_seed(tmp_path):
    def head(seed):
        ps.manual_seed(seed)
        torch.seed()  # as on ranks that have drawn different numbers
        classifier = transformers.AutoModelForSequenceClassification
        model = layers.from_pretrained(tmp_path, model_class=classifier, num_labels=8)
        assert_same_model(model.model, theirs(tmp_path).model)
        return model.score.weight

    spread = theirs(save_tiny(tmp_path)).config.initializer_range
    assert torch.equal(head(1), head(1)) and not torch.equal(head(1), head(2))
    assert head(1).std().item() == pytest.approx(spread, rel=0.2)


def test_a_scale_that_is_left_beside_an_unquantised_weight_is_ignored(tmp_path):
    tensors = stored(save_tiny(tmp_path))
    store(tmp_path, tensors | {f"{UP}_scale_inv": torch.tensor(3.0)})
    assert_equal(layers.from_pretrained(tmp_path).get_parameter(UP).data, tensors[UP])


def ties(rank, folder):
    ps.initialize_model_parallel(2, 2)
    for name in ("differs", "equal", "head only"):
        model = layers.from_pretrained(folder / name)
        assert_same_model(model, theirs(folder / name))
        layers.save_pretrained(model, folder / "ours" / name)


@pytest.mark.slow
def test_a_stored_head_that_differs_is_untied_and_a_tied_one_is_written_once(tmp_path):
    tensors = stored(save_tiny(tmp_path / "differs", tie_word_embeddings=True))
    changed = tensors[EMBEDDING].clone()
    changed[-1, -1] += 1  # in the last block, and in one rank's shard
    store(tmp_path / "differs", tensors | {HEAD: changed})
    for name in ("equal", "head only"):
        shutil.copytree(tmp_path / "differs", tmp_path / name)
    store(tmp_path / "equal", tensors | {HEAD: tensors[EMBEDDING].clone()})
    store(tmp_path / "head only", {HEAD if k == EMBEDDING else k: v for k, v in tensors.items()})
    with mock.patch("layers._convert.transformers_private.weights.BLOCK_ELEMENTS", 100):
        run_ranks(4, ties, tmp_path, fork=True)
    assert_equal(stored(tmp_path / "ours" / "differs"), tensors | {HEAD: changed})
    assert_equal(stored(tmp_path / "ours" / "equal"), tensors)
    assert_equal(stored(tmp_path / "ours" / "head only"), tensors)


def quantize(folder, block):
    """Store the projections in E4M3, and return the tensors that the folder then means."""
    tensors, meant = stored(folder), stored(folder)
    for key, weight in meant.items():
        if weight.dim() != 2 or ".layers." not in key or key.endswith(".gate.weight"):
            continue
        rows, columns = block or weight.shape
        scales = 0.001 + 0.01 * torch.rand(-(-len(weight) // rows), -(-weight.shape[1] // columns))
        each = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        tensors[key] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = scales if block else scales.squeeze()
        meant[key] = tensors[key].float() * each
    store(folder, tensors)
    edit_config(folder, quantization_config=FP8 | {"weight_block_size": block})
    return meant


def load_and_export(rank, folders):
    ps.initialize_model_parallel(2)
    stored_tensors.BLOCK_ELEMENTS = 700
    for folder in folders:
        layers.save_pretrained(layers.from_pretrained(folder), folder)


@pytest.mark.slow
def test_fp8_weights_are_dequantised(tmp_path):
    blocks = {"even": [8, 4], "cut short": [24, 20], "per tensor": None}
    cases = {tmp_path / f / name: b for f in ("llama", "mixtral") for name, b in blocks.items()}
    meant = {path: quantize(save_tiny(path, path.parent.name), b) for path, b in cases.items()}
    dequantizing = transformers.FineGrainedFP8Config(weight_block_size=(8, 4), dequantize=True)
    expected = theirs(tmp_path / "mixtral" / "even", quantization_config=dequantizing)
    expected = {name: tensor.clone() for name, tensor in expected.state_dict().items()}
    run_ranks(2, load_and_export, list(cases), fork=True)
    for folder in cases:
        assert_equal(stored(folder), meant[folder])
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert_equal(theirs(tmp_path / "mixtral" / "even").state_dict(), expected)


def without(key):
    return lambda folder: store(folder, {k: v for k, v in stored(folder).items() if k != key})


def with_scale(scale):
    def change(folder):
        quantize(folder, [8, 8])
        without(f"{UP}_scale_inv")(folder)
        store(folder, stored(folder) | scale)

    return change


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-5])


def as_pickle(folder):
    torch.save(stored(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


REFUSALS = [
    (without(UP), {}, f"{UP} is missing"),
    (None, {"intermediate_size": 12}, r"down_proj.weight is stored with shape \(.*, 12\)"),
    (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), {}, "'awq'"),
    (with_scale({}), {}, f"{UP}_scale_inv, is missing"),
    (with_scale({f"{UP}_scale_inv": torch.ones(7, 7)}), {}, r"has shape \(7, 7\)"),
    (cut_short, {}, "model.safetensors cannot be read"),
    (as_pickle, {}, "pytorch_model.bin"),
    (shutil.rmtree, {}, "is not a folder"),
    (lambda f: (f / "config.json").unlink(), {}, "no config.json"),
    (lambda f: (f / "adapter_config.json").write_text("{}"), {}, "holds a peft adapter"),
    (None, {"device_map": "auto"}, "no argument 'device_map'"),
    (None, {"dtype": torch.float8_e4m3fn}, "dtype=torch.float8_e4m3fn is not valid"),
    (None, {"device": "meta"}, "cannot hold the weights"),
]


@pytest.mark.parametrize(("change", "options", "message"), REFUSALS)
def test_a_folder_that_would_load_wrongly_is_refused(tmp_path, change, options, message):
    save_tiny(tmp_path)
    if change:
        change(tmp_path)
    with pytest.raises(ps.ArgumentError, match=message):
        layers.from_pretrained(tmp_path, **options)


def test_a_missing_expert_is_refused(tmp_path):
    without("model.layers.1.block_sparse_moe.experts.2.w3.weight")(save_tiny(tmp_path, "mixtral"))
    with pytest.raises(ps.ArgumentError, match="layers.1.mlp.experts.gate_up_proj cannot be made"):
        layers.from_pretrained(tmp_path)


def faults_of_one_rank(rank, folder):
    ps.initialize_model_parallel(1, 2)
    with pytest.raises(ps.AgreementError, match="dtype"):
        layers.from_pretrained(folder / "whole", dtype=[torch.float32, torch.bfloat16][rank])
    with pytest.raises(ps.ParallelStateError, match=f"{UP} is missing"):
        layers.from_pretrained(folder / ["whole", "damaged"][rank])  # as on two hosts


@pytest.mark.slow
def test_every_rank_hears_of_a_fault_that_touches_one(tmp_path):
    without(UP)(shutil.copytree(save_tiny(tmp_path / "whole"), tmp_path / "damaged"))
    run_ranks(2, faults_of_one_rank, tmp_path, fork=True)


def test_without_transformers_the_error_says_what_to_install(tmp_path):
    with (
        mock.patch.dict(sys.modules, transformers=None),
        pytest.raises(ImportError, match=r"pip install 'parallel-state\[transformers\]'"),
    ):
        layers.from_pretrained(tmp_path)


def test_an_old_transformers_is_refused_by_its_version(tmp_path, monkeypatch):
    model = theirs(save_tiny(tmp_path))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.17.0")
    for call, argument in ((layers.from_pretrained, tmp_path), (layers.parallelize, model)):
        with pytest.raises(ImportError, match="needs transformers 5.27, but 5.17.0 is installed"):
            call(argument)


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def with_peak(call, *arguments):
    """The result of the call, and the most that it added to the resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    return call(*arguments), resident_bytes("VmHWM") - before


def peaks(rank, sizes, folder):
    ps.initialize_model_parallel(**sizes)
    layers.save_pretrained(layers.from_pretrained(folder / "tiny"), folder / "tiny")  # imports
    model, loading = with_peak(layers.from_pretrained, folder / "large")
    _, exporting = with_peak(layers.save_pretrained, model, folder / "ours")
    return sum(parameter.nbytes for parameter in model.parameters()), loading, exporting


LARGE = {"hidden_size": 1024, "vocab_size": 4096, "num_hidden_layers": 8}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("family", "settings", "sizes"),
    [
        ("llama", {"intermediate_size": 4096}, {"tensor_model_parallel_size": 2}),
        (
            "mixtral",
            {"intermediate_size": 512, "num_local_experts": 8},
            {"expert_model_parallel_size": 2},
        ),
    ],
)
def test_a_rank_needs_at_most_its_shard_and_twice_the_largest_tensor(
    tmp_path, family, settings, sizes
):
    config = theirs(save_tiny(tmp_path / "tiny", family)).config.to_dict() | LARGE | settings
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.CONFIG_MAPPING[family](**config)
    )
    model.save_pretrained(tmp_path / "large")
    sizes_in_bytes = [parameter.nbytes for parameter in model.parameters()]
    whole, largest = sum(sizes_in_bytes), max(sizes_in_bytes)
    del model
    for rank, (shard, loading, exporting) in enumerate(run_ranks(2, peaks, sizes, tmp_path)):
        figures = [round(size / 2**20) for size in (whole, largest, shard, loading, exporting)]
        print(f"{family}, rank {rank}: whole, largest, shard, load, export = {figures} MiB")
        assert shard + 2 * largest < 0.8 * whole  # or holding all would pass
        assert 0.8 * shard < loading <= shard + 2 * largest
        assert exporting <= shard + 2 * largest
    shutil.rmtree(tmp_path)
