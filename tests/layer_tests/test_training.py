"""Pipelines, data parallelism, experts and clipping beside one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layers
import parallel_state as ps
from layers import mappings
from tests.layer_tests.cases import assert_near, draw
from tests.ranks import on_ranks, run_ranks

VOCAB, HIDDEN, LENGTH, SAMPLES = 11, 16, 8, 8
DOUBLE = {"params_dtype": torch.float64}


class Job:
    """A GPT of five layers with dropout on a context, or on one process."""

    def __init__(
        self, context, microbatches=1, split=False, fsdp=False, deferred=False, recompute=False
    ):
        self.context, layout = context, context.layout if context else ps.Layout(1)
        options = {"dropout": 0.2, "sequence_parallel": split, "recompute": recompute, **DOUBLE}
        with ps.use(context):
            chunks = [
                layers.GPT(VOCAB, HIDDEN, 5, 2, vp_stage=v, **options)
                for v in range(layout.vpp or 1)
            ]
        self.model = [layers.data_parallel(chunk, fsdp=fsdp) for chunk in chunks]
        self.samples = SAMPLES // layout.dp
        self.first = layout.index(context.rank if context else 0, "dp") * self.samples
        self.size = self.samples // microbatches
        self.pipeline = layers.Pipeline(
            self.model,
            lambda logits, target: chunks[-1].loss(logits, target).sum() / (LENGTH * SAMPLES),
            microbatches=microbatches,
            activation_shape=(
                LENGTH // layout.cp // (layout.tp if split else 1),
                self.size,
                HIDDEN,
            ),
            deferred=deferred,
        )
        self.optimizer = torch.optim.SGD([p for chunk in chunks for p in chunk.parameters()], 0.5)

    def batches(self, seed):
        tokens = torch.randint(
            VOCAB, (LENGTH + 1, SAMPLES), generator=torch.Generator().manual_seed(seed)
        )
        tokens = tokens[:, self.first : self.first + self.samples]
        return [
            layers.split_sequence(x, context=self.context).split(self.size, 1)
            for x in (tokens[:-1], tokens[1:])
        ]

    def train(self):
        """Three steps, each with an evaluation. The second accumulates over two calls."""
        figures = []
        with ps.use(self.context):
            for batches in ([1], [2, 3], [4]):
                figures += [
                    self.pipeline.step(*self.batches(n), step=n, first_sample=self.first)
                    for n in batches
                ]
                figures.append(layers.clip_grad_norm_(self.model, 0.5))
                self.optimizer.step()
                self.optimizer.zero_grad(set_to_none=len(batches) == 1)
                figures.append(self.pipeline.evaluate(*self.batches(0)))
            layers.check_replicas(self.model)
            return {"figures": torch.stack(figures), **layers.full_state_dict(self.model)}


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ps.Layout(2), {"microbatches": 2}),
        (ps.Layout(3, pp=3), {"microbatches": 4, "recompute": True}),
        (ps.Layout(4, pp=2), {"microbatches": 2}),
        (ps.Layout(4, pp=2, vpp=2), {"microbatches": 4, "fsdp": True}),
        (ps.Layout(4, tp=2), {"microbatches": 2, "split": True, "fsdp": True, "deferred": True}),
        (
            ps.Layout(4, tp=2, pp=2, vpp=2),
            {"microbatches": 2, "split": True, "deferred": True, "recompute": True},
        ),
        (ps.Layout(4, cp=2, pp=2, order="pp-cp-dp"), {"microbatches": 8}),
        (ps.Layout(4, tp=2, gtp=2, order="gtp-tp-dp"), {"split": True}),
        (ps.Layout(4, cp=2, gtp=4, gtp_sequence_shards=2), {"fsdp": True}),
    ],
    ids=str,
)
def test_a_layout_trains_the_model_of_one_process(layout, options):
    def body(rank):
        ps.manual_seed(0)
        return Job(ps.create_context(layout), **options).train()

    expected = Job(None).train()
    for found in run_ranks(layout.world_size, body, timeout=240):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


@on_ranks(2)
def test_a_microbatch_of_another_shape_is_an_error_on_every_stage(rank):
    job = Job(ps.initialize_model_parallel(1, 2), 2)
    inputs, targets = job.batches(0)
    before = job.pipeline.evaluate(inputs, targets)
    with pytest.raises(
        ps.ArgumentError, match=r"Microbatch 1 .*\(8, 3\).*buffers are for .*\(8, 4\)"
    ):
        job.pipeline.step([inputs[0], inputs[1][:, :3]], [targets[0], targets[1][:, :3]])
    with pytest.raises(ps.ArgumentError, match="2 microbatches, but got 1"):
        job.pipeline.step(inputs[:1], targets[:1])
    with pytest.raises(ps.LayoutError, match="at least 2"):
        layers.Pipeline(job.model, torch.sub, microbatches=1, activation_shape=(1,))
    assert job.pipeline.evaluate(inputs, targets) == before and job.model[0].training


@on_ranks(2)
def test_a_stage_that_returns_another_shape_is_named(rank):
    ps.initialize_model_parallel(1, 2, distributed_timeout_minutes=2 / 60)
    pipeline = layers.Pipeline(
        layers.Linear(4, 4), torch.dist, microbatches=2, activation_shape=(3, 2, 4)
    )
    with pytest.raises(RuntimeError, match=r"Stage 0 returned \(\(3, 1, 4\)"):
        pipeline.step([torch.ones(3, 1, 4)] * 2, [torch.ones(3, 1, 4)] * 2)


@on_ranks(2)
def test_interleaved_sends_and_receives_are_in_flight_during_compute(rank):
    job, events = Job(ps.initialize_model_parallel(1, 2, 2), 4), []
    job.pipeline.step(*job.batches(0))

    class Watched:
        def __init__(self, kind, work):
            self.kind, self.work = kind, work
            events.append((kind, 1))

        def wait(self):
            events.append((self.kind, -1))
            return self.work.wait()

    for kind in ("send", "recv"):
        real = getattr(dist.ProcessGroup, kind)
        setattr(
            dist.ProcessGroup, kind, lambda *args, kind=kind, real=real: Watched(kind, real(*args))
        )
    in_flight = []
    for chunk in job.model:
        chunk.register_forward_hook(
            lambda *_: in_flight.append(
                {kind for kind, _ in events if sum(n for k, n in events if k == kind) > 0}
            )
        )
    job.pipeline.step(*job.batches(1))
    # The first rank sets the pace, so it needs at once whatever reaches it.
    assert set().union(*in_flight) == [{"send"}, {"send", "recv"}][rank]


@on_ranks(2)
def test_the_deferred_mode_sums_in_one_bucket(rank):
    ps.initialize_model_parallel(2)
    x, real, calls, results = draw(4, 2, HIDDEN, seed=rank), dist.all_reduce, [], []
    dist.all_reduce = lambda *args, **kwargs: calls.append(args) or real(*args, **kwargs)
    for deferred, expected in [(False, 2 * 3 * 2), (True, 1)]:
        ps.manual_seed(0)
        options = {"set_parallel_mode": True, "sequence_parallel": True, **DOUBLE}
        model = nn.Sequential(
            *(layers.TransformerLayer(HIDDEN, HIDDEN, 2, **options) for _ in range(3))
        )
        sync = layers.GradientSync(model, deferred=deferred)
        calls.clear()
        for _ in range(2):
            model(x).square().sum().backward()
        sync.finish()
        assert len(calls) == expected
        results.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*results)


@on_ranks(3)
def test_weights_tied_by_name_start_equal_on_any_stages(rank):
    ps.initialize_model_parallel(1, 3)
    layer = layers.Linear(
        4, 4, name="tied" if rank else "first", generator=torch.Generator().manual_seed(rank)
    )
    sync = layers.GradientSync(layer)
    assert torch.equal(
        layer.weight,
        layers.Linear(4, 4, generator=torch.Generator().manual_seed(min(rank, 1))).weight,
    )
    layer(torch.ones(1, 4)).sum().backward()
    sync.finish()
    assert (layer.weight.grad == (2 if rank else 1)).all()
    assert layers.clip_grad_norm_(layer, 100.0) == pytest.approx((20 * 1 + 20 * 4) ** 0.5)


class Mixture(nn.Module):
    """A dense layer and four experts, of which the first three each take every token."""

    def __init__(self, held):
        super().__init__()
        self.dense = layers.LayerNormMLP(
            8, 8, set_parallel_mode=True, sequence_parallel=True, name="dense", **DOUBLE
        )
        options = {"set_parallel_mode": True, "sequence_parallel": True, **DOUBLE}
        self.held = held
        self.experts = nn.ModuleList(
            layers.LayerNormMLP(8, 8, expert_index=i, **options) for i in held
        )

    def forward(self, x, group=None):
        x = self.dense(x)
        if group is not None:
            x = mappings.gather_from_sequence_parallel_region(x, group=group)
        return sum(
            expert(x).square().sum()
            for index, expert in zip(self.held, self.experts, strict=True)
            if index < 3
        )


@pytest.mark.parametrize(("etp", "fsdp"), [(1, False), (1, True), (2, False)])
@on_ranks(4)
def test_experts_are_summed_on_their_own_group_and_count_once(rank, etp, fsdp):
    ps.manual_seed(0)
    x, reference = draw(4, 3, 8), Mixture(range(4))
    reference(x).backward()
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1e-3)
    torch.optim.SGD(reference.parameters(), 100.0).step()

    context = ps.initialize_model_parallel(
        2, expert_model_parallel_size=2, expert_tensor_parallel_size=etp
    )
    first = 2 * ps.get_expert_model_parallel_rank()
    inner = Mixture(range(first, first + 2))
    model = layers.data_parallel(inner, fsdp=fsdp)
    sync = layers.GradientSync(model)
    model(x[rank : rank + 1], context.group("ep")).backward()
    sync.finish()
    assert (inner.experts[1].fc1_weight.grad is None) == (first == 2)
    assert_near(layers.clip_grad_norm_(model, 1e-3), expected, 1e-11, "norm")
    torch.optim.SGD(model.parameters(), 100.0).step()
    layers.check_replicas(model)
    torch.testing.assert_close(
        layers.full_state_dict(model), reference.state_dict(), rtol=1e-9, atol=1e-12
    )


@on_ranks(2)
def test_data_parallel_sums_once_however_it_accumulates_or_is_rewrapped(rank):
    ps.initialize_model_parallel()
    layer = layers.Linear(4, 4)
    for _ in range(2):
        model = layers.data_parallel(layer)
        layer.zero_grad()
        for _ in range(3):
            model(torch.full((1, 4), 1.0 + rank)).sum().backward()
        assert (layer.weight.grad == 3 * (1 + 2)).all()
        del model
    with pytest.raises(ps.ArgumentError, match="main_grad"):
        layers.data_parallel(layers.Linear(4, 4, fuse_wgrad_accumulation=True))


@on_ranks(4)
def test_check_replicas_names_the_parameter_and_the_ranks(rank):
    ps.initialize_model_parallel(2)
    model = layers.TransformerLayer(HIDDEN, HIDDEN, 2, num_gqa_groups=1, set_parallel_mode=True)
    layers.check_replicas(model)
    with torch.no_grad():
        model.self_attention.layernorm_qkv.key_weight[0, 0] += 1e-6 * (rank == 2)
        model.layernorm_mlp.fc1_weight[0, 0] += rank == 3
    with pytest.raises(ps.AgreementError) as error:
        layers.check_replicas(model)
    assert str(error.value).splitlines()[1:-1] == [
        "  self_attention.layernorm_qkv.key_weight: rank 2 against ranks 0-1, 3",
        "  layernorm_mlp.fc1_weight: rank 1 against rank 3",
    ]


@on_ranks(2)
def test_a_users_own_parameters_count_once_and_a_nan_reaches_every_rank(rank):
    ps.initialize_model_parallel(2)
    model = nn.ParameterList([torch.zeros(9), torch.zeros(2, 4)])
    vars(model[1]).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    assert layers.clip_grad_norm_(model, 100.0) == 5
    model[0].grad[0] = torch.nan if rank else 1
    assert layers.clip_grad_norm_(model, 1.0).isnan() and (model[1].grad == 1).all()
