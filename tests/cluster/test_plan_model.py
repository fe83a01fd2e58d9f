"""`plan --model`. `tests/dry_run/test_published.py` compares its memory with a dry run's."""

import json
import math
import shlex
import sys

import pytest
import torch
import transformers

from benchmarks.dry_run import CONFIGS
from parallel_state_cli._main import build_parser, main
from parallel_state_cli._plan.model_shape import read_model
from tests.cli.commands import run

LARGE = "--world 512 --seq-len 8192 --batch 512"


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)

    def call(flags, status=0, model="Llama-3-70B"):
        if model is not None:
            (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model]))
        assert main(["plan", "--model", "config.json", *shlex.split(flags)]) == status
        return "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    "kind", ["llama", "mixtral", "qwen2_moe", "qwen3", "gemma2", "deepseek_v3", "gpt_oss", "gpt2"]
)
def test_it_counts_the_parameters_that_transformers_builds(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert read_model(str(tmp_path)).parameters == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model", ["Llama-3-70B", "Qwen3-30B-A3B"])
@pytest.mark.parametrize("world", [48, 512])
def test_every_layout_divides_the_model_and_fits_and_the_quickest_comes_first(plan, model, world):
    config = CONFIGS[model]
    layouts = json.loads(plan(f"--world {world} --batch 1536 --json", model=model))["layouts"]
    assert layouts and layouts == sorted(layouts, key=lambda one: one["step_seconds"])
    for one in layouts:
        assert math.prod(one[axis] for axis in ("tp", "pp", "cp", "dp")) == world
        assert (
            config["num_attention_heads"] % one["tp"]
            == config["num_hidden_layers"] % one["pp"]
            == 0
        )
        assert (
            config.get("num_experts", 1) % one["ep"] == 1536 % (one["dp"] * one["micro_batch"]) == 0
        )
        assert one["peak_allocated"] < one["total_memory"] <= 79 * 2**30


def test_it_fits_a_screen_and_ends_with_a_command_that_dry_run_takes(plan, tmp_path):
    odd = tmp_path / "my model; $(x).json"
    odd.write_text(json.dumps(CONFIGS["Llama-3-70B"]), encoding="utf-16")
    *lines, command = plan(f"{LARGE} --gpu h200 --tp 8 --model '{odd.name}'").splitlines()
    assert "70.6 billion parameters" in lines[0] and len(lines) < 24 and max(map(len, lines)) <= 80
    flags = build_parser().parse_args(shlex.split(command)[1:])
    assert (flags.world, flags.gpu, flags.arguments[0]) == (512, "h200", odd.name)
    assert "--tp 8" in command


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--pp 128", "more stages than the model's 80 layers"),
        ("--tp 128", "TP 128 does not divide 64 heads"),
        ("--ep 8", "EP 8 does not divide the model's 0 experts"),
        ("--tp 1 --pp 1", "It needs 1"),
        ("--tp 8 --pp 4 --cp 1 --dp 8", "They make 256 ranks, and not 512"),
        ("--tp 16", "TP 16 crosses nodes"),
        ("--pp 32", "PP 32 does not divide 80 layers"),
        ("--pp 16 --dp 32", "16 stages are idle for 48% of a step"),
        ("--cp 16", "CP 16 leaves a rank 512 tokens"),
    ],
)
def test_an_absurd_layout_draws_a_warning(plan, flags, warning):
    assert warning in plan(f"{LARGE} {flags}").partition("warning: ")[2]


def test_a_file_that_leaves_out_its_familys_defaults_is_read_as_transformers_does(tmp_path):
    sizes = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": sizes})
    )
    sparse = read_model(str(tmp_path))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert sparse.parameters == read_model(str(tmp_path)).parameters


def test_a_small_model_is_not_split_and_an_unknown_family_draws_a_warning(plan, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    found = json.loads(plan("--world 8 --json", model=None))
    assert found["layouts"][0]["command"].endswith("--seq-len 1024 --batch 8")
    assert "take 'gpt2' for a Llama" in found["warnings"][0]


def test_a_model_that_cannot_fit_is_a_finding(plan):
    assert "No layout fits 8 H100s of 79 GiB" in plan("--world 8", status=1)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, "--world 8", "config.json cannot be read"),
        ("{", "--world 8", "cannot be read as JSON"),
        ("[]", "--world 8", "holds no JSON object"),
        ('{"hidden_size": 8}', "--world 8", "there is no num_hidden_layers"),
        ('{"num_hidden_layers": "8"}', "--world 8", "num_hidden_layers='8' is not valid"),
        ("{}", "", "Pass --world too"),
        ("{}", "--world 8 --vpp 2", "--vpp does not go with --model"),
        (json.dumps(CONFIGS["Llama-3-8B"]), "--world 7 --batch 1", "No layout of 7 ranks divides"),
    ],
)
def test_bad_input_is_named(plan, text, flags, message, tmp_path):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    assert message in plan(flags, status=2, model=None)


def test_a_name_that_cannot_be_fetched_gets_the_fix_for_its_cause(plan, monkeypatch):
    def not_found(*_):
        raise OSError("404")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", not_found)
    assert "as OWNER/NAME" in plan("--world 8 --model Llama-3-70B", status=2)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'parallel-state[transformers]'" in plan("--world 8 --model a/b", status=2)


def test_it_needs_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["Llama-3-8B"]))
    code = (
        "import sys; sys.modules['torch'] = None; import parallel_state_cli.__main__ as m; m.main()"
    )
    shown = run("plan", "--model", tmp_path, "--world", 8, command=[sys.executable, "-c", code])
    assert "parallel-state dry-run --world 8" in shown.stdout
