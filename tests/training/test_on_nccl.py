"""The whole training step on CUDA and NCCL, against one process."""

import functools

import pytest
import torch

import layers
import parallel_state as ps
from scripts import _flags  # not by its installed name, as `./run gpu` installs nothing
from scripts._data import Text
from scripts._main import build_parser
from scripts._trainer import Trainer
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu

SMALL = "--layers 4 --hidden 64 --heads 4 --seq-len 32 --batch 8 --dropout 0.1"
STEPS = 4


@functools.cache
def train(arguments, steps=range(1, STEPS + 1), load=None, save=None):
    """Each step's loss and gradient norm."""
    flags = build_parser().parse_args(["train", *SMALL.split(), *arguments.split()])
    layout = _flags.layout_of(flags, None)

    def body(rank):
        device = torch.device("cuda", torch.cuda.current_device())
        text = Text(None, flags.seq_len, flags.seed)
        trainer = Trainer(flags, text, ps.create_context(layout), device)
        if load is not None:
            layers.load_checkpoint(load, trainer.model, trainer.optimizers)
        curve = [trainer.train(step, flags.lr) for step in steps]
        if save is not None:
            layers.save_checkpoint(save, trainer.model, trainer.optimizers)
        return torch.tensor(curve)

    return run_ranks(layout.world_size, body, backend="nccl", timeout=100)[0]


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 2 --sequence-parallel",
        "--pp 2 --vpp 2 --recompute",
        "--dp 2",
        "--dp 2 --fsdp",
        "--cp 2",
        "--cp 2 --cp-comm p2p --pp 2",
        "--tp 2 --pp 2",
    ],
)
def test_a_layout_trains_as_one_process_does(layout):
    found, expected = train(f"{layout} --dtype fp32"), train("--dtype fp32")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("how", ["--fp8 delayed", "--fp8 current", "--optimizer muon"])
def test_so_it_does_in_bfloat16(how):
    torch.testing.assert_close(
        train(f"--tp 2 --sequence-parallel {how}"), train(how), rtol=0.03, atol=0
    )


@pytest.mark.parametrize("layout", ["--ep 2 --dp 4", "--tp 2 --ep 2 --etp 1 --fsdp --dp 2"])
def test_so_it_does_with_experts(layout):
    model = "--experts 4 --dtype fp32"
    torch.testing.assert_close(train(f"{layout} {model}"), train(model), rtol=1e-4, atol=0)


def test_a_run_goes_on_in_another_layout(tmp_path):
    folder = tmp_path / "checkpoint"
    train("--dp 2 --fsdp --dtype fp32", range(1, 3), save=folder)
    found = train("--tp 2 --dtype fp32", range(3, STEPS + 1), load=folder)
    torch.testing.assert_close(found, train("--dtype fp32")[2:], rtol=1e-4, atol=0)
