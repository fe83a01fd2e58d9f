"""The losses over a split vocabulary, beside torch's loss on the whole logits."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import layers
import parallel_state as ps
from tests.kernels.common import on_each_device
from tests.layer_tests.cases import TOLERANCE, assert_near, draw, own
from tests.ranks import on_ranks, run_ranks
from tests.training.common import (
    CLOSE,
    LENGTH,
    SAMPLES,
    alone,
    backward,
    gpt,
    microbatches,
    start,
    whole_gradients,
)


def check_loss(words, smoothing, *, device="cpu", dtype=torch.float64, scale=1, **options):
    ranks = ps.get_tensor_model_parallel_world_size()
    hidden = (scale * draw(12, 2, 16)).requires_grad_()
    weight = (draw(words, 16, seed=1) / 4).requires_grad_()
    target = torch.randint(words, (12, 2), generator=torch.Generator().manual_seed(0))
    target[::5] = -7
    grad = draw(12, 2, seed=2)
    grad[0] = grad[1, 0] = 0  # a kernel that took the first token's for all would give nothing
    expected = F.cross_entropy(
        F.linear(hidden, weight).movedim(-1, 1),
        target,
        reduction="none",
        ignore_index=-7,
        label_smoothing=smoothing,
    )
    expected.backward(grad)

    def rows(x):
        return x if ranks == 1 else own(F.pad(x, (0, 0, 0, -words % ranks)), 0)

    def tokens(x):
        return own(x, 0) if options.get("sequence_parallel") else x

    inputs = [x.detach().to(device, dtype).requires_grad_() for x in (tokens(hidden), rows(weight))]
    found = layers.linear_cross_entropy(
        *inputs, target.to(device), smoothing, ignore_index=-7, vocab_size=words, **options
    )
    found.backward(grad.to(found))
    what = words, smoothing, options
    assert found.dtype == torch.promote_types(dtype, torch.float32)
    assert_near(found, expected.detach(), TOLERANCE[dtype], what)
    assert_near(inputs[0].grad, tokens(hidden.grad), TOLERANCE[dtype], what)
    assert_near(inputs[1].grad, rows(weight.grad), TOLERANCE[dtype], what)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_the_loss_and_both_gradients_match_the_unfused_ones(tp):
    def body(rank):
        ps.initialize_model_parallel(tp)
        cases = itertools.product((5, 37), (0, 0.1), (None, 1, 4), (False, True))
        for words, smoothing, size, is_split in cases:
            check_loss(words, smoothing, chunk_size=size, sequence_parallel=is_split)
        check_loss(37, 0.1, chunk_size=4, scale=1e4)
        check_loss(37, 0.1, chunk_size=4, dtype=torch.bfloat16)

    run_ranks(tp, body)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_tritons_kernels(device, dtype):
    pytest.importorskip("triton")
    check_loss(101, 0.1, device=device, dtype=dtype, chunk_size=32, backend="triton")


def test_it_keeps_no_logits_and_follows_autocast_and_frozen_weights():
    hidden, weight = draw(64, 8).float().requires_grad_(), draw(500, 8, seed=1).float()
    target = torch.arange(64)
    saved = []
    with (
        torch.autocast("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        found = layers.linear_cross_entropy(hidden, weight, target)
    assert max(x.numel() for x in saved) == weight.numel()
    with torch.autocast("cpu"):
        expected = F.cross_entropy(F.linear(hidden, weight).float(), target, reduction="none")
    torch.testing.assert_close(found, expected)
    found, expected = (torch.autograd.grad(loss.sum(), hidden)[0] for loss in (found, expected))
    assert_near(found, expected.double(), 1e-2, "hidden")


def test_it_compiles_whole():
    hidden, weight = draw(6, 8).requires_grad_(), draw(20, 8, seed=1).requires_grad_()

    def results(function):
        losses = function(hidden, weight, torch.arange(6), 0.1, chunk_size=8)
        return losses, torch.autograd.grad(losses, (hidden, weight), draw(6))

    compiled = torch.compile(layers.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled), results(layers.linear_cross_entropy))
    for tokens in (3, 5):
        inputs = hidden[:tokens], weight, torch.arange(tokens)
        torch.testing.assert_close(compiled(*inputs), layers.linear_cross_entropy(*inputs))


@on_ranks(2)
def test_compiled_label_smoothing_refuses_padding_that_it_cannot_count(rank):
    ps.initialize_model_parallel(2)
    compiled = torch.compile(
        layers.vocab_parallel_cross_entropy, backend="aot_eager", fullgraph=True
    )
    logits, target = draw(5, 8), torch.arange(5)

    def expected(words):
        return F.cross_entropy(logits[:, :words], target, reduction="none", label_smoothing=0.1)

    torch.testing.assert_close(compiled(own(logits, 1), target, 0.1), expected(8))
    logits[:, -1] = -torch.inf
    padded = own(logits, 1)
    torch.testing.assert_close(compiled(padded, target, 0.1, vocab_size=7), expected(7))
    with pytest.raises(RuntimeError, match="cannot count the padding. Pass vocab_size"):
        compiled(padded, target, 0.1)


@on_ranks(2)
def test_bad_input_is_refused_on_every_rank(rank):
    ps.initialize_model_parallel(2)
    weight = layers.VocabParallelEmbedding(11, 4).weight
    hidden, target = torch.ones(6, 4), torch.arange(6)
    for message, arguments, options in [
        ("as padding is. Pass vocab_size", (hidden, weight, target), {}),
        ("holds 10 of vocab_size=20", (hidden, weight, target), {"vocab_size": 20}),
        ("outside the vocabulary of 11", (hidden, weight, target + 6), {"vocab_size": 11}),
        ("sequence_parallel=True if", (hidden[:3], weight, target), {"vocab_size": 11}),
        ("torch.float64", (hidden.double(), weight, target), {"vocab_size": 11}),
        ("chunk_size=0", (hidden, weight, target), {"vocab_size": 11, "chunk_size": 0}),
    ]:
        with pytest.raises(ps.ArgumentError, match=message):
            layers.linear_cross_entropy(*arguments, **options)
    assert layers.linear_cross_entropy(hidden, torch.ones(3, 4), target).allclose(
        torch.tensor(6.0).log()
    )


@on_ranks(4)
def test_the_gpt_trains_with_it_as_without(rank):
    def unfused():
        model = gpt()
        backward(model)
        return whole_gradients(model)

    for sizes, is_sharded in (({"tp": 2, "pp": 2}, False), ({"tp": 2, "cp": 2}, True)):
        start(**sizes)
        model = layers.data_parallel(gpt(sequence_parallel=True), fsdp=is_sharded)
        pipeline = layers.Pipeline(
            [model], lambda losses, _: losses.sum() / (LENGTH * SAMPLES), microbatches=2
        )
        inputs, targets = microbatches(0, 2)
        pipeline.step(inputs, targets, kwargs=[{"target": target} for target in targets])
        torch.testing.assert_close(whole_gradients(model), alone(unfused), **CLOSE)
