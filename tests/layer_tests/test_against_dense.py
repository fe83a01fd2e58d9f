from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import layers
import parallel_state as ps
from tests.layer_tests import cases, dense
from tests.layer_tests.cases import (
    BATCH,
    FFN,
    HEADS,
    HIDDEN,
    LENGTH,
    assert_gradients,
    assert_near,
    draw,
    own,
)
from tests.ranks import on_ranks, run_ranks

DOUBLE = {"params_dtype": torch.float64}


def check_torch_backend(rank, dtype, device):
    ps.initialize_model_parallel(dist.get_world_size())
    cases.check_all("torch", dtype, device)


@pytest.mark.parametrize(
    ("tp", "dtype"), [*((tp, torch.float64) for tp in (1, 2, 3, 4)), (2, torch.bfloat16)], ids=str
)
def test_every_layer_and_mode_matches_the_dense_model(tp, dtype):
    run_ranks(tp, check_torch_backend, dtype, "cpu", timeout=300)


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_layer_and_mode_matches_on_a_gpu(tp, dtype):
    run_ranks(tp, check_torch_backend, dtype, "cuda", backend="nccl", timeout=300)


@pytest.mark.parametrize(("tp", "cp"), [(1, 3), (2, 2)])
def test_context_parallel_attention_matches_the_dense_model(tp, cp):
    def body(rank):
        context = ps.initialize_model_parallel(tp, context_parallel_size=cp)

        def mine(x):
            return own(layers.split_sequence(x), 0)

        for options, given in cases.transformer_variants(tp):
            layer = cases.build_transformer(
                set_parallel_mode=True, sequence_parallel=True, **options, **DOUBLE
            )
            weights, x = cases.randomize(layer), draw(LENGTH, BATCH, HIDDEN).requires_grad_()
            expected = dense.transformer(x, weights, HEADS, **options, **given)
            expected.backward(draw(*x.shape, seed=1))
            part = mine(x.detach()).requires_grad_()
            found = cases.call_transformer(layer, **given)(part)
            found.backward(mine(draw(*x.shape, seed=1)))
            for parameter in layer.parameters():
                dist.all_reduce(parameter.grad, group=context.group("cp"))
            assert_near(found, mine(expected.detach()), 1e-11, options)
            assert_near(part.grad, mine(x.grad), 1e-11, options)
            assert_gradients(layer, weights, 1e-11, options)
        return int((layers.split_sequence(torch.arange(LENGTH)) + 1).sum())

    # Every rank has as many causal scores to compute.
    assert len(set(run_ranks(tp * cp, body))) == 1


@on_ranks(2)
def test_the_loss_is_exact_on_huge_logits_and_refuses_the_full_width(rank):
    ps.initialize_model_parallel(2)
    logits, target = (draw(6, 8) * 1000).requires_grad_(), torch.tensor([0, 3, 4, 7, 2, 5])
    expected = F.cross_entropy(
        logits, target, reduction="none", label_smoothing=0.1, ignore_index=2
    )
    mine = own(logits.detach(), -1).requires_grad_()
    found = layers.vocab_parallel_cross_entropy(mine, target, 0.1, ignore_index=2, vocab_size=8)
    (expected.sum() + found.sum()).backward()
    assert_near(found, expected.detach(), 1e-12, "loss")
    assert_near(mine.grad, own(logits.grad, -1), 1e-12, "gradient")
    with pytest.raises(
        ps.ArgumentError, match="8 columns, but each of 2 tensor-parallel ranks holds 4"
    ):
        layers.vocab_parallel_cross_entropy(logits, target, vocab_size=8)


@on_ranks(2)
def test_a_returned_bias_gets_its_whole_gradient(rank):
    ps.initialize_model_parallel(2)
    for split in (False, True):
        layer = layers.LayerNormMLP(
            HIDDEN, FFN, set_parallel_mode=True, sequence_parallel=split, return_bias=True, **DOUBLE
        )
        tokens = 0 if split else None
        cases.compare(
            layer, dense.mlp, HIDDEN, tokens, tokens, what=split, call=lambda x, f=layer: sum(f(x))
        )


@on_ranks(2)
def test_bf16_autocast_keeps_float32_parameters(rank):
    ps.initialize_model_parallel(2)
    options = {"num_gqa_groups": 1, "qk_norm_type": "RMSNorm", "activation": "swiglu"}
    layer = cases.build_transformer(set_parallel_mode=True, sequence_parallel=True, **options)
    call = torch.autocast("cpu", torch.bfloat16)(cases.call_transformer(layer, rotary_span=8))
    formula = partial(dense.transformer, heads=HEADS, rotary_span=8, **options)
    cases.compare(layer, formula, HIDDEN, 0, 0, what="autocast", tolerance=4e-2, call=call)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer.layernorm_mlp(torch.ones(2, 1, HIDDEN)).dtype == torch.bfloat16
    assert {parameter.grad.dtype for parameter in layer.parameters()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_ranks(4)
def test_models_at_two_tp_sizes_train_side_by_side(rank, sequence_parallel):
    """A plain backward and step, with accumulation, recompute, and the other layout current."""
    contexts = [ps.initialize_model_parallel(2), ps.create_context(ps.Layout(4, tp=4))]
    options = {"num_gqa_groups": 2, "qk_norm_type": "LayerNorm"}
    settings = {
        "set_parallel_mode": True,
        "sequence_parallel": sequence_parallel,
        **options,
        **DOUBLE,
    }
    models = [cases.build_transformer(context=context, **settings) for context in contexts]
    weights = [cases.randomize(model) for model in models][-1]
    optimizer = torch.optim.SGD(
        [*weights.values(), *(p for model in models for p in model.parameters())], 1e-3
    )
    for step in range(3):
        for microbatch in range(2):
            x = draw(LENGTH, BATCH, HIDDEN, seed=2 * step + microbatch)
            losses = [dense.transformer(x, weights, HEADS, **options).square().sum()]
            for model, context in zip(models, contexts, strict=True):
                losses.append(
                    layers.checkpoint(model, own(x, 0 if sequence_parallel else None, context))
                    .square()
                    .sum()
                )
            for loss, other in zip(losses, [None, *reversed(contexts)], strict=True):
                with ps.use(other):
                    loss.backward()
        expected = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        for model in models:
            assert_near(layers.clip_grad_norm_(model, 1.0), expected, 1e-11, "norm")
        optimizer.step()
        optimizer.zero_grad()
    for model in models:
        layers.check_replicas(model)
        for name, tensor in layers.full_state_dict(model).items():
            assert_near(tensor, weights[name].detach(), 1e-11, name)
