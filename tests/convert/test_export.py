"""`save_pretrained`: wrappers, the other files of a folder, failures, and peft's adapters."""

import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

import layers
import parallel_state as ps
from benchmarks.families import tiny_model
from layers._checkpoint import full_state
from layers._convert import export, export_files
from tests.convert.folders import halve, save_tiny, stored, theirs
from tests.fp8_tests.common import assert_equal
from tests.marks import slow
from tests.ranks import on_ranks, run_ranks
from tests.training.common import start

RECORD = ".copied_files.json"
TOKENIZER = {
    "tokenization_own.py": "",
    "tokenizer.json": "{}",
    "tokenizer_config.json": "{ }",
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
}


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def through_wrappers(rank, folder):
    ps.initialize_model_parallel(2)
    full_state._BLOCK_BYTES = 1000  # so that blocks and shards overlap in every way
    for fsdp in (False, True):
        model = layers.data_parallel(layers.from_pretrained(folder / "source"), fsdp=fsdp)
        layers.save_pretrained(model, folder / f"fsdp={fsdp}")


@pytest.mark.slow
def test_ddp_and_fsdp_export_the_model_inside(tmp_path):
    source = save_tiny(tmp_path / "source", vocab_size=61, tie_word_embeddings=True)
    run_ranks(4, through_wrappers, tmp_path, fork=True)
    for folder in (tmp_path / "fsdp=False", tmp_path / "fsdp=True"):
        assert_equal(stored(folder), stored(source))
        assert (folder / "config.json").read_text() == (source / "config.json").read_text()


@pytest.mark.parametrize("load", [layers.from_pretrained, theirs])
def test_a_chat_model_keeps_its_tokenizer_template_and_generation_config(tmp_path, load):
    model = tiny_model("llama")
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "additional_chat_templates").mkdir()
    for name, text in TOKENIZER.items():
        (tmp_path / "source" / name).write_text(text)
    model = load(tmp_path / "source")
    layers.save_pretrained(model, tmp_path / "ours")
    assert contents(tmp_path / "ours").keys() == {*contents(tmp_path / "source"), RECORD}
    assert {name: (tmp_path / "ours" / name).read_text() for name in TOKENIZER} == TOKENIZER
    assert theirs(tmp_path / "ours").generation_config.temperature == 0.25

    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "tokenizer.json").write_text("with more tokens")
    layers.save_pretrained(model, tmp_path / "own")
    assert (tmp_path / "own" / "tokenizer.json").read_text() == "with more tokens"
    assert not (tmp_path / "own" / "tokenizer_config.json").exists()


def test_an_earlier_exports_tokenizer_is_replaced_but_not_the_users_template(tmp_path):
    out = tmp_path / "out"
    first = {"vocab.json": "a", "chat_template.jinja": "a"}
    second = {"tokenizer.json": "b", "chat_template.jinja": "b"}
    for number, files in enumerate((first, second, first)):
        source = save_tiny(tmp_path / str(number))
        for name, text in files.items():
            (source / name).write_text(text)
        if number == 2:
            (out / "chat_template.jinja").write_text("mine")
            files = files | {"chat_template.jinja": "mine"}
        layers.from_pretrained(source).save_pretrained(out)  # nothing else holds the model
        kept = {
            name: text.decode() for name, text in contents(out).items() if name in first | second
        }
        assert kept == files


def test_an_export_deletes_no_tensor_that_the_model_did_not_load(tmp_path):
    before = contents(save_tiny(tmp_path))
    with pytest.raises(ps.ArgumentError, match="would delete .*model.layers.3."):
        layers.from_pretrained(tmp_path, num_hidden_layers=3).save_pretrained(tmp_path)
    assert contents(tmp_path) == before

    model = layers.from_pretrained(tmp_path)
    (tmp_path / "shard-00001-model-00001-of-00001.safetensors").touch()
    for call in (layers.from_pretrained, model.save_pretrained):
        with pytest.raises(ps.ArgumentError, match="holds a distributed checkpoint"):
            call(tmp_path)


@pytest.mark.slow
@on_ranks(2, fork=True)
def test_the_models_own_method_writes_whole_tensors(rank, tmp_path):
    start(tp=2)
    reference = tiny_model("gemma3")
    layers.parallelize(tiny_model("gemma3")).model.language_model.save_pretrained(tmp_path / "text")
    expected = reference.model.language_model.state_dict()
    assert_equal(AutoModel.from_pretrained(tmp_path / "text").state_dict(), expected)

    start()
    model = layers.parallelize(tiny_model("llama"))
    if rank == 0:  # as transformers' users write it
        model.save_pretrained(tmp_path / "alone")
    torch.distributed.barrier()
    assert_equal(stored(tmp_path / "alone"), dict(tiny_model("llama").state_dict()))


def test_a_model_that_was_never_loaded_is_stored_in_either_format(tmp_path):
    model = tiny_model("mixtral")
    for original in (True, False):
        layers.save_pretrained(model, tmp_path / "ours", save_original_format=original)
        model.save_pretrained(tmp_path / "theirs", save_original_format=original)
        assert_equal(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))


def export_until_killed(model, folder, size, changes):
    """Export in a child that dies before its change number `changes`. Returns whether it did."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def dying(change):
            return lambda *args, **kw: (
                os._exit(9) if next(calls) == changes else change(*args, **kw)
            )

        try:
            Path.replace, Path.unlink = dying(Path.replace), dying(Path.unlink)
            layers.save_pretrained(model, folder, max_shard_size=size)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("old", [slow("one file"), slow("shards")])
@pytest.mark.parametrize("new", ["one file", "shards"])
def test_an_export_that_is_killed_at_any_point_leaves_the_old_model_or_the_new(tmp_path, old, new):
    original, folder = tmp_path / "original", tmp_path / "folder"
    model = tiny_model("llama", num_hidden_layers=2)
    total = sum(parameter.nbytes for parameter in model.parameters())
    sizes = {"one file": total, "shards": total // 2}
    layers.save_pretrained(model, original, max_shard_size=sizes[old])
    before = stored(original)
    after = {name: tensor / 2 for name, tensor in before.items()}
    outcomes = []
    for changes in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        model = halve(layers.from_pretrained(shutil.copytree(original, folder)))
        was_killed = export_until_killed(model, folder, sizes[new], changes)
        found = dict(theirs(folder).state_dict())
        outcomes.append(torch.equal(found["lm_head.weight"], after["lm_head.weight"]))
        assert_equal(found, after if outcomes[-1] else before)
        if was_killed:
            layers.save_pretrained(model, folder, max_shard_size=sizes[new])
        weights = [path.stat().st_size for path in folder.rglob("*.safetensors")]
        assert total < sum(weights) < 1.1 * total, "stale or partial files are left"
        if not was_killed:
            break
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {False, True}


def failures(rank, folder):
    ps.initialize_model_parallel(2)
    model = halve(layers.from_pretrained(folder))
    before = contents(folder)
    full_disk = [mock.DEFAULT] * 5 + [OSError(errno.ENOSPC, "No space left on device")]
    with (
        mock.patch.object(export_files, "sync_to_disk", side_effect=full_disk),
        pytest.raises(OSError, match="could not be saved.*No space left"),
    ):
        model.save_pretrained(folder)
    with pytest.raises(ps.ArgumentError, match="it is not a folder"):
        model.save_pretrained(folder / "config.json")
    with pytest.raises(ps.AgreementError, match="folder"):
        model.save_pretrained(folder / str(rank))
    assert contents(folder) == before
    for flag in ("NO_SAVES", "IS_SIMULATED"):
        with mock.patch.object(export, flag, True):
            model.save_pretrained(folder / "new")
    assert not (folder / "new").exists()
    torch.distributed.barrier()
    model.save_pretrained(folder)


@pytest.mark.slow
def test_a_failure_is_raised_on_all_ranks_and_changes_nothing(tmp_path):
    before = stored(save_tiny(tmp_path))
    run_ranks(2, failures, tmp_path, fork=True)
    assert_equal(stored(tmp_path), {name: tensor / 2 for name, tensor in before.items()})


def test_what_transformers_could_not_load_is_refused(tmp_path):
    model = tiny_model("llama")
    for option in ({"push_to_hub": True}, {"state_dict": {}}, {"max_shard_size": "big"}):
        with pytest.raises(ps.ArgumentError, match=f"{next(iter(option))}="):
            layers.save_pretrained(model, tmp_path, **option)
    with pytest.raises(ps.ArgumentError, match="Linear is not a transformers model"):
        layers.save_pretrained(torch.nn.Linear(2, 2), tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ps.ArgumentError, match="holds a peft adapter"):
        layers.save_pretrained(model, tmp_path)
    model.config.vocab_size += 1
    with pytest.raises(ps.ArgumentError, match="does not fit its config.*lm_head.weight has shape"):
        layers.save_pretrained(model, tmp_path / "new")
    assert list(contents(tmp_path)) == ["adapter_config.json"]


def lora(**settings):
    targets = ["q_proj", "v_proj", "down_proj"]
    return peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **settings)


def adapter_with_constant_b(source, folder):
    ps.manual_seed(3)
    model = layers.from_pretrained(source, peft_config=lora(modules_to_save=["model.norm"]))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            assert parameter.requires_grad == ("lora_" in name or "modules_to_save" in name)
            if "lora_B" in name:
                assert not parameter.any()
                parameter += 0.25
    model.save_pretrained(folder)
    return model


def adapter_on_ranks(rank, source, folder):
    ps.initialize_model_parallel(2, 2)
    adapter_with_constant_b(source, folder)


@pytest.mark.slow
def test_an_adapter_starts_alike_on_any_layout_and_peft_loads_its_export(tmp_path):
    source = save_tiny(tmp_path / "source")
    run_ranks(4, adapter_on_ranks, source, tmp_path / "split", fork=True)
    model = adapter_with_constant_b(source, tmp_path / "alone")
    assert_equal(stored(tmp_path / "split"), stored(tmp_path / "alone"))

    loaded = peft.PeftModel.from_pretrained(theirs(source), tmp_path / "split")
    loaded.save_pretrained(tmp_path / "theirs")
    assert_equal(stored(tmp_path / "split"), stored(tmp_path / "theirs"))
    tokens = torch.arange(8)[None]
    assert_close(model(tokens).logits, loaded(tokens).logits)
    assert_close(model(tokens).logits, theirs(tmp_path / "split")(tokens).logits)
    assert not torch.allclose(model(tokens).logits, theirs(source)(tokens).logits, atol=0.01)


@pytest.mark.parametrize("initialization", [True, "gaussian"])
def test_an_adapter_starts_from_pefts_distribution(tmp_path, initialization):
    def spread(model):
        values = [p.flatten() for name, p in model.named_parameters() if "lora_A" in name]
        return torch.cat(values).std().item()

    config = lora(init_lora_weights=initialization)
    ours = layers.from_pretrained(save_tiny(tmp_path), peft_config=config)
    expected = peft.get_peft_model(theirs(tmp_path), config)
    assert spread(ours) == pytest.approx(spread(expected), rel=0.1)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"use_dora": True}])
def test_an_adapter_that_starts_from_the_base_weights_is_refused(tmp_path, settings):
    with pytest.raises(ps.ArgumentError, match=next(iter(settings))):
        layers.from_pretrained(save_tiny(tmp_path), peft_config=lora(**settings))


def test_each_of_several_adapters_is_written_where_peft_writes_it(tmp_path):
    model = peft.get_peft_model(tiny_model("llama"), lora(init_lora_weights=False))
    model.add_adapter("other", peft.LoraConfig(target_modules=["up_proj"], use_dora=True))
    layers.save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for subfolder in ("", "other"):
        ours, expected = tmp_path / "ours" / subfolder, tmp_path / "theirs" / subfolder
        assert_equal(stored(ours), stored(expected))
        assert peft.LoraConfig.from_pretrained(ours) == peft.LoraConfig.from_pretrained(expected)
