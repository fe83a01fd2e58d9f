"""The project as a whole: its packaging and its import rules."""

import ast
import configparser
import graphlib
import importlib.util
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cli.commands import TINY, run

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "parallel_state": "parallel_state",
    "fp8": "fp8",
    "layers": "layers",
    "parallel_state_cli": "scripts",
}
SOURCES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
    for package, folder in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(module, *, everywhere):
    """Our modules that `module` imports; unless `everywhere`, only those at its top level."""
    tree = ast.parse(SOURCES[module].read_text())
    for node in ast.walk(tree) if everywhere else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            yield from (
                f"{base}.{alias.name}" if f"{base}.{alias.name}" in SOURCES else base
                for alias in node.names
            )


def test_imports_go_down_the_packages_and_never_round():
    order = list(FOLDERS)
    for module in SOURCES:
        above = order[order.index(module.split(".")[0]) + 1 :]
        assert not [
            name for name in imports_of(module, everywhere=True) if name.split(".")[0] in above
        ], module
    graph = {module: set(imports_of(module, everywhere=False)) for module in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(SOURCES)


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert set(config["options"]["packages"].split()) == {
        module.rpartition(".")[0] for module in SOURCES
    }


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
    shown = run(
        "train", *TINY, "--tp", 2, "--steps", 2, command=[home / "bin/parallel-state"], cwd=tmp_path
    ).stdout
    assert "step 2/2" in shown
    assert run(
        "-c", "import layers; print(layers.__file__)", command=python, cwd=tmp_path
    ).stdout.startswith(str(home))
