"""`Dropout` on every cut of its input, beside one process."""

import pytest
import torch

import layers
import parallel_state as ps
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks

LAYOUT = ps.Layout(8, tp=2, cp=2)


def drop(x, *, first_sample=0, name="dropout", step=3, **keywords):
    with ps.rng.batch(step, first_sample):
        return layers.Dropout(0.5, name=name, **keywords)(x)


def part_of(x, context, dims, split):
    """What a rank holds of `x`, whose dimensions have these letters."""
    if "b" in dims:
        x = x.chunk(2, dims.index("b"))[LAYOUT.index(context.rank, "dp")]
    if "s" in dims:
        x = layers.split_sequence(x, dim=dims.index("s"), context=context)
    if split is not None:
        dim = dims.index("s") if split == "sequence_parallel" else -1
        x = x.chunk(2, dim)[LAYOUT.index(context.rank, "tp")]
    return x


@pytest.mark.parametrize(
    ("dims", "split"),
    [
        (dims, split)
        for dims in ("sbf", "sbhf", "bsf", "bshf", "sf", "bf")
        for split in (None, "sequence_parallel", "split_features")
        if (dims, split) != ("bf", "sequence_parallel")
    ],
)
def test_each_rank_drops_what_one_process_does(dims, split):
    sizes = {"s": 16, "b": 4, "h": 3, "f": 6}
    x = draw(*(sizes[dim] for dim in dims))
    keywords = {"batch_first": dims[0] == "b"}
    expected = drop(x, **keywords)
    assert 0 < (expected == 0).sum() < x.numel()
    if split is not None:
        keywords[split] = True
    for rank in range(8):
        context = ps.ParallelContext.offline(LAYOUT, rank)
        first_sample = 2 * LAYOUT.index(rank, "dp") if "b" in dims else 0
        held = part_of(x, context, dims, split)
        found = drop(held, first_sample=first_sample, context=context, **keywords)
        assert torch.equal(found, part_of(expected, context, dims, split))


@pytest.mark.parametrize("keywords", [{}, {"split_features": True}, {"batch_first": True}], ids=str)
def test_it_keeps_the_mean_and_its_gradient_has_the_same_mask(keywords):
    x = torch.ones(64, 8, 64, requires_grad=True)
    y = layers.Dropout(0.2, **keywords)(x)
    y.sum().backward()
    assert set(y.unique().tolist()) == {0, 1.25}
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(x.grad, y)


def test_the_mask_follows_the_name_and_the_step():
    x = torch.ones(8, 2, 16)
    assert torch.equal(drop(x), drop(x))
    assert not torch.equal(drop(x), drop(x, name="other"))
    assert not torch.equal(drop(x), drop(x, step=4))


def test_it_does_nothing_in_evaluation_or_once_p_is_zero():
    x = torch.ones(8, 2, 16)
    dropout = layers.Dropout(0.5)
    assert dropout.eval()(x) is x
    dropout.train().p = 0
    assert dropout(x) is x


@pytest.mark.parametrize("split_features", [False, True])
def test_a_recomputation_repeats_the_mask_with_no_help_from_torchs_frames(
    split_features, monkeypatch
):
    monkeypatch.setattr("parallel_state._torch_private.running_checkpoints", list)
    dropout = layers.Dropout(0.5, split_features=split_features)
    x = torch.ones(8, 2, 16, requires_grad=True)
    outputs = [layers.checkpoint(lambda x: dropout(x).square(), x) for _ in range(2)]
    assert not torch.equal(*outputs)
    for y in outputs:
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_checkpoint_restores_the_count_of_its_calls(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(16, 16), layers.Dropout(0.5, name="dropout"))

    x = torch.ones(8, 2, 16)
    model = build()
    model(x)
    layers.save_checkpoint(tmp_path, model)
    expected = model(x)
    resumed = build()
    layers.load_checkpoint(tmp_path, resumed, random_state=True)
    assert torch.equal(resumed(x), expected)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: layers.Dropout(1.5), "p=1.5"),
        (lambda: setattr(layers.Dropout(0.5), "p", -1), "p=-1"),
        (lambda: layers.Dropout(0.5, sequence_parallel=True, split_features=True), "never both"),
        (lambda: layers.Dropout(0.5)(torch.ones(4)), r"shape \(4,\)"),
    ],
)
def test_bad_input_is_refused(action, message):
    with pytest.raises(ps.ArgumentError, match=message):
        action()


@on_ranks(2)
def test_one_from_before_the_layout_is_refused(rank):
    dropout = layers.Dropout(0.5, sequence_parallel=True)
    ps.initialize_model_parallel(2)
    with pytest.raises(ps.NotInitializedError, match="built before the current layout"):
        dropout(torch.ones(4, 2, 8))
