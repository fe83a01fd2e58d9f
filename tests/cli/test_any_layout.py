"""One seed gives one loss curve on any layout.

`python -m benchmarks.training` repeats it on the default model.
"""

import functools

import pytest
import torch

import layers
import parallel_state as ps
from benchmarks.training import LAYOUTS
from parallel_state_cli import _flags
from parallel_state_cli._gpt.data import Text
from parallel_state_cli._gpt.trainer import Trainer
from parallel_state_cli._main import build_parser
from tests.marks import slow
from tests.ranks import run_ranks

SMALL = "--layers 4 --hidden 16 --heads 4 --seq-len 16 --batch 8 --dropout 0.1"


@functools.cache
def train(arguments, steps):
    """Each step's loss and gradient norm, and the FP8 state after the first."""
    flags = build_parser().parse_args(["train", *SMALL.split(), *arguments.split()])
    layout = _flags.layout_of(flags, None)

    def body(rank):
        trainer = Trainer(
            flags,
            Text(None, flags.seq_len, flags.seed),
            ps.create_context(layout, hierarchical_context_parallel_sizes=_flags.cp_levels(flags)),
            torch.device("cpu"),
        )
        curve = [trainer.train(1, flags.lr)]
        state = {
            key: value
            for key, value in layers.full_state_dict(trainer.model).items()
            if "fp8_meta" in key
        }
        return torch.tensor(
            curve + [trainer.train(step, flags.lr) for step in range(2, steps + 1)]
        ), state

    return run_ranks(layout.world_size, body, timeout=300)[0]


QUICK = ("--tp 2", "--pp 2 --vpp 2")


@pytest.mark.parametrize("layout", [one if one in QUICK else slow(one) for one in LAYOUTS])
def test_twenty_steps_with_dropout_match_one_process(layout):
    (found, _), (expected, _) = train(layout, 20), train("", 20)
    torch.testing.assert_close(found[:, 0], expected[:, 0], rtol=0, atol=1e-5)
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["--tp 2 --sequence-parallel --cp 2", "--pp 2 --vpp 2 --dp 2 --recompute"]
)
def test_managed_delayed_scaling_matches_too(layout):
    (found, state), (expected, expected_state) = (
        train(f"{layout} --fp8 delayed", 20),
        train("--fp8 delayed", 20),
    )
    assert len(state) == 4 * 3 * 4 and all(
        (value > 1).any() for key, value in state.items() if key.endswith("scale")
    )
    torch.testing.assert_close(state, expected_state, rtol=1e-4, atol=0)
    torch.testing.assert_close(found[:, 0], expected[:, 0], rtol=1e-3, atol=0)
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=0.01, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "current", "block", "mxfp8"])
def test_every_recipe_follows_the_curve_without_fp8(recipe):
    found, expected = train(f"--fp8 {recipe}", 20)[0], train("", 20)[0]
    of_loss, of_norm = ((found - expected) / expected).abs().T
    assert 0 < of_loss.max() < 0.002
    assert 0 < of_norm.max() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["p2p", "a2a+p2p"])
def test_a_window_trains_alike_on_a_ring(kind):
    found, expected = train(f"--window 5 --cp 4 --cp-comm {kind}", 4)[0], train("--window 5", 4)[0]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    assert not torch.allclose(expected, train("", 20)[0][:4], rtol=1e-4)


EXPERT_LAYOUTS = (
    "--ep 4",
    "--ep 2 --dp 4 --micro-batch 1",
    "--tp 2 --ep 2",
    "--tp 2 --sequence-parallel --ep 4 --etp 1",
    "--cp 2 --ep 2 --etp 2 --cp-comm p2p",
    "--pp 2 --vpp 2 --ep 2 --recompute",
    "--ep 2 --dp 4 --fsdp",
    "--tp 2 --cp 2 --pp 2 --ep 2 --etp 1 --fsdp",
)


@pytest.mark.slow
@pytest.mark.parametrize("balance", ["aux", "bias", "none"])
@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_experts_match_one_process(layout, balance):
    model = f"--experts 4 --balance {balance}"
    found, expected = train(f"{model} {layout}", 4)[0], train(model, 4)[0]
    print(f"The largest difference is {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
