"""The example programs print on several ranks what they do in one process."""

from pathlib import Path

import pytest

from tests.cli.commands import run_script

pytestmark = pytest.mark.slow


def steps_of(example, ranks, *arguments):
    """The words of each step's line."""
    script = Path(__file__).parents[2] / "examples" / f"{example}.py"
    shown = run_script(script, *arguments, world_size=ranks)
    return [line.split() for line in shown.splitlines() if line.startswith("step")]


def last_column(example, ranks):
    return [float(words[-1]) for words in steps_of(example, ranks)]


def test_a_generator_that_is_refreshed_every_step_earns_more_and_more():
    rewards = last_column("train_and_generate", 2)
    assert rewards[0] < 0.7 and rewards[-1] > 0.9
    assert rewards == pytest.approx(last_column("train_and_generate", 1), abs=0.01)


def test_a_job_that_changes_its_layout_keeps_its_curve():
    losses = last_column("change_layout", 2)
    assert len(losses) == 12 and losses[-1] < losses[0] - 0.3
    assert losses == pytest.approx(last_column("change_layout", 1), rel=1e-5)


# Muon iterates in bf16, so even in fp32 only the first step is equal to the last digits. One
# process's last norm moves by 0.6% with its number of threads.
@pytest.mark.parametrize(
    ("precision", "of_loss", "of_norm"), [([], 0.01, 0.15), (["--fp32"], 3e-4, 0.02)], ids=str
)
def test_the_qwen3_trainer_resumes_on_another_layout_along_the_curve_of_one_process(
    tmp_path, precision, of_loss, of_norm
):
    layout = ["--tp", 2, "--cp", 2, "--pp", 2, "--ep", 2]
    found = steps_of("qwen3_moe", 8, tmp_path / "run", *precision, *layout, "--steps", 5)
    found += steps_of("qwen3_moe", 2, tmp_path / "run", *precision)
    expected = steps_of("qwen3_moe", 1, tmp_path / "alone", *precision)
    assert float(expected[-1][3]) < float(expected[0][3]) - 2
    for column, tolerance in ((1, 0), (3, of_loss), (-1, of_norm)):
        ours, alone = ([float(words[column]) for words in lines] for lines in (found, expected))
        assert ours == pytest.approx(alone, rel=tolerance)
        assert not precision or ours[0] == pytest.approx(alone[0], rel=1e-5)
