"""What stages return, share and draw, beside a plain loop in one process."""

import math
import time
from collections.abc import Sequence

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layers
import parallel_state as ps
from layers.mappings import reduce_from_tensor_model_parallel_region
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks, run_ranks
from tests.training.common import (
    CLOSE,
    VOCAB,
    alone,
    assert_as_alone,
    gpt,
    mean_loss,
    microbatches,
    place_in,
    start,
    tokens_of,
    whole_gradients,
)
from tests.training.test_fsdp import WIDTH, linear, state_of

SHAPE = (3, 1, WIDTH)
COUNT = 4


class Apply(nn.Module):
    def __init__(self, name, function):
        super().__init__()
        self.layer, self.function = linear(name), function

    def forward(self, x):
        return self.function(self.layer, x)


def loss_of(y, _=None):
    return y.abs().square().sum()


def inputs_of(replica, device="cpu"):
    return [draw(*SHAPE, seed=COUNT * replica + n).to(device) for n in range(COUNT)]


def assert_as_plain_loop(first, second, wrapper=None, device="cpu", **options):
    """Each function is called with its stage's layer and input."""
    (stage, _), (replica, replicas) = place_in("pp"), place_in("dp")

    def plain():
        model = nn.Sequential(Apply("a", first), Apply("b", second)).to(device)
        total = 0
        for x in (x for one in range(replicas) for x in inputs_of(one, device)):
            loss = loss_of(model(x))
            loss.backward()
            total += loss.detach()
        return total, state_of(model[stage])

    expected = alone(plain)
    chunk = Apply("ab"[stage], (first, second)[stage]).to(device)
    model = layers.data_parallel(chunk, **wrapper or {})
    pipeline = layers.Pipeline(model, loss_of, microbatches=COUNT, **options)
    loss = pipeline.step(inputs_of(replica, device), [None] * COUNT)
    torch.testing.assert_close((loss, state_of(chunk)), expected, **CLOSE)


class RefillsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, buffer):
        ctx.buffer = buffer
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.buffer.copy_(grad).detach(), None


def refill_buffers(rank, device):
    def first(layer, x):
        y = layer(x)
        y.register_hook(lambda _: time.sleep(0.02))  # so that the other stage is ahead
        return result.detach_().copy_(y)

    def second(layer, x):
        return layer(RefillsGradient.apply(x, gradient))

    start(pp=2)
    result, gradient = (torch.zeros(SHAPE, dtype=torch.float64, device=device) for _ in range(2))
    assert_as_plain_loop(first, second, device=device)
    assert_as_plain_loop(first, second, device=device, activation_shape=SHAPE)


def test_stages_may_refill_their_results_and_gradients():
    run_ranks(2, refill_buffers, "cpu")


@pytest.mark.gpu
def test_stages_may_refill_their_results_and_gradients_on_nccl():
    run_ranks(2, refill_buffers, "cuda", backend="nccl")


def test_outputs_losses_and_inputs_may_be_refilled():
    class Refilled(Sequence):
        def __init__(self, wrap):
            self.buffer, self.wrap = torch.zeros(1), wrap

        def __len__(self):
            return 3

        def __getitem__(self, number):
            return self.wrap(self.buffer.fill_(range(3)[number]))

    class Product(nn.Module):
        def forward(self, x, *, gain):
            return output.copy_(x * gain)

    output, loss = torch.zeros(1), torch.zeros(1)
    pipeline = layers.Pipeline(Product(), lambda y, t: loss.copy_(y + t), microbatches=3)
    inputs, targets = Refilled(lambda x: x), Refilled(lambda x: x)
    kwargs = Refilled(lambda x: {"gain": x})
    assert torch.cat(pipeline.predict(inputs, kwargs=kwargs)).tolist() == [0, 1, 4]
    assert pipeline.evaluate(inputs, targets, kwargs=kwargs) == 5 + 3


@on_ranks(2)
def test_a_result_or_its_gradient_may_be_a_conjugate_view(rank):
    def first(layer, x):
        return torch.complex(layer(x), x).conj()

    def second(layer, z):
        return layer(z.conj().real) * 1j + z.conj() * (1 + 2j)

    start(pp=2)
    for options in ({}, {"activation_shape": SHAPE, "activation_dtype": torch.complex128}):
        assert_as_plain_loop(first, second, **options)
        assert_as_plain_loop(first, lambda layer, z: z.conj() * layer.bias.add(1j), **options)
    negated = lambda layer, x: torch.complex(x, layer(x)).conj().imag  # noqa: E731
    assert_as_plain_loop(negated, lambda layer, x: layer(x), activation_shape=SHAPE)


@on_ranks(4)
def test_a_tensor_that_is_returned_twice_arrives_as_one(rank):
    def twice(layer, x):
        y = layer(x) * 1
        return y, {"again": y}

    def change_one(layer, values):
        return layer(values[0].relu_()) + values[1]["again"]

    start(pp=2)
    for wrapper in ({}, {"fsdp": True}):
        assert_as_plain_loop(twice, change_one, wrapper)
    with pytest.raises((ps.StateError, ps.AgreementError), match="shared memory with another"):
        assert_as_plain_loop(twice, change_one, {"find_unused_parameters": True})


@on_ranks(2)
def test_views_may_be_read_but_changed_only_if_they_do_not_overlap(rank):
    def views(columns):
        def first(layer, x):
            y = layer(x) * 1
            return y[..., :2], y[..., columns]

        return first

    def read(layer, parts):
        return layer(torch.cat(parts, -1))

    def change(layer, parts):
        return read(layer, [parts[0].relu_(), parts[1]])

    start(pp=2)
    assert_as_plain_loop(views(slice(1, 3)), read)
    assert_as_plain_loop(views(slice(2, 4)), change)
    with pytest.raises((ps.StateError, ps.AgreementError), match="shared memory with another"):
        assert_as_plain_loop(views(slice(1, 3)), change)


def tied_layer():
    options = {"hidden_dropout": 0.3, "attention_dropout": 0.3, "params_dtype": torch.float64}
    return layers.TransformerLayer(WIDTH, 8, 2, name="tied", **options)


@on_ranks(2)
def test_a_layer_that_stages_share_draws_new_masks_on_each(rank):
    def plain(uses):
        layer = tied_layer()
        with ps.rng.batch(step=3, first_sample=0):
            loss_of(nn.Sequential(*[layer] * uses)(torch.cat(inputs_of(0), 1))).backward()
        return state_of(layer)

    for sizes, uses_by_chunk, options in [
        ({}, [[2], [1]], {"activation_shape": SHAPE}),
        ({"vpp": 2}, [[1, 2], [1, 1]], {}),
    ]:
        start(pp=2, **sizes)
        layer = tied_layer()
        chunks = [nn.Sequential(*[layer] * uses) for uses in uses_by_chunk[rank]]
        pipeline = layers.Pipeline(chunks, loss_of, microbatches=COUNT, **options)
        pipeline.step(inputs_of(0), [None] * COUNT, step=3)
        expected = alone(plain, sum(map(sum, uses_by_chunk)))
        torch.testing.assert_close(state_of(layer), expected, **CLOSE)

    start(pp=2)
    dropout = layers.Dropout(0.5, name="shared")
    pipeline = layers.Pipeline(dropout, lambda y, _: (y > 0).sum() + 0 * y.sum(), microbatches=2)
    kept = pipeline.step([torch.ones(1000, 1, 4, requires_grad=True)] * 2, [None] * 2)
    assert kept / 8000 == pytest.approx(0.25, abs=0.03)  # also without step=


@on_ranks(2)
def test_replicas_draw_their_own_masks_by_default_also_in_the_loss(rank):
    def gradients():
        model = layers.data_parallel(gpt(dropout=0.3))
        dropout = layers.Dropout(0.3, name="logits")
        pipeline = layers.Pipeline(model, lambda z, t: mean_loss(dropout(z), t), microbatches=2)
        pipeline.step(*microbatches(0, 2), step=1)
        return whole_gradients(model)

    start()
    assert_as_alone(gradients)


@on_ranks(2)
def test_a_loss_of_whole_sequences_is_returned_once_under_context_parallelism(rank):
    tokens = tokens_of(0, samples=2)  # a chosen answer and a rejected one

    def plain():
        model = gpt()
        losses = F.cross_entropy(model(tokens[:-1]).movedim(2, 1), tokens[1:], reduction="none")
        margin = losses[:, 1].sum() - losses[:, 0].sum()
        (-F.logsigmoid(margin - margin.detach())).backward()  # the reference is the model itself
        return margin.detach(), whole_gradients(model)

    def loss_fn(logits, target):
        own = -layers.vocab_parallel_cross_entropy(logits, target, vocab_size=VOCAB).sum(0)
        whole = reduce_from_tensor_model_parallel_region(own, ps.get_context_parallel_group())
        loss = -F.logsigmoid(whole[0] - whole[1] - reference)
        return loss - loss.detach() * (1 - 1 / ps.get_context_parallel_world_size())

    start(cp=2)
    reference, expected = alone(plain)
    model = layers.data_parallel(gpt())
    cut = layers.split_sequence
    loss = layers.Pipeline(model, loss_fn, microbatches=1).step(
        [cut(tokens[:-1])], [cut(tokens[1:])]
    )
    assert loss.item() == pytest.approx(math.log(2))
    torch.testing.assert_close(whole_gradients(model), expected, **CLOSE)
