"""`tp_comm_overlap`: the same results as one process, from products that run beside transfers."""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch import nn

import fp8
import layers
import parallel_state as ps
from layers._backends.native import Backend
from layers._ops import collectives, overlap
from tests.kernels.common import RECIPES
from tests.layer_tests.cases import draw
from tests.ranks import on_ranks, run_ranks
from tests.training.common import CLOSE, alone, place_in, start, whole_gradients

HIDDEN = 48
ALL_RECIPES = RECIPES | {
    "tiled inputs": fp8.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "tiled gradients": fp8.Float8BlockScaling(grad_block_scaling_dim=2, w_block_scaling_dim=1),
}


def mlp(**options):
    options = {"set_parallel_mode": True, "sequence_parallel": True, "name": "mlp", **options}
    return layers.LayerNormMLP(HIDDEN, 96, **options)


def block(**options):
    options |= {"set_parallel_mode": True, "sequence_parallel": True, "hidden_dropout": 0}
    return layers.TransformerLayer(HIDDEN, 96, 6, attention_dropout=0, name="block", **options)


def results(make, tokens, recipe=None, steps=1, rows=None, **options):
    """The output and the input's gradient for these `rows` of the sequence, and the gradients."""
    layer = make(**options)
    weight = next(layer.parameters())
    rank, ranks = place_in("tp")
    own = slice(rank * tokens // ranks, (rank + 1) * tokens // ranks)
    manager = fp8.Fp8Manager(layer, recipe) if isinstance(recipe, fp8.DelayedScaling) else None
    for step in range(steps):
        layer.zero_grad()
        # Ranks' tokens differ in size, so that a scale from one rank's alone would show.
        sizes = torch.linspace(0.1, 9, tokens)[:, None, None]
        x, grad = (draw(tokens, 1, HIDDEN, seed=2 * step + n).mul(sizes) for n in range(2))
        x = x[own].to(weight).requires_grad_()
        with fp8.autocast(recipe is not None, recipe=recipe):
            y = layer(x)
        y.backward(grad[own].to(weight))
        layer.backward_dw()
        if manager is not None:
            manager.update()
    rows = slice(None) if rows is None else rows
    return y.detach()[rows], x.grad[rows], whole_gradients(layer)


def in_one_process(make, tokens, *args, **options):
    rank, ranks = place_in("tp")
    rows = slice(rank * tokens // ranks, (rank + 1) * tokens // ranks)
    return alone(results, make, tokens, *args, rows=rows, **options)


@pytest.mark.parametrize("ranks", range(1, 18))
def test_each_pair_of_ranks_meets_once_in_the_same_step(ranks):
    steps = [overlap.peers_by_step(rank, ranks) for rank in range(ranks)]
    for rank, own in enumerate(steps):
        assert len(own) == math.ceil(math.log2(ranks))
        assert sorted([rank, *itertools.chain(*own)]) == list(range(ranks))
        assert all(rank in steps[peer][step] for step, peers in enumerate(own) for peer in peers)


@pytest.mark.parametrize("tp", [2, 3])
def test_it_gives_one_processs_results_for_any_token_count(tp):
    def body(rank):
        start(tp=tp)
        for make in (mlp, block):
            for own_tokens in (0, 1, 5, 16)[make is block :]:
                for delays in (False, True):
                    options = {"params_dtype": torch.float64, "delay_wgrad_compute": delays}
                    found = results(make, tp * own_tokens, tp_comm_overlap=True, **options)
                    expected = in_one_process(make, tp * own_tokens, params_dtype=torch.float64)
                    torch.testing.assert_close(found, expected, **CLOSE)

    run_ranks(tp, body)


def check_recipe(name, own_tokens, tolerance, **options):
    """Overlap changes no cast, so it differs from plain collectives only by the order of sums."""
    recipe, tokens = ALL_RECIPES[name], place_in("tp")[1] * own_tokens
    for steps in (1, 2)[: 1 + (name == "delayed")]:  # with no amax history, and with one
        expected = results(mlp, tokens, recipe, steps, **options)
        for delays in (False, True):
            found = results(
                mlp,
                tokens,
                recipe,
                steps,
                tp_comm_overlap=True,
                delay_wgrad_compute=delays,
                **options,
            )
            pairs = (
                *zip(found[:2], expected[:2], strict=True),
                *((found[2][key], value) for key, value in expected[2].items()),
            )
            for ours, theirs in pairs:
                error = (ours.double() - theirs.double()).norm()
                assert error <= tolerance * theirs.double().norm(), (
                    name,
                    own_tokens,
                    steps,
                    delays,
                )


@on_ranks(3)
def test_every_recipe_casts_as_it_does_without_overlap(rank):
    start(tp=3)
    for name in ALL_RECIPES:
        for own_tokens in (5, 128):
            check_recipe(name, own_tokens, 1e-5, bias=own_tokens == 5)


@pytest.mark.gpu
@on_ranks(2, backend="nccl", timeout=400)
def test_our_kernels_on_nccl_cast_as_they_do_without_overlap(rank):
    start(tp=2)
    options = {"device": "cuda", "params_dtype": torch.bfloat16, "bias": False, "backend": "triton"}
    for name in RECIPES:
        check_recipe(name, 128 if name == "mxfp8" else 20, 0.02, **options)


@pytest.mark.gpu
@on_ranks(3, backend="nccl", timeout=400)
def test_steps_with_several_peers_or_none_are_right_on_nccl(rank):
    start(tp=3)
    for own_tokens in (0, 5):
        options = {"device": "cuda", "params_dtype": torch.float64}
        expected = in_one_process(mlp, 3 * own_tokens, **options)
        for delays in (False, True):
            options |= {"tp_comm_overlap": True, "delay_wgrad_compute": delays}
            torch.testing.assert_close(results(mlp, 3 * own_tokens, **options), expected, **CLOSE)


@on_ranks(2)
def test_ranks_agree_on_a_gradients_scale_though_one_host_knows_less(rank):
    start(tp=2)
    recipe = RECIPES["delayed"]
    for steps in (1, 2):
        expected = results(mlp, 10, recipe, steps, tp_comm_overlap=True)
        real = fp8._delayed.Fp8Meta.has_gradient_history
        late = (lambda *_: None) if rank else real
        with mock.patch.object(fp8._delayed.Fp8Meta, "has_gradient_history", late):
            found = results(mlp, 10, recipe, steps, tp_comm_overlap=True)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_ranks(4)
def test_each_product_runs_between_the_start_of_a_transfer_and_the_wait_for_it(rank):
    start(tp=4)
    events = []

    def logged(owner, name, letter):
        real = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **kwargs: events.append(letter) or real(*args, **kwargs)
        )

    def logged_transfer(name):
        def begin(*args):
            events.append("s")
            arrival = getattr(collectives, name)(*args)
            return mock.Mock(wait=lambda: events.append("w") or arrival.wait())

        return mock.patch.object(overlap, name, begin)

    layer = mlp(tp_comm_overlap=True)
    with (
        logged_transfer("all_gather_from"),
        logged_transfer("all_to_all_with"),
        logged(Backend, "output", "P"),
        logged(Backend, "input_gradient", "P"),
    ):
        y = layer(draw(4, 1, HIDDEN).float())
        assert "".join(events) == "ssPwPwP" + "PsPsPww"
        events.clear()
        y.sum().backward()
    # The collectives of `fc1` run whole, beside its two products.
    assert "".join(events) == "ssPwPwP" + "P"


@on_ranks(2)
def test_transformer_engines_flags_turn_it_on_and_it_needs_sequence_parallelism(rank):
    start(tp=2)

    def exchanges(layer):
        with mock.patch.object(overlap, "peers_by_step", wraps=overlap.peers_by_step) as planned:
            layer(draw(4, 1, HIDDEN).float())
        return planned.call_count

    assert exchanges(mlp()) == 0
    assert exchanges(mlp(ub_overlap_ag=True, ub_overlap_rs=True)) == 2
    assert exchanges(block(ub_overlap_ag=True)) == 0  # as in TE, it needs the main flag
    assert exchanges(block(ub_tp_comm_overlap=True)) == 4
    with pytest.raises(ps.ArgumentError, match="Pass sequence_parallel=True too"):
        mlp(sequence_parallel=False, tp_comm_overlap=True)
    layers.Linear(4, 4, tp_comm_overlap=True)  # which does not communicate


@on_ranks(2)
def test_it_works_under_checkpoints_and_a_compiler(rank):
    class Wrapped(nn.Module):
        def __init__(self, call, **options):
            super().__init__()
            self.layer, self.call = mlp(params_dtype=torch.float64, **options), call
            self.backward_dw = self.layer.backward_dw

        def forward(self, x):
            return self.call(self.layer, x)

    def selectively(layer, x):
        contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts
        return torch.utils.checkpoint.checkpoint(
            layer, x, use_reentrant=False, context_fn=lambda: contexts([torch.ops.aten.mm.default])
        )

    def compiled(layer, x):
        return torch.compile(layer, fullgraph=True, backend="aot_eager")(x)

    start(tp=2)
    expected = in_one_process(Wrapped, 6, call=lambda layer, x: layer(x))
    for call in (layers.checkpoint, selectively, compiled):
        found = results(Wrapped, 6, call=call, tp_comm_overlap=True, delay_wgrad_compute=True)
        torch.testing.assert_close(found, expected, **CLOSE)
