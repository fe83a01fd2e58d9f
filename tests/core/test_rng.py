"""Random values depend on the seed, the name and the global index, or on a user's generator."""

import math
import resource

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, empty
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fp8
import layers
import parallel_state as ps
from layers._modules.dropout import ActivationDropout
from parallel_state import ShardSpec, rng
from parallel_state.rng import _counter, _fill
from tests.fp8_tests.common import assert_equal
from tests.layer_tests.cases import draw, own
from tests.ranks import on_ranks, run_ranks


def test_the_generator_is_splitmix64():
    def splitmix(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    words = [splitmix((1234567 + index * 0x9E3779B97F4A7C15) % 2**64) for index in range(1, 1001)]
    # The published outputs for this seed.
    assert words[:2] == [6457827717110365317, 3203168211198807973]
    found = _counter.unit_interval_(_counter.counters(1234567, [torch.arange(1, 1001)], [1]))
    assert found.tolist() == [((word >> 12 ^ 2**51) + 0.5) / 2**52 for word in words]


@st.composite
def boxes(draw):
    shape = draw(st.lists(st.integers(0, 13), max_size=3))
    offsets = [draw(st.integers(0, size)) for size in shape]
    sizes = [
        draw(st.integers(0, size - offset)) for size, offset in zip(shape, offsets, strict=True)
    ]
    return ShardSpec.box(shape, offsets, sizes)


DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])


@settings(max_examples=200)
@given(spec=boxes(), dtype=DTYPES, kind=st.sampled_from(["normal_", "uniform_"]))
def test_a_shard_is_its_slice_of_the_whole_draw(spec, dtype, kind):
    fill, where = getattr(rng, kind), spec.pieces[0].in_whole
    whole = fill(torch.empty(spec.global_shape, dtype=dtype), None, -1.0, 2.0, name="w")
    ours, theirs = (torch.Generator().manual_seed(5) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fill, "_CHUNK", 32)  # so that small tensors cross many chunks
        assert_equal(
            fill(torch.empty(spec.local_shape, dtype=dtype), spec, -1.0, 2.0, name="w"),
            whole[where],
        )
        for _ in range(2):
            expected = getattr(torch.empty(spec.global_shape, dtype=dtype), kind)(
                -1.0, 2.0, generator=theirs
            )
            assert_equal(
                fill(torch.empty(spec.local_shape, dtype=dtype), spec, -1.0, 2.0, generator=ours),
                expected[where],
            )
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_a_reseeded_generator_is_honoured_by_layers():
    generator = torch.Generator()
    for seed in (1, 2):
        context = ps.ParallelContext.offline(ps.Layout(2, tp=2), 1)
        options = {"activation": "swiglu", "set_parallel_mode": True, "context": context}
        mlp = layers.LayerNormMLP(8, 6, generator=generator.manual_seed(seed), **options)
        reference = torch.Generator().manual_seed(seed)
        fc1, fc2 = (
            torch.empty(shape).normal_(0, 0.023, generator=reference) for shape in [(12, 8), (8, 6)]
        )
        assert_equal(
            [mlp.fc1_weight.data, mlp.fc2_weight.data], [fc1[[3, 4, 5, 9, 10, 11]], fc2[:, 3:]]
        )
        assert torch.equal(generator.get_state(), reference.get_state())


@on_ranks(4)
def test_dtensors_need_no_spec(rank):
    mesh = ps.initialize_model_parallel(2).device_mesh("dp", "tp")
    for shape in [(5, 7), (1, 3)]:  # uneven, and empty on some ranks
        for placements in [(Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Shard(1))]:
            tensor = empty(shape, device_mesh=mesh, placements=placements)
            assert_equal(
                rng.uniform_(tensor, name="w").full_tensor(),
                rng.uniform_(torch.empty(shape), name="w"),
            )
            ours, theirs = (torch.Generator().manual_seed(3) for _ in range(2))
            assert_equal(
                rng.normal_(tensor, generator=ours).full_tensor(),
                torch.randn(shape, generator=theirs),
            )
            assert torch.equal(ours.get_state(), theirs.get_state())

    both = fully_shard(
        parallelize_module(torch.nn.Linear(3, 10), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"]
    )
    assert_equal(
        rng.normal_(both.weight, name="w").full_tensor().data,
        rng.normal_(torch.empty(10, 3), name="w"),
    )
    with pytest.raises(ps.ArgumentError, match="Redistribute"):
        rng.normal_(distribute_tensor(torch.ones(2), mesh["tp"], [Partial()]))


@on_ranks(1, backend=None)
def test_cost_follows_the_shard_and_not_the_whole(rank):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shard = rng.normal_(
        torch.empty(4, 4), ShardSpec.box((2**30, 2**30), (2**29, 7), (4, 4)), name="huge"
    )
    assert len(shard.unique()) == 16
    # 256 MB whole.
    rng.uniform_(shard, ShardSpec.box((2**13, 2**13), (9, 7), (4, 4)), generator=torch.Generator())
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 40_000  # kB


def correlation(a, b):
    """In standard errors."""
    return abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1]) * math.sqrt(
        a.numel()
    )


def test_initial_values_have_the_right_statistics():
    x = rng.normal_(torch.empty(512, 1024, dtype=torch.float64), None, 3.0, 2.0, name="a")
    u = rng.uniform_(torch.empty(512, 1024, dtype=torch.float64), name="b")
    steps = torch.linspace(0, 1, x.numel(), dtype=torch.float64)
    for unit in (torch.special.ndtr((x - 3) / 2), u):  # Kolmogorov and Smirnov's test, at 0.1%
        assert (unit.flatten().sort().values - steps).abs().max() * math.sqrt(x.numel()) < 1.95
    ps.manual_seed(1)
    other_seed = rng.uniform_(torch.empty_like(u), name="b")
    for a, b in [
        (x, u),
        (u, other_seed),
        (u[1:], u[:-1]),
        (u[:, 1:], u[:, :-1]),
        (x[::2].abs(), x[1::2].abs()),
    ]:
        assert correlation(a, b) < 4
    assert rng.uniform_(torch.empty(10_000, dtype=torch.bfloat16)).max() < 1


def mask_of(name="drop", p=0.3, shape=(64, 8, 512), split=False):
    site = layers.LayerNorm(1, name=name)._config
    return ActivationDropout("p", p, site, split)(torch.ones(shape), True)


def test_dropout_masks_have_the_right_statistics():
    with rng.batch(1, 0):
        first, again, other = mask_of(), mask_of(), mask_of("other")
    with rng.batch(2, 0):
        later = mask_of()
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    kept = (first > 0).double()
    for axes in [(0, 1, 2), (0, 1), (2,)]:  # overall, for each feature, and for each token
        means = kept.mean(axes)
        errors = (means - 0.7) / math.sqrt(0.21 * means.numel() / kept.numel())
        assert errors.abs().max() < 4.5 and (means.numel() == 1 or 0.85 < errors.std() < 1.15)
    neighbours = [
        (first.narrow(dim, 1, n - 1), first.narrow(dim, 0, n - 1))
        for dim, n in enumerate(first.shape)
    ]
    for a, b in [
        (first, again),
        (first, other),
        (first, later),
        (mask_of(), mask_of()),
        *neighbours,
    ]:
        assert correlation(a, b) < 4
    assert not mask_of(p=1.0).any()


@pytest.mark.parametrize(
    "layout", [ps.Layout(2, tp=2), ps.Layout(4, tp=4), ps.Layout(4, tp=2, pp=2)], ids=str
)
def test_initial_values_do_not_depend_on_the_layout(layout):
    def build():
        mixed = torch.nn.Sequential(
            layers.Linear(8, 8, parallel_mode="row", init_method=torch.nn.init.xavier_uniform_),
            layers.TransformerLayer(
                8, 8, 4, num_gqa_groups=2, activation="swiglu", set_parallel_mode=True
            ),
        )
        return [
            layers.full_state_dict(model)
            for model in (layers.GPT(11, 8, 3, 4), mixed)[: 3 - layout.pp]
        ]

    def body(rank):
        torch.manual_seed(7 + rank)  # without manual_seed, rank 0's counts
        with ps.use(ps.create_context(layout)):
            return build()

    ps.manual_seed(7)
    expected = build()
    for found in run_ranks(layout.world_size, body):
        assert_equal(found, expected)


def test_unnamed_layers_differ_from_each_other_and_between_stages():
    stages = [ps.ParallelContext.offline(ps.Layout(2, pp=2), rank) for rank in (0, 0, 1)]
    weights = [layers.Linear(4, 4, context=stage).weight for stage in (stages[0], *stages)]
    assert [torch.equal(weights[0], other) for other in weights[1:]] == [False, True, False]


@pytest.mark.parametrize("layout", [ps.Layout(4, tp=2), ps.Layout(8, tp=2, cp=2)], ids=str)
def test_shards_get_their_slice_of_one_mask_and_replicas_the_same(layout):
    with rng.batch(3, 0):
        whole = mask_of(shape=(8, 4, 32))
    outside = []
    for rank in range(layout.world_size):
        context, first = ps.ParallelContext.offline(layout, rank), 2 * layout.index(rank, "dp")
        with ps.use(context):
            for split in (False, True):
                expected = own(
                    layers.split_sequence(whole[:, first : first + 2]), 0 if split else None
                )
                with rng.batch(3, first):
                    assert_equal(mask_of(shape=expected.shape, split=split), expected)
            ps.manual_seed(0)
            outside.append(mask_of(shape=(4, 2, 32)))
    assert (
        torch.equal(outside[0], outside[1])
        and len(torch.stack(outside).unique(dim=0)) == layout.world_size // 2
    )


@pytest.mark.parametrize("use_fp8", [False, True])
@pytest.mark.parametrize("axis", ["tp", "cp"])
@on_ranks(2)
def test_a_users_own_loop_is_invariant_and_recompute_repeats_it(rank, axis, use_fp8):
    def run(x, first, call=lambda layer, x: layer(x)):
        options = {
            "hidden_dropout": 0.4,
            "attention_dropout": 0.4,
            "set_parallel_mode": True,
            "sequence_parallel": True,
        }
        layer, x = (
            layers.TransformerLayer(16, 32, 4, name="layers.0", **options),
            x.clone().requires_grad_(),
        )
        with (
            rng.batch(1, first),
            fp8.autocast(use_fp8, recipe=fp8.DelayedScaling(reduce_amax=ps.is_initialized())),
        ):
            y = call(layer, x)
        y.square().sum().backward()
        return torch.stack([y.detach(), x.grad], -1)

    ps.manual_seed(0)
    x = draw(8, 4, 16).float()
    whole = run(x, 0)
    with ps.use(ps.create_context(ps.Layout(2, **{axis: 2}))):
        part, expected = (own(layers.split_sequence(tensor[:, 2:]), 0) for tensor in (x, whole))
        torch.testing.assert_close(
            run(part, 2), expected, rtol=1e-4, atol=1e-3 if use_fp8 else 1e-5
        )
        assert_equal(run(part, 2, layers.checkpoint), run(part, 2))


@on_ranks(2)
def test_fused_attention_dropout_differs_between_shards_and_leaves_torchs_generator(rank):
    ps.initialize_model_parallel(2)
    ps.manual_seed(0)
    options = {"hidden_dropout": 0, "attention_dropout": 0.5, "set_parallel_mode": True}
    layer, seen = layers.TransformerLayer(8, 8, 2, init_method=torch.nn.init.ones_, **options), []
    torch.nn.init.ones_(layer.self_attention.layernorm_qkv.layer_norm_bias)
    layer.self_attention.proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    before = torch.get_rng_state()
    with torch.profiler.profile() as profile:
        layer(torch.ones(16, 2, 8)), layer(torch.ones(16, 2, 8))
    assert "aten::scaled_dot_product_attention" in {event.name for event in profile.events()}
    both = layers.mappings.gather_from_sequence_parallel_region(torch.stack(seen))
    assert len(both.unique(dim=0)) == 4 and torch.equal(torch.get_rng_state(), before)
