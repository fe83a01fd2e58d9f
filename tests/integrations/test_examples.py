"""The example programs print on several ranks what they do in one process."""

import sys
from pathlib import Path

import pytest

from tests.cli.commands import run, torchrun


def last_column(example, ranks, *arguments):
    command = torchrun(ranks) if ranks > 1 else [sys.executable]
    root = Path(__file__).parents[2]
    shown = run("-m", f"examples.{example}", *arguments, command=command, cwd=root).stdout
    return [float(line.split()[-1]) for line in shown.splitlines() if line.startswith("step")]


def test_a_generator_that_is_refreshed_every_step_earns_more_and_more():
    rewards = last_column("train_and_generate", 2)
    assert rewards[0] < 0.7 and rewards[-1] > 0.9
    assert rewards == pytest.approx(last_column("train_and_generate", 1), abs=0.01)


def test_a_job_that_changes_its_layout_keeps_its_curve():
    losses = last_column("change_layout", 2)
    assert len(losses) == 12 and losses[-1] < losses[0] - 0.3
    assert losses == pytest.approx(last_column("change_layout", 1), rel=1e-5)
