"""`parallelize` on modules in plain torch, beside the unconverted ones."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8
import layers
import parallel_state as ps
from layers._convert import is_fused
from tests.marks import slow
from tests.ranks import on_ranks, take_a_gpu
from tests.training.common import alone, start, whole_gradients

from .common import (
    ATTENTION_PLAN,
    PLAN,
    GatedMlp,
    PlainModel,
    assert_gradients,
    assert_plain_trains_alike,
    collectives_of,
    gradients_of,
    plain_loss,
    plain_step,
    text,
)

MLP_PLAN = ATTENTION_PLAN | {"blocks.*.mlp.up": "colwise", "blocks.*.mlp.down": "rowwise"}


class Mlp(nn.Module):
    """`body(self, x)` is its forward pass."""

    def __init__(self, body, hidden, parts=1):
        super().__init__()
        self.body = body
        self.up = nn.Linear(hidden, parts * 2 * hidden)
        self.down = nn.Linear(2 * hidden, hidden)
        self.side = nn.Parameter(torch.rand(hidden))
        self.slope = nn.Parameter(torch.tensor(0.3))
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return self.body(self, x)


def plain(mlp, x):
    return mlp.down(mlp.dropout(F.gelu(mlp.up(x))))


def uses_its_input_again(mlp, x):
    return mlp.down(F.gelu(mlp.up(x))) * (x @ mlp.side)[..., None] + x


def changes_its_input(mlp, x):
    x = x.clone()
    with torch.no_grad():
        mlp.up(x)
    return mlp.down(mlp.up(x.mul_(2))).mul_(0.5)


def gated(mlp, x):
    gate, value = mlp.up(x).chunk(2, -1)
    return mlp.down(gate.tanh() * value)


def with_slope(mlp, x):
    return mlp.down(F.gelu(mlp.up(x) * mlp.slope.exp()))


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


def normalizes(mlp, x):
    return mlp.down(F.normalize(mlp.up(x), dim=-1))


def drops(mlp, x):
    return mlp.down(F.dropout(mlp.up(x), 0.1, mlp.training))


def drops_at_the_end(mlp, x):
    return F.dropout(mlp.down(mlp.up(x)), 0.1, mlp.training)


@on_ranks(2)
def test_the_first_pass_refuses_what_the_plan_gets_wrong(rank):
    start(tp=2)

    def run(body, parts=1, **options):
        model = layers.parallelize(PlainModel(partial(Mlp, body, parts=parts)), MLP_PLAN, **options)
        model.eval()(text(8)) if body in (drops, drops_at_the_end) else None
        return model.train()(text(8))

    with pytest.raises(ps.LayoutError, match=r"blocks.0.mlp.slope.*'blocks.\*.mlp.slope': 'repl"):
        run(with_slope)
    with pytest.raises(ps.LayoutError, match=r"blocks.0.mlp \(Mlp\) calls chunk.*packed_colwise"):
        run(gated, parts=2)
    with pytest.raises(ps.LayoutError, match=r"calls normalize\(\) across .* blocks.0.mlp.up"):
        run(normalizes)
    with pytest.raises(ps.LayoutError, match=r"blocks.0.mlp \(Mlp\) calls dropout.*nn.Dropout"):
        run(drops)
    with pytest.raises(ps.LayoutError, match=r"calls dropout"):
        run(drops_at_the_end, sequence_parallel=True)
    run(drops_at_the_end)  # every rank draws the same mask for the same tensor
    with ps.allow("conversion"):
        run(drops)


def keeps_its_heads(mlp, x):
    return mlp.down(mlp.up(x).view(*x.shape[:2], 4, 8).flatten(2))


def unpacks(mlp, x):
    return mlp.down(mlp.up(x).view(*x.shape[:2], 2, -1, 4).prod(2).flatten(2))


def reads_a_weight(mlp, x):
    return mlp.up(x) @ mlp.down.weight.T


def mixes_tokens(mix, forward, x):
    return forward(x) + mix(x)


@on_ranks(2)
def test_the_first_pass_refuses_code_that_needs_a_whole_tensor(rank):
    start(tp=2)
    for body, parts, message in (
        (keeps_its_heads, 1, r"calls view\(\) on this rank's part of .*mlp.up, which fails: shape"),
        (unpacks, 2, r"calls view\(\) across the output features of blocks.0.mlp.up"),
        (reads_a_weight, 1, r"blocks.0.mlp \(Mlp\) computes with blocks.0.mlp.down.weight"),
    ):
        model = layers.parallelize(PlainModel(partial(Mlp, body, parts=parts)), MLP_PLAN)
        with pytest.raises(ps.LayoutError, match=message):
            model(text(8))
    for mix, message in (
        (lambda x: F.pad(x, (0, 0, 1, -1)), "pad.. along the sequence"),
        (lambda x: torch.cat([x[:, 1:], x[:, :1]], 1), "__getitem__.. along the sequence"),
        (lambda x: x.square().mean(), "mean.. along the sequence"),
        (lambda x: x.cumsum(-2), "cumsum.. along the sequence"),
        (lambda x: x * torch.ones(8, 1), "part of the sequence, which fails"),
        (lambda x: F.pad(x[..., 1:], (0, 1)).softmax(-1), None),  # each token alone
    ):
        model = PlainModel()
        model.blocks[1].forward = partial(mixes_tokens, mix, model.blocks[1].forward)
        layers.parallelize(model, PLAN, sequence_parallel=True)
        with pytest.raises(ps.LayoutError, match=message) if message else nullcontext():
            model(text(8))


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


@on_ranks(2)
def test_a_partial_gradient_that_is_complete_is_refused(rank):
    start(tp=2)
    for plan, path, split in (
        (PLAN, "blocks.*.norm2", False),  # before a column
        (PLAN, "blocks.*.scale", False),  # after a row
        (PLAN, "positions", True),
        ({}, "blocks.1.mlp.w2", False),  # with no split layer at all
    ):
        plan = plan | {path: "replicated_with_grad_allreduce"}
        model = layers.parallelize(PlainModel(), plan, sequence_parallel=split)
        with pytest.raises(ps.LayoutError, match=f"{path}.* would multiply its grad"):
            model(text(8))


def offline(**sizes):
    layout = ps.Layout(4, **sizes)
    return ps.ParallelContext.offline(layout, rank=0)


def sequential():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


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


class Skips(PlainModel):
    def forward(self, ids):
        x = first = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x + first)


class Loops(PlainModel):
    def forward(self, ids):
        x = self.embedding(ids)
        for block in [*self.blocks] * 2:
            x = block(x)
        return self.head(x)


def keeps_a_loss(mlp, x):
    mlp.loss = x.square().mean()
    return plain(mlp, x)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        slow(Skips, "uses the output of embedding"),
        slow(Loops, "layers twice"),
        slow(partial(PlainModel, partial(Mlp, keeps_a_loss)), "mlp.loss looks like an auxiliary"),
    ],
)
@on_ranks(2)
def test_a_pipeline_refuses_what_its_stages_cannot_pass_on(rank, kind, message):
    start(pp=2)
    model = layers.parallelize(kind())
    if rank == 1:
        with pytest.raises(ps.StateError, match="cannot be called on its own"):
            model(text())
    with pytest.raises(ps.ParallelStateError, match=message):
        plain_step(model, text())


@on_ranks(2)
def test_all_stages_have_a_buffer_that_is_outside_the_layers(rank, tmp_path):
    def build(scale):
        model = PlainModel()
        model.register_buffer("frequencies", scale * torch.arange(4.0))
        return layers.parallelize(model)

    start(pp=2)
    layers.save_checkpoint(tmp_path, build(2))
    layers.load_checkpoint(tmp_path, model := build(0))
    assert model.frequencies.tolist() == [0, 2, 4, 6]
    assert torch.equal(layers.full_state_dict(model)["frequencies"], model.frequencies)


@on_ranks(2)
def test_a_head_that_is_registered_too_early_is_refused_without_a_backward_pass(rank):
    start(pp=2)
    model = PlainModel()
    blocks = model.blocks
    del model.blocks
    model.blocks = blocks
    pipeline = layers.Pipeline(layers.parallelize(model), plain_loss, microbatches=2)
    with pytest.raises(ps.ParallelStateError, match="uses the output of norm"):
        pipeline.predict(text().chunk(2))


@on_ranks(2)
def test_a_sequential_is_split_between_any_two_modules(rank):
    start(pp=2)
    torch.manual_seed(0)
    reference = sequential()
    model = layers.parallelize(copy.deepcopy(reference))
    x = torch.randn(4, 4)
    reference(x).square().sum().backward()
    pipeline = layers.Pipeline(model, lambda y, _: y.square().sum(), microbatches=2)
    pipeline.step(x.chunk(2), [None] * 2, step=0)
    assert [name for name, _ in model.named_parameters()] == [
        f"{2 * rank}.weight",
        f"{2 * rank}.bias",
    ]
    assert_gradients(model, gradients_of(reference))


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
    assert earlier.requires_grad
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


class Clamped(GatedMlp):
    def forward(self, x):
        return self.w2(F.silu(self.w1(x).clamp(max=7)) * self.w3(x))


class ExactGelu(GatedMlp):
    def forward(self, x):
        return self.w2(F.gelu(self.w1(x)) * self.w3(x))


class DropsInTraining(GatedMlp):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.1, self.training)


@pytest.mark.parametrize("kind", [GatedMlp, Clamped, ExactGelu, DropsInTraining])
def test_an_mlp_is_fused_only_if_it_computes_the_same(kind):
    model = kind(8).eval()
    state = torch.get_rng_state()
    converted = layers.parallelize(copy.deepcopy(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert is_fused(converted.w1) == (kind is GatedMlp)
    x = 10 * torch.randn(2, 3, 8)
    torch.testing.assert_close(converted(x), model(x))


class Norm(nn.Module):
    def __init__(self, offset, centres):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.eps, self.offset, self.centres = 1e-6, offset, centres

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        return (
            x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (self.weight + self.offset)
        )


@pytest.mark.parametrize(("offset", "centres"), [(0, False), (1, False), (2, False), (0, True)])
def test_a_norm_is_fused_only_if_it_computes_the_same(offset, centres):
    model = Norm(offset, centres)
    x = torch.randn(2, 3, 8)
    y = layers.parallelize(copy.deepcopy(model))(x)
    torch.testing.assert_close(y, model(x))
    is_ours = y.grad_fn.name() != "MulBackward0"
    assert is_ours == (offset < 2 and not centres)


def test_a_fusion_keeps_hooks_and_a_norms_own_dtype():
    class Gated(GatedMlp):
        def forward(self, x):
            return self.w2(self.activation(self.w1(x)) * self.w3(x))

    class Norm(nn.RMSNorm):
        def forward(self, x):
            return F.rms_norm(x, (4,), eps=self.eps).to(self.weight.dtype) * self.weight

    model = nn.Sequential(Norm(4, eps=1e-5), Gated(4)).bfloat16()
    model[1].activation = nn.SiLU()
    assert is_fused(layers.parallelize(model)[1].w1)
    seen = []
    for register in (
        model[1].activation.register_forward_hook,
        model[1].w2.register_full_backward_hook,
    ):
        with register(lambda module, *_: seen.append(module)):
            model(torch.randn(2, 3, 4)).sum().backward()
    assert seen == [model[1].activation, model[1].w2]


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_model_trains_alike(rank):
    start(tp=2)
    for split in (False, True):
        compile_layers = lambda model: [one.compile(backend="aot_eager") for one in model.blocks]  # noqa: E731
        assert_plain_trains_alike(
            PlainModel(), PLAN, prepare=compile_layers, sequence_parallel=split
        )


@pytest.mark.gpu
@on_ranks(4, backend="nccl")
def test_it_trains_alike_on_nccl(rank):
    device = take_a_gpu(rank, 4)
    start(tp=2, pp=2)
    assert_plain_trains_alike(PlainModel(), PLAN, device=device, sequence_parallel=True)
