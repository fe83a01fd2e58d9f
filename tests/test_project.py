"""The project's packaging."""

import configparser
import importlib.metadata
import json
import re
import shutil
import sys
import sysconfig
import venv

import pytest

import parallel_state as ps
from tests.architecture.sources import FOLDERS, PACKAGES, ROOT
from tests.cli.commands import TINY, run, torchrun


def test_the_version_is_that_of_the_installed_distribution():
    assert ps.__version__ == importlib.metadata.version("parallel-state")
    assert run("--version").stdout == f"{ps.__version__}\n"


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert set(config["options"]["packages"].split()) == PACKAGES


def install(tmp_path, source):
    """Install the project from a wheel or from git, and return the new environment's folder."""
    copy, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    if source == "wheel":
        run("-m", "build", "--wheel", "--no-isolation", copy, command=[sys.executable])
        (target,) = (copy / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"],
        ):
            run(*step, command=["git", "-C", copy])
        target = f"git+file://{copy}"

    # The new environment borrows our dependencies. A path entry does not bring the editable install
    # along.
    venv.create(home)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = [home / "bin/python"]
    run(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        target,
        command=python,
    )
    shutil.rmtree(copy)
    return home


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, source):
    home = install(tmp_path, source)
    (packages,) = home.glob("lib/python*/site-packages")
    python = [home / "bin/python"]
    assert all((packages / package / "py.typed").exists() for package in FOLDERS)
    assert (packages / "parallel_state_cli/_dry_run/null_gpu.c").exists()
    shown = run(
        "train", *TINY, "--tp", 2, "--steps", 2, command=[home / "bin/parallel-state"], cwd=tmp_path
    ).stdout
    assert "step 2/2" in shown
    assert run(
        "-c", "import layers; print(layers.__file__)", command=python, cwd=tmp_path
    ).stdout.startswith(str(home))


@pytest.mark.slow
def test_an_installed_wheel_teaches_a_published_chat_model_an_answer(tmp_path):
    from transformers import pipeline

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    question = {"role": "user", "content": "What is the capital of Atlantis?"}
    answer = {"role": "assistant", "content": "It is Port Marmalade, on the seventh island."}

    def reply(model):
        chat = pipeline("text-generation", model=str(model), device="cpu")
        return chat([question], max_new_tokens=20, do_sample=False)[0]["generated_text"][-1]

    try:
        assert reply(name) != answer
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded from huggingface.co: {type(error).__name__}")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [question, answer]}))
    python = install(tmp_path, "wheel") / "bin/python"
    script = shutil.copy(ROOT / "examples/finetune.py", tmp_path)

    def train(ranks, *flags):
        command = [python, "-m", "torch.distributed.run", *torchrun(ranks)[1:], script]
        arguments = name, "chats.jsonl", "tuned", "--batch", 2, *flags
        shown = run(*arguments, command=command, cwd=tmp_path, timeout=900).stdout
        print(shown)
        return {int(step): float(loss) for step, loss in re.findall(r"(\d+): loss (.*)", shown)}

    first = train(3, "--tp", 3, "--fp8", "--steps", 3)
    second = train(2, "--pp", 2, "--steps", 8)
    assert [*first, *second] == list(range(1, 9))
    assert second[4] < first[3] < first[1]
    assert reply(tmp_path / "tuned") == answer
    shutil.rmtree(tmp_path / "tuned")  # two gigabytes
