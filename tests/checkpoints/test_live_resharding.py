"""`reshard` gives a live model what a save and a load would."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8
import layers
import parallel_state as ps
from parallel_state._sharding import local
from tests.checkpoints.models import (
    Block,
    adam,
    assert_same,
    layout,
    snapshot,
    train,
    train_with_invariant_dropout,
)
from tests.ranks import on_ranks

RECIPE = fp8.DelayedScaling(amax_history_len=4)


class Run:
    """A GPT on the current layout, with tied embeddings, and all that trains it."""

    def __init__(self, seed, *, experts=False, uses_fp8=False, fsdp=False, dtype=torch.float32):
        self.context = ps.current()
        ps.manual_seed(seed)
        moe = {"num_experts": 4, "top_k": 2, "bias_update_rate": 0.01} if experts else None
        self.chunks = [
            layers.GPT(64, 64, 4, 4, moe=moe, params_dtype=dtype, vp_stage=chunk)
            for chunk in range(self.context.layout.vpp or 1)
        ]
        self.model = [layers.data_parallel(chunk, fsdp=fsdp) for chunk in self.chunks]
        self.optimizer = adam(nn.ModuleList(self.chunks), lr=0.01 * (1 + seed))
        self.balancer = layers.Balancer(self.model) if experts else None
        self.manager = fp8.Fp8Manager(self.model, RECIPE) if uses_fp8 else None

    def step(self):
        count = self.context.layout.pp
        tokens = torch.randint(64, (17, count), generator=torch.Generator().manual_seed(0))
        inputs, targets = (layers.split_sequence(x).split(1, 1) for x in (tokens[:-1], tokens[1:]))
        pipeline = layers.Pipeline(
            self.model,
            lambda logits, target: self.chunks[-1].loss(logits, target).mean(),
            microbatches=count,
            activation_shape=(16 // self.context.layout.cp, 1, 64),
        )
        balancing = self.balancer.step(16 * count) if self.balancer else nullcontext()
        with fp8.autocast(self.manager is not None, recipe=RECIPE), balancing:
            pipeline.step(inputs, targets)
        for updated in filter(None, (self.manager, self.balancer)):
            updated.update()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        """All that is on this rank."""

        def plain(values):
            return {k: local(v).clone() for k, v in values.items() if isinstance(v, torch.Tensor)}

        saved = self.optimizer.state_dict()
        return {
            "model": [plain(chunk.state_dict()) for chunk in self.chunks],
            "moments": {number: plain(state) for number, state in saved["state"].items()},
            "rates": [group["lr"] for group in saved["param_groups"]],
        }


def random_side(draw, experts):
    """Some of four ranks, a layout of them, and how the model is held."""
    size = draw.choice([1, 2, 2, 4, 4])
    choices = itertools.product([1, 2, 4], [1, 2], [1, 2], [1, 2, 4] if experts else [1], [1, 2])
    fitting = [
        {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "etp": etp if experts else tp}
        for tp, pp, cp, ep, etp in choices
        if size % (tp * pp * cp) == 0 and size % (etp * ep * pp) == 0
    ]
    sizes = draw.choice(fitting)
    if sizes["pp"] > 1 and draw.random() < 0.5:
        sizes["vpp"] = 2
    return sorted(draw.sample(range(4), size)), sizes, draw.random() < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(7), range(7, 14)], ids=str)
@on_ranks(4, timeout=300)
def test_between_random_layouts_it_equals_a_save_and_a_load_to_the_bit(rank, tmp_path, seeds):
    for seed in seeds:
        draw = random.Random(seed)
        kind = {"experts": draw.random() < 0.5, "uses_fp8": draw.random() < 0.4}
        with_optimizer = draw.random() < 0.7
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64])
        bucket_bytes = draw.choice([3000, 50_000, 1 << 20])

        def passed(run, with_optimizer=with_optimizer):
            return run and run.model, run.optimizer if run and with_optimizer else None

        source = moved = loaded = None
        ranks, sizes, fsdp = random_side(draw, kind["experts"])
        with layout(len(ranks), ranks, **sizes) as context:
            if context is not None:
                source = Run(0, fsdp=fsdp, **kind)
                source.step()
                layers.save_checkpoint(tmp_path, *passed(source))
        ranks, sizes, fsdp = random_side(draw, kind["experts"])
        with layout(len(ranks), ranks, **sizes) as context:
            if context is not None:
                moved, loaded = (Run(1, fsdp=fsdp, dtype=dtype, **kind) for _ in range(2))
                before = moved.state()
                layers.load_checkpoint(tmp_path, *passed(loaded))

        (models, optimizers) = zip(passed(source), passed(moved), strict=True)
        layers.reshard(
            *models,
            source_optimizer=optimizers[0],
            target_optimizer=optimizers[1],
            bucket_bytes=bucket_bytes,
        )
        if moved is not None:
            assert_same(moved.state(), loaded.state())
            assert bool(moved.state()["moments"]) == with_optimizer
            with pytest.raises(AssertionError):
                assert_same(moved.state(), before)


@on_ranks(3)
def test_a_run_that_changes_its_layout_keeps_its_curve_and_its_dropout(rank):
    def build(seed):
        ps.manual_seed(seed)
        model = Block(dropout=0.1, params_dtype=torch.float64)
        return model, adam(model, lr=0.01 * seed)

    with ps.use(None):
        expected = train_with_invariant_dropout(*build(1), range(8))
    model = optimizer = None
    for turn, ranks in enumerate([[0, 1], [1, 2], [0, 1, 2], [2]]):
        with layout(len(ranks), ranks, tp=len(ranks)) as context:
            seed = 1 if model else 1 + turn  # a process has one, which is still the source's
            new_model, new_optimizer = build(seed) if context else (None, None)
            if turn:
                layers.reshard(
                    model, new_model, source_optimizer=optimizer, target_optimizer=new_optimizer
                )
            model, optimizer = new_model, new_optimizer
            if context:
                losses = train_with_invariant_dropout(
                    model, optimizer, range(2 * turn, 2 * turn + 2)
                )
                assert losses == pytest.approx(expected[2 * turn : 2 * turn + 2], abs=1e-11)


def with_buffer(dtype):
    model = nn.Sequential(layers.Linear(8, 8, parallel_mode="column", params_dtype=dtype))
    model.register_buffer("bias", torch.zeros(4, dtype=dtype))
    model.register_buffer("count", torch.tensor(0))
    return model


@on_ranks(2)
def test_buffers_arrive_and_dtypes_are_converted(rank):
    with layout(2, tp=2):
        source = with_buffer(torch.float32)
    source.bias.copy_(torch.tensor([0.1, 0.2, 0.3, 1001.0]))
    source.count.fill_(2**40 + 1)
    whole = layers.full_state_dict(source)
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        with layout(2):
            target = with_buffer(dtype)
        layers.reshard(source, target)
        assert_same(target.bias, source.bias.to(dtype))
        assert_same(target[0].weight.detach(), whole["0.weight"].to(dtype))
        assert target.count == 2**40 + 1


@on_ranks(2)
def test_a_rank_receives_only_what_it_lacks_and_in_the_narrower_dtype(rank):
    with layout(2, tp=2):
        source, alike = (layers.Linear(8, 6, bias=False, parallel_mode="column") for _ in range(2))
    with layout(2):
        whole = layers.Linear(8, 6, bias=False, params_dtype=torch.bfloat16)
    assert layers.reshard(source, alike).bytes_received == 0
    plan = layers.reshard(source, whole)
    assert plan.bytes_received == plan.bytes_sent == 3 * 8 * 2
    assert layers.reshard(whole, source).bytes_received == 0


@on_ranks(2)
def test_expert_shards_are_joined_and_one_wrong_shape_stops_all_before_any_write(rank):
    def build(seed, width=8):
        ps.manual_seed(seed)
        return nn.Sequential(layers.MoE(8, 16, 4), layers.Linear(8, width))

    with layout(2, tp=2, etp=2):
        source = build(0)
    with layout(2):
        expected, target = build(0), build(1)
        misfit = build(1, width=8 + rank)
    layers.reshard(source, target)
    assert_same(target.state_dict(), expected.state_dict())
    before = snapshot(misfit)
    with pytest.raises(ps.ArgumentError, match=r"does not fit the target.*1\.weight"):
        layers.reshard(source, misfit)
    assert_same(snapshot(misfit), before)


@on_ranks(2)
def test_a_plan_follows_training_and_parameters_that_are_allocated_anew(rank, tmp_path):
    with layout(2, pp=2):
        source = Run(0)
    with layout(2):
        moved, loaded = Run(1), Run(1)
    plan = layers.reshard(source.model, moved.model)
    for _ in range(3):
        with ps.use(source.context):
            source.step()
        for parameter in [*source.chunks[0].parameters(), *moved.chunks[0].parameters()]:
            old = parameter.data
            parameter.data = old.clone()  # as offloading does
            old.fill_(float("nan"))
        plan()
        layers.save_checkpoint(tmp_path, source.model)
        layers.load_checkpoint(tmp_path, loaded.model)
        assert_same(moved.state(), loaded.state())


@on_ranks(2)
def test_a_plan_checks_afresh(rank):
    with layout(2, tp=2):
        source = with_buffer(torch.float32)
    with layout(2):
        target = with_buffer(torch.float32)
    plan = layers.reshard(source, target)
    source.bias += 1
    if rank == 1:
        target.bias = torch.zeros(5)
    with pytest.raises(ps.ArgumentError, match="bias"):
        plan()
    assert not target.bias.any()
    target.bias = torch.zeros(4)
    plan()
    assert target.bias.tolist() == [1] * 4


@pytest.mark.parametrize("recipe", [None, fp8.Float8CurrentScaling()], ids=["plain", "fp8"])
@on_ranks(2)
def test_nothing_of_the_old_weights_outlives_a_transfer(rank, recipe):
    def build(seed):
        ps.manual_seed(seed)
        return layers.LayerNormMLP(32, 64, set_parallel_mode=True)

    def output_of(model, **options):
        with torch.no_grad(), fp8.autocast(recipe is not None, recipe=recipe):
            return model(torch.linspace(-1, 1, 512).view(16, 32), **options)

    with layout(2, tp=2):
        source = build(0)
    with layout(2):
        target, fresh = build(1), build(0)
        output_of(target, is_first_microbatch=True)
        layers.reshard(source, target)
        assert_same(output_of(target, is_first_microbatch=False), output_of(fresh))
        with fp8.cache_weights(target):
            layers.reshard(build(1), target)
            output_of(target)
            layers.reshard(source, target)
            assert_same(output_of(target), output_of(fresh))


@on_ranks(2)
def test_masters_that_stay_behind_do_not_bring_the_old_weights_back(rank):
    with layout(2, tp=2):
        ps.manual_seed(0)
        source = Block()
    with layout(2):
        ps.manual_seed(1)
        target = Block(params_dtype=torch.bfloat16)
        optimizer = layers.WholeTensorOptimizer(target, torch.optim.SGD, lr=0.0)
        layers.reshard(source, target)
        received = snapshot(target)
        train(target, optimizer, range(1))
    assert_same(snapshot(target), received)


@on_ranks(2)
def test_one_ranks_mistake_is_an_error_on_all(rank):
    with layout(2, tp=2):
        source, target = Block(), Block()
    optimizer = adam(target)
    first = rank == 0
    for arguments, options, message in [
        ((source if first else None, target), {}, "source's context includes rank 1"),
        ((source, None), {}, "No rank passed a target"),
        ((source, target), {"target_optimizer": optimizer}, "no source_optimizer"),
        ((source, target), {"source_optimizer": adam(source) if first else None}, "not rank 1"),
        ((source, target), {"bucket_bytes": 100 + rank}, "bucket_bytes"),
        ((source, target if first else "gpt"), {}, "holds str"),
    ]:
        with pytest.raises(ps.ParallelStateError, match=message):
            layers.reshard(*arguments, **options)
    layers.reshard(source, target)
    dist.barrier()
