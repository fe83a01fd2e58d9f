"""Pipelines on real batches, beside a plain loop in one process."""

import itertools
import time

import pytest
import torch
from torch import nn

import layers
import parallel_state as ps
from layers._training.pipeline.schedule import Schedule
from parallel_state._sharding import local
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks
from tests.training.common import (
    CLOSE,
    VOCAB,
    alone,
    assert_as_alone,
    chunks_of_gpt,
    gpt,
    mean_loss,
    microbatches,
    norm_of,
    parameters_of,
    place_in,
    start,
    tokens_of,
    whole_gradients,
)

# For each step, the lengths of the documents in each microbatch.
PACKED = [[[5, 11], [3, 2, 3], [12]], [[4], [7, 13], [1, 6, 1]]]


def documents_of(step, number):
    """Each one's inputs, targets and loss mask."""
    for place, length in enumerate(PACKED[step][number]):
        tokens = tokens_of(100 * step + 10 * number + place, length, samples=1)
        yield tokens[:-1], tokens[1:], tokens[:-1] % 3 > 0


def masked_loss(logits, target):
    labels, mask = target
    return (layers.vocab_parallel_cross_entropy(logits, labels, vocab_size=VOCAB) * mask).sum() / 32


def train_on_each_document():
    model = gpt(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    losses = []
    for step in range(2):
        documents = [one for number in range(3) for one in documents_of(step, number)]
        losses.append(sum(masked_loss(model(inputs), target) for inputs, *target in documents))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach(), model.state_dict()


@on_ranks(4)
def test_packed_documents_with_a_loss_mask_and_changing_lengths(rank):
    start(pp=2, cp=2)
    model = layers.data_parallel(gpt(4))
    pipeline = layers.Pipeline(model, masked_loss, microbatches=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    losses = []
    for step in range(2):
        inputs, targets, kwargs = [], [], []
        for number, lengths in enumerate(PACKED[step]):
            fields = zip(*documents_of(step, number), strict=True)
            tokens, *target = (layers.split_sequence(torch.cat(field)) for field in fields)
            inputs.append(tokens)
            targets.append(target)
            kwargs.append({"cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)])})
        losses.append(pipeline.step(inputs, targets, kwargs=kwargs))
        optimizer.step()
        optimizer.zero_grad()
    found = torch.stack(losses), layers.full_state_dict(model)
    torch.testing.assert_close(found, alone(train_on_each_document), **CLOSE)


def passes_on(shapes):
    """The losses, gradients and logits of microbatches of these lengths and sizes."""
    replica, replicas = place_in("dp")
    batches = [tokens_of(seed, *shape) for seed, shape in enumerate(shapes)][replica::replicas]
    inputs, targets = [one[:-1] for one in batches], [one[1:] for one in batches]
    model = [layers.data_parallel(chunk) for chunk in chunks_of_gpt()]
    pipeline = layers.Pipeline(model, mean_loss, microbatches=len(batches))
    loss = pipeline.step(inputs, targets)
    return loss, pipeline.evaluate(inputs, targets), whole_gradients(model)


def plain_passes_on(shapes):
    model = gpt(4)
    batches = [tokens_of(seed, *shape) for seed, shape in enumerate(shapes)]
    loss = sum(mean_loss(model(one[:-1]), one[1:]) for one in batches)
    loss.backward()
    return loss.detach(), loss.detach(), whole_gradients(model)


@pytest.mark.slow
@on_ranks(4)
def test_shapes_differ_between_microbatches_and_replicas(rank):
    smaller_last = [(8, 3), (8, 3), (8, 3), (8, 3), (8, 2), (8, 2)]
    all_different = [(length, 1 + length % 3) for length in (5, 9, 2, 7, 11, 3, 6, 4)]
    for sizes, shapes in [
        ({"pp": 2}, smaller_last),
        ({"pp": 2}, all_different),
        ({"pp": 2, "vpp": 2}, all_different),
        ({"pp": 4}, all_different),
    ]:
        start(**sizes)
        torch.testing.assert_close(passes_on(shapes), alone(plain_passes_on, shapes), **CLOSE)


class Block(nn.Module):
    """It takes and returns a dictionary, with an integer tensor and an output that nobody uses."""

    def __init__(self, number):
        super().__init__()
        self.linear = layers.Linear(4, 4, name=f"blocks.{number}", params_dtype=torch.float64)

    def forward(self, batch, *, gain):
        x, extra = batch["x"], batch["extra"]
        y = self.linear(x[batch["order"]]).tanh() * gain
        return {"x": y, "order": batch["order"].roll(1), "extra": (extra[0] + y.sum(), y * 2, None)}


@on_ranks(3)
def test_stages_pass_dictionaries_and_all_get_the_keywords(rank):
    def loss_fn(output, target):
        return (output["x"] * target["weight"]).sum() + output["extra"][0]

    generator = torch.Generator().manual_seed(0)
    inputs = [
        {
            "x": torch.randn(rows, 1, 4, dtype=torch.float64, generator=generator),
            "order": torch.randperm(rows, generator=generator),
            "extra": (0.0,),
        }
        for rows in (3, 5, 2)
    ]
    targets = [{"weight": weight} for weight in (1.0, -2.0, 0.5)]
    kwargs = [{"gain": gain} for gain in (1.0, 2.0, 3.0)]
    blocks = alone(lambda: [Block(number) for number in range(3)])
    outputs = inputs
    for block in blocks:
        outputs = [block(x, **keywords) for x, keywords in zip(outputs, kwargs, strict=True)]
    loss = sum(map(loss_fn, outputs, targets))
    loss.backward()

    start(pp=3)
    block = Block(rank)
    pipeline = layers.Pipeline(block, loss_fn, microbatches=3)
    torch.testing.assert_close(pipeline.step(inputs, targets, kwargs=kwargs), loss.detach())
    torch.testing.assert_close(block.linear.weight.grad, blocks[rank].linear.weight.grad)
    predicted = pipeline.predict(inputs, kwargs=kwargs)
    torch.testing.assert_close(predicted, outputs if rank == 2 else None)


class InPlace(nn.Module):
    """Its first operation overwrites its input, which may be in a dictionary."""

    def __init__(self, number, in_dict):
        super().__init__()
        self.linear = layers.Linear(4, 4, name=f"blocks.{number}", params_dtype=torch.float64)
        self.in_dict = in_dict

    def forward(self, x):
        y = self.linear((x["x"] if self.in_dict else x).relu_())
        return {"x": y, "unused": y * 2} if self.in_dict else y


@on_ranks(4)
def test_a_stage_may_change_its_input_in_place(rank):
    def gradients(in_dict, wrapper, options):
        stage, stages = place_in("pp")
        replica, replicas = place_in("dp")
        blocks = (InPlace(number, in_dict) for number in range(stage, 2, stages))
        model = layers.data_parallel(nn.Sequential(*blocks), **wrapper)
        batch = draw(3, 4, 4).chunk(replicas, dim=1)[replica]
        inputs = [{"x": x} if in_dict else x for x in map(torch.clone, batch.chunk(2, dim=1))]

        def loss_fn(y, _):
            return (y["x"] if in_dict else y).square().sum()

        pipeline = layers.Pipeline(model, loss_fn, microbatches=2, **options)
        return pipeline.step(inputs, [None] * 2), whole_gradients(model)

    start(pp=2)
    for wrapper in ({}, {"fsdp": True}):
        assert_as_alone(gradients, False, wrapper, {"activation_shape": (3, 1, 4)})
        assert_as_alone(gradients, True, wrapper, {})


@on_ranks(2)
def test_dropout_follows_the_samples_of_uneven_microbatches(rank):
    def gradients(sizes):
        model = gpt(dropout=0.3)
        tokens = tokens_of(0)
        inputs, targets = tokens[:-1].split(sizes, dim=1), tokens[1:].split(sizes, dim=1)
        layers.Pipeline(model, mean_loss, microbatches=len(sizes)).step(inputs, targets, step=1)
        return whole_gradients(model)

    start(pp=2)
    torch.testing.assert_close(gradients([3, 3, 2]), alone(gradients, [8]), **CLOSE)


@on_ranks(3)
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_error_in_one_stage_reaches_the_others(rank, in_backward):
    def fail(*_):
        raise KeyError("no such sample")

    start(pp=3)
    model = gpt(3)
    if rank == 1 and in_backward:
        next(model.parameters()).register_hook(fail)
    elif rank == 1:
        model.register_forward_hook(fail)
    pipeline = layers.Pipeline(model, mean_loss, microbatches=4)
    began = time.monotonic()
    with pytest.raises(KeyError if rank == 1 else ps.AgreementError, match="no such sample"):
        pipeline.step(*microbatches(0, 4))
    assert time.monotonic() - began < 60  # the groups' timeout is half an hour


@pytest.mark.parametrize("is_dry_run", [False, True])
@on_ranks(2)
def test_stages_of_different_models_are_refused(rank, is_dry_run):
    start(pp=2)
    ps._peers.peers.IS_SIMULATED = is_dry_run
    with pytest.raises(ps.AgreementError, match="num_layers of GPT: 4 on rank 0; 5 on rank 1"):
        layers.Pipeline(gpt(4 + rank), mean_loss, microbatches=2)


@pytest.mark.slow
@on_ranks(4)
def test_evaluate_and_predict_change_nothing(rank):
    def train(options, evaluates):
        model = [layers.data_parallel(chunk, **options) for chunk in chunks_of_gpt(dropout=0.1)]
        pipeline = layers.Pipeline(model, mean_loss, microbatches=2)

        def look():
            if evaluates:
                pipeline.evaluate(*microbatches(9, 2))
                pipeline.predict(microbatches(9, 2)[0])

        look()  # a baseline, before there is an optimiser
        optimizer = torch.optim.SGD(parameters_of(model), 0.5)
        norms = []
        for step in range(2):
            pipeline.step(*microbatches(step, 2), step=step, first_sample=4 * place_in("dp")[0])
            look()
            norms.append(norm_of(model))
            optimizer.step()
            optimizer.zero_grad()
        return norms, layers.full_state_dict(model)

    expected = alone(train, {}, evaluates=False)
    for sizes, options in [
        ({"pp": 2}, {}),
        ({"pp": 2}, {"fsdp": True}),
        ({"pp": 2}, {"fsdp": True, "reshard_after_forward": False}),
        ({"tp": 2}, {"fsdp": True}),
    ]:
        start(**sizes)
        torch.testing.assert_close(train(options, evaluates=True), expected, **CLOSE)


class Adapter(nn.Module):
    """Only a microbatch with an image needs its weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x, *, has_image):
        return x * self.weight if has_image or place_in("pp")[0] else x


@on_ranks(4)
def test_a_stage_reduces_though_its_last_microbatch_has_no_gradient(rank):
    start(pp=2)
    replica, _ = place_in("dp")
    inputs = [torch.full((1, 4), replica + 1.0)] * 2
    for options, images, expected in [
        ({"fsdp": True}, [True, False], 3),
        ({"fsdp": True}, [False, False], None),
        ({"find_unused_parameters": True}, [True, False], 3),
        ({"find_unused_parameters": True}, [replica == 0, replica == 0], 2),
        ({"find_unused_parameters": True}, [False, False], None),
        ({}, [True, replica == 0], 4),
    ]:
        adapter = Adapter()
        model = layers.data_parallel(adapter, **options)
        pipeline = layers.Pipeline(model, lambda y, _: y.sum(), microbatches=2)
        for _ in range(2):
            adapter.zero_grad()
            pipeline.step(inputs, inputs, kwargs=[{"has_image": one} for one in images])
            if place_in("pp")[0] == 0:
                grad = adapter.weight.grad
                assert (None if grad is None else local(grad)[0].item()) == expected, options


@on_ranks(2)
def test_a_step_that_failed_leaves_nothing_that_zero_grad_misses(rank):
    def loss_fn(y, fails):
        if fails:
            raise MemoryError
        return y.sum()

    start()
    for options in ({}, {"fsdp": True}, {"fsdp": True, "reshard_after_forward": False}):
        linear = layers.Linear(4, 2, bias=False)
        pipeline = layers.Pipeline(layers.data_parallel(linear, **options), loss_fn, microbatches=3)
        with pytest.raises(MemoryError):
            pipeline.step([torch.ones(1, 4)] * 3, [False, False, True])
        linear.zero_grad()
        pipeline.step([torch.ones(1, 4)] * 3, [False] * 3)
        assert local(linear.weight.grad)[0, 0] == 6, options


@on_ranks(2)
def test_slices_of_a_batch_may_be_viewed_and_sent(rank):
    class Stage(nn.Linear):
        def forward(self, x):
            return x[0] * x[1] if rank else (super().forward(x.view(-1, 2)), x.view(1, -1)[:, 1])

    start(pp=2)
    stage = Stage(2, 2, bias=False)
    nn.init.ones_(stage.weight)
    pipeline = layers.Pipeline(stage, lambda y, t: y.view(-1) @ t.view(-1), microbatches=2)
    slices = torch.ones(3, 4).chunk(2, dim=1)
    assert pipeline.step(slices, slices) == 2 * 6 * 2


@pytest.mark.parametrize(("ranks", "chunks", "count"), [(2, 2, 4), (3, 2, 6), (4, 3, 8), (4, 2, 4)])
def test_the_interleaved_order_is_torchs(ranks, chunks, count):
    from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

    theirs = get_schedule_ops("Interleaved1F1B", ranks, count, num_stages_per_rank=chunks)
    for rank, actions in enumerate(theirs):
        names = [(a.stage_index, a.microbatch_index, a.computation_type.name) for a in actions if a]
        passes = [(s, m, kind == "FORWARD") for s, m, kind in names if "WARD" in kind]
        assert Schedule(ranks, chunks, count, has_backward=True).order_of(rank) == passes
