"""`parallelize` on modules in plain torch, beside the unconverted ones."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8
import layers
import parallel_state as ps
from tests.marks import slow
from tests.ranks import on_ranks
from tests.training.common import alone, start, whole_gradients

from .common import (
    ATTENTION_PLAN,
    MLP_PLAN,
    PLAN,
    GatedMlp,
    Mlp,
    PlainModel,
    assert_gradients,
    assert_plain_trains_alike,
    collectives_of,
    gated,
    gradients_of,
    plain,
    plain_loss,
    plain_step,
    sequential,
    text,
    with_slope,
)


def uses_its_input_again(mlp, x):
    return mlp.down(F.gelu(mlp.up(x))) * (x @ mlp.side)[..., None] + x


def changes_its_input(mlp, x):
    x = x.clone()
    with torch.no_grad():
        mlp.up(x)
    return mlp.down(mlp.up(x.mul_(2))).mul_(0.5)


@pytest.mark.parametrize(
    "sizes", [slow({"tp": 2}), slow({"tp": 2, "pp": 2}), slow({"tp": 4})], ids=str
)
def test_a_plan_gives_the_gradients_of_the_whole_model(sizes):
    @on_ranks(sizes["tp"] * sizes.get("pp", 1))
    def check(rank):
        start(**sizes)
        partial_slope = MLP_PLAN | {"blocks.*.mlp.slope": "replicated_with_grad_allreduce"}
        gathered = MLP_PLAN | {
            "blocks.*.mlp.up": "colwise_gather_output",
            "blocks.*.mlp.down": "rowwise_split_input",
            "embedding": "replicate",
            "head": "replicate",
        }
        cases = [
            (GatedMlp, PLAN),
            (GatedMlp, ATTENTION_PLAN),
            (GatedMlp, {}),
            (partial(Mlp, uses_its_input_again), MLP_PLAN),
            (partial(Mlp, changes_its_input), MLP_PLAN),
            (partial(Mlp, with_slope), partial_slope),
            (partial(Mlp, gated, parts=2), MLP_PLAN | {"blocks.*.mlp.up": "packed_colwise"}),
            (partial(Mlp, gated, parts=2), gathered),
        ]
        for mlp, plan in cases:
            for split in (False, True):
                assert_plain_trains_alike(PlainModel(mlp), plan, sequence_parallel=split)

    check()


@pytest.mark.slow
@on_ranks(4)
def test_fsdp_gathers_a_layer_at_a_time(rank):
    for sizes in ({"tp": 2}, {"pp": 2}):
        start(**sizes)
        model = PlainModel()
        assert_plain_trains_alike(model, PLAN, sequence_parallel=True, wrap={"fsdp": True})
        own = [block for block in model.blocks if list(block.parameters())]
        assert own
        assert all(isinstance(block, torch.distributed.fsdp.FSDPModule) for block in own)


@on_ranks(2)
def test_a_recomputation_repeats_its_own_first_run(rank):
    """Meanwhile another length has passed, and the blocks have learned to reduce-scatter."""
    start(tp=2)
    for use_reentrant in (False, True):
        reference = PlainModel(partial(Mlp, plain))
        model = layers.parallelize(copy.deepcopy(reference), MLP_PLAN, sequence_parallel=True)
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=use_reentrant)
        for one in (reference, model):
            sum(plain_loss(one(text(length)), text(length)) for length in (8, 7, 10)).backward()
        assert_gradients(model, gradients_of(reference))


def recomputes(use_reentrant, mlp, x):
    def after_the_column(inner):
        return mlp.down(mlp.dropout(F.gelu(inner)))

    if use_reentrant is None:
        return after_the_column(mlp.up(x))
    return checkpoint(after_the_column, mlp.up(x), use_reentrant=use_reentrant)


@on_ranks(2)
def test_a_recomputation_inside_a_block_repeats_its_first_run(rank):
    def gradients(use_reentrant):
        model = PlainModel(partial(Mlp, partial(recomputes, use_reentrant)))
        for block in model.blocks:
            block.mlp.dropout.p = 0.3
        layers.parallelize(model, MLP_PLAN, sequence_parallel=True)
        for step in range(2):  # the second reduce-scatters
            plain_step(model, text(8), step=step)
        return gradients_of(model)

    start(tp=2)
    for use_reentrant in (False, True):
        torch.testing.assert_close(gradients(use_reentrant), gradients(None))


@on_ranks(2)
def test_a_block_makes_one_collective_for_its_input_and_one_for_its_output(rank):
    start(tp=2)
    plan = {key: style for key, style in PLAN.items() if key.startswith("blocks")}

    def count(split):
        model = layers.parallelize(PlainModel(kv_heads=2), plan, sequence_parallel=split)
        model(text())
        with ps.allow("inputs"):
            return collectives_of(lambda: model(text()).sum().backward())

    assert count(False) == {"allreduce": 8}
    # The MLPs gather again for their weights' gradients, and each end of the stack gathers once.
    # The all-reduces sum the gradients of the norms and scales.
    assert count(True) == {"reduce_scatter": 8, "allgather": 8 + 2 + 2, "allreduce": 8}


@on_ranks(2)
def test_dropout_drops_what_one_process_would(rank):
    def gradients(split):
        model = PlainModel(partial(Mlp, plain), dropout=0.3)
        layers.parallelize(model, MLP_PLAN, sequence_parallel=split)
        for module in model.modules():  # tools find dropouts by their class
            if isinstance(module, nn.Dropout):
                module.p = 0.2
        wrapped = layers.data_parallel(model)
        loss = plain_step(wrapped, text(), step=1)
        assert loss != plain_step(wrapped, text(), step=2)
        return loss, whole_gradients(wrapped)

    for sizes, split in (({"tp": 2}, False), ({"tp": 2}, True), ({"pp": 2}, False), ({}, False)):
        start(**sizes)
        torch.testing.assert_close(gradients(split), alone(gradients, split), rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_torchs_encoder_is_right_in_evaluation(rank):
    start(tp=2)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    reference = nn.TransformerEncoder(layer, 2).eval()
    plan = {"layers.*.linear1": "colwise", "layers.*.linear2": "rowwise"}
    model = layers.parallelize(copy.deepcopy(reference), plan)
    x = torch.randn(2, 8, 16)
    with torch.no_grad():
        torch.testing.assert_close(model(x), reference(x))


def offline(**sizes):
    layout = ps.Layout(4, **sizes)
    return ps.ParallelContext.offline(layout, rank=0)


@pytest.mark.parametrize(
    ("build", "plan", "options", "message"),
    [
        (PlainModel, None, {"tp": 2}, "PlainModel has no tp_plan"),
        (PlainModel, {"block.*.mlp.w1": "colwise"}, {}, r"Did you mean 'blocks.\*.mlp.w1'"),
        (PlainModel, {"head": "column"}, {}, "'column' is not supported.*'colwise'"),
        (PlainModel, ["head"], {}, "Pass a dictionary"),
        (PlainModel, PLAN | {"norm": "colwise"}, {"tp": 2}, "cannot split a LayerNorm"),
        (PlainModel, PLAN | {"positions": "rowwise"}, {"tp": 2}, "Only a vector"),
        (PlainModel, PLAN | {"head": "replicate"}, {"tp": 2}, "embedding.weight and head.weight"),
        (PlainModel, PLAN | {"head": "colwise"}, {"tp": 2}, "head has 131 output features"),
        (partial(PlainModel, kv_heads=3), PLAN, {"tp": 2}, "k_proj has 3 heads"),
        (PlainModel, PLAN, {"pp": 4}, "blocks has 2 layers"),
        (PlainModel, PLAN, {"pp": 2, "vpp": 2}, "vpp=2 needs several chunks"),
        (PlainModel, PLAN, {"cp": 2}, "not a causal language model"),
        (partial(GatedMlp, 4), {}, {"pp": 2}, "GatedMlp has no such list"),
        (sequential, {}, {"tp": 2, "sequence_parallel": True}, "0 is a Linear with a matrix"),
        (partial(nn.Linear, 2, 2), None, {}, "cannot change in place"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_the_model_as_it_was(build, plan, options, message):
    model = build()
    before = copy.deepcopy(model)
    split = options.get("sequence_parallel", False)
    context = offline(**{axis: n for axis, n in options.items() if axis != "sequence_parallel"})
    with pytest.raises(ps.ArgumentError, match=message):
        layers.parallelize(model, plan, sequence_parallel=split, context=context)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for found, expected in zip(model.modules(), before.modules(), strict=True):
        assert type(found) is type(expected)
        assert vars(found).keys() == vars(expected).keys()


def test_a_model_is_converted_once():
    model = layers.parallelize(sequential())
    with pytest.raises(ps.ArgumentError, match="parallelized already"):
        layers.parallelize(nn.Sequential(model))


@on_ranks(2)
def test_a_copy_is_independent(rank):
    for sizes in ({"tp": 2}, {"pp": 2}):
        start(**sizes)
        reference = PlainModel()
        original = layers.parallelize(copy.deepcopy(reference), PLAN, sequence_parallel=True)
        plain_step(original, text())
        model = copy.deepcopy(original)
        model.zero_grad()
        for parameter in original.parameters():
            parameter.data.fill_(torch.nan)
        gone = weakref.ref(original)
        del original, parameter
        gc.collect()
        assert gone() is None
        plain_step(model, text())
        plain_loss(reference(text()), text()).backward()
        assert_gradients(model, gradients_of(reference))


def test_a_model_on_one_process_pickles_and_makes_no_cycle():
    model = layers.parallelize(PlainModel())
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(text()), model(text()))
    gc.collect()
    gc.disable()
    try:
        gone = weakref.ref(model.blocks[0].mlp.w1.weight)
        del model
        assert gone() is None
    finally:
        gc.enable()


@on_ranks(2)
def test_an_earlier_optimizer_graph_and_hook_go_on_working(rank):
    start(tp=2)
    reference, model = PlainModel(), PlainModel()
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (reference, model)]
    for one in (reference, model):
        one.blocks[0].mlp.w2.register_forward_hook(lambda _module, _x, y: 2 * y)
    earlier = model(text())
    layers.parallelize(model, PLAN)
    for one, optimizer in zip((reference, model), optimizers, strict=True):
        one.blocks[1].mlp.w1.register_forward_hook(lambda _module, _x, y: 3 * y)  # on a fused one
        plain_loss(one(text()), text()).backward()
        optimizer.step()
    del earlier  # its graph has held the whole weights until here
    torch.testing.assert_close(layers.full_state_dict(model), dict(reference.state_dict()))


@on_ranks(2)
def test_a_model_from_the_meta_device_takes_whole_weights(rank):
    start(tp=2)
    reference = PlainModel()
    with torch.device("meta"):
        model = PlainModel()
    layers.parallelize(model, PLAN).to_empty(device="cpu")
    assert model.head.weight is model.embedding.weight
    layers.load_full_state_dict(model, reference.state_dict())
    torch.testing.assert_close(model(text()), reference(text()), rtol=1e-4, atol=1e-4)
    with pytest.raises(ps.ArgumentError, match="outside the vocabulary of 131"):
        model(torch.tensor([[131]]))


@pytest.mark.parametrize("recipe", [fp8.DelayedScaling(), fp8.Float8CurrentScaling()], ids=str)
def test_linear_layers_get_fp8_without_a_plan(recipe):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    ours = nn.Sequential(layers.Linear(32, 64), nn.GELU(), layers.Linear(64, 32))
    ours.load_state_dict(model.state_dict())
    x = torch.randn(2, 16, 32)
    exact = model(x)
    layers.parallelize(model)
    for _ in range(2):
        with fp8.autocast(recipe=recipe):
            found, expected = model(x), ours(x)
        (found.square().sum() + expected.square().sum()).backward()
    assert torch.equal(found, expected)
    assert 1e-3 < (found - exact).norm() / exact.norm() < 0.1
    torch.testing.assert_close(gradients_of(model), gradients_of(ours), rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_model_trains_alike(rank):
    start(tp=2)
    for split in (False, True):
        compile_layers = lambda model: [one.compile(backend="aot_eager") for one in model.blocks]  # noqa: E731
        assert_plain_trains_alike(
            PlainModel(), PLAN, prepare=compile_layers, sequence_parallel=split
        )
