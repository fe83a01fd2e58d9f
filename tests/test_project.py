"""The project's packaging."""

import configparser
import importlib.metadata
import shutil
import sys
import sysconfig
import venv

import pytest

import parallel_state as ps
from tests.architecture.sources import FOLDERS, PACKAGES, ROOT
from tests.cli.commands import TINY, run


def test_the_version_is_that_of_the_installed_distribution():
    assert ps.__version__ == importlib.metadata.version("parallel-state")


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert set(config["options"]["packages"].split()) == PACKAGES


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, source):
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

    assert all((packages / package / "py.typed").exists() for package in FOLDERS)
    assert (packages / "parallel_state_cli/_dry_run/null_gpu.c").exists()
    shown = run(
        "train", *TINY, "--tp", 2, "--steps", 2, command=[home / "bin/parallel-state"], cwd=tmp_path
    ).stdout
    assert "step 2/2" in shown
    assert run(
        "-c", "import layers; print(layers.__file__)", command=python, cwd=tmp_path
    ).stdout.startswith(str(home))
