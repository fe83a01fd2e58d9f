"""The tutorial's commands print what it says."""

import re
from pathlib import Path

import pytest

from tests.cli.commands import run_script

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def losses_in(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", text)}


def test_each_step_prints_its_losses(tmp_path):
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', PAGE, re.S | re.M):
        (tmp_path / name).write_text(code)
    command = r"(?:python|torchrun --standalone --nproc-per-node (\d+)) (\S+)"
    steps = re.findall(rf"^```console\n\$ {command}\n(.*?)^```", PAGE, re.S | re.M)
    assert len(steps) == 5
    for ranks, script, expected in steps:
        shown = run_script(script, world_size=int(ranks or 1), cwd=tmp_path)
        # Another CPU's last bits may round another way in FP8.
        tolerance = 0.03 if "fp8" in script else 0.0015
        assert losses_in(expected)
        assert losses_in(shown) == pytest.approx(losses_in(expected), abs=tolerance), script
