"""A run that was saved and loaded goes on as if it had never stopped."""

import shutil

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from parallel_state_cli._gpt.data import Text
from parallel_state_cli._gpt.trainer import Trainer
from parallel_state_cli._main import build_parser, main
from tests.checkpoints.models import Block, adam, assert_same, layout, snapshot, train
from tests.cli.commands import TINY, read_log, run
from tests.ranks import on_ranks


def trainer_for(context, more):
    flags = build_parser().parse_args(
        ["train", *TINY, "--layers", "4", "--batch", "4", "--dropout", "0.1", *more.split()]
    )
    return Trainer(flags, Text(None, flags.seq_len, flags.seed), context, torch.device("cpu"))


def take(trainer, steps):
    return [trainer.train(step, 0.003) for step in steps]


@pytest.mark.parametrize(
    ("sizes", "more"),
    [
        pytest.param(
            {"tp": 2, "pp": 2, "vpp": 2}, "--sequence-parallel --fp8 delayed", id="pipeline"
        ),
        pytest.param({"tp": 2}, "--layers 1 --fsdp --fp8 current", id="fsdp"),
        # Four terms: their order shows.
        pytest.param({"cp": 2}, "--layers 1 --dtype bf16 --recompute", id="ddp"),
    ],
)
@on_ranks(4, timeout=400)
def test_a_resume_on_the_same_layout_is_bit_identical_with_dropout_and_in_fp8(
    rank, tmp_path, sizes, more
):
    with layout(4, **sizes) as context:
        first = trainer_for(context, more)
        take(first, [1, 2])
        layers.save_checkpoint(tmp_path, first.model, first.optimizers)
        expected = take(first, [3, 4]), layers.full_state_dict(first.model)
        second = trainer_for(context, more)
        ps.manual_seed(99)
        layers.load_checkpoint(tmp_path, second.model, second.optimizers)
        assert_same((take(second, [3, 4]), layers.full_state_dict(second.model)), expected)


@pytest.mark.slow
@on_ranks(4, timeout=400)
def test_a_run_handed_from_layout_to_layout_stays_within_1e_4_of_one_process(rank, tmp_path):
    with layout(1) as context:
        expected = [take(trainer_for(context, ""), range(1, 11)) if context else None]
    torch.distributed.broadcast_object_list(expected)
    layouts = [
        (4, {"tp": 2, "pp": 2, "vpp": 2}, "--sequence-parallel"),
        (4, {"cp": 2}, "--fsdp"),
        (3, {"pp": 3}, ""),
        (4, {"tp": 2}, "--fsdp"),
        (1, {}, ""),
    ]
    for turn, (world_size, sizes, more) in enumerate(layouts):
        with layout(world_size, **sizes) as context:
            if context is None:
                continue
            trainer = trainer_for(context, more)
            if turn:
                layers.load_checkpoint(tmp_path, trainer.model, trainer.optimizers)
            found = torch.tensor(take(trainer, [2 * turn + 1, 2 * turn + 2]))
            torch.testing.assert_close(
                found, torch.tensor(expected[0][2 * turn : 2 * turn + 2]), atol=1e-4, rtol=0
            )
            layers.save_checkpoint(tmp_path, trainer.model, trainer.optimizers)


def test_dropout_outside_a_batch_goes_on_without_a_manual_seed(tmp_path, monkeypatch):
    monkeypatch.setattr("parallel_state.rng._stream.stream.seed", None)

    def start(seed):
        torch.manual_seed(seed)
        model = Block(dropout=0.3)
        torch.manual_seed(seed + 1)
        return model, adam(model)

    first = start(10)
    train(*first, range(2))
    layers.save_checkpoint(tmp_path, *first)
    expected = train(*first, range(2, 4)), torch.rand(3)
    second = start(20)
    layers.load_checkpoint(tmp_path, *second)
    assert_same((train(*second, range(2, 4)), torch.rand(3)), expected)


@on_ranks(2)
def test_each_rank_gets_its_own_torch_generator_back_and_never_anothers(rank, tmp_path):
    with layout(2):
        model = Block()
        torch.manual_seed(rank)
        layers.save_checkpoint(tmp_path, model)
        expected = torch.rand(3)
        layers.load_checkpoint(tmp_path, model, random_state=True)
        assert_same(torch.rand(3), expected)
    with layout(2, tp=2):
        model, before = Block(), torch.get_rng_state()
        layers.load_checkpoint(tmp_path, model, random_state=True)
        assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("with_optimizer", "random_state", "is_restored"),
    [(False, None, False), (True, None, True), (False, True, True), (True, False, False)],
)
def test_random_state_comes_back_only_with_an_optimizer_or_on_request(
    tmp_path, with_optimizer, random_state, is_restored
):
    def draws():
        with ps.rng.batch(1, 0):
            return layers.Dropout(0.5, name="dropout")(torch.ones(16, 2, 8)), torch.rand(3)

    model, checkpoints = nn.Linear(2, 2), layers.Checkpoints(tmp_path)
    ps.manual_seed(1)
    checkpoints.save(1, model, adam(model))
    ps.manual_seed(2)
    checkpoints.load_latest(
        model, adam(model) if with_optimizer else None, random_state=random_state
    )
    found = draws()
    ps.manual_seed(1 if is_restored else 2)
    assert_same(found, draws())


def tied():
    model = nn.Sequential(
        nn.Embedding(11, 4), nn.Flatten(0, 1), nn.BatchNorm1d(4), nn.Linear(4, 11)
    )
    model[3].weight = model[0].weight
    model.gain = nn.Parameter(torch.rand(()))
    model.register_forward_hook(lambda module, _, output: (module.gain * output).square().mean())
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"amsgrad": True, "lr": torch.tensor(0.01), "fused": True}),
        ("NAdam", {}),
        ("Adagrad", {}),
        ("Adafactor", {}),
    ],
)
@pytest.mark.parametrize("is_new", [True, False])
def test_torchs_optimizers_and_modules_resume_exactly(tmp_path, kind, settings, is_new):
    def start():
        model = tied()
        return model, getattr(torch.optim, kind)(model.parameters(), **settings)

    first = start()
    first[1].param_groups[0]["lr"] = first[1].param_groups[0]["lr"] * 2
    train(*first, range(2))
    layers.save_checkpoint(tmp_path, *first)
    expected = train(*first, range(2, 5)), snapshot(first[0])
    second = start() if is_new else first
    layers.load_checkpoint(tmp_path, *second)
    assert_same((train(*second, range(2, 5)), snapshot(second[0])), expected)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_float32_state_of_bfloat16_weights_is_not_rounded(tmp_path):
    models = [nn.Linear(3, 3, dtype=torch.bfloat16) for _ in range(2)]
    first, second = (torch.optim.SGD(model.parameters()) for model in models)
    first.state[models[0].weight] = state = {
        "master": torch.rand(3, 3),
        "phase": "warm",
        "count": 3,
    }
    layers.save_checkpoint(tmp_path, models[0], first)
    layers.load_checkpoint(tmp_path, models[1], second)
    found = second.state[models[1].weight]
    assert_same(found["master"], state["master"])
    assert (found["phase"], found["count"]) == ("warm", 3)


@pytest.mark.slow
def test_the_command_resumes_exactly_and_says_when_the_run_is_another(tmp_path):
    flags, saved = (
        [*TINY, "--fp8", "delayed", "--dropout", 0.1, "--tp", 2, "--seed", 3],
        tmp_path / "new" / "saved",
    )
    halves = ["--log-file", tmp_path / "halves", "--save", saved]
    run("train", *flags, "--steps", 4, "--log-file", tmp_path / "whole")
    run("train", *flags, "--steps", 2, *halves)
    resumed = run("train", *flags, "--steps", 4, "--load", saved, *halves)
    assert "after step 2" in resumed.stdout and "warning" not in resumed.stderr
    assert read_log(tmp_path / "halves") == read_log(tmp_path / "whole")

    moved = shutil.move(saved, tmp_path / "moved")
    changed = run("train", *TINY, "--batch", 4, "--data", __file__, "--steps", 5, "--load", moved)
    assert "step 5/5" in changed.stdout
    assert all(
        change in changed.stderr
        for change in ("--seed was 3 and is 0", "--batch was 8 and is 4", "--data was ")
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load saved --heads 4", "holds a model of --heads 8, but this one has --heads 4"),
        ("--load saved --steps 6", "already at step 7"),
        ("--load other", "was not saved by this command"),
        ("--load nowhere", "There is no checkpoint in nowhere"),
        ("--save saved/manifest.json", "it is not a folder"),
        ("--save saved/manifest.json/inner", "cannot be saved in"),
        ("--save=", "path='' is not valid"),
    ],
)
def test_the_command_refuses_before_any_rank_starts(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "parallel_state_cli._job.run_job", lambda *_, **__: pytest.fail("ranks were started")
    )
    layers.save_checkpoint(
        "saved", tied(), extra={"step": 7, "train": {"layers": 8, "hidden": 64, "heads": 8}}
    )
    layers.save_checkpoint("other", tied())
    assert main(["train", *flags.split()]) == 2
    assert message in capsys.readouterr().err
