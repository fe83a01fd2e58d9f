"""`dry-run` gives published memory figures, and `plan` gives those of `dry-run`."""

import os

import pytest

from benchmarks.dry_run import GIB, PLANS, TORCHTITAN_RUNS, plan_and_rehearse, rehearse
from tests.dry_run.command import USERS, on_the_null_gpu

pytestmark = on_the_null_gpu


@pytest.fixture(autouse=True)
def users_environment(monkeypatch):
    for name in os.environ.keys() - USERS.keys():
        monkeypatch.delenv(name)


@pytest.mark.parametrize("run", TORCHTITAN_RUNS, ids=lambda run: run.name)
def test_torchtitans_reserved_memory(run):
    found = rehearse(*run.flags.split())
    assert found.most("peak_reserved") / GIB == pytest.approx(run.reserved_gib, rel=0.03)
    assert found.resident_bytes < 1.5e9


@pytest.mark.parametrize(("model", "flags"), PLANS)
def test_the_command_that_plan_prints_confirms_its_memory(model, flags, tmp_path):
    best, found = plan_and_rehearse(model, flags, tmp_path)
    assert best["peak_allocated"] == pytest.approx(found.most("peak_allocated"), rel=0.15)
